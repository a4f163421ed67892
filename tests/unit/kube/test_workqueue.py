"""The work queue, on a fake clock."""

import gevent
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reviews import build_hypothesis_settings
from webhook.api.meta import Key
from webhook.kube.workqueue import WorkQueue

A, B, C = (Key("team", name) for name in "abc")


class FakeClockQueue(WorkQueue):
    def __init__(self):
        self.now = 0
        super().__init__(lambda: self.now)

    def drain_keys(self, elapsed_seconds=0):
        """Advance the clock by `elapsed_seconds`, then process and return all ready keys."""
        self.now += elapsed_seconds
        keys = list(iter(self.get_nowait, None))
        for key in keys:
            self.done(key)
        return keys


@pytest.fixture
def queue():
    return FakeClockQueue()


def test_keys_are_deduplicated_and_urgent_ones_are_first(queue):
    for key in (A, B, A, C):
        queue.add(key, urgent=key == C)
    assert len(queue) == 3
    assert queue.drain_keys() == [C, A, B]


def test_key_added_while_processing_is_requeued_on_done(queue):
    queue.add(A)
    queue.get_nowait()
    queue.add(A, urgent=True)
    queue.add(A)
    assert queue.get_nowait() is None
    queue.add(B)
    queue.done(A)
    assert queue.drain_keys() == [A, B]


def test_earliest_delay_applies_and_fires_once(queue):
    queue.add_after(B, 7)
    for delay in (*range(500, 4, -1), 9):
        queue.add_after(A, delay)
    assert [queue.drain_keys(step) for step in (4, 1, 2, 1000)] == [[], [A], [B], []]


def test_backoff_doubles_up_to_maximum_until_forget(queue):
    def is_retried_after(delay):
        queue.add_rate_limited(A)
        return [queue.drain_keys(delay * 0.99), queue.drain_keys(delay * 0.02)] == [[], [A]]

    for failures in range(40):
        assert is_retried_after(min(0.02 * 2**failures, 30))
    queue.forget(A)
    assert is_retried_after(0.02)


def test_retry_waits_for_min_delay(queue):
    queue.add_rate_limited(A, min_delay_seconds=60)
    assert [queue.drain_keys(59), queue.drain_keys(1)] == [[], [A]]


def test_retries_are_rate_limited_across_keys(queue):
    for number in range(400):
        queue.add_rate_limited(Key("team", str(number)))
    assert [len(queue.drain_keys(step)) for step in (1.01, 1, 10)] == [250, 50, 100]


@pytest.mark.parametrize("add", [WorkQueue.add, lambda queue, key: queue.add_after(key, 0)])
def test_blocked_get_wakes_for_new_key(queue, add):
    queue.add_after(B, 1000)
    worker = gevent.spawn(queue.get)
    gevent.idle()
    add(queue, A)
    assert worker.get(timeout=10) == A


@build_hypothesis_settings(100)
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "add_rate_limited", "get", "done"]), st.sampled_from([A, B])),
        min_size=9,
    )
)
def test_no_key_is_lost_or_processed_concurrently(steps):
    queue, processing, pending = FakeClockQueue(), set(), set()
    for step, key in steps:
        queue.now += 0.015
        if step in ("add", "add_rate_limited"):
            getattr(queue, step)(key)
            pending.add(key)
        elif step == "get" and (dequeued := queue.get_nowait()):
            assert dequeued not in processing
            processing.add(dequeued)
            pending.discard(dequeued)
        elif step == "done" and key in processing:
            processing.remove(key)
            queue.done(key)
    for key in processing:
        queue.done(key)
    assert pending <= set(queue.drain_keys(60))
