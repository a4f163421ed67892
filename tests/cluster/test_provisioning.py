"""A gang with a provisioning class requests capacity for all its pods before it queues."""

import concurrent.futures

import pytest

from sandbox import crds, manifests
from sandbox.api import assert_consistently, wait_until
from sandbox.autoscaler import FakeAutoscaler
from sandbox.manifests import GPU
from sandbox.namespace import GROUP_LABEL, is_gated, is_running
from tests.cluster.gangs import (
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_name,
    get_requeue_count,
    get_resource_version,
    get_uids,
    list_object_versions,
    reject_writes,
    set_gang_active,
    wait_for_eviction,
)
from tests.kinds import children
from tests.kinds import manifests as kinds
from tests.kinds.submit import submit_workload

PROVISIONING_CLASS = "best-effort-atomic-scale-up.autoscaling.x-k8s.io"
PROVISIONING_SETTINGS = {"provisioning-class": PROVISIONING_CLASS}
CONSUME_ANNOTATION = "autoscaling.x-k8s.io/consume-provisioning-request"
CLASS_NAME_ANNOTATION = "autoscaling.x-k8s.io/provisioning-class-name"


@pytest.fixture
def autoscaler(namespace):
    """An autoscaler that marks each request Accepted. The test sets all later conditions."""
    with FakeAutoscaler(namespace.api, initial_condition="Accepted") as autoscaler:
        yield autoscaler
    assert autoscaler.failed_request_names == []


def get_consumed_request(pod):
    """Return the request name and provisioning class in the annotations of `pod`, each None if unset."""
    annotations = pod["metadata"].get("annotations", {})
    return annotations.get(CONSUME_ANNOTATION), annotations.get(CLASS_NAME_ANNOTATION)


def list_consumed_requests(namespace):
    """Return the distinct `get_consumed_request` values of all ungated pod versions in `namespace`."""
    return {get_consumed_request(pod) for pod in list_object_versions(namespace, "Pod") if not is_gated(pod)}


def get_owner_uids(obj):
    return [owner["uid"] for owner in obj["metadata"]["ownerReferences"]]


def wait_for_only_request(namespace, request):
    """Wait until only `request` and its PodTemplates exist in `namespace`, or none if it is None."""
    templates = (
        {pod_set["podTemplateRef"]["name"] for pod_set in request["spec"]["podSets"]} if request else set()
    )
    expected = [{get_name(request)} if request else set(), templates]
    wait_until(
        lambda: [
            set(map(get_name, namespace.api.list(kind))) for kind in ("ProvisioningRequest", "PodTemplate")
        ],
        predicate=lambda names: names == expected,
        description=f"only {expected} to exist",
    )


def test_request_describes_the_gang_and_follows_its_templates(namespace, autoscaler):
    settings = PROVISIONING_SETTINGS | {"group": "mixed", "group-size": 5}
    common_options = {
        "settings": settings,
        "annotations": {"provisioning.muster.dev/ValidUntilSeconds": "600"},
    }
    limits_only_container = {
        "name": "main",
        "image": "trainer",
        "resources": {"limits": {GPU: "2", "cpu": "3"}},
    }
    spec = {"containers": [limits_only_container], "hostUsers": False}
    indexed = {"completionMode": "Indexed"}
    namespace.create(manifests.build_job("workers", 3, pod_spec=spec, spec=indexed, **common_options))
    namespace.create(manifests.build_job("chief", 1, gpus=1, **common_options))
    namespace.create(manifests.build_job("launcher", 1, cpu=1, **common_options))

    request = autoscaler.wait_for_request(1)
    gang = assert_stays_gated(namespace, "mixed", 5, phase="Provisioning")
    assert request["spec"]["provisioningClassName"] == PROVISIONING_CLASS
    assert request["spec"]["parameters"] == {"ValidUntilSeconds": "600"}
    assert get_owner_uids(request) == [gang["metadata"]["uid"]]
    pod_sets = sorted(request["spec"]["podSets"], key=lambda pod_set: pod_set["count"])
    assert [pod_set["count"] for pod_set in pod_sets] == [1, 3]
    chief, worker = (
        autoscaler.templates[pod_set["podTemplateRef"]["name"]]["template"]["spec"] for pod_set in pod_sets
    )
    assert chief["containers"][0]["resources"]["requests"] == {GPU: "1"}
    assert worker["containers"][0]["resources"]["requests"] == {GPU: "2", "cpu": "3"}
    assert worker["hostUsers"] is False
    # The nodeSelector is added at pod admission, so the template was built from a pod, not from the Job.
    assert worker["nodeSelector"] == {manifests.POOL_LABEL: namespace.pool}
    assert not any(pod_spec.get("schedulingGates") for pod_spec in (chief, worker))

    expected_owner_uids = [[request["metadata"]["uid"]]] * 2
    wait_until(
        lambda: (
            [get_owner_uids(template) for template in namespace.api.list("PodTemplate")]
            == expected_owner_uids
        )
    )
    initial_templates = {
        get_name(template): template for template in reversed(list_object_versions(namespace, "PodTemplate"))
    }
    initial_request = list_object_versions(namespace, "ProvisioningRequest")[0]
    for template in initial_templates.values():
        assert get_resource_version(template) < get_resource_version(initial_request)
        assert get_owner_uids(template) == [gang["metadata"]["uid"]]
        assert template["metadata"]["labels"][GROUP_LABEL] == "mixed"


def test_pods_are_released_once_the_request_is_provisioned(namespace, autoscaler):
    job = namespace.create(build_gang_job("job", 2, PROVISIONING_SETTINGS))
    request = autoscaler.wait_for_request(1)
    autoscaler.set_conditions(request, "Provisioned", status="False", reason="CapacityIsNotFound")
    assert_stays_gated(namespace, job, 2, phase="Provisioning")
    namespace.wait_for_event(job, "Provisioning")

    # The autoscaler sets Provisioned before the new nodes register.
    autoscaler.set_conditions(request, "Provisioned")
    namespace.wait_for_phase(job, "Starting")
    namespace.add_nodes(1, gpus=2)
    pod_uids = get_uids(namespace.wait_for_pods(job, 2, is_running))
    assert list_consumed_requests(namespace) == {(get_name(request), PROVISIONING_CLASS)}

    autoscaler.set_conditions(request, "BookingExpired")
    assert_consistently(lambda: get_uids(namespace.list_pods(job, is_running)) == pod_uids, 1)
    assert (get_requeue_count(namespace.find_gang(job)), len(autoscaler.requests)) == (0, 1)
    namespace.api.delete(job)
    wait_for_only_request(namespace, None)


@pytest.mark.parametrize(
    "conditions",
    [("Failed",), ("Provisioned", "BookingExpired"), ("Provisioned", "CapacityRevoked"), ()],
    ids=["failed", "booking-expired", "capacity-revoked", "timeout"],
)
def test_failed_provisioning_requeues_with_a_new_request(namespace, autoscaler, conditions):
    namespace.add_nodes(1, gpus=2)
    settings = PROVISIONING_SETTINGS | {
        "requeue-backoff": "500ms",
        "provisioning-timeout": "10m" if conditions else "2s",
    }
    job = namespace.create(build_gang_job("job", 2, settings, backoff_limit=0))
    first_request = autoscaler.wait_for_request(1)
    autoscaler.set_conditions(first_request, *conditions)
    second_request = autoscaler.wait_for_request(2)
    autoscaler.set_conditions(second_request, "Provisioned")

    assert get_name(second_request) != get_name(first_request)
    requeue_state = namespace.wait_for_phase(job, "Running")["status"]["lastRequeueState"]
    assert (requeue_state["count"], requeue_state["reason"]) == (1, "ProvisioningFailed")
    assert list_consumed_requests(namespace) == {(get_name(second_request), PROVISIONING_CLASS)}
    wait_for_only_request(namespace, second_request)


def test_capacity_revoked_after_release_evicts_the_gang(namespace, autoscaler):
    job = namespace.create(build_gang_job("job", 2, PROVISIONING_SETTINGS))
    request = autoscaler.wait_for_request(1)
    autoscaler.set_conditions(request, "Provisioned")
    namespace.wait_for_phase(job, "Starting")
    autoscaler.set_conditions(request, "CapacityRevoked")
    wait_for_eviction(namespace, job, "ProvisioningFailed")
    namespace.wait_for_pods(job, 0)
    wait_for_only_request(namespace, None)


def test_provisioning_failures_count_towards_the_requeue_limit(namespace):
    with FakeAutoscaler(namespace.api, initial_condition="Failed") as autoscaler:
        job = namespace.create(
            build_gang_job("job", 2, PROVISIONING_SETTINGS | {"requeue-backoff": "500ms", "requeue-limit": 1})
        )
        wait_for_eviction(namespace, job, "RequeueLimitExceeded", "Inactive")
        wait_for_only_request(namespace, None)
        set_gang_active(namespace, job)
        autoscaler.wait_for_request(3)
    assert len(set(map(get_name, autoscaler.requests))) == len(autoscaler.requests)


def test_dequeued_pods_stop_consuming_the_request(namespace):
    with FakeAutoscaler(namespace.api):
        settings = PROVISIONING_SETTINGS | {"schedule-timeout": "1s", "provisioning-timeout": "3s"}
        pods = [namespace.create(build_member_pod("bare", 2, settings)) for _ in range(2)]
        namespace.wait_for_gang("bare", message="dequeued without eviction")
        assert any(get_consumed_request(pod)[0] for pod in list_object_versions(namespace, "Pod"))
        remaining_pods = namespace.wait_for_pods(
            "bare", 2, lambda pod: get_consumed_request(pod) == (None, None)
        )
    assert get_uids(remaining_pods) == get_uids(pods)


def test_rejected_create_is_reported_truncated_and_retried(namespace, autoscaler, muster_log):
    muster_log.allow_pattern("no nodes for you")
    with reject_writes(namespace, "CREATE", "provisioningrequests", message="no nodes for you " + "é" * 2000):
        job = namespace.create(build_gang_job("job", 2, PROVISIONING_SETTINGS))
        assert_stays_gated(namespace, job, 2, "no nodes for you", "Provisioning")
        event = namespace.wait_for_event(job, "FailedCreate", "no nodes for you")
    assert len(event["message"].encode()) <= 1024
    assert autoscaler.wait_for_request(1)["spec"]["podSets"][0]["count"] == 2


def test_more_than_32_pod_sets_are_reported(namespace, autoscaler):
    for group, pod_set_count in (("at-limit", 32), ("over-limit", 33)):
        for index in range(pod_set_count):
            namespace.create(
                build_member_pod(group, pod_set_count, PROVISIONING_SETTINGS, cpu=f"{index + 1}m")
            )
    assert len(autoscaler.wait_for_request(1)["spec"]["podSets"]) == 32
    assert_stays_gated(namespace, "over-limit", 33, "32", "Provisioning")
    assert "32" in wait_until(lambda: namespace.list_events(reason="FailedCreate"))[0]["message"]
    assert len(autoscaler.requests) == 1


def test_missing_crd_is_reported_until_it_is_installed(cluster_factory):
    cluster = cluster_factory()
    cluster.install_muster(direct=True)
    namespace = cluster.create_namespace()
    namespace.add_nodes(1, gpus=2)
    job = namespace.create(build_gang_job("job", 2, PROVISIONING_SETTINGS))
    assert_stays_gated(namespace, job, 2, "is not installed", "Provisioning")
    namespace.wait_for_event(job, "FailedCreate", "is not installed")
    crds.install_crds(cluster.api, ["provisioningrequests.autoscaling.x-k8s.io"])
    with FakeAutoscaler(namespace.api):
        namespace.wait_for_pods(job, 2, is_running, timeout=90)


def test_no_request_precedes_its_templates_with_200_gangs(namespace):
    namespace.add_nodes(4, gpus=100)
    jobs = [build_gang_job(f"job-{index}", 2, PROVISIONING_SETTINGS) for index in range(200)]
    with FakeAutoscaler(namespace.api) as autoscaler, concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(namespace.create, jobs))
        wait_until(
            lambda: sum(gang.get("status", {}).get("phase") == "Running" for gang in namespace.list_gangs()),
            180,
            predicate=lambda count: count == 200 or autoscaler.failed_request_names,
            interval=1,
        )
    assert (len(autoscaler.requests), autoscaler.failed_request_names) == (200, [])
    assert not any(map(get_requeue_count, namespace.list_gangs()))


def test_deleted_request_is_recreated(namespace, autoscaler):
    namespace.add_nodes(1, gpus=2)
    job = namespace.create(build_gang_job("job", 2, PROVISIONING_SETTINGS))
    first_request = autoscaler.wait_for_request(1)
    wait_until(
        lambda: get_owner_uids(namespace.api.list("PodTemplate")[0]) == [first_request["metadata"]["uid"]]
    )
    namespace.api.delete(first_request)
    second_request = autoscaler.wait_for_request(2)
    # The garbage collector deletes the first request's templates, so the second must not reuse them.
    template_name = second_request["spec"]["podSets"][0]["podTemplateRef"]["name"]
    assert_consistently(lambda: namespace.api.find_object("PodTemplate", template_name), 1)
    autoscaler.set_conditions(second_request, "Provisioned")
    namespace.wait_for_pods(job, 2, is_running)


def test_released_pods_wait_for_nodes_and_drop_an_expired_request(namespace, autoscaler):
    job = namespace.create(build_gang_job("job", 2, PROVISIONING_SETTINGS | {"schedule-timeout": "1s"}))
    request = autoscaler.wait_for_request(1)
    autoscaler.set_conditions(request, "Provisioned")
    namespace.wait_for_pods(job, 2, lambda pod: get_consumed_request(pod)[0])
    assert_consistently(lambda: namespace.find_gang(job)["status"]["phase"] == "Starting", 3)
    autoscaler.set_conditions(request, "BookingExpired")
    namespace.wait_for_pods(job, 2, lambda pod: get_consumed_request(pod) == (None, None))
    namespace.add_nodes(1, gpus=2)
    assert get_requeue_count(namespace.wait_for_phase(job, "Running")) == 0


def test_every_jobset_stage_gets_its_own_request(namespace, autoscaler):
    namespace.add_nodes(1)
    first_stage, second_stage = (
        kinds.build_replicated_job("first", 1, 2),
        kinds.build_replicated_job("second", 1, 3, dependsOn=[{"name": "first", "status": "Ready"}]),
    )
    jobset, first_job = submit_workload(
        namespace,
        kinds.build_jobset(
            first_stage, second_stage, annotations={"muster.dev/provisioning-class": PROVISIONING_CLASS}
        ),
    )
    autoscaler.set_conditions(autoscaler.wait_for_request(1), "Provisioned")
    namespace.wait_for_pods(first_job, 2, is_running)
    (second_job,) = map(namespace.create, children.build_jobset_jobs(jobset, [second_stage]))
    request = autoscaler.wait_for_request(2)
    assert [pod_set["count"] for pod_set in request["spec"]["podSets"]] == [3]
    autoscaler.set_conditions(request, "Provisioned")
    assert {get_consumed_request(pod)[0] for pod in namespace.wait_for_pods(second_job, 3, is_running)} == {
        get_name(request)
    }
