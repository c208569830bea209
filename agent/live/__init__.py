"""What the agent does with sampled live calls: one evaluator, and the uses that give it tasks."""
