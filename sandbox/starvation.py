"""A starvation scenario: a gang that needs every GPU competes with a continuous stream of one-GPU Jobs."""

import itertools
import time

from sandbox import manifests
from sandbox.contention import GPUS_PER_NODE, NODE_COUNT
from sandbox.namespace import is_bound

JOB_SECONDS, SUBMIT_INTERVAL_SECONDS = 2, 0.4
START_TIMEOUT_SECONDS = 20


def run_scenario(api):
    """Return the gang's wait in seconds (None on timeout), and the number of Jobs submitted after it."""
    job_indexes = itertools.count()

    def submit_small_job():
        api.create(manifests.build_job(f"small-{next(job_indexes)}", gpus=1, run_seconds=JOB_SECONDS))
        time.sleep(SUBMIT_INTERVAL_SECONDS)

    for _ in range(NODE_COUNT * GPUS_PER_NODE):
        submit_small_job()
    api.create(
        manifests.build_job(
            "large",
            NODE_COUNT,
            gpus=GPUS_PER_NODE,
            settings={"min-members": "all"},
            run_seconds=1,
            wait_for=NODE_COUNT,
        )
    )
    submit_time, later_job_count = time.monotonic(), 0
    while (wait_seconds := time.monotonic() - submit_time) < START_TIMEOUT_SECONDS:
        if sum(map(is_bound, api.list("Pod", labels="job-name=large"))) == NODE_COUNT:
            return wait_seconds, later_job_count
        submit_small_job()
        later_job_count += 1
    return None, later_job_count
