"""When to run a scheduling cycle: at once if an entry may start, and otherwise after a batching delay."""

import time
from collections.abc import Callable
from math import inf

import gevent
from gevent.event import Event

from webhook.cache.driver import CyclePacer, SchedulerDriver
from webhook.kube.time_slice import TIME_SLICE_SECONDS, TimeSlice

# How long a change waits to be batched with others: if it may let an entry start, and otherwise.
URGENT_DELAY_SECONDS, ROUTINE_DELAY_SECONDS = 0.005, 0.25
# With a long queue, the routine delay is this multiple of a cycle's CPU time, up to a maximum.
_DELAY_PER_CPU_SECOND, _MAX_ROUTINE_DELAY_SECONDS = 4, 2
# The tail of the queue gets a decision this often, however often cycles are aborted for its head.
_MAX_ABORT_SECONDS = 3
# A cycle pauses this long for an admission's writes, each of which would otherwise wait several time slices.
_ADMISSION_PAUSE_SECONDS = 0.15


class SchedulerLoop(CyclePacer):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._wake, self._time_slice = clock, Event(), TimeSlice()
        self._due_at, self._has_freed_capacity = inf, False
        self._routine_delay = ROUTINE_DELAY_SECONDS
        # Until then, the current cycle may be aborted or paused. The first cycle is neither.
        self._abortable_until = 0.0

    def schedule_routine(self) -> None:
        self.schedule_within(self._routine_delay)

    def schedule_now(self) -> None:
        """Freed capacity goes to a queue head, which is worth aborting the current cycle for."""
        self._has_freed_capacity = True
        self.schedule_within(0)

    def schedule_within(self, delay_seconds: float) -> None:
        if (due_at := self._clock() + delay_seconds) < self._due_at:
            self._due_at = due_at
            self._wake.set()

    def run(self, driver: SchedulerDriver) -> None:
        is_complete = True
        while True:
            while (timeout := min(self._due_at, driver.next_cycle_at) - self._clock()) > 0:
                self._wake.wait(None if timeout == inf else max(0.001, timeout))
                self._wake.clear()
            self._due_at, self._has_freed_capacity = inf, False
            if is_complete:
                self._abortable_until = self._clock() + _MAX_ABORT_SECONDS
            cpu_started_at, self._time_slice = time.process_time(), TimeSlice()
            if is_complete := driver.run_cycle(self):
                delay = _DELAY_PER_CPU_SECOND * (time.process_time() - cpu_started_at)
                self._routine_delay = min(max(ROUTINE_DELAY_SECONDS, delay), _MAX_ROUTINE_DELAY_SECONDS)
            gevent.sleep(0.001)

    def yield_if_due(self) -> bool:
        return self._time_slice.yield_if_due()

    def can_abort(self) -> bool:
        return self._has_freed_capacity and self._clock() < self._abortable_until

    def wait_for_admissions(self) -> None:
        resume_at = min(self._clock() + _ADMISSION_PAUSE_SECONDS, self._abortable_until)
        while self._clock() < min(resume_at, self._due_at):
            gevent.sleep(TIME_SLICE_SECONDS)
