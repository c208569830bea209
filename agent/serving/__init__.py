"""The agent's end of the store's socket: shared serving, and the apps' live figures."""
