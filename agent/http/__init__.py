"""The Open Inference Protocol and Prometheus metrics, in a process beside the agent."""
