"""Fixtures for each workload kind: manifests, the objects that its controller creates, and named cases."""
