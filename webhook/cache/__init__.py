"""The cluster state that the controller caches or assumes. No I/O, and only an injected clock."""
