"""Queueing and preemption for pods with volumes and other dependencies, against the real kube-scheduler."""

import pytest

from sandbox import manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.namespace import is_running
from tests.cluster.dra import create_claim_template, create_device_class, create_resource_slice
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    get_name,
    get_node_names,
    get_uids,
    wait_for_completion,
)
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

DATA_SPEC = build_volumes_spec("data")
SPREAD_CONSTRAINT = {"topologyKey": "example.com/row", "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 1}


@pytest.fixture
def bound_claim_factory(namespace, cluster_object_factory):
    """A function that creates the claim "data", bound to a volume from `build_volume`'s arguments."""

    def create_bound_claim(*terms, access_mode="ReadWriteOnce", **options):
        cluster_object_factory(build_volume(namespace.name, *terms, access_mode=access_mode, **options))
        claim = namespace.create(build_claim(volume_name=namespace.name, access_mode=access_mode))
        wait_until(
            lambda: namespace.api.get(claim)["status"]["phase"] == "Bound", description="a bound claim"
        )

    return create_bound_claim


@pytest.fixture
def high_priority(priority_class_factory):
    return priority_class_factory("PreemptLowerPriority")


def start_gang(namespace, name, node, **options):
    """Start a gang that uses 2 GPUs of `node`, and that fails if any of its pods is deleted."""
    selector = {HOSTNAME_LABEL: get_name(node)}
    job = namespace.create(build_gang_job(name, 2, node_selector=selector, backoff_limit=0, **options))
    namespace.wait_for_phase(job, "Running")
    return job


def get_running_uids(namespace, job):
    return get_uids(namespace.list_pods(job, is_running))


def assert_resumes_without_failure(namespace, victim, preemptor, pod_count=2):
    namespace.wait_for_event(victim, "Evicted", "Preempted")
    namespace.finish_pods(preemptor)
    namespace.wait_for_pods(victim, pod_count, is_running)
    namespace.finish_pods(victim)
    assert "failed" not in wait_for_completion(namespace, victim)


@pytest.mark.parametrize("restriction", ["affinity", "zone label", "static volume", "spread constraint"])
def test_preemptor_evicts_only_on_the_node_that_it_can_use(
    namespace, high_priority, bound_claim_factory, cluster_object_factory, restriction
):
    (other_node,) = namespace.add_nodes(gpus=2, labels={ZONE_LABEL: "a"})
    (node,) = namespace.add_nodes(gpus=2, labels={ZONE_LABEL: "b", "example.com/row": "1"})
    pod_spec, term = DATA_SPEC, build_label_term(HOSTNAME_LABEL, get_name(node))
    match restriction:
        case "affinity":
            bound_claim_factory(term)
        case "zone label":
            bound_claim_factory(labels={ZONE_LABEL: "b"})
        case "static volume":
            cluster_object_factory(build_storage_class(namespace.name, provisioner=NO_PROVISIONER))
            cluster_object_factory(build_volume(namespace.name, term, storage_class=namespace.name))
            namespace.create(build_claim(storage_class=namespace.name))
        case "spread constraint":
            pod_spec = {"topologySpreadConstraints": [SPREAD_CONSTRAINT]}
    # The bystander starts last, so it would lose the least work.
    victim, bystander = start_gang(namespace, "victim", node), start_gang(namespace, "bystander", other_node)
    bystander_uids = get_running_uids(namespace, bystander)
    preemptor = namespace.create(
        manifests.build_job("preemptor", gpus=2, pod_spec=pod_spec, priority_class=high_priority)
    )
    assert get_node_names(namespace.wait_for_pods(preemptor, 1, is_running)) == {get_name(node)}
    assert get_running_uids(namespace, bystander) == bystander_uids
    assert_resumes_without_failure(namespace, victim, preemptor)


def test_gang_with_a_missing_claim_reserves_nothing(namespace, bound_claim_factory):
    (node,) = namespace.add_nodes(gpus=4)
    first = start_gang(namespace, "first", node)
    gang = namespace.create(build_gang_job("gang", 4, pod_spec=DATA_SPEC))
    namespace.wait_for_gang(gang, phase="Queued", reason="DependencyNotReady", message="data")
    later = start_gang(namespace, "later", node)
    bound_claim_factory()
    namespace.finish_pods(first)
    namespace.finish_pods(later)
    namespace.wait_for_pods(gang, 4, is_running)


@pytest.mark.parametrize("problem", ["unbound claim", "missing template", "missing device class"])
def test_unready_gang_evicts_nothing_until_it_is_ready(
    namespace, high_priority, cluster_object_factory, problem
):
    (node,) = namespace.add_nodes(gpus=2)
    create_resource_slice(namespace, cluster_object_factory, get_name(node), 2)
    victim = start_gang(namespace, "victim", node)
    victim_uids = get_running_uids(namespace, victim)
    pod_spec = {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]}
    match problem:
        case "unbound claim":
            namespace.create(build_claim(storage_class=namespace.name))
            pod_spec = DATA_SPEC
        case "missing template":
            create_device_class(namespace, cluster_object_factory)
        case "missing device class":
            create_claim_template(namespace, 1)
    preemptor = namespace.create(
        build_gang_job("preemptor", 2, pod_spec=pod_spec, priority_class=high_priority)
    )
    namespace.wait_for_gang(preemptor, phase="Queued", reason="DependencyNotReady")
    assert_stays_gated(namespace, preemptor, 2)
    assert_consistently(lambda: get_running_uids(namespace, victim) == victim_uids)
    match problem:
        case "unbound claim":
            cluster_object_factory(build_volume(namespace.name, storage_class=namespace.name))
        case "missing template":
            create_claim_template(namespace, 1)
        case "missing device class":
            create_device_class(namespace, cluster_object_factory)
    namespace.wait_for_pods(preemptor, 2, is_running, timeout=60)
    assert_resumes_without_failure(namespace, victim, preemptor)


def test_gang_with_ephemeral_volumes_runs_on_their_nodes(namespace, cluster_object_factory):
    node_names = [get_name(node) for node in namespace.add_nodes(3, gpus=1)[1:]]
    cluster_object_factory(build_storage_class(namespace.name, provisioner=NO_PROVISIONER))
    for name in node_names:
        term = build_label_term(HOSTNAME_LABEL, name)
        cluster_object_factory(build_volume(name, term, storage_class=namespace.name))
    gang = namespace.create(build_gang_job("gang", 2, pod_spec=build_ephemeral_spec(namespace.name)))
    assert get_node_names(namespace.wait_for_pods(gang, 2, is_running)) == set(node_names)


@pytest.mark.parametrize(
    ("terms", "labels"),
    [([build_name_term("other")], None), ([], {ZONE_LABEL: "other"})],
    ids=["affinity by field", "zone label on a node without one"],
)
def test_gang_runs_despite_a_rule_that_is_not_enforced(namespace, bound_claim_factory, terms, labels):
    (node,) = namespace.add_nodes(gpus=2)
    bound_claim_factory(*terms, labels=labels)
    start_gang(namespace, "gang", node, pod_spec=DATA_SPEC)


def test_read_write_once_pod_claim_goes_by_priority(namespace, high_priority, bound_claim_factory):
    namespace.add_nodes(2, gpus=4)
    bound_claim_factory(access_mode="ReadWriteOncePod")
    options = {"gpus": 1, "pod_spec": DATA_SPEC, "backoff_limit": 0}
    holder = namespace.create(manifests.build_job("holder", **options))
    namespace.wait_for_pods(holder, 1, is_running)
    peer = namespace.create(manifests.build_job("peer", **options))
    namespace.wait_for_gang(peer, phase="Queued", reason="DependencyNotReady")
    namespace.api.patch(peer, {"spec": {"suspend": True}})
    preemptor = namespace.create(manifests.build_job("preemptor", priority_class=high_priority, **options))
    namespace.wait_for_pods(preemptor, 1, is_running)
    assert_resumes_without_failure(namespace, holder, preemptor, pod_count=1)
