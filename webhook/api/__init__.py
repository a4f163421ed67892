"""Parsed Kubernetes objects, workload kinds and muster's settings. Does no I/O and reads no clock."""
