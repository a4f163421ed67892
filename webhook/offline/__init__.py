"""Admission against manifest files instead of a cluster: `muster review` and `muster serve --objects`."""
