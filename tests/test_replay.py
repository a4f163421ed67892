"""`make replay`, and the scheduler's behaviour over long simulated periods."""

import csv
import subprocess
import sys

import pytest

from benchmarks.replay.report import compute_compact_fraction, summarize_waits
from benchmarks.replay.simulation import FifoPolicy, MusterPolicy, simulate_trace
from benchmarks.replay.trace import DEFAULT_NODE_COUNT, GPUS_PER_NODE, Job, generate_trace, read_trace
from sandbox.binaries import ROOT
from webhook.api.policy import parse_policy

HOUR_SECONDS = 3600


def run_replay(*arguments):
    command = [sys.executable, "-m", "benchmarks.replay", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def simulate_muster(jobs, node_count=DEFAULT_NODE_COUNT, **options):
    return simulate_trace(jobs, MusterPolicy(node_count, parse_policy(), **options))


@pytest.mark.parametrize("flags", [[], ["--limits"], ["--order", "fair"]], ids=str)
def test_replay_is_deterministic_and_never_overcommits(tmp_path, flags):
    first_path, second_path, plot_path = (
        tmp_path / "first.csv",
        tmp_path / "second.csv",
        tmp_path / "plot.svg",
    )
    first = run_replay(*flags, "--starts", first_path, "--plot", plot_path)
    second = run_replay(*flags, "--starts", second_path, "--plot", plot_path)
    assert first.stdout == second.stdout
    assert first_path.read_text() == second_path.read_text()
    assert "muster" in plot_path.read_text()
    events = []
    for job, row in zip(generate_trace(), csv.DictReader(first_path.read_text().splitlines()), strict=True):
        started_at, nodes = float(row["start"]), row["nodes"].split()
        assert started_at >= job.submit
        assert len(nodes) == job.pod_count
        for node in map(int, nodes):
            events += [
                (started_at, job.gpus_per_pod, node),
                (started_at + job.seconds, -job.gpus_per_pod, node),
            ]
    allocated_gpus = [0] * DEFAULT_NODE_COUNT
    for _, gpu_delta, node in sorted(events):
        allocated_gpus[node] += gpu_delta
        assert allocated_gpus[node] <= GPUS_PER_NODE


@pytest.mark.parametrize("is_strict", [False, True])
def test_wait_per_gpu_is_below_fifo_on_the_seeded_trace(is_strict):
    jobs = generate_trace()
    fifo_waits = summarize_waits(
        jobs, simulate_trace(jobs, FifoPolicy(DEFAULT_NODE_COUNT, is_strict=is_strict))
    )
    assert summarize_waits(jobs, simulate_muster(jobs)).mean_per_gpu < fifo_waits.mean_per_gpu


@pytest.mark.parametrize("limits", [False, True])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_racks_change_placement_but_not_start_times(seed, limits):
    jobs = generate_trace(800, seed)
    racks = [node // 4 for node in range(DEFAULT_NODE_COUNT)]
    without_racks = simulate_muster(jobs, limits=limits)
    with_racks = simulate_muster(jobs, limits=limits, racks=racks)
    assert [start.time for start in with_racks] == [start.time for start in without_racks]
    assert compute_compact_fraction(jobs, with_racks, racks) > compute_compact_fraction(
        jobs, without_racks, racks
    )


@pytest.mark.parametrize("run_times", [[60], [60, 60, 60, 1200], [30] * 9 + [2 * HOUR_SECONDS]], ids=str)
@pytest.mark.parametrize("limits", [False, True])
def test_backfill_delays_a_gang_for_a_bounded_time(run_times, limits):
    interval_seconds, max_seconds = sum(run_times) / len(run_times) / 20, max(run_times)
    small_jobs = [
        Job(
            submit=interval_seconds * index,
            gpus=1,
            seconds=run_times[index % len(run_times)],
            tenant="small",
            limit=2 * max_seconds,
        )
        for index in range(int(12 * max_seconds / interval_seconds))
    ]
    gang = Job(submit=2 * max_seconds + 0.5, gpus=16, seconds=60, tenant="large")
    gang_start, *_ = simulate_muster([gang, *small_jobs], 3, limits=limits)
    assert gang_start.time - gang.submit <= 4 * max_seconds


def test_unbounded_job_does_not_keep_reserved_nodes_idle():
    jobs = [
        Job(submit=0, gpus=1, seconds=10**9, tenant="unbounded"),
        Job(submit=1, gpus=16, seconds=60, tenant="large"),
        Job(submit=2, gpus=8, seconds=60, tenant="small"),
    ]
    *_, small_start = simulate_muster(jobs, 2)
    assert small_start.time < 5 * HOUR_SECONDS


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "['submit', 'gpus', 'seconds'] are missing"),
        ("submit;gpus;seconds\n0;1;5\n", "comma-separated"),
        ("submit,gpus,seconds\n", "has no jobs"),
        ("submit,gpus,seconds\n0,1,5\n0,1.5,5\n", "line 3: gpus is '1.5'"),
        ("submit,gpus,seconds\n0,1,1,000\n", "line 2 has more values"),
        ("submit,gpus,seconds\n0,800,5\n", "needs 100 nodes"),
    ],
)
def test_invalid_trace_is_rejected_with_the_cause(tmp_path, text, expected_message):
    (tmp_path / "trace.csv").write_text(text)
    process = run_replay(tmp_path / "trace.csv")
    assert process.returncode == 2
    assert expected_message in process.stderr


def test_trace_exported_by_a_spreadsheet_is_parsed(tmp_path):
    (tmp_path / "trace.csv").write_bytes(b'\xef\xbb\xbfSubmit, GPUs, Seconds\r\n"0",2.0, 5\r\n,,\r\n')
    assert read_trace(tmp_path / "trace.csv") == [Job(submit=0, gpus=2, seconds=5)]
