"""Pod metadata and PodGroups for gang schedulers. The schedulers do not run, so pods stay Pending."""

import pytest

from sandbox import crds, manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import CREATED_AT_KEY, GROUP_LABEL, get_muster_metadata, is_gated
from tests.kinds.cases import FLUENCE_CASES

COSCHEDULING = "scheduler-plugins-scheduler"
COSCHEDULING_PODGROUPS = "podgroups.scheduling.x-k8s.io"
VOLCANO_PODGROUPS = "podgroups.scheduling.volcano.sh"
PODGROUP_RESOURCES = {
    COSCHEDULING: COSCHEDULING_PODGROUPS,
    "fluence": COSCHEDULING_PODGROUPS,
    "volcano": VOLCANO_PODGROUPS,
}
COSCHEDULING_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
VOLCANO_GROUP_ANNOTATION = "scheduling.k8s.io/group-name"


def create_workload(namespace, manifest, pod_count):
    """Create `manifest`, wait for `pod_count` pods, and return the stored workload and its group name."""
    workload = namespace.create(manifest)
    [group] = {pod["metadata"]["labels"][GROUP_LABEL] for pod in namespace.wait_for_pods(workload, pod_count)}
    return workload, group


def wait_for_podgroup(namespace, group, min_member, resource=COSCHEDULING_PODGROUPS):
    return wait_until(
        lambda: namespace.api.get(resource, group),
        predicate=lambda podgroup: podgroup["spec"]["minMember"] == min_member,
        description=f"a PodGroup with minMember={min_member}",
    )


def wait_for_schedule_start_time(namespace, group):
    """Wait until the `scheduleStartTime` of the PodGroup `group` equals the `createdAt` of its Gang."""
    created_at = namespace.wait_for_gang(group)["spec"]["createdAt"]
    wait_until(
        lambda: namespace.api.get(COSCHEDULING_PODGROUPS, group).get("status", {}).get("scheduleStartTime"),
        predicate=lambda start_time: start_time == created_at,
    )


def wait_for_podgroup_deletion(namespace, group, resource=COSCHEDULING_PODGROUPS):
    wait_until(
        lambda: namespace.api.find_object(resource, group) is None, description="the PodGroup to be deleted"
    )


def build_podgroup(name, min_member):
    return manifests.build_object(
        "scheduling.x-k8s.io/v1alpha1", "PodGroup", name, spec={"minMember": min_member}
    )


@pytest.mark.parametrize(
    ("scheduler", "field", "key"),
    [
        (COSCHEDULING, "labels", COSCHEDULING_GROUP_LABEL),
        ("fluence", "labels", COSCHEDULING_GROUP_LABEL),
        ("volcano", "annotations", VOLCANO_GROUP_ANNOTATION),
    ],
)
def test_pods_reference_a_podgroup_deleted_with_the_workload(namespace, scheduler, field, key):
    job, group = create_workload(namespace, manifests.build_job("train", 3, scheduler=scheduler), 3)
    for pod in namespace.list_pods(job):
        assert pod["metadata"][field][key] == group
        assert "muster.dev/created-at" in pod["metadata"]["annotations"]
        assert not is_gated(pod)
    labels = wait_for_podgroup(namespace, group, 3, PODGROUP_RESOURCES[scheduler])["metadata"]["labels"]
    assert labels.items() >= {GROUP_LABEL: group, "app.kubernetes.io/managed-by": "muster"}.items()
    assert namespace.wait_for_gang(group)["spec"]["minMembers"] == 3
    namespace.api.delete(job)
    wait_for_podgroup_deletion(namespace, group, PODGROUP_RESOURCES[scheduler])


def test_gangs_of_other_schedulers_are_not_evicted(namespace):
    settings = {"schedule-timeout": "1s", "ready-timeout": "1s"}
    for scheduler, resource in PODGROUP_RESOURCES.items():
        _, group = create_workload(
            namespace, manifests.build_job(scheduler, 2, scheduler=scheduler, settings=settings), 2
        )
        wait_for_podgroup(namespace, group, 2, resource)
    pod_uids = {pod["metadata"]["uid"] for pod in namespace.list_pods()}
    assert_consistently(lambda: {pod["metadata"]["uid"] for pod in namespace.list_pods()} == pod_uids, 2.5)
    assert not any(job["spec"]["suspend"] for job in namespace.api.list("Job"))


def test_min_member_follows_scaling(namespace):
    deployment, group = create_workload(
        namespace, manifests.build_deployment("serve", 2, scheduler=COSCHEDULING), 2
    )
    for replicas in (2, 4, 1):
        namespace.api.patch(deployment, {"spec": {"replicas": replicas}})
        wait_for_podgroup(namespace, group, replicas)


def test_podgroup_shrinks_for_the_last_batch_then_is_deleted(namespace):
    job, group = create_workload(
        namespace, manifests.build_job("batches", 3, completions=4, scheduler=COSCHEDULING), 3
    )
    wait_for_podgroup(namespace, group, 3)
    for pod in namespace.list_pods(job):
        namespace.kubelet.finish_pod(pod)
    [last_pod] = namespace.wait_for_pods(job, 1, lambda pod: pod["status"]["phase"] == "Pending")
    wait_for_podgroup(namespace, group, 1)
    namespace.kubelet.finish_pod(last_pod)
    wait_for_podgroup_deletion(namespace, group)


def test_podgroup_is_absent_while_suspended(namespace):
    job, group = create_workload(namespace, manifests.build_job("pause", 2, scheduler="volcano"), 2)
    wait_for_podgroup(namespace, group, 2, VOLCANO_PODGROUPS)
    namespace.api.patch(job, {"spec": {"suspend": True}})
    wait_for_podgroup_deletion(namespace, group, VOLCANO_PODGROUPS)
    namespace.api.patch(job, {"spec": {"suspend": False}})
    wait_for_podgroup(namespace, group, 2, VOLCANO_PODGROUPS)


def test_podgroups_are_created_in_arrival_order(namespace):
    names = ["e", "d", "c", "b", "a"]
    jobs = [namespace.create(manifests.build_job(name, 2, scheduler=COSCHEDULING)) for name in names]
    expected_names = [namespace.wait_for_gang(job)["metadata"]["name"] for job in jobs]
    podgroups = wait_until(
        lambda: namespace.api.list(COSCHEDULING_PODGROUPS),
        predicate=lambda podgroups: len(podgroups) == len(names),
    )
    # No PodGroup is updated and resource versions are etcd revisions, so this sorts by creation order.
    podgroups.sort(key=lambda podgroup: int(podgroup["metadata"]["resourceVersion"]))
    assert [podgroup["metadata"]["name"] for podgroup in podgroups] == expected_names


def test_volcano_podgroup_has_the_queue_and_priority_class(namespace):
    namespace.create(
        manifests.build_object("scheduling.k8s.io/v1", "PriorityClass", namespace.name, value=10)
    )
    options = {
        "priority_class": namespace.name,
        "pod_annotations": {"scheduling.volcano.sh/queue-name": "research"},
    }
    _, group = create_workload(namespace, manifests.build_job("train", 2, scheduler="volcano", **options), 2)
    spec = wait_for_podgroup(namespace, group, 2, VOLCANO_PODGROUPS)["spec"]
    assert (spec["queue"], spec["priorityClassName"]) == ("research", namespace.name)


def test_volcano_podgroup_matches_what_volcano_would_create(namespace):
    owner_annotations = {"scheduling.volcano.sh/group-min-member": "2", "volcano.sh/sla-waiting-time": "1h"}
    pod_annotations = {
        "volcano.sh/preemptable": "true",
        "volcano.sh/network-topology-mode": "Soft",
        "volcano.sh/network-topology-highest-tier": "2",
    }
    options = {"gpus": 1, "cpu": "250m", "annotations": owner_annotations, "pod_annotations": pod_annotations}
    job, group = create_workload(
        namespace, manifests.build_job("train", 4, scheduler="volcano", **options), 4
    )
    podgroup = wait_until(
        lambda: wait_for_podgroup(namespace, group, 2, VOLCANO_PODGROUPS),
        predicate=lambda podgroup: "minResources" in podgroup["spec"],
    )
    inherited_annotations = {"volcano.sh/sla-waiting-time": "1h", "volcano.sh/preemptable": "true"}
    assert podgroup["metadata"]["annotations"] == inherited_annotations
    assert podgroup["spec"]["networkTopology"] == {"mode": "soft", "highestTierAllowed": 2}
    assert podgroup["spec"]["minResources"] == {
        **dict.fromkeys(["cpu", "requests.cpu"], "500m"),
        **dict.fromkeys(["pods", "count/pods", "nvidia.com/gpu", "requests.nvidia.com/gpu"], "2"),
    }
    namespace.api.patch(job, {"metadata": {"annotations": {"muster.dev/min-members": "4"}}})
    assert wait_for_podgroup(namespace, group, 4, VOLCANO_PODGROUPS)["spec"]["minResources"]["cpu"] == "1000m"


def test_only_new_pods_move_from_the_podgroup_created_by_volcano(namespace):
    job, group = create_workload(namespace, manifests.build_job("train", 3, scheduler="volcano"), 3)
    volcano_podgroup_name = f"podgroup-{job['metadata']['uid']}"
    initial_pods = namespace.list_pods(job)
    for pod in initial_pods:
        namespace.api.patch(
            pod, {"metadata": {"annotations": {VOLCANO_GROUP_ANNOTATION: volcano_podgroup_name}}}
        )
    # muster's PodGroup remains for the next pod, and reserves no resources until then.
    wait_until(
        lambda: not wait_for_podgroup(namespace, group, 1, VOLCANO_PODGROUPS)["spec"].get("minResources")
    )
    for pod in initial_pods[:2]:
        namespace.api.delete(pod, grace_period_seconds=0)
    wait_for_podgroup(namespace, group, 2, VOLCANO_PODGROUPS)
    assert (
        namespace.api.get(initial_pods[2])["metadata"]["annotations"][VOLCANO_GROUP_ANNOTATION]
        == volcano_podgroup_name
    )


@pytest.mark.parametrize(
    ("scheduler", "metadata"),
    [
        ("volcano", {"annotations": {VOLCANO_GROUP_ANNOTATION: "foreign"}}),
        (COSCHEDULING, {"labels": {COSCHEDULING_GROUP_LABEL: "foreign"}}),
    ],
)
def test_podgroup_shrinks_when_a_pod_joins_a_foreign_podgroup(namespace, scheduler, metadata):
    job, group = create_workload(namespace, manifests.build_job("train", 3, scheduler=scheduler), 3)
    original_podgroup = wait_for_podgroup(namespace, group, 3, PODGROUP_RESOURCES[scheduler])
    newest_pod = max(namespace.list_pods(job), key=lambda pod: get_muster_metadata(pod)[CREATED_AT_KEY])
    namespace.api.patch(newest_pod, {"metadata": metadata})
    podgroup = wait_for_podgroup(namespace, group, 2, PODGROUP_RESOURCES[scheduler])
    assert podgroup["metadata"]["uid"] == original_podgroup["metadata"]["uid"]


def test_standalone_volcano_pod_gets_a_podgroup_only_if_annotated(namespace):
    pod = namespace.create(manifests.build_pod(scheduler="volcano", gpus=1))
    group = pod["metadata"]["labels"][GROUP_LABEL]
    assert not is_gated(pod)
    assert_consistently(
        lambda: VOLCANO_GROUP_ANNOTATION not in namespace.api.get(pod)["metadata"]["annotations"], 0.5
    )
    assert not namespace.api.list(VOLCANO_PODGROUPS)
    # Earlier releases of muster added this annotation at admission.
    namespace.api.patch(pod, {"metadata": {"annotations": {VOLCANO_GROUP_ANNOTATION: group}}})
    wait_for_podgroup(namespace, group, 1, VOLCANO_PODGROUPS)


def build_volcano_member():
    queue = {"scheduling.volcano.sh/queue-name": "research"}
    settings = {"group": "team", "group-size": 2}
    return manifests.build_pod(scheduler="volcano", gpus=1, settings=settings, annotations=queue)


def test_named_group_gets_a_volcano_podgroup_on_every_use(namespace):
    for _ in range(2):
        pods = [namespace.create(build_volcano_member()) for _ in range(2)]
        assert {pod["metadata"]["annotations"][VOLCANO_GROUP_ANNOTATION] for pod in pods} == {"team"}
        wait_until(
            lambda: namespace.api.get(VOLCANO_PODGROUPS, "team")["spec"].get("minResources", {}),
            predicate=lambda resources: resources.get("nvidia.com/gpu") == "2",
        )
        assert wait_for_podgroup(namespace, "team", 2, VOLCANO_PODGROUPS)["spec"]["queue"] == "research"
        for pod in pods:
            namespace.kubelet.finish_pod(pod)
        wait_for_podgroup_deletion(namespace, "team", VOLCANO_PODGROUPS)


@pytest.mark.parametrize("scheduler", [COSCHEDULING, "fluence"])
def test_foreign_podgroup_is_not_adopted_or_deleted(namespace, scheduler):
    foreign_podgroup = namespace.create(build_podgroup("shared", 7))
    settings = {"group": "shared", "group-size": 2}
    job, _ = create_workload(
        namespace, manifests.build_job("train", 2, scheduler=scheduler, settings=settings), 2
    )
    namespace.wait_for_gang("shared", pods=2)
    if scheduler == "fluence":
        wait_for_schedule_start_time(namespace, "shared")
    namespace.api.delete(job)
    wait_until(lambda: namespace.find_gang("shared") is None)
    current_podgroup = namespace.api.get(foreign_podgroup)
    assert current_podgroup["spec"] == foreign_podgroup["spec"]
    assert current_podgroup["metadata"].keys() == foreign_podgroup["metadata"].keys()
    assert ("status" in current_podgroup) == (scheduler == "fluence")


def test_podgroup_deleted_by_fluence_is_not_recreated(namespace):
    [node] = namespace.add_nodes()
    job, group = create_workload(namespace, manifests.build_job("train", 2, scheduler="fluence"), 2)
    wait_for_schedule_start_time(namespace, group)
    for pod in namespace.list_pods(job):
        target = {"kind": "Node", "name": node["metadata"]["name"]}
        binding = manifests.build_object("v1", "Binding", pod["metadata"]["name"], target=target)
        namespace.api.send_request("POST", namespace.api.build_path(pod) + "/binding", binding)
    namespace.wait_for_gang(group, ready=2)
    # Fluence deletes the PodGroup on the first failure, while other members may still run.
    namespace.api.delete(COSCHEDULING_PODGROUPS, group)
    namespace.kubelet.finish_pod(namespace.list_pods(job)[0])
    namespace.wait_for_gang(group, succeeded=1)
    assert_consistently(lambda: namespace.api.find_object(COSCHEDULING_PODGROUPS, group) is None, 1)


def test_missing_podgroup_crd_is_reported_until_it_is_installed(cluster_factory):
    cluster = cluster_factory()
    cluster.install_muster({"schedulers": {"batch": "volcano"}}, direct=True)
    namespace = cluster.create_namespace()
    _, initial_group = create_workload(namespace, manifests.build_job("early", 2, scheduler="batch"), 2)
    namespace.wait_for_gang(initial_group, message="is not installed")
    crds.install_crds(cluster.api, [COSCHEDULING_PODGROUPS, VOLCANO_PODGROUPS], prefer="fluence")
    wait_for_podgroup(namespace, initial_group, 2, VOLCANO_PODGROUPS)
    namespace.wait_for_gang(
        initial_group, lambda gang: "is not installed" not in gang["status"].get("message", "")
    )

    for case in FLUENCE_CASES.values():
        case_namespace = namespace.create_sibling()
        workload, group = create_workload(case_namespace, case.manifest, case.quorum)
        assert case_namespace.wait_for_gang(group)["spec"]["size"] == case.size
        size_labels = {
            pod["metadata"]["labels"]["fluence.group-size"] for pod in case_namespace.list_pods(workload)
        }
        assert size_labels == {str(case.size)}
        wait_for_podgroup(case_namespace, group, case.quorum)
        wait_for_schedule_start_time(case_namespace, group)
