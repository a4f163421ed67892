"""Derived queue values that `kubectl muster`, the metrics and the attempt history all report."""

from collections.abc import Iterable

from webhook.api.gang import Gang
from webhook.api.times import parse_timestamp


def get_wait_start(gang: Gang) -> float:
    """Return when the current attempt of `gang` began to wait: its submission, or else its latest requeue."""
    requeued_at = gang.status.gathering_at if gang.status.attempt else ""
    return parse_timestamp(requeued_at or gang.spec.created_at)


def compute_reserved_idle(requested: int, free_amounts: Iterable[int]) -> list[int]:
    """Return how much of one resource a reservation keeps idle on each of its nodes.

    `free_amounts` has each node's free capacity, net of earlier reservations. Nodes are filled in that order
    until the total reaches `requested`.
    """
    idle_amounts, remaining = [], requested
    for free_amount in free_amounts:
        idle_amounts.append(max(0, min(free_amount, remaining)))
        remaining -= idle_amounts[-1]
    return idle_amounts
