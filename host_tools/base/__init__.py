"""Plumbing that every host tool uses: paths, output files, configs and the worker process."""
