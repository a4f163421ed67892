"""Pods that another system manages, such as Kueue, are neither gated nor evicted."""

import pytest

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_gated
from tests.kinds.cases import CASES, FOREIGN_MANAGER_TEMPLATES
from tests.kinds.children import with_metadata
from tests.kinds.manifests import build_job, build_pod
from tests.kinds.submit import submit_workload

# With no nodes, a gang that muster managed would be evicted after the 1 s schedule timeout.
SHORT_TIMEOUTS = {
    "muster.dev/wait-for-room": "false",
    "muster.dev/min-members": "all",
    "muster.dev/schedule-timeout": "1s",
}
KUEUE_QUEUE_LABELS = {"kueue.x-k8s.io/queue-name": "research"}


def test_foreign_pods_are_not_gated_at_admission(namespace):
    def admit_pod(pod_fields):
        manifest = with_metadata(
            build_pod(**pod_fields), {"muster.dev/group": "pair", "muster.dev/group-size": "2"}
        )
        return namespace.create(manifest, dry_run=True)

    assert is_gated(admit_pod({}))
    assert [
        name for name, pod_fields in FOREIGN_MANAGER_TEMPLATES.items() if is_gated(admit_pod(pod_fields))
    ] == []


def test_foreign_workloads_get_a_gang_but_are_never_evicted(namespace):
    workloads = [
        namespace.create(build_job(2, pod_fields, name=name, annotations=SHORT_TIMEOUTS))
        for name, pod_fields in FOREIGN_MANAGER_TEMPLATES.items()
    ]
    workloads.append(
        submit_workload(
            namespace, with_metadata(CASES["jobset"].manifest, KUEUE_QUEUE_LABELS, SHORT_TIMEOUTS)
        )[0]
    )
    pod_uids = {
        pod["metadata"]["uid"]
        for pod in namespace.wait_for_pods(None, 2 * len(FOREIGN_MANAGER_TEMPLATES) + 6)
    }
    for workload in workloads:
        namespace.wait_for_gang(workload, message="managed by")

    control_job = namespace.create(build_job(2, name="control", annotations=SHORT_TIMEOUTS))
    wait_until(
        lambda: namespace.api.get(control_job)["spec"]["suspend"],
        description="the eviction of the Job that muster manages",
    )
    assert [
        workload["metadata"]["name"]
        for workload in workloads
        if namespace.api.get(workload)["spec"].get("suspend")
    ] == []
    assert pod_uids <= {pod["metadata"]["uid"] for pod in namespace.list_pods() if not is_gated(pod)}
    for resource in ("podgroups.scheduling.x-k8s.io", "podgroups.scheduling.volcano.sh"):
        assert namespace.api.list(resource) == []


@pytest.mark.parametrize(
    "metadata",
    [
        {"labels": {"kueue.x-k8s.io/managed": "true"}},
        {"annotations": {"scheduling.k8s.io/group-name": "foreign"}},
    ],
    ids=["kueue", "operator"],
)
def test_late_foreign_metadata_removes_only_the_muster_gate(namespace, metadata):
    settings = {"group": "trio", "group-size": 3, "gather-timeout": "2s"}
    pod = namespace.create(manifests.build_pod("late", settings=settings, gates=["example.com/other"]))
    assert is_gated(pod)
    namespace.api.patch(pod, {"metadata": metadata})
    namespace.wait_for_gang("trio", message="managed by")
    wait_until(lambda: namespace.api.get(pod)["spec"]["schedulingGates"] == [{"name": "example.com/other"}])
    assert_consistently(lambda: "deletionTimestamp" not in namespace.api.get(pod)["metadata"], 2)
