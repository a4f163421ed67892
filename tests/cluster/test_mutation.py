"""Pod mutation at admission, with the real Job, Deployment and StatefulSet controllers."""

import concurrent.futures
import datetime
import re

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import (
    CREATED_AT_KEY,
    GROUP_LABEL,
    GROUP_SIZE_KEY,
    get_muster_metadata,
    is_gated,
    is_running,
)

TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z")
MUTATED_KEYS = {GROUP_LABEL, GROUP_SIZE_KEY, CREATED_AT_KEY}
MAX_LENGTH_NAME = ".".join(["a" * 53, "b" * 63, "c" * 63, "d" * 63, "e" * 7])


def create_and_capture_pods(namespace, workload, pod_count):
    """Create `workload`; return it and `pod_count` pods as first stored, before any controller patch."""
    resource_version = namespace.api.list_with_version("Pod")[1]
    stored_workload, pods = namespace.create(workload), []
    for event_type, pod in namespace.api.watch("Pod", resource_version=resource_version, timeout=30):
        pods += [pod] if event_type == "ADDED" else []
        if len(pods) == pod_count:
            return stored_workload, pods
    raise AssertionError(f"{len(pods)} of {pod_count} pods were created")


def get_groups_and_sizes(pods):
    return {
        (get_muster_metadata(pod).get(GROUP_LABEL), get_muster_metadata(pod).get(GROUP_SIZE_KEY))
        for pod in pods
    }


@pytest.mark.parametrize(
    ("workload", "size"),
    [
        pytest.param(manifests.build_job("train", 3), 3, id="job"),
        pytest.param(manifests.build_job("train", 5, completions=2), 2, id="few completions"),
        pytest.param(manifests.build_job("train", 2, completions=9), 2, id="many completions"),
        pytest.param(manifests.build_job("train", 2, spec={"completions": None}), 2, id="work queue"),
        pytest.param(manifests.build_job("train-", 2), 2, id="generateName"),
        pytest.param(manifests.build_job("train".ljust(63, "x"), 2), 2, id="longest job name"),
        pytest.param(manifests.build_deployment("train", 3), 3, id="deployment"),
        pytest.param(manifests.build_replicaset("train", 2), 2, id="replicaset"),
        pytest.param(
            manifests.build_replicaset("train" + MAX_LENGTH_NAME[5:], 2), 2, id="longest replicaset name"
        ),
        pytest.param(manifests.build_statefulset("train", 3, policy="Parallel"), 3, id="statefulset"),
    ],
)
def test_pods_get_group_size_and_timestamp_at_admission(namespace, workload, size):
    stored_workload, pods = create_and_capture_pods(namespace, workload, size)

    [(group, labelled_size)] = get_groups_and_sizes(pods)
    assert group.startswith("train")
    assert labelled_size == str(size)
    assert all(TIMESTAMP_PATTERN.fullmatch(pod["metadata"]["annotations"][CREATED_AT_KEY]) for pod in pods)
    assert not any(map(is_gated, pods))
    assert not get_muster_metadata(namespace.api.get(stored_workload)["spec"]["template"])
    assert namespace.wait_for_gang(group)["spec"]["size"] == size


def test_every_cronjob_run_is_a_group_with_inherited_settings(namespace):
    namespace.create(
        manifests.build_cronjob("nightly", 2, schedule="0 0 29 2 *", settings={"min-members": "all"})
    )
    for name in ("monday", "tuesday"):
        namespace.run_kubectl("create", "job", name, "--from=cronjob/nightly")
        pods = namespace.wait_for_pods(namespace.api.get("Job", name), 2)
        [(group, size)] = get_groups_and_sizes(pods)
        assert (group.startswith(name), size) == (True, "2")
        assert namespace.wait_for_gang(group)["spec"]["minMembers"] == 2


def test_every_deployment_revision_is_a_group(namespace):
    namespace.add_nodes()
    deployment, old_pods = create_and_capture_pods(namespace, manifests.build_deployment("web", 2), 2)
    namespace.run_kubectl("set", "image", "deployment/web", "main=alpine")

    def is_updated(pod):
        return is_running(pod) and pod["spec"]["containers"][0]["image"] == "alpine"

    [group] = {
        get_muster_metadata(pod)[GROUP_LABEL] for pod in namespace.wait_for_pods(deployment, 2, is_updated)
    }
    assert group != get_muster_metadata(old_pods[0])[GROUP_LABEL]
    namespace.wait_for_gang(group, lambda gang: gang["spec"]["size"] == 2, phase="Running", ready=2)


def test_pods_of_an_unknown_owner_share_a_group_of_size_one(namespace):
    owner = namespace.create(manifests.build_object("v1", "ConfigMap", "custom"))
    [(group, size)] = get_groups_and_sizes(
        [namespace.create(manifests.build_pod(owner=owner)) for _ in range(2)]
    )
    assert (group.startswith("custom"), size) == (True, "1")


def test_standalone_pods_never_share_a_group(namespace):
    names = ["same-", "same-", MAX_LENGTH_NAME, MAX_LENGTH_NAME[:-1] + "f"]
    pods = [namespace.create(manifests.build_pod(name)) for name in names]
    assert [size for _, size in get_groups_and_sizes(pods)] == ["1"] * 4
    for pod in pods:
        metadata = get_muster_metadata(pod)
        assert namespace.wait_for_gang(metadata[GROUP_LABEL])["spec"]["createdAt"] == metadata[CREATED_AT_KEY]


@pytest.mark.parametrize(
    "declaration",
    [
        {"labels": {GROUP_LABEL: "team", GROUP_SIZE_KEY: "2"}},
        {"annotations": {GROUP_LABEL: "team", GROUP_SIZE_KEY: "2"}},
        {"labels": {"scheduling.x-k8s.io/pod-group": "team", "fluence.group-size": "2"}},
    ],
    ids=["labels", "annotations", "fluence"],
)
def test_named_group_is_labelled_and_gated(namespace, declaration):
    pod = namespace.create(manifests.build_pod(**declaration))
    assert {GROUP_LABEL: "team", GROUP_SIZE_KEY: "2"}.items() <= pod["metadata"]["labels"].items()
    assert is_gated(pod)


def test_bound_pod_is_grouped_but_not_gated(namespace):
    pod = namespace.create(
        manifests.build_pod(node_name="a", settings={"group": "g", "group-size": 2}), dry_run=True
    )
    assert (pod["metadata"]["labels"][GROUP_LABEL], is_gated(pod)) == ("g", False)


@pytest.mark.parametrize("submitted", ["2001-01-01T00:00:00.000000Z", "invalid", "2 seconds ago"])
@pytest.mark.parametrize("build_manifest", [manifests.build_pod, manifests.build_job])
def test_submitted_timestamp_is_overwritten(namespace, build_manifest, submitted):
    before = datetime.datetime.now(datetime.UTC)
    if submitted == "2 seconds ago":
        submitted = f"{before - datetime.timedelta(seconds=2):%Y-%m-%dT%H:%M:%S.%fZ}"
    admitted = namespace.create(build_manifest(annotations={CREATED_AT_KEY: submitted}), dry_run=True)
    timestamp = get_muster_metadata(admitted)[CREATED_AT_KEY]
    assert TIMESTAMP_PATTERN.fullmatch(timestamp)
    assert before <= datetime.datetime.fromisoformat(timestamp) <= datetime.datetime.now(datetime.UTC)


def test_mutation_preserves_all_other_pod_fields(namespace):
    pod = manifests.build_pod(
        "a", labels={"a/b": "c"}, annotations={"d": "é"}, gates=["example.com/own"], cpu=1
    )
    unmutated = namespace.create_sibling(enabled=False).create(pod, dry_run=True)
    mutated = namespace.create(pod, dry_run=True)
    assert not get_muster_metadata(unmutated)
    assert mutated["spec"] == unmutated["spec"]
    assert mutated["metadata"]["labels"].keys() == {"a/b", GROUP_LABEL, GROUP_SIZE_KEY}
    assert mutated["metadata"]["annotations"] == {
        "d": "é",
        CREATED_AT_KEY: get_muster_metadata(mutated)[CREATED_AT_KEY],
    }
    assert "finalizers" not in mutated["metadata"]


def test_dry_run_with_null_maps_is_mutated_but_creates_no_gang(namespace):
    pod = manifests.build_pod()
    pod["metadata"] |= {"labels": None, "annotations": None}
    assert get_muster_metadata(namespace.create(pod, dry_run=True)).keys() == MUTATED_KEYS
    expected_gang = namespace.wait_for_gang(namespace.create(pod))
    assert [gang["metadata"]["name"] for gang in namespace.list_gangs()] == [
        expected_gang["metadata"]["name"]
    ]


def test_copy_of_an_admitted_pod_gets_no_second_gate(namespace):
    first = namespace.create(manifests.build_pod(settings={"group": "g", "group-size": 3}), dry_run=True)
    copy = manifests.build_pod(
        labels=first["metadata"]["labels"], annotations=first["metadata"]["annotations"]
    )
    second = namespace.create(copy | {"spec": first["spec"]}, dry_run=True)
    assert (second["spec"], get_groups_and_sizes([second])) == (first["spec"], get_groups_and_sizes([first]))


def test_exempt_pods_are_not_mutated(namespace):
    namespace.add_nodes()
    daemonset = manifests.build_deployment("agent") | {"kind": "DaemonSet"}
    del daemonset["spec"]["replicas"]
    exempt_pods = create_and_capture_pods(namespace, daemonset, 1)[1]
    exempt_pods.append(namespace.create(manifests.build_pod(labels={"muster.dev/ignore": "true"})))
    exempt_pods.append(namespace.create(manifests.build_pod(annotations={"muster.dev/ignore": "true"})))
    namespace.wait_for_phase(namespace.create(manifests.build_pod()), "Running")

    assert not any(MUTATED_KEYS & get_muster_metadata(namespace.api.get(pod)).keys() for pod in exempt_pods)
    assert len(namespace.list_gangs()) == 1


def test_recreated_job_gets_a_new_group_and_size(namespace):
    job, old_pods = create_and_capture_pods(namespace, manifests.build_job("train", 2), 2)
    namespace.api.delete(job)
    [(group, size)] = get_groups_and_sizes(
        create_and_capture_pods(namespace, manifests.build_job("train", 3), 3)[1]
    )
    assert size == "3"
    assert group != get_muster_metadata(old_pods[0])[GROUP_LABEL]


def test_recreated_statefulset_pod_gets_the_current_size(namespace):
    statefulset, [old_pod] = create_and_capture_pods(namespace, manifests.build_statefulset("db", 1), 1)
    namespace.api.patch(statefulset, {"spec": {"replicas": 3}})
    namespace.wait_for_gang(statefulset, lambda gang: gang["spec"]["size"] == 3)
    assert get_muster_metadata(namespace.api.get(old_pod))[GROUP_SIZE_KEY] == "1"

    namespace.api.delete(old_pod)
    new_pod = wait_until(
        lambda: namespace.api.get(old_pod),
        predicate=lambda pod: get_muster_metadata(pod)[GROUP_SIZE_KEY] == "3",
    )
    assert get_muster_metadata(new_pod)[GROUP_LABEL] == get_muster_metadata(old_pod)[GROUP_LABEL]
    assert get_muster_metadata(new_pod)[CREATED_AT_KEY] > get_muster_metadata(old_pod)[CREATED_AT_KEY]


@pytest.mark.parametrize(
    ("workload", "command"),
    [
        (manifests.build_deployment("w", 2), "scale deployment/w --replicas=5"),
        (manifests.build_statefulset("w", 2, policy="Parallel"), "scale statefulset/w --replicas=5"),
        (manifests.build_job("w", 2, completions=9), 'patch job/w --patch={"spec":{"parallelism":5}}'),
    ],
    ids=["deployment", "statefulset", "job"],
)
def test_scale_up_labels_only_new_pods_with_the_new_size(namespace, workload, command):
    stored_workload, _ = create_and_capture_pods(namespace, workload, 2)
    namespace.run_kubectl(*command.split())

    namespace.wait_for_gang(stored_workload, lambda gang: gang["spec"]["size"] == 5, pods=5)
    wait_until(
        lambda: sorted(
            get_muster_metadata(pod)[GROUP_SIZE_KEY] for pod in namespace.list_pods(stored_workload)
        ),
        timeout=2,
        predicate=lambda sizes: sizes == ["2", "2", "5", "5", "5"],
    )


def test_burst_of_1000_pods_needs_at_most_10_reads(namespace, control_plane, muster):
    job = namespace.create(manifests.build_job("burst", 1000, suspend=True))
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        pods = list(
            pool.map(lambda pod: namespace.create(pod, dry_run=True), [manifests.build_pod(owner=job)] * 1000)
        )

    assert [size for _, size in get_groups_and_sizes(pods)] == ["1000"]
    reads = [
        event["requestURI"]
        for event in control_plane.list_audit_events(muster.user)
        if event["verb"] in ("get", "list") and namespace.name in event["requestURI"]
    ]
    assert len(reads) <= 10, reads


@pytest.mark.parametrize(
    ("size", "quorum"), [(3, "2"), (3, "all"), (2, "4")], ids=["number", "all", "mid-rollout"]
)
def test_pods_restored_without_their_owner_form_a_gang(namespace, size, quorum):
    owner = namespace.create(manifests.build_replicaset("web", size, gpus=1))
    backup_pods = namespace.wait_for_pods(owner, size)
    restore_namespace = namespace.create_sibling(share_nodes=False)
    restore_namespace.add_nodes(1, gpus=1)
    for pod in backup_pods:
        labels = pod["metadata"]["labels"] | {"muster.dev/min-members": quorum}
        restore_namespace.create(
            manifests.build_pod(
                pod["metadata"]["name"], labels=labels, annotations=pod["metadata"]["annotations"], gpus=1
            )
        )
    gang = restore_namespace.wait_for_phase(backup_pods[0]["metadata"]["labels"][GROUP_LABEL], "Queued")
    assert (gang["spec"]["size"], len(restore_namespace.list_pods(predicate=is_gated))) == (size, size)
    restore_namespace.add_nodes(1, gpus=2)
    restore_namespace.wait_for_phase(gang, "Running")
