"""Wait reasons and queue positions in the Gang's status and in Events."""

import json

from sandbox import manifests
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    get_name,
    get_resource_version,
    reject_writes,
    start_unqueued_job,
)


def test_wait_reason_is_shown_by_kubectl(namespace):
    namespace.add_nodes(2, gpus=4)
    start_unqueued_job(namespace, 6)
    group = {"group": "partial", "group-size": 8}
    cases = {
        "Insufficient nvidia.com/gpu: requested 8, free 2": (
            "Queued",
            namespace.create(build_gang_job("large", 8)),
        ),
        "behind an earlier entry": ("Queued", namespace.create(build_gang_job("small", 2))),
        "6 of 8 pods exist": (
            "Gathering",
            namespace.create(manifests.build_job("part", 6, pod_settings=group)),
        ),
    }
    for message, (phase, job) in cases.items():
        gang = assert_stays_gated(namespace, job, job["spec"]["parallelism"], message, phase)
        namespace.wait_for_event(job, phase, message)
        row = namespace.run_kubectl("get", "gangs", get_name(gang), "--no-headers").stdout
        assert phase in row
        assert message in row
        assert message in namespace.run_kubectl("describe", "job", get_name(job)).stdout


def test_wait_message_does_not_leak_other_namespace(namespace):
    namespace.add_nodes(1, gpus=4)
    other_namespace = namespace.create_sibling()
    start_unqueued_job(other_namespace, 2, "confidential-job")
    other_namespace.create(build_gang_job("confidential-gang", 4))
    job = namespace.create(build_gang_job("queued", 2))
    assert_stays_gated(namespace, job, 2, "behind an earlier entry")
    namespace.wait_for_event(job, "Queued", "behind an earlier entry")
    visible_json = json.dumps([namespace.list_gangs(), namespace.list_events()])
    assert "confidential" not in visible_json
    assert other_namespace.name not in visible_json


def test_position_writes_are_limited_far_from_queue_head(namespace):
    namespace.add_nodes(1, gpus=3)
    jobs = [
        namespace.create(build_gang_job(f"job-{index:02}", 2, {"time-limit": "1h"})) for index in range(60)
    ]
    for position in (1, 59):
        namespace.wait_for_gang(jobs[position], phase="Queued", position=position, gated=2, timeout=60)
    namespace.wait_for_gang(
        jobs[2], lambda gang: gang["status"].get("estimatedStart"), requests={"nvidia.com/gpu": "2"}
    )

    def get_tail_versions():
        return {get_resource_version(gang) for gang in namespace.list_gangs() if get_name(gang) > "job-30"}

    previous_versions = get_tail_versions()
    namespace.finish_pods(jobs[0])
    namespace.wait_for_gang(jobs[2], position=1)
    assert len(get_tail_versions() - previous_versions) <= 12
    queued = namespace.run_kubectl(
        "get", "gangs", "--field-selector=status.phase=Queued", "-o=wide", "--no-headers"
    )
    assert len(queued.stdout.splitlines()) == 58


def test_pod_creation_error_is_shown_on_gang(namespace):
    with reject_writes(namespace, "CREATE", "pods", "object.metadata.generateName != 'partial-0-'"):
        partial_job = namespace.create(build_gang_job("partial", 3, spec={"completionMode": "Indexed"}))
        empty_job = namespace.create(build_gang_job("empty", 3))
        for job, pod_count in ((partial_job, 1), (empty_job, 0)):
            gang = assert_stays_gated(namespace, job, pod_count, "refused by the test", "Gathering")
            assert f"{pod_count} of 3 pods exist" in gang["status"]["message"]
