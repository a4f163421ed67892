"""The controller. Its greenlets switch only on I/O or an explicit yield, so its caches need no locks."""
