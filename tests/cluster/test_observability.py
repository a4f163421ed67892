"""Metrics, logs, Events and read access to Gangs."""

import json
import uuid

import pytest

from sandbox import manifests, tls
from sandbox.api import Api, ApiError, wait_until

ADMISSION_COUNT_METRIC = "muster_admission_duration_seconds_count"


def build_team_member():
    return manifests.build_pod(settings={"group": "team", "group-size": 2})


def test_admissions_are_counted_by_webhook_kind_and_result(namespace, muster):
    replica = muster.wait_for_leader()
    series = [
        {"webhook": "mutate", "kind": "Pod", "verdict": "patched"},
        {"webhook": "validate", "kind": "Pod", "verdict": "allowed"},
        {"webhook": "validate", "kind": "Deployment", "verdict": "denied"},
    ]
    initial_counts = [replica.fetch_metric(ADMISSION_COUNT_METRIC, **labels) for labels in series]
    for _ in range(3):
        namespace.create(manifests.build_pod(), dry_run=True)
        with pytest.raises(ApiError, match="denied"):
            namespace.create(manifests.build_deployment(settings={"min-members": "lots"}))

    for labels, count in zip(series, initial_counts, strict=True):
        wait_until(
            lambda labels=labels, count=count: (
                replica.fetch_metric(ADMISSION_COUNT_METRIC, **labels) >= count + 3
            )
        )
        assert replica.fetch_metric("muster_admission_duration_seconds_sum", **labels) > 0


def test_controller_metrics_are_served_with_admission_metrics(namespace, muster):
    replica = muster.wait_for_leader()
    namespace.create(build_team_member())
    namespace.wait_for_phase("team", "Gathering")

    wait_until(lambda: replica.fetch_metric("muster_gangs", phase="Gathering") >= 1)
    wait_until(lambda: 0 < replica.fetch_metric("muster_oldest_wait_seconds") < 3600)
    assert (replica.fetch_metric("muster_leader"), replica.fetch_metric("muster_caught_up")) == (1, 1)
    expected_names = {
        "muster_workqueue_depth",
        "muster_workqueue_retries_total",
        "muster_unexplained_gated_pods",
    }
    assert expected_names <= replica.fetch_metrics().keys()


def test_logs_are_json_with_request_uid_or_gang_key(namespace, muster, muster_log):
    replica, uid = muster.wait_for_leader(), str(uuid.uuid4())
    request = {
        "uid": uid,
        "kind": {"group": "batch", "version": "v1", "kind": "Job"},
        "operation": "CREATE",
        "namespace": namespace.name,
        "object": manifests.build_job(settings={"min-members": "lots"}),
    }
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    with tls.create_connection_pool(replica, tls.read_tls_secret(muster)["ca.crt"]) as pool:
        assert not pool.request("POST", "/validate", json=review).json()["response"]["allowed"]
    namespace.add_nodes()
    namespace.create(build_team_member())
    namespace.create(build_team_member())
    namespace.wait_for_phase("team", "Running")

    def list_log_values():
        return [value for line in replica.read_logs().split("\n")[:-1] for value in json.loads(line).values()]

    wait_until(lambda: uid in list_log_values(), 5, description="a log line with the request's uid")
    wait_until(
        lambda: f"{namespace.name}/team" in list_log_values(), 5, description="a log line with the Gang's key"
    )


def test_events_are_rate_limited_when_the_message_changes(namespace):
    pods = [namespace.create(manifests.build_pod(settings={"group": "team", "group-size": 100}))]
    event = namespace.wait_for_event(pods[0], "Gathering", "of 100 pods exist")
    assert len(event["message"].encode()) <= 1024
    for _ in range(60):
        namespace.create(manifests.build_pod(settings={"group": "team", "group-size": 100}))
    namespace.wait_for_phase("team", "Gathering", "61 of 100 pods exist")
    assert sum(event.get("count", 1) for event in namespace.list_events(reason="Gathering")) <= 5


def test_view_role_can_only_read_gangs_in_its_namespace(namespace, control_plane):
    namespace.create(manifests.build_object("v1", "ServiceAccount", "viewer"))
    namespace.run_kubectl(
        "create", "rolebinding", "v", "--clusterrole=view", f"--serviceaccount={namespace.name}:viewer"
    )
    gang = namespace.wait_for_gang(namespace.create(manifests.build_pod()))
    viewer = Api(
        control_plane.url, control_plane.create_token(namespace.name, "viewer"), control_plane.ca_file
    )

    assert len(wait_until(lambda: viewer.list("Gang", namespace.name))) == 1
    for forbidden_call in (
        lambda: viewer.list("Gang"),
        lambda: viewer.patch(gang, {"spec": {"active": False}}),
        lambda: viewer.delete(gang),
    ):
        with pytest.raises(ApiError, match="403"):
            forbidden_call()
    viewer.close()
