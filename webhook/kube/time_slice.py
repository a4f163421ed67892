"""Cooperative time slicing: greenlets switch only when one blocks, so CPU-bound work must yield."""

import time

import gevent

# The longest time for which one task may delay the watches, the workers and Lease renewal.
TIME_SLICE_SECONDS = 0.005


class TimeSlice:
    """The time allowance of a long computation, which must call `yield_if_due` frequently."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + TIME_SLICE_SECONDS

    def yield_if_due(self) -> bool:
        """Yield to other greenlets if the slice has expired, and return whether it had."""
        if is_due := time.monotonic() > self._deadline:
            gevent.sleep(0.001)
            self._deadline = time.monotonic() + TIME_SLICE_SECONDS
        return is_due
