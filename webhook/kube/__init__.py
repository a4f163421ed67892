"""API server access: the client, informers, the work queue, leader election and Events."""
