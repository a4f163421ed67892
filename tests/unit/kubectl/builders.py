"""Gangs for the tests of `kubectl muster`."""

from sandbox.manifests import GPU
from webhook.api.gang import Gang, GangSpec, GangStatus
from webhook.api.meta import ObjectReference
from webhook.api.times import format_timestamp

NOW = 1_800_000_000


def build_gang(job_name, phase="Queued", *, size=2, gpus=8, age_seconds=60, **status):
    """Return the Gang `<job_name>-x` of a Job in the namespace "team"."""
    status = {"requests": {GPU: str(gpus)} if gpus else {}, "pods": size, **status}
    owner = ObjectReference("batch/v1", "Job", job_name, "uid")
    return Gang(
        namespace="team",
        name=f"{job_name}-x",
        spec=GangSpec(size=size, min_members=size, created_at=format_timestamp(NOW - age_seconds)),
        status=GangStatus(phase=phase, workloads=(owner,), **status),
    )


def list_job_names(rows):
    return [row.workload.removeprefix("job/") for row in rows]
