"""Job traces for nodes of 8 GPUs. A job of more than 8 GPUs is a gang of 8-GPU pods; any other is one pod."""

import csv
import math
import random
from typing import NamedTuple

GPUS_PER_NODE = 8
DEFAULT_NODE_COUNT = 16
REQUIRED_COLUMNS = ("submit", "gpus", "seconds")


class Job(NamedTuple):
    """A row of a trace. The fields have the names of its columns, and times are in seconds."""

    submit: float
    gpus: int
    seconds: float
    tenant: str = ""
    limit: float = math.inf

    @property
    def pod_count(self):
        return -(-self.gpus // GPUS_PER_NODE)

    @property
    def gpus_per_pod(self):
        return min(self.gpus, GPUS_PER_NODE)


class Start(NamedTuple):
    time: float
    # The node index of each pod.
    nodes: list[int]


def read_trace(path):
    """Return the jobs in the CSV file at `path`. Raise ValueError, with the line number, if it is invalid."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
        if missing_columns := [name for name in REQUIRED_COLUMNS if name not in reader.fieldnames]:
            raise ValueError(
                f"{path}: the first line must name comma-separated columns; {missing_columns} are missing"
            )
        jobs = [_parse_job(row, f"{path}, line {reader.line_num}") for row in reader if any(row.values())]
    if not jobs:
        raise ValueError(f"{path} has no jobs")
    return jobs


def _parse_job(row, location):
    def parse_number(column, minimum):
        try:
            value = float(row[column])
            if minimum <= value < math.inf and (column != "gpus" or value.is_integer()):
                return value
        except TypeError, ValueError:
            pass
        raise ValueError(f"{location}: {column} is {row[column]!r}, but must be a number, {minimum} or more")

    # DictReader puts surplus values under the key None.
    if any(row.get(None, ())):
        raise ValueError(f"{location} has more values than there are columns")
    return Job(
        limit=parse_number("limit", 0) if row.get("limit") else math.inf,
        submit=parse_number("submit", 0),
        gpus=int(parse_number("gpus", 1)),
        seconds=parse_number("seconds", 0),
        tenant=(row.get("tenant") or "").strip(),
    )


def generate_trace(job_count=1500, seed=1):
    """Return a synthetic trace that uses about 80% of `DEFAULT_NODE_COUNT` nodes.

    Each of 8 teams has 3 job profiles, each with a GPU count and a median run time.
    """
    rng = random.Random(seed)
    profiles = [
        (f"team-{team}", gpus, rng.lognormvariate(7.5, 1.2))
        for team in range(8)
        for gpus in rng.choices([1, 2, 4, 8, 16, 32], [8, 2, 2, 3, 2, 1], k=3)
    ]
    workloads = [
        (team, gpus, round(median_seconds * rng.lognormvariate(0, 0.5)) + 1)
        for team, gpus, median_seconds in rng.choices(profiles, k=job_count)
    ]
    gpu_seconds = sum(gpus * seconds for _, gpus, seconds in workloads)
    duration_seconds = gpu_seconds / (0.8 * DEFAULT_NODE_COUNT * GPUS_PER_NODE)
    submit_times = sorted(round(rng.uniform(0, duration_seconds)) for _ in workloads)
    return [
        Job(submit=submit, gpus=gpus, seconds=seconds, tenant=team, limit=round(seconds * rng.uniform(1, 5)))
        for submit, (team, gpus, seconds) in zip(submit_times, workloads, strict=True)
    ]
