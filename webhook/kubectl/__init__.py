"""`kubectl muster`: commands to inspect the queue and the nodes, and to hold and resume workloads."""
