"""Groups that the user names, which can span workloads and whose name can be reused."""

import pytest

from sandbox.manifests import build_job, build_pod
from tests.support.fake_api import ObjectId
from tests.support.fake_controllers import list_owned_pods
from tests.support.scenarios import (
    bind_pods,
    finish_pods,
    release_gang,
    remove_pods,
    set_condition,
    ungate_pods,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.api.meta import Key

SETTINGS, KEY = {"group": "named", "group-size": 2}, Key("team", "named")


def fail_job(cluster, name):
    """Fail the Job `name`, which keeps one failed pod."""
    job = cluster.api.get_object(ObjectId("batch/v1", "jobs", KEY.namespace, name))
    first_pod, *other_pods = list_owned_pods(cluster.api, job)
    ungate_pods(cluster, [first_pod])
    cluster.kubelet.finish_pod(first_pod, "Failed")
    remove_pods(cluster, other_pods)
    set_condition(cluster, job, "Failed")


def test_group_waits_for_a_missing_workload_without_timeout(cluster):
    cluster.submit_workload(build_job("half", 1, settings=SETTINGS))
    cluster.sync_status(KEY)
    status = cluster.sync_status(KEY, 10**6)
    assert (status.reason, status.message) == (Reason.WAITING_FOR_PODS, "1 of 2 pods exist")


@pytest.mark.parametrize("deleted_count", [0, 1, 2])
def test_reused_name_gets_a_new_gang(cluster, deleted_count):
    old_pods = [cluster.create_object(build_pod(settings=SETTINGS)) for _ in range(2)]
    cluster.sync_status(KEY)
    bind_pods(cluster, old_pods)
    finish_pods(cluster, old_pods)
    assert cluster.sync_status(KEY).phase == "Succeeded"
    old_gang = cluster.find_gang(KEY)
    remove_pods(cluster, old_pods[:deleted_count])
    new_pod = cluster.create_object(build_pod(settings=SETTINGS))
    status = cluster.sync_status(KEY)
    assert (status.reason, status.message) == (Reason.WAITING_FOR_PODS, "1 of 2 pods exist")
    assert cluster.find_gang(KEY).uid != old_gang.uid
    assert cluster.find_gang(KEY).spec.created_at == new_pod["metadata"]["annotations"][names.CREATED_AT]


@pytest.mark.parametrize("size", [{}, {"group-size": 4}], ids=["implicit size", "explicit size"])
def test_failed_group_can_be_resubmitted(cluster, size):
    first, second = (build_job(name, 4, settings={"group": "named"} | size) for name in "ab")
    release_gang(cluster, first)
    fail_job(cluster, "a")
    assert cluster.sync_status(KEY).phase == "Failed"
    release_gang(cluster, second)
    second = cluster.api.get_object(ObjectId("batch/v1", "jobs", KEY.namespace, "b"))
    spec = cluster.find_gang(KEY).spec
    assert (spec.size, spec.created_at) == (4, second["metadata"]["annotations"][names.CREATED_AT])


def test_failed_workload_can_be_replaced(cluster):
    first, second, replacement = (build_job(name, 2, settings={"group": "named"}) for name in "abc")
    for manifest in (first, second):
        cluster.submit_workload(manifest)
    fail_job(cluster, "a")
    cluster.submit_workload(replacement)
    assert cluster.sync_status(KEY).released_quorum == 4
