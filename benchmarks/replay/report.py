"""Summarizes the waits under each policy, as a table and as an SVG plot."""

import bisect
import collections
import itertools
import statistics
from typing import NamedTuple
from xml.sax.saxutils import escape

BAR_COLORS = ("#9aa5b1", "#616e7c", "#1f6feb")


class WaitSummary(NamedTuple):
    """Times from submission to start, in hours."""

    mean_per_gpu: float
    mean_per_job: float
    max_gang: float


def summarize_waits(jobs, starts):
    hours = [(start.time - job.submit) / 3600 for job, start in zip(jobs, starts, strict=True)]
    return WaitSummary(
        mean_per_gpu=statistics.fmean(hours, [job.gpus for job in jobs]),
        mean_per_job=statistics.fmean(hours),
        max_gang=max((wait for job, wait in zip(jobs, hours, strict=True) if job.pod_count > 1), default=0),
    )


def compute_compact_fraction(jobs, starts, racks):
    """Return the fraction of gangs that span no more racks than they would on an empty cluster.

    `racks` has the rack of each node index.
    """
    cumulative_sizes = list(itertools.accumulate(sorted(collections.Counter(racks).values(), reverse=True)))
    gang_nodes = [start.nodes for job, start in zip(jobs, starts, strict=True) if job.pod_count > 1]
    compact_count = sum(
        len({racks[node] for node in nodes}) == bisect.bisect_left(cumulative_sizes, len(nodes)) + 1
        for nodes in gang_nodes
    )
    return compact_count / len(gang_nodes) if gang_nodes else 1


def format_table(summaries):
    """Return a row for each of `summaries`, which maps a policy's name to its `WaitSummary`."""
    header = f"{'Hours of wait':<16}{'mean per GPU':>14}{'mean per job':>14}{'longest gang':>14}"
    rows = (
        f"{name:<16}{summary.mean_per_gpu:>14.3f}{summary.mean_per_job:>14.3f}{summary.max_gang:>14.1f}"
        for name, summary in summaries.items()
    )
    return "\n".join([header, *rows])


def render_plot(title, summaries):
    """Return an SVG with a panel for each field of `WaitSummary`, and in it a bar for each policy."""
    headings = ("Mean wait per GPU", "Mean wait per job", "Longest gang wait")
    elements = ['<rect width="860" height="150" fill="white"/>']
    elements.append(f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>')
    for row, name in enumerate(summaries):
        elements.append(f'<text x="10" y="{80 + 26 * row}">{escape(name)}</text>')
    for panel, heading in enumerate(headings):
        values = [summary[panel] for summary in summaries.values()]
        left, max_hours = 125 + 245 * panel, max(values) or 1
        elements.append(f'<text x="{left}" y="52">{heading}, hours</text>')
        for row, hours in enumerate(values):
            width, top = 170 * hours / max_hours, 66 + 26 * row
            elements.append(
                f'<rect x="{left}" y="{top}" width="{width:.1f}" height="18" fill="{BAR_COLORS[row]}"/>'
            )
            elements.append(f'<text x="{left + width + 6:.1f}" y="{top + 14}">{hours:.2f}</text>')
    style = 'font-family="sans-serif" font-size="14"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 150" {style}>', *elements, "</svg>\n"]
    )
