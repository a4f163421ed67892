"""Runs a batch of API requests concurrently."""

from collections.abc import Callable, Iterable

import gevent

_MAX_CONCURRENCY = 8

type Task = Callable[[], object]


def run_parallel(tasks: Iterable[Task]) -> None:
    """Run all `tasks`, even if some fail, and then raise the first error."""
    tasks, errors = list(tasks), list[Exception]()
    remaining = iter(tasks)

    def run_remaining() -> None:
        for task in remaining:
            try:
                task()
            except Exception as error:
                errors.append(error)

    workers = [gevent.spawn(run_remaining) for _ in range(min(len(tasks), _MAX_CONCURRENCY) - 1)]
    try:
        run_remaining()
        gevent.joinall(workers)
    finally:
        gevent.killall(workers)
    if errors:
        raise errors[0]
