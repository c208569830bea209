"""The agent's end of the store's socket, which serves shared models and collects metrics."""
