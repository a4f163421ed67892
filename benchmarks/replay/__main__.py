"""Replay a job trace on a virtual clock, through muster's scheduler and models of two FIFO policies."""

import argparse
import csv
import json
import random
from pathlib import Path

from benchmarks.replay.report import compute_compact_fraction, format_table, render_plot, summarize_waits
from benchmarks.replay.simulation import FifoPolicy, MusterPolicy, simulate_trace
from benchmarks.replay.trace import DEFAULT_NODE_COUNT, GPUS_PER_NODE, generate_trace, read_trace
from webhook.api.policy import parse_policy

DEFAULT_NODES_PER_RACK = 8


def main():
    parser = argparse.ArgumentParser(prog="make replay", description=__doc__)
    parser.add_argument(
        "trace", nargs="?", type=Path, help="CSV with submit, gpus, seconds and optionally tenant and limit"
    )
    parser.add_argument(
        "--nodes", type=int, default=DEFAULT_NODE_COUNT, help=f"number of nodes, of {GPUS_PER_NODE} GPUs each"
    )
    parser.add_argument("--limits", action="store_true", help="give the scheduler each job's time limit")
    parser.add_argument(
        "--racks",
        type=int,
        nargs="?",
        const=0,
        metavar="N",
        help=f"split the nodes into N equal racks; by default, racks of {DEFAULT_NODES_PER_RACK}",
    )
    parser.add_argument("--order", choices=["arrival", "fair"], default="arrival")
    parser.add_argument("--starts", type=Path, metavar="FILE", help="write each job's start and nodes as CSV")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the waits as SVG")
    options = parser.parse_args()
    try:
        run_replay(options)
    except (OSError, ValueError, csv.Error) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


def run_replay(options):
    jobs = read_trace(options.trace) if options.trace else generate_trace()
    if (max_pod_count := max(job.pod_count for job in jobs)) > options.nodes:
        raise ValueError(f"the largest job needs {max_pod_count} nodes, but --nodes is {options.nodes}")
    policy = parse_policy(json.dumps({"order": options.order}))
    simulated_policies = {
        "Pass (model)": FifoPolicy(options.nodes, is_strict=False),
        "Strict (model)": FifoPolicy(options.nodes, is_strict=True),
        "muster": MusterPolicy(options.nodes, policy, limits=options.limits),
    }
    starts = {name: simulate_trace(jobs, simulated) for name, simulated in simulated_policies.items()}
    summaries = {name: summarize_waits(jobs, policy_starts) for name, policy_starts in starts.items()}
    trace_name = options.trace.stem if options.trace else "A seeded trace"
    limits_text = "with time limits" if options.limits else "without time limits"
    title = f"{trace_name}: {len(jobs):,} jobs on {options.nodes} nodes, {limits_text}"
    print(title, format_table(summaries), sep="\n")
    *model_hours, muster_hours = (summary.mean_per_gpu for summary in summaries.values())
    if muster_hours:
        print(f"The better model's wait per GPU is {min(model_hours) / muster_hours:.2f} times muster's.")
    if options.racks is not None:
        starts["muster"] = replay_with_racks(jobs, options, policy, baseline_hours=muster_hours)
    if options.starts:
        write_starts(options.starts, starts["muster"])
    if options.plot:
        options.plot.write_text(render_plot(title, summaries))


def replay_with_racks(jobs, options, policy, *, baseline_hours):
    """Print the effect of racks and return the starts. `baseline_hours` is the wait per GPU without racks."""
    node_count, rack_count = options.nodes, options.racks
    if not 0 <= rack_count <= node_count:
        raise ValueError(f"--racks is {rack_count}, but must be from 1 to the number of nodes")
    racks = [
        node * rack_count // node_count if rack_count else node // DEFAULT_NODES_PER_RACK
        for node in range(node_count)
    ]
    starts = simulate_trace(jobs, MusterPolicy(node_count, policy, limits=options.limits, racks=racks))
    spread_starts = simulate_trace(jobs, FifoPolicy(node_count, is_strict=False, spread_rng=random.Random(0)))
    print(
        f"Gangs in the fewest of {racks[-1] + 1} racks: "
        f"{compute_compact_fraction(jobs, starts, racks):.0%} with muster, "
        f"{compute_compact_fraction(jobs, spread_starts, racks):.0%} spread (model)."
    )
    hours = summarize_waits(jobs, starts).mean_per_gpu
    change = hours / baseline_hours - 1 if baseline_hours else 0
    print(f"With racks, muster's mean wait per GPU is {hours:.3f} hours, a change of {change:+.1%}.")
    return starts


def write_starts(path, starts):
    rows = ((f"{start.time:.15g}", " ".join(map(str, start.nodes))) for start in starts)
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("start", "nodes"), *rows])


main()
