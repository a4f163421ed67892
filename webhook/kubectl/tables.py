"""Text output of the commands. Colours are ANSI codes, which `click.echo` strips in a pipe."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, groupby
from math import ceil

from click import echo, style, unstyle
from prettytable import PrettyTable
lazy from wcwidth import clip

from webhook.api.gang import Phase
from webhook.api.quantity import format_quantity
from webhook.api.times import parse_timestamp
from webhook.kubectl.errors import sanitize_text
from webhook.kubectl.queue import PHASE_HELD, QueueRow
lazy from webhook.kubectl.explain import Explanation
lazy from webhook.kubectl.nodes import NodeRow

EMPTY_QUEUE_MESSAGE = "No running or pending workloads"
_PHASE_COLORS = {
    Phase.RUNNING: "green",
    Phase.STARTING: "cyan",
    Phase.QUEUED: "yellow",
    Phase.RECOVERING: "red",
    Phase.BACKOFF: "red",
    Phase.INACTIVE: "red",
    Phase.FAILED: "red",
    PHASE_HELD: "magenta",
}
_QUEUE_HEADERS = (
    "NAMESPACE", "POS", "WORKLOAD", "PHASE", "PRIORITY", "READY", "DEVICES", "WAIT", "RUN", "EST-START",
)  # fmt: skip
# Cycled, so that adjacent workloads on a node differ.
_WORKLOAD_COLORS = ("blue", "cyan", "magenta")
_MAX_BAR_WIDTH = 32
_MAX_WORKLOADS_PER_NODE = 4
_EMPTY_CELL = "-"
_CURSOR_HOME, _ERASE_TO_LINE_END, _ERASE_TO_SCREEN_END = "\x1b[H", "\x1b[K", "\x1b[J"


def _format_table(headers: Sequence[str], cells: list[list[str]], last_column: Iterable[str]) -> list[str]:
    """Align `cells`, then append `last_column` (header first), which is slow to measure and not padded."""
    table = PrettyTable(headers, border=False, align="l")
    table.left_padding_width, table.right_padding_width = 0, 2
    table.add_rows(cells)
    aligned_lines = table.get_string().split("\n")
    header, *lines = ((line + cell).rstrip() for line, cell in zip(aligned_lines, last_column, strict=True))
    return [style(header, bold=True), *lines]


def _format_age(seconds: float | None) -> str:
    """Format `seconds` in its two largest units, like kubectl's AGE column."""
    if seconds is None:
        return _EMPTY_CELL
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d{hours}h" if days else f"{hours}h{minutes}m"
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"


def _format_estimated_start(row: QueueRow, now: float) -> str:
    if not row.estimated_start:
        return _EMPTY_CELL
    remaining_seconds = parse_timestamp(row.estimated_start) - now
    return f"in {_format_age(remaining_seconds)}" if remaining_seconds >= 1 else "soon"


def format_queue_table(
    rows: Sequence[QueueRow], now: float, *, show_namespace: bool, color: bool
) -> list[str]:
    first_column = 0 if show_namespace else 1
    styled_phases = {phase: style(phase, fg=name) for phase, name in _PHASE_COLORS.items()} if color else {}
    cells = [
        [
            row.namespace,
            str(row.position or _EMPTY_CELL),
            sanitize_text(row.workload),
            styled_phases.get(row.phase, row.phase),
            str(row.priority),
            f"{row.ready}/{row.size}",
            sanitize_text(row.devices) or _EMPTY_CELL,
            _format_age(row.wait_seconds),
            _format_age(row.run_seconds),
            _format_estimated_start(row, now),
        ][first_column:]
        for row in rows
    ]
    reason_column = ["REASON", *(sanitize_text(row.reason) for row in rows)]
    return _format_table(_QUEUE_HEADERS[first_column:], cells, reason_column)


def draw_queue_screen(rows: Sequence[QueueRow], now: float, *, show_namespace: bool, color: bool) -> None:
    """Redraw the terminal with as many `rows` as fit."""
    width, height = shutil.get_terminal_size()
    # The header, the overflow count and the cursor take one line each.
    visible_rows = rows[: max(1, height - 3)]
    if rows:
        lines = format_queue_table(visible_rows, now, show_namespace=show_namespace, color=color)
    else:
        lines = [f"{EMPTY_QUEUE_MESSAGE}."]
    if overflow_count := len(rows) - len(visible_rows):
        lines.append(f"... and {overflow_count} more")
    lines = [clip(line if color else unstyle(line), 0, width - 1) for line in lines]
    # Overwrite in place, because clearing the screen first would flicker.
    screen = "".join(f"{line}{_ERASE_TO_LINE_END}\n" for line in lines)
    echo(_CURSOR_HOME + screen + _ERASE_TO_SCREEN_END, nl=False)


def format_explanation(explanation: Explanation, now: float, *, color: bool) -> Iterator[str]:
    row = explanation.entry
    title = f"{sanitize_text(row.workload)} in {row.namespace} is {row.phase}"
    yield style(title + (f", at position {row.position}" if row.position else ""), bold=True)
    start = f"{_format_estimated_start(row, now)}, at {row.estimated_start} (an estimate)"
    fields = {
        "Reason": row.reason_code,
        "Message": row.reason,
        "Requests": ", ".join(f"{amount} {resource}" for resource, amount in row.requests.items()),
        "Pods": f"{row.ready} of {row.size} ready",
        "Priority": str(row.priority),
        "Wait time": "" if row.wait_seconds is None else _format_age(row.wait_seconds),
        "Run time": "" if row.run_seconds is None else _format_age(row.run_seconds),
        "Start": start if row.estimated_start else "",
        "Reserved": ", ".join(row.reserved_nodes),
        "Gang": row.gang,
    }
    yield from (f"  {label + ':':11}{sanitize_text(value)}" for label, value in fields.items() if value)
    sections = {"Ahead in the queue": explanation.ahead, "Running on the same resources": explanation.running}
    for heading, rows in sections.items():
        if rows:
            yield f"\n{heading}:"
            yield from (
                f"  {line}" for line in format_queue_table(rows, now, show_namespace=True, color=color)
            )
    if count := explanation.others_ahead:
        quantity = f"{count} more" if explanation.ahead else str(count)
        yield f"\n{quantity} ahead in the queue, across all namespaces and resources."
    if explanation.advice:
        yield "\nSuggested actions:"
        yield from (f"  {sanitize_text(line)}" for line in explanation.advice)


def format_node_report(rows: Sequence[NodeRow]) -> Iterator[str]:
    """Yield a summary and a table for each resource in `rows`, then the legend."""
    for resource, group in groupby(rows, lambda row: row.resource):
        resource_rows = list(group)
        yield style(f"{resource}: {_format_summary(resource_rows)}", bold=True)
        yield from _format_node_table(resource_rows)
        yield ""
    yield (
        f"{style('#', fg='blue')} used  {style('r', fg='yellow')} reserved  {style('.', fg='green')} free"
        + (f"  {style('x', fg='red')} unavailable" if any(row.unavailable for row in rows) else "")
    )


def _format_summary(rows: Sequence[NodeRow]) -> str:
    total, used, reserved, free, max_free = (
        format_quantity(rows[0].resource, amount)
        for amount in (
            sum(row.allocatable for row in rows),
            sum(row.used for row in rows),
            sum(row.reserved for row in rows),
            sum(row.free for row in rows),
            max(row.free for row in rows),
        )
    )
    idle_node_count = sum(row.free == row.allocatable > 0 for row in rows)
    fragmentation = f"at most {max_free} on one node, {idle_node_count} of {len(rows)} nodes fully free"
    return f"{used} of {total} used, {reserved} reserved, {free} free ({fragmentation})"


def _format_node_table(rows: Sequence[NodeRow]) -> list[str]:
    cells, used_by_column = [], ["USED BY"]
    has_domains = any(row.domain for row in rows)
    amount_per_char = ceil(max(row.allocatable for row in rows) / _MAX_BAR_WIDTH) or 1
    for domain, group in groupby(rows, lambda row: row.domain):
        domain_rows = list(group)
        if has_domains:
            domain_name = " / ".join(domain.values()) or "(no domain)"
            cells.append([style(domain_name, bold=True), "", _format_free(domain_rows)])
            used_by_column.append("")
        for row in domain_rows:
            cells.append(
                ["  " * has_domains + row.node, _format_bar(row, amount_per_char), _format_free([row])]
            )
            used_by_column.append(_format_used_by(row))
    return _format_table(("NODE", "USE", "FREE"), cells, used_by_column)


def _format_free(rows: Sequence[NodeRow]) -> str:
    amounts = sum(row.free for row in rows), sum(row.allocatable for row in rows)
    return "/".join(format_quantity(rows[0].resource, amount) for amount in amounts)


def _format_bar(row: NodeRow, amount_per_char: int) -> str:
    segments = [
        *(("#", color, allocation.amount) for allocation, color in zip(row.used_by, cycle(_WORKLOAD_COLORS))),
        ("r", "yellow", row.reserved),
        (".", "green", row.free),
        # Capped below, so it fills the remainder.
        ("x", "red", row.allocatable),
    ]
    bar, total, width = "", 0, 0
    for symbol, color, amount in segments:
        total = min(total + amount, row.allocatable)
        if char_count := ceil(total / amount_per_char) - width:
            bar += style(symbol * char_count, fg=color)
            width += char_count
    return bar


def _format_used_by(row: NodeRow) -> str:
    workloads = []
    for allocation, color in zip(row.used_by[:_MAX_WORKLOADS_PER_NODE], cycle(_WORKLOAD_COLORS)):
        quantity = format_quantity(row.resource, allocation.amount)
        text = sanitize_text(f"{allocation.namespace}/{allocation.workload} ({quantity})")
        workloads.append(style(text, fg=color))
    if overflow_count := len(row.used_by) - len(workloads):
        workloads.append(f"{overflow_count} more")
    owners = ", ".join(f"{allocation.namespace}/{allocation.workload}" for allocation in row.reserved_for)
    reservation = owners and style(f"reserved for {sanitize_text(owners)}", fg="yellow")
    return "; ".join(filter(None, (", ".join(workloads), reservation, row.unavailable)))
