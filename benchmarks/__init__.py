"""Benchmarks and fault injection runs. `make help` lists their targets."""
