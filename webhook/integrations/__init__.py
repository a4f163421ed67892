"""Manifests of the objects that muster creates for other schedulers and for autoscalers. Pure."""
