"""The rows of `kubectl muster queue`, derived from Gangs alone."""

from collections.abc import Iterable
from enum import IntEnum, auto
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from webhook.api.gang import EVICTED_PHASES, FINISHED_PHASES, RUNNING_PHASES, WAITING_PHASES, Gang, Phase
from webhook.api.meta import Key
from webhook.api.queue_status import get_wait_start
from webhook.api.times import parse_timestamp

# Values of the PHASE column that no Gang stores. A Gang on hold has the phase Queued.
PHASE_NEW, PHASE_HELD, PHASE_DELETED = "New", "Held", "Deleted"
RELEASED_PHASES = (Phase.STARTING, *RUNNING_PHASES)


class QueueRow(Struct, kw_only=True, rename="camel", gc=False):
    """One Gang. The field names are the public JSON keys."""

    namespace: str
    gang: str
    # KIND/NAME, as the other commands accept it.
    workload: str
    phase: str
    position: int | None
    priority: int
    size: int
    ready: int
    devices: str
    requests: dict[str, str]
    submitted_at: str
    wait_seconds: int | None
    run_seconds: int | None
    estimated_start: str | None
    reserved_nodes: tuple[str, ...]
    # The Gang's `status.message`.
    reason: str
    # The Gang's `status.reason`.
    reason_code: str


class _Section(IntEnum):
    RELEASED = auto()
    QUEUED = auto()
    NOT_QUEUED = auto()
    TERMINATED = auto()


def build_queue_rows(gangs: Iterable[Gang], now: float, *, show_all: bool = False) -> list[QueueRow]:
    """Return rows for `gangs` in display order. Terminated Gangs are omitted unless `show_all` is set."""
    listed_gangs = (gang for gang in gangs if show_all or not is_terminated(gang))
    return [build_queue_row(gang, now) for gang in sorted(listed_gangs, key=get_sort_key)]


def is_terminated(gang: Gang) -> bool:
    """Return whether `gang` has finished or is scaled to zero, as a Deployment's old ReplicaSets are."""
    status = gang.status
    return status.phase in FINISHED_PHASES or (status.phase == Phase.SUSPENDED and not gang.spec.size)


def is_on_hold(gang: Gang) -> bool:
    return gang.status.phase == Phase.QUEUED and gang.status.on_hold


def get_sort_key(gang: Gang) -> tuple[_Section, float, str, str]:
    """Order Gangs by section, queue position, creation time and name."""
    status = gang.status
    if status.position:
        section = _Section.QUEUED
    elif status.phase in RELEASED_PHASES:
        section = _Section.RELEASED
    else:
        section = _Section.TERMINATED if is_terminated(gang) else _Section.NOT_QUEUED
    return section, status.position or inf, gang.spec.created_at, gang.name


def format_workload(gang: Gang) -> str:
    """Return KIND/NAME of the workload of `gang`, or gang/NAME if it has none or several."""
    owners = gang.status.workloads
    return f"{owners[0].kind.lower()}/{owners[0].name}" if len(owners) == 1 else f"gang/{gang.name}"


def build_queue_row(gang: Gang, now: float) -> QueueRow:
    status = gang.status
    wait_seconds = run_seconds = None
    if started_at := parse_timestamp(status.started_at):
        ended_at = parse_timestamp(status.finished_at) if status.phase in FINISHED_PHASES else now
        wait_seconds = _compute_duration(get_wait_start(gang), started_at)
        run_seconds = _compute_duration(started_at, ended_at) if ended_at else None
    elif status.phase in EVICTED_PHASES:
        wait_seconds = _compute_duration(parse_timestamp(status.evicted_at), now)
    elif status.phase in ("", *WAITING_PHASES, Phase.STARTING):
        wait_seconds = _compute_duration(get_wait_start(gang), now)
    return QueueRow(
        namespace=gang.namespace,
        gang=gang.name,
        workload=format_workload(gang),
        phase=PHASE_HELD if is_on_hold(gang) else status.phase or PHASE_NEW,
        position=status.position or None,
        priority=status.priority or 0,
        size=gang.spec.size,
        ready=status.ready or 0,
        devices=status.devices,
        requests=status.requests,
        submitted_at=gang.spec.created_at,
        wait_seconds=wait_seconds,
        run_seconds=run_seconds,
        estimated_start=status.estimated_start or None,
        reserved_nodes=status.reserved_nodes,
        reason=status.message,
        reason_code=status.reason,
    )


def _compute_duration(start: float, end: float) -> int:
    # The local clock may be behind the cluster's.
    return max(0, int(end - start))


class ChangeTracker:
    """Finds the rows that changed between updates of `queue --watch`, ignoring wait and run times."""

    def __init__(self, *, show_all: bool) -> None:
        self._show_all = show_all
        self._last_rows: dict[Key, QueueRow] = {}

    def collect_changes(self, gangs: Iterable[Gang], now: float) -> list[QueueRow]:
        """Return the rows changed since the last call, with a final row for each ended or deleted Gang."""
        previous_rows, self._last_rows, changed_rows = self._last_rows, {}, []
        for gang in sorted(gangs, key=get_sort_key):
            previous_row = previous_rows.pop(gang.key, None)
            is_listed = self._show_all or not is_terminated(gang)
            if not (previous_row or is_listed):
                continue
            row = build_queue_row(gang, now)
            comparable_row = replace(row, wait_seconds=None, run_seconds=None)
            if comparable_row != previous_row:
                changed_rows.append(row)
            if is_listed:
                self._last_rows[gang.key] = comparable_row
        return changed_rows + [_build_deleted_row(row) for row in previous_rows.values()]


def _build_deleted_row(row: QueueRow) -> QueueRow:
    return replace(
        row,
        phase=PHASE_DELETED,
        position=None,
        estimated_start=None,
        reserved_nodes=(),
        reason="",
        reason_code="",
    )
