"""Imports a library without the submodules and dependencies that muster never uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def enable_lazy_imports(package: str) -> Iterator[None]:
    """Make every top-level import lazy (PEP 810) in the modules of `package` that the block loads."""
    previous_mode, previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: f"{importer}.".startswith(f"{package}."))
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports(previous_mode)
        sys.set_lazy_imports_filter(previous_filter)
