"""Works out what deployments would change, for `edge plan`, `apply` and `deploy --dry-run`."""
