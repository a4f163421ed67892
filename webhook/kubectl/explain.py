"""The content of `kubectl muster explain`: a Gang's status, its competitors, and suggested actions."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from webhook.api import names
from webhook.api.gang import FINISHED_PHASES, Gang, Phase, Reason
from webhook.api.requirements import is_device
from webhook.kubectl.queue import (
    RELEASED_PHASES,
    QueueRow,
    build_queue_row,
    format_workload,
    get_sort_key,
    is_on_hold,
)

# For each of `ahead` and `running`. The `queue` command lists the rest.
_MAX_COMPETITORS = 5


class Explanation(Struct, kw_only=True, rename="camel"):
    """The field names are the public JSON keys."""

    entry: QueueRow
    # Visible Gangs that request the same devices: `ahead` from the queue head, `running` from the oldest.
    ahead: list[QueueRow]
    running: list[QueueRow]
    # The number of earlier entries that are not in `ahead`, across all resources and namespaces.
    others_ahead: int
    advice: list[str]


def explain_gang(gang: Gang, visible_gangs: Sequence[Gang], now: float) -> Explanation:
    position = gang.status.position
    competitors = _list_competitors(gang, visible_gangs) if position else []
    ahead = [other for other in competitors if 0 < other.status.position < position][:_MAX_COMPETITORS]
    running = [
        other for other in competitors if other.status.phase in RELEASED_PHASES and other.status.scheduled
    ]
    return Explanation(
        entry=build_queue_row(gang, now),
        ahead=[build_queue_row(other, now) for other in ahead],
        running=[build_queue_row(other, now) for other in running[:_MAX_COMPETITORS]],
        others_ahead=max(0, position - 1 - len(ahead)),
        advice=list(_iter_advice(gang)),
    )


def _list_competitors(gang: Gang, gangs: Sequence[Gang]) -> list[Gang]:
    """Return the other `gangs` that share a device resource with `gang`, or like it request none."""
    requested = _get_device_resources(gang)

    def is_competitor(other: Gang) -> bool:
        resources = _get_device_resources(other)
        return bool(requested & resources) if requested else not resources

    return sorted(
        (other for other in gangs if other.key != gang.key and is_competitor(other)), key=get_sort_key
    )


def _get_device_resources(gang: Gang) -> set[str]:
    return set(filter(is_device, gang.status.requests))


def _iter_advice(gang: Gang) -> Iterator[str]:
    status, namespace = gang.status, gang.namespace
    target = f"{format_workload(gang)} -n {namespace}"
    has_exceeded_limit = status.reason == Reason.TIME_LIMIT_EXCEEDED
    if is_on_hold(gang):
        yield f"Restore its queue position: kubectl muster resume {target}"
    elif status.phase == Phase.INACTIVE:
        if has_exceeded_limit:
            yield f"It will stop at the same limit again, unless you set a longer {names.TIME_LIMIT}."
        yield f"Restart it, at the back of the queue: kubectl muster resume {target}"
    elif status.reason == Reason.DEPENDENCY_NOT_READY:
        yield "Create or repair the object that the message names. It then regains its queue position."
    elif status.phase == Phase.SUSPENDED:
        yield (
            "Unsuspend the workload to queue it." if gang.spec.size else "Scale the workload up to queue it."
        )
    elif status.phase == Phase.GATHERING:
        yield "It is queued once its pods exist. Submit the missing pods, or fix what blocks their creation."
        yield f"Check for rejected pods: kubectl events -n {namespace} --types=Warning"
    elif status.phase == Phase.PROVISIONING:
        yield f"Check the autoscaler's status: kubectl describe provisioningrequests -n {namespace}"
    elif status.phase == Phase.BACKOFF:
        position = "at the back of the queue" if has_exceeded_limit else "at its previous queue position"
        yield f"It is requeued automatically, {position}."
    elif status.phase == Phase.FAILED and has_exceeded_limit:
        yield f"Resubmit it with a longer {names.TIME_LIMIT}."
    elif status.position and status.phase not in FINISHED_PHASES:
        yield _get_queued_advice(gang)
        yield f"Put it on hold: kubectl muster hold {target}"
    elif status.phase in (Phase.STARTING, Phase.RECOVERING, Phase.FAILED):
        yield f"Inspect its pods: kubectl describe pods -n {namespace} -l {names.GROUP}={gang.name}"


def _get_queued_advice(gang: Gang) -> str:
    if gang.status.reason == Reason.NO_MATCHING_NODE:
        return "Waiting will not help. Resubmit it with a selector and tolerations that match a node."
    if gang.status.reason in (Reason.TOO_LARGE, Reason.LONG_RUNNING_PODS):
        return "It cannot start until nodes are added or freed. Resubmit it with fewer or smaller pods."
    if gang.status.reserved_nodes:
        return "It has reserved nodes, and starts when the pods on them finish."
    return f"A shorter {names.TIME_LIMIT} makes it more likely to be backfilled onto reserved capacity."
