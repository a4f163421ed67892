"""What the store derives from a pod's volumes and resource claims: node constraints and readiness."""

from unittest.mock import patch

import msgspec
import pytest

from sandbox.manifests import build_job, build_object, build_owner_reference, build_pod
from tests.support.fake_cluster import DEFAULT_NAMESPACE, FakeCluster
from tests.support.fake_controllers import get_uid
from tests.support.scenarios import bind_pods
from tests.support.volumes import (
    HOSTNAME_LABEL,
    NO_PROVISIONER,
    ZONE_LABEL,
    build_claim,
    build_ephemeral_spec,
    build_label_term,
    build_name_term,
    build_storage_class,
    build_volume,
    build_volumes_spec,
)
from webhook.api.pods import DependencyProblem
from webhook.api.volumes import parse_volume_claim
from webhook.cache.dependencies import DependencyKind
from webhook.cache.store import StoreListener
from webhook.kube.client import ApiError
from webhook.scheduler.nodes import NodeIndex, iter_node_indices

BETA_ZONE_LABEL = "failure-domain.beta.kubernetes.io/zone"
LABELS_BY_NODE = {
    "a": {ZONE_LABEL: "a"},
    "b": {ZONE_LABEL: "b"},
    "beta": {BETA_ZONE_LABEL: "a"},
    "region": {"topology.kubernetes.io/region": "north"},
    "plain": {},
}
ALL_NODES = set(LABELS_BY_NODE)
ZONE_A, ZONE_B = (build_label_term(ZONE_LABEL, zone) for zone in "ab")
SELECTED_NODE_B = {"volume.kubernetes.io/selected-node": "b"}
DATA_SPEC = build_volumes_spec("data")
TEMPLATE_SPEC = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]}
NAMED_CLAIM_SPEC = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
DEVICE_CLASS = build_object("resource.k8s.io/v1", "DeviceClass", "gpu", spec={})
CLAIM = "PersistentVolumeClaim"
NOT_FOUND, TERMINATING, UNBOUND, LOST, IN_USE = DependencyProblem


@pytest.fixture
def cluster():
    with FakeCluster(node_count=0) as cluster:
        for name, labels in LABELS_BY_NODE.items():
            cluster.add_node(name, gpus=4, labels=labels)
        yield cluster


def build_bound_claim(name="data", volume_name="disk", **options):
    annotations = {"pv.kubernetes.io/bind-completed": "yes"}
    return build_claim(name, volume_name=volume_name, annotations=annotations, **options)


def build_bound_pair(*terms, **options):
    return [build_bound_claim(), build_volume("disk", *terms, **options)]


def build_delayed_pair(annotations=None, **options):
    return [
        build_claim(storage_class="fast", annotations=annotations),
        build_storage_class("fast", **options),
    ]


def build_available_volume(name, *terms, storage_class="fast"):
    return with_status(build_volume(name, *terms, storage_class=storage_class), phase="Available")


def build_reserved_volume(phase):
    reference = {"namespace": DEFAULT_NAMESPACE, "name": "data"}
    return with_status(build_volume("disk", ZONE_B, storage_class="fast", claimRef=reference), phase=phase)


def build_resource_claim(name="gpu", request=None):
    spec = {"devices": {"requests": [request or {"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}}
    return build_object("resource.k8s.io/v1", "ResourceClaim", name, spec=spec)


def build_claim_template():
    spec = {"spec": build_resource_claim()["spec"]}
    return build_object("resource.k8s.io/v1", "ResourceClaimTemplate", "gpu", spec=spec)


def build_allocated_claim(*consumer_uids):
    allocation = {"nodeSelector": {"nodeSelectorTerms": [build_name_term("b")]}}
    consumers = [{"uid": uid} for uid in consumer_uids]
    return with_status(build_resource_claim(), allocation=allocation, reservedFor=consumers)


def with_status(manifest, **status):
    return manifest | {"status": status}


def with_metadata(manifest, **metadata):
    return manifest | {"metadata": manifest["metadata"] | metadata}


def with_deletion(manifest):
    return with_metadata(manifest, deletionTimestamp="2027-01-01T00:00:00Z", finalizers=["protection"])


def with_owner(manifest, owner):
    return with_metadata(manifest, ownerReferences=[build_owner_reference(owner)])


def create_object(cluster, manifest):
    if manifest["kind"] not in ("PersistentVolume", "StorageClass", "DeviceClass"):
        return cluster.create_object(manifest)
    obj = cluster.api.create_object(manifest)
    return cluster.api.patch_status(obj, **manifest["status"]) if "status" in manifest else obj


def create_objects(cluster, manifests):
    return [create_object(cluster, manifest) for manifest in manifests]


def create_pod(cluster, pod_spec, **options):
    return cluster.create_object(build_pod(gpus=1, pod_spec=pod_spec, **options))


def get_cached_pod(cluster, pod):
    cluster.deliver_events()
    cluster.manager.store.sync_devices()
    return cluster.manager.store.pods[get_uid(pod)]


def get_outcome(cluster, pod):
    """Return the unready dependency of `pod` if it has one, and otherwise the names of its matching nodes."""
    cached_pod, index = get_cached_pod(cluster, pod), NodeIndex(cluster.manager.store.list_nodes())
    nodes = index.get_matching_nodes(cached_pod.requirements.constraints)
    return cached_pod.unready_dependency or {index.names[node] for node in iter_node_indices(nodes)}


def assert_outcome(cluster, pod_spec, manifests, expected):
    """Assert it for pods created before and after `manifests`, and again after a change of leader."""
    pods = [create_pod(cluster, pod_spec)]
    for manifest in manifests:
        cluster.deliver_events()
        create_object(cluster, manifest)
    pods.append(create_pod(cluster, pod_spec))
    assert [get_outcome(cluster, pod) for pod in pods] == [expected] * 2
    cluster.replace_leader()
    assert [get_outcome(cluster, pod) for pod in pods] == [expected] * 2


VOLUME_CASES = {
    "missing claim": ([], (CLAIM, "data", NOT_FOUND)),
    "claim in another namespace": (
        [with_metadata(build_claim(), namespace="other")],
        (CLAIM, "data", NOT_FOUND),
    ),
    "terminating claim": (
        [with_deletion(build_bound_claim()), build_volume("disk")],
        (CLAIM, "data", TERMINATING),
    ),
    "lost claim": ([with_status(build_bound_claim(), phase="Lost")], (CLAIM, "data", LOST)),
    "missing volume": ([build_bound_claim()], ("PersistentVolume", "disk", NOT_FOUND)),
    "no class": ([build_claim()], (CLAIM, "data", UNBOUND)),
    "missing class": ([build_claim(storage_class="fast")], (CLAIM, "data", UNBOUND)),
    "immediate class": (build_delayed_pair(mode="Immediate"), (CLAIM, "data", UNBOUND)),
    "prebound claim": (
        [
            build_claim(storage_class="fast", volume_name="disk"),
            build_storage_class("fast"),
            build_volume("disk"),
        ],
        (CLAIM, "data", UNBOUND),
    ),
    "no affinity": (build_bound_pair(), ALL_NODES),
    "affinity": (build_bound_pair(build_label_term(HOSTNAME_LABEL, "b")), {"b"}),
    "two affinity terms": (build_bound_pair(ZONE_A, ZONE_B), {"a", "b"}),
    "empty affinity term": (build_bound_pair({}, ZONE_B), {"b"}),
    "affinity by field": (build_bound_pair(build_name_term("b")), ALL_NODES),
    "affinity by field and label": (build_bound_pair(build_name_term("b") | ZONE_A), {"a"}),
    "affinity of a migrated volume": (build_bound_pair(ZONE_A, gcePersistentDisk={}), ALL_NODES),
    "zone label": (build_bound_pair(labels={ZONE_LABEL: "a"}), {"a", "plain"}),
    "beta zone label": (build_bound_pair(labels={BETA_ZONE_LABEL: "a"}), {"a", "beta", "plain"}),
    "two zones": (build_bound_pair(labels={ZONE_LABEL: "a__b"}), {"a", "b", "plain"}),
    "invalid zone label": (build_bound_pair(labels={ZONE_LABEL: "a____b"}), ALL_NODES),
    "region label": (
        build_bound_pair(labels={"topology.kubernetes.io/region": "north"}),
        {"region", "plain"},
    ),
    "zone label and affinity": (build_bound_pair(ZONE_A, ZONE_B, labels={ZONE_LABEL: "b"}), {"b"}),
    "bound outside allowed topologies": (
        [
            build_bound_claim(storage_class="fast"),
            build_storage_class("fast", zones="a"),
            build_volume("disk"),
        ],
        ALL_NODES,
    ),
    "delayed binding": (build_delayed_pair(), ALL_NODES),
    "class by annotation": (
        [
            build_claim(annotations={"volume.beta.kubernetes.io/storage-class": "fast"}),
            build_storage_class("fast"),
        ],
        ALL_NODES,
    ),
    "allowed topologies": (build_delayed_pair(zones="a"), {"a"}),
    "available volume elsewhere": (
        [*build_delayed_pair(zones="a"), build_available_volume("disk", ZONE_B)],
        {"a", "b"},
    ),
    "available volume anywhere": (
        [*build_delayed_pair(zones="a"), build_available_volume("disk")],
        ALL_NODES,
    ),
    "volume of another class": (
        [*build_delayed_pair(zones="a"), build_available_volume("disk", storage_class="slow")],
        {"a"},
    ),
    "terminating volume": (
        [*build_delayed_pair(zones="a"), with_deletion(build_available_volume("disk"))],
        {"a"},
    ),
    "reserved volume": ([*build_delayed_pair(zones="a"), build_reserved_volume("Bound")], ALL_NODES),
    "released volume": ([*build_delayed_pair(zones="a"), build_reserved_volume("Released")], {"a"}),
    "static volume": (
        [*build_delayed_pair(provisioner=NO_PROVISIONER), build_available_volume("disk", ZONE_B)],
        {"b"},
    ),
    "no static volume": (build_delayed_pair(provisioner=NO_PROVISIONER), set()),
    "too many static volumes": (
        [
            *build_delayed_pair(provisioner=NO_PROVISIONER),
            *(build_available_volume(f"disk-{i}", build_label_term(ZONE_LABEL, f"z{i}")) for i in range(33)),
        ],
        ALL_NODES,
    ),
    "selected node": (build_delayed_pair(SELECTED_NODE_B), {"b"}),
    "selected node outside topologies": (build_delayed_pair(SELECTED_NODE_B, zones="a"), set()),
}


@pytest.mark.parametrize(("manifests", "expected"), VOLUME_CASES.values(), ids=VOLUME_CASES)
def test_volume_rules(cluster, manifests, expected):
    assert_outcome(cluster, DATA_SPEC, manifests, expected)


ALTERNATIVES = {"name": "gpu", "firstAvailable": [{"deviceClassName": "gpu"}, {"deviceClassName": "tpu"}]}
DEVICE_CASES = {
    "missing template": (TEMPLATE_SPEC, [DEVICE_CLASS], ("ResourceClaimTemplate", "gpu", NOT_FOUND)),
    "template without class": (TEMPLATE_SPEC, [build_claim_template()], ("DeviceClass", "gpu", NOT_FOUND)),
    "template": (TEMPLATE_SPEC, [build_claim_template(), DEVICE_CLASS], ALL_NODES),
    "terminating template": (TEMPLATE_SPEC, [with_deletion(build_claim_template()), DEVICE_CLASS], ALL_NODES),
    "native group": (TEMPLATE_SPEC | {"schedulingGroup": {"podGroupName": "group"}}, [], ALL_NODES),
    "missing claim": (NAMED_CLAIM_SPEC, [DEVICE_CLASS], ("ResourceClaim", "gpu", NOT_FOUND)),
    "claim": (NAMED_CLAIM_SPEC, [build_resource_claim(), DEVICE_CLASS], ALL_NODES),
    "claim without class": (NAMED_CLAIM_SPEC, [build_resource_claim()], ("DeviceClass", "gpu", NOT_FOUND)),
    "alternative without class": (
        NAMED_CLAIM_SPEC,
        [build_resource_claim(request=ALTERNATIVES), DEVICE_CLASS],
        ("DeviceClass", "tpu", NOT_FOUND),
    ),
    "terminating claim": (
        NAMED_CLAIM_SPEC,
        [with_deletion(build_resource_claim()), DEVICE_CLASS],
        ("ResourceClaim", "gpu", TERMINATING),
    ),
    "allocated claim in use": (NAMED_CLAIM_SPEC, [build_allocated_claim("other")], {"b"}),
    "allocated claim not in use": (NAMED_CLAIM_SPEC, [build_allocated_claim()], ALL_NODES),
}


@pytest.mark.parametrize(("pod_spec", "manifests", "expected"), DEVICE_CASES.values(), ids=DEVICE_CASES)
def test_resource_claim_rules(cluster, pod_spec, manifests, expected):
    assert_outcome(cluster, pod_spec, manifests, expected)


def build_spread_spec(mode):
    return {"topologySpreadConstraints": [{"topologyKey": ZONE_LABEL, "whenUnsatisfiable": mode}]}


def build_affinity_spec(field):
    terms = [{"topologyKey": ZONE_LABEL, "labelSelector": {}}]
    return {"affinity": {field: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}


@pytest.mark.parametrize(
    ("pod_spec", "expected"),
    [
        (build_spread_spec("DoNotSchedule"), {"a", "b"}),
        (build_spread_spec("ScheduleAnyway"), ALL_NODES),
        (build_spread_spec("DoNotSchedule") | {"schedulerName": "other"}, ALL_NODES),
        (build_affinity_spec("podAffinity"), {"a", "b"}),
        (build_affinity_spec("podAntiAffinity"), ALL_NODES),
    ],
)
def test_required_topology_keys(cluster, pod_spec, expected):
    assert_outcome(cluster, pod_spec, [], expected)


def test_constraints_of_all_volumes_and_the_pod_intersect(cluster):
    manifests = [
        *build_bound_pair(build_label_term(HOSTNAME_LABEL, "a", "b", "plain")),
        build_bound_claim("logs", "second"),
        build_volume("second", build_label_term(HOSTNAME_LABEL, "b", "beta", "plain")),
    ]
    pod_spec = build_volumes_spec("data", "logs") | build_spread_spec("DoNotSchedule")
    assert_outcome(cluster, pod_spec, manifests, {"b"})


def test_ephemeral_volume_needs_a_claim_that_the_pod_owns(cluster):
    create_object(cluster, build_volume("disk", ZONE_A, ZONE_B, labels={ZONE_LABEL: "a"}))
    pod = create_pod(cluster, build_ephemeral_spec(), name="pod")
    assert get_outcome(cluster, pod) == (CLAIM, "pod-scratch", NOT_FOUND)
    foreign_claim = create_object(cluster, build_bound_claim("pod-scratch"))
    assert get_outcome(cluster, pod) == (CLAIM, "pod-scratch", IN_USE)
    cluster.api.delete_object(foreign_claim)
    create_object(cluster, with_owner(build_bound_claim("pod-scratch"), pod))
    # The VolumeZone plugin does not read the labels of an ephemeral volume.
    assert get_outcome(cluster, pod) == {"a", "b"}
    assert get_cached_pod(cluster, pod).claims_fingerprint == ""


def test_pod_with_its_claim_needs_no_template(cluster):
    template, device_class = create_objects(cluster, [build_claim_template(), DEVICE_CLASS])
    pod, pod_without_claim = (create_pod(cluster, TEMPLATE_SPEC) for _ in range(2))
    create_object(cluster, with_owner(build_resource_claim("pod-gpu"), pod))
    cluster.api.delete_object(template)
    assert get_outcome(cluster, pod) == ALL_NODES
    assert get_outcome(cluster, pod_without_claim) == ("ResourceClaimTemplate", "gpu", NOT_FOUND)
    cluster.api.delete_object(device_class)
    assert get_outcome(cluster, pod) == ("DeviceClass", "gpu", NOT_FOUND)


def test_pod_is_parsed_between_class_deletion_and_sync(cluster):
    _, device_class = create_objects(cluster, [build_claim_template(), DEVICE_CLASS])
    get_cached_pod(cluster, create_pod(cluster, TEMPLATE_SPEC))
    cluster.api.delete_object(device_class)
    cluster.deliver_events()
    assert get_outcome(cluster, create_pod(cluster, TEMPLATE_SPEC)) == ("DeviceClass", "gpu", NOT_FOUND)


def test_claim_reserved_only_for_the_pod_does_not_restrict_it(cluster):
    pod = create_pod(cluster, NAMED_CLAIM_SPEC)
    create_object(cluster, build_allocated_claim(get_uid(pod)))
    assert get_outcome(cluster, pod) == ALL_NODES


def test_deletions_are_applied(cluster):
    claim, storage_class = create_objects(cluster, build_delayed_pair(zones="a"))
    volumes = create_objects(cluster, [build_available_volume(name, ZONE_B) for name in ("one", "two")])
    pod, outcomes = create_pod(cluster, DATA_SPEC), []
    for obj in (*volumes, storage_class, claim):
        cluster.deliver_events()
        cluster.api.delete_object(obj)
        outcomes.append(get_outcome(cluster, pod))
    assert outcomes == [{"a", "b"}, {"a"}, (CLAIM, "data", UNBOUND), (CLAIM, "data", NOT_FOUND)]


def test_late_deletion_keeps_the_recreated_claim(cluster):
    claim, _ = create_objects(cluster, build_bound_pair())
    pod = create_pod(cluster, DATA_SPEC)
    cluster.deliver_events()
    predecessor = parse_volume_claim(msgspec.json.encode(with_metadata(claim, uid="predecessor")))
    cluster.manager.store.set_volume_claim(predecessor, None)
    assert get_outcome(cluster, pod) == ALL_NODES


def create_holder(cluster, priority=0, access_mode="ReadWriteOncePod"):
    """Create the claim "data", and return a pod on node b that uses it."""
    create_objects(cluster, [build_bound_claim(access_mode=access_mode), build_volume("disk")])
    return create_pod(cluster, DATA_SPEC | {"priority": priority}, node_name="b")


@pytest.mark.parametrize(
    ("options", "pod_spec", "expected"),
    [
        ({}, {}, (CLAIM, "data", IN_USE)),
        ({"priority": 1}, {}, (CLAIM, "data", IN_USE)),
        ({"priority": -1}, {}, {"b"}),
        ({"priority": -1}, {"preemptionPolicy": "Never"}, (CLAIM, "data", IN_USE)),
        ({"access_mode": "ReadWriteOnce"}, {}, ALL_NODES),
    ],
)
def test_claim_that_another_pod_uses(cluster, options, pod_spec, expected):
    create_holder(cluster, **options)
    assert_outcome(cluster, DATA_SPEC | pod_spec, [], expected)


@pytest.mark.parametrize(("grace_seconds", "expected"), [(30, ALL_NODES), (86400, (CLAIM, "data", IN_USE))])
def test_terminating_holder_blocks_only_with_long_grace(cluster, grace_seconds, expected):
    holder, pod = create_holder(cluster), create_pod(cluster, DATA_SPEC)
    cluster.deliver_events()
    cluster.api.delete_object(holder, grace_seconds=grace_seconds)
    assert get_outcome(cluster, pod) == expected
    cluster.remove_pod(holder)
    assert get_outcome(cluster, pod) == ALL_NODES


def test_only_a_bound_unfinished_pod_holds_a_claim(cluster):
    holder = create_holder(cluster)
    pods = [create_pod(cluster, DATA_SPEC) for _ in range(2)]
    assert [get_outcome(cluster, pod) for pod in pods] == [(CLAIM, "data", IN_USE)] * 2
    cluster.api.patch_status(holder, phase="Succeeded")
    assert [get_outcome(cluster, pod) for pod in pods] == [ALL_NODES] * 2
    bind_pods(cluster, [pods[0]], "a")
    assert [get_outcome(cluster, pod) for pod in pods] == [ALL_NODES, (CLAIM, "data", IN_USE)]


def test_holder_conflicts_with_a_preemptor_while_it_waits(cluster):
    holder, resource = create_holder(cluster, priority=-1), f"ReadWriteOncePod claim {DEFAULT_NAMESPACE}/data"
    original = get_cached_pod(cluster, holder).requirements
    preemptor = create_pod(cluster, DATA_SPEC)
    assert [get_cached_pod(cluster, pod).requirements.requests[resource] for pod in (holder, preemptor)] == [
        1,
        1,
    ]
    assert get_cached_pod(cluster, holder).requirements.without_claim_constraints is original
    cluster.remove_pod(preemptor)
    assert get_cached_pod(cluster, holder).requirements is original
    assert resource not in original.requests


def test_equal_constraints_share_requirements(cluster):
    for name, term in (("first", ZONE_A), ("second", ZONE_A), ("third", ZONE_B)):
        create_objects(cluster, [build_bound_claim(name, name), build_volume(name, term)])
    pods = [create_pod(cluster, build_volumes_spec(name)) for name in ("first", "second", "third")]
    first, second, third = (get_cached_pod(cluster, pod).requirements for pod in pods)
    assert first is second is not third
    bind_pods(cluster, [pods[0]], "a")
    bound = get_cached_pod(cluster, pods[0]).requirements
    assert bound is first.without_claim_constraints is third.without_claim_constraints


def test_bound_pod_is_never_unready(cluster):
    pod = create_pod(cluster, DATA_SPEC | NAMED_CLAIM_SPEC)
    assert get_cached_pod(cluster, pod).unready_dependency
    bind_pods(cluster, [pod], "a")
    assert get_outcome(cluster, pod) == ALL_NODES


def test_fingerprint_changes_when_a_claim_is_bound_or_replaced(cluster):
    claim, _, _ = create_objects(cluster, [*build_delayed_pair(), build_volume("disk")])
    pod = create_pod(cluster, DATA_SPEC)

    def get_fingerprint():
        fingerprint = get_cached_pod(cluster, pod).claims_fingerprint
        cluster.replace_leader()
        assert get_cached_pod(cluster, create_pod(cluster, DATA_SPEC)).claims_fingerprint == fingerprint
        return fingerprint

    unbound = get_fingerprint()
    cluster.api.patch_object(claim, {"metadata": {"annotations": SELECTED_NODE_B}})
    assert get_fingerprint() == unbound
    cluster.api.patch_object(claim, build_bound_claim(storage_class="fast"))
    bound = get_fingerprint()
    cluster.api.delete_object(claim)
    create_object(cluster, build_bound_claim(storage_class="fast"))
    assert len({"", unbound, bound, get_fingerprint()}) == 4


@pytest.mark.parametrize(
    ("pod_spec", "manifest"),
    [(NAMED_CLAIM_SPEC, build_resource_claim()), (TEMPLATE_SPEC, build_claim_template())],
)
def test_fingerprint_changes_when_a_device_request_is_replaced(cluster, pod_spec, manifest):
    obj, pod = create_object(cluster, manifest), create_pod(cluster, pod_spec)
    original = get_cached_pod(cluster, pod).claims_fingerprint
    cluster.api.delete_object(obj)
    create_object(cluster, manifest)
    assert get_cached_pod(cluster, pod).claims_fingerprint not in ("", original)


def test_change_resolves_and_emits_only_its_dependents(cluster):
    key = cluster.submit_workload(build_job("user", 1, gpus=1, pod_spec=DATA_SPEC))
    cluster.submit_workload(build_job("other", 8, gpus=1, pod_spec=build_volumes_spec("other")))
    create_pod(cluster, DATA_SPEC, node_name="a")
    cluster.deliver_events()
    store, listener, emitted_keys = cluster.manager.store, StoreListener(), []
    listener.on_group_change = emitted_keys.append
    store.add_listener(listener)
    with patch.object(store, "_resolve_pod", wraps=store._resolve_pod) as resolve_pod:
        for manifest in build_bound_pair(ZONE_A):
            create_object(cluster, manifest)
            cluster.deliver_events()
            assert set(emitted_keys) == {key}
            emitted_keys.clear()
    assert {call.args[0].uid for call in resolve_pod.mock_calls} == set(map(get_uid, cluster.list_pods(key)))


@pytest.mark.parametrize(
    ("plural", "pod_spec", "manifests"),
    [
        ("persistentvolumeclaims", DATA_SPEC, []),
        ("persistentvolumes", DATA_SPEC, build_bound_pair(ZONE_A)),
        ("persistentvolumes", DATA_SPEC, build_delayed_pair(zones="a")),
        ("storageclasses", DATA_SPEC, build_delayed_pair()),
        ("resourceclaims", NAMED_CLAIM_SPEC, []),
        ("resourceclaims", TEMPLATE_SPEC, []),
        ("resourceclaimtemplates", TEMPLATE_SPEC, []),
        ("deviceclasses", TEMPLATE_SPEC, [build_claim_template()]),
    ],
)
@pytest.mark.parametrize("status_code", [403, 404])
def test_unlisted_kind_does_not_block_pods(cluster, monkeypatch, plural, pod_spec, manifests, status_code):
    def reject_request(request):
        if request.target.plural == plural:
            raise ApiError(status_code, "rejected by the test")

    monkeypatch.setattr("webhook.kube.informer._FAILURE_THRESHOLD", 1)
    create_objects(cluster, manifests)
    cluster.api.request_hooks.append(reject_request)
    cluster.replace_leader()
    assert get_outcome(cluster, create_pod(cluster, pod_spec)) == ALL_NODES


def test_pods_are_resolved_once_a_kind_is_listed(cluster):
    cluster.manager.store.set_kind_listed(DependencyKind.VOLUME_CLAIM, False)
    pod = create_pod(cluster, DATA_SPEC)
    assert get_outcome(cluster, pod) == ALL_NODES
    cluster.manager.store.set_kind_listed(DependencyKind.VOLUME_CLAIM, True)
    assert get_outcome(cluster, pod) == (CLAIM, "data", NOT_FOUND)
