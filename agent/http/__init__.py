"""Serves the Open Inference Protocol and Prometheus metrics from a sidecar process."""
