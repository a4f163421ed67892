"""A scenario with more Jobs than fit at once, each of which completes only if all its pods run together."""

import time
from typing import NamedTuple

from sandbox import manifests
from sandbox.timeline import PodTimeline

JOB_COUNT, PODS_PER_JOB, NODE_COUNT, GPUS_PER_NODE = 12, 6, 2, 4
JOB_NAMES = [f"train-{number:02}" for number in range(1, JOB_COUNT + 1)]
# An admitted Job runs for under 1 s, and the Job controller reports its completion within another 1 s.
DEADLOCK_TIMEOUT_SECONDS = 5


class ScenarioResult(NamedTuple):
    finished: int
    seconds: float
    order: list[str]  # Job names, by the time of their first bound pod


def add_nodes(kubelet):
    kubelet.add_nodes(NODE_COUNT, "gpu", gpus=GPUS_PER_NODE)


def build_contending_job(name, run_seconds=0.5):
    settings = {"min-members": "all"}
    return manifests.build_job(
        name, PODS_PER_JOB, gpus=1, settings=settings, run_seconds=run_seconds, wait_for=PODS_PER_JOB
    )


def find_terminal_condition(job):
    """Return the true Complete or Failed condition of the stored `job`, or None."""
    conditions = job.get("status", {}).get("conditions", [])
    return next(
        (
            condition
            for condition in conditions
            if condition["type"] in ("Complete", "Failed") and condition["status"] == "True"
        ),
        None,
    )


def run_scenario(api, on_progress=None):
    """Submit the Jobs in the namespace of `api`, and wait until all complete or progress stops.

    On each change, call `on_progress(elapsed_seconds, bound pod count by Job name, completed Job names)`.
    """
    with PodTimeline(api) as timeline:
        start_time = last_change_time = time.monotonic()
        for name in JOB_NAMES:
            api.create(build_contending_job(name))
        previous_state, completed_names = None, []
        while (
            len(completed_names) < JOB_COUNT
            and time.monotonic() - last_change_time < DEADLOCK_TIMEOUT_SECONDS
        ):
            time.sleep(0.1)
            completed_names = [
                job["metadata"]["name"]
                for job in api.list("Job")
                if (find_terminal_condition(job) or {}).get("type") == "Complete"
            ]
            state = {name: len(timeline.bound_at[name]) for name in JOB_NAMES}, completed_names
            if state != previous_state:
                previous_state, last_change_time = state, time.monotonic()
                if on_progress:
                    on_progress(last_change_time - start_time, *state)
    first_bind_times = {
        name: min(timeline.bound_at[name].values()) for name in JOB_NAMES if timeline.bound_at[name]
    }
    return ScenarioResult(
        len(completed_names),
        last_change_time - start_time,
        sorted(first_bind_times, key=first_bind_times.get),
    )
