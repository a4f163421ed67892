"""Gangs, preemption and history while a namespace creates pods at a high rate."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from sandbox import manifests
from sandbox.manifests import GPU
from sandbox.namespace import is_running
from tests.cluster.gangs import build_gang_job, wait_for_outcomes


@contextlib.contextmanager
def run_pod_burst(namespace):
    """Keep creating pods in `namespace`. They have no scheduler and no Gang, so they add little load."""
    pod = manifests.build_pod(labels={"muster.dev/ignore": "true"}, pod_spec={"schedulerName": "none"})
    stop_event = threading.Event()

    def submit_pods():
        for _ in range(200):
            namespace.create(pod)
            if stop_event.wait(0.2):
                return

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(namespace.create, [pod] * 100))
        submitters = [executor.submit(submit_pods) for _ in range(6)]
        try:
            yield
        finally:
            stop_event.set()
    for submitter in submitters:
        submitter.result()


def start_job(namespace, manifest):
    job = namespace.create(manifest)
    namespace.wait_for_pods(job, 1, is_running)
    namespace.wait_for_phase(job, "Running")
    return job


def test_every_group_gets_gang_during_burst(namespace):
    namespace.add_nodes(gpus=4)
    other_namespace = namespace.create_sibling()
    with run_pod_burst(namespace):
        start_job(namespace, manifests.build_job("single", gpus=1))
        gang_job, queued_job = (
            namespace.create(build_gang_job("gang", 2)),
            namespace.create(manifests.build_job("queued", gpus=4)),
        )
        other_job = other_namespace.create(manifests.build_job("other"))
        namespace.wait_for_phase(gang_job, "Running")
        namespace.wait_for_phase(queued_job, "Queued", "requested 4")
        other_namespace.wait_for_phase(other_job, "Running")


def test_job_is_preempted_during_burst(namespace, priority_class_factory):
    namespace.add_nodes(gpus=2)
    high_priority = priority_class_factory("PreemptLowerPriority")
    with run_pod_burst(namespace):
        victim = start_job(namespace, manifests.build_job("victim", gpus=2, backoff_limit=0))
        urgent = namespace.create(build_gang_job("urgent", 2, priority_class=high_priority))
        namespace.wait_for_pods(urgent, 2, is_running, 15)
    namespace.wait_for_gang(victim, attempt=1)
    namespace.finish_pods(urgent)
    namespace.wait_for_phase(victim, "Running")


def test_attempts_are_logged_during_burst(namespace, muster):
    namespace.add_nodes(gpus=4)
    with run_pod_burst(namespace):
        deleted = start_job(namespace, manifests.build_job("deleted", gpus=1))
        suspended = start_job(namespace, manifests.build_job("paused", gpus=1))
        zero_ttl_job = start_job(
            namespace, manifests.build_job("brief", gpus=2, spec={"ttlSecondsAfterFinished": 0})
        )
        namespace.api.delete(deleted)
        namespace.api.patch(suspended, {"spec": {"suspend": True}})
        namespace.finish_pods(zero_ttl_job)
        assert wait_for_outcomes(muster, namespace, 3) == [
            ("Job/brief", "Succeeded", f"2 {GPU}"),
            ("Job/deleted", "Deleted", f"1 {GPU}"),
            ("Job/paused", "Suspended", f"1 {GPU}"),
        ]
    namespace.wait_for_event(deleted, "AttemptEnded", ", ran ")
