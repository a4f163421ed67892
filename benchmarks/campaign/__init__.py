"""The workloads, faults and invariants of the fault injection campaign in `benchmarks.faults`."""
