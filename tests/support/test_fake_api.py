"""The API server semantics on which the tests that use `FakeApi` depend."""

import pytest

from sandbox.manifests import build_job, build_object, build_pod
from tests.support.fake_api import FakeApi, FakeClient, format_time, is_terminating
from webhook.kube.client import ApiError
from webhook.kube.informer import parse_identity

POD_PATH = "/api/v1/namespaces/team/pods/pod"


@pytest.fixture
def api():
    return FakeApi(lambda: 0)


@pytest.fixture
def pod(api):
    return api.create_object(build_pod("pod", namespace="team", labels={"app": "a"}))


def test_stale_version_and_wrong_uid_are_races(api, pod):
    api.patch_status(pod, phase="Running")
    for metadata, code in (
        ({"resourceVersion": pod["metadata"]["resourceVersion"]}, 409),
        ({"uid": "other"}, 422),
    ):
        with pytest.raises(ApiError) as raised:
            FakeClient(api).patch(POD_PATH, {"metadata": metadata})
        assert (raised.value.code, raised.value.is_race) == (code, True)


def test_status_and_spec_are_written_separately(api):
    job = api.create_object(build_job(namespace="team"))
    patch = {"spec": {"suspend": True}, "status": {"active": 1}}
    job = api.patch_object(job, patch)
    assert (job["spec"]["suspend"], "status" in job, job["metadata"]["generation"]) == (True, False, 2)
    job = api.patch_object(job, patch | {"spec": {"suspend": False}}, "status")
    assert (job["spec"]["suspend"], job["status"], job["metadata"]["generation"]) == (True, {"active": 1}, 2)


def test_dry_run_stores_nothing(api, pod):
    FakeClient(api).patch(f"{POD_PATH}?dryRun=All", {"metadata": {"labels": {"app": "b"}}})
    assert api.get_object(pod) == pod


@pytest.mark.parametrize(
    ("query", "is_selected"),
    [
        ({"labelSelector": "app=a,app"}, True),
        ({"labelSelector": "app=a,other"}, False),
        ({"labelSelector": "app!=a"}, False),
        ({"fieldSelector": "metadata.name=pod"}, True),
        ({"fieldSelector": "metadata.name=other"}, False),
    ],
)
def test_list_applies_selectors(api, pod, query, is_selected):
    assert len(list(FakeClient(api).list_objects("/api/v1/pods", **query))) == is_selected


def test_deletion_waits_for_the_kubelet_and_finalizers(api, pod):
    api.patch_object(api.bind_pod(pod, "node"), {"metadata": {"finalizers": ["example.com/test"]}})
    api.delete_object(pod)
    assert api.get_object(pod)["metadata"]["deletionTimestamp"] == format_time(30)
    api.delete_object(pod, grace_seconds=0)
    assert api.find_object(pod)
    api.patch_object(pod, {"metadata": {"finalizers": None}})
    assert api.find_object(pod) is None


def test_strategic_patch_merges_finalizers_until_deletion(api, pod):
    def patch_metadata(metadata):
        return api.patch_object(pod, {"metadata": metadata}, is_strategic=True)["metadata"]["finalizers"]

    patch_metadata({"finalizers": ["a"]})
    assert patch_metadata({"finalizers": ["b"]}) == ["a", "b"]
    assert patch_metadata({"$deleteFromPrimitiveList/finalizers": ["a"]}) == ["b"]
    api.delete_object(pod)
    with pytest.raises(ApiError) as raised:
        patch_metadata({"finalizers": ["a"]})
    assert raised.value.code == 422


def test_eviction_requires_an_allowed_disruption(api, pod):
    client = FakeClient(api)
    api.patch_status(api.bind_pod(pod, "node"), phase="Running")
    spec = {"selector": {"matchLabels": {"app": "a"}}}
    pdb = api.create_object(
        build_object("policy/v1", "PodDisruptionBudget", "pdb", namespace="team", spec=spec)
    )
    with pytest.raises(ApiError) as raised:
        client.evict_pod(parse_identity(client.get(POD_PATH)))
    assert raised.value.is_caused_by("DisruptionBudget")
    with pytest.raises(ApiError):
        client.evict_pod(parse_identity(client.get(POD_PATH)), is_dry_run=True)
    api.patch_status(pdb, disruptionsAllowed=1)
    client.evict_pod(parse_identity(client.get(POD_PATH)), is_dry_run=True)
    assert not is_terminating(api.get_object(pod))
    client.evict_pod(parse_identity(client.get(POD_PATH)))
    assert is_terminating(api.get_object(pod))
    assert api.get_object(pdb)["status"] == {"disruptionsAllowed": 0}


def test_crashed_client_sends_no_more_requests(api, pod):
    client = FakeClient(api)
    client.writes_until_crash = 1
    client.patch(POD_PATH, {})
    for send_request in (lambda: client.patch(POD_PATH, {}), lambda: client.get(POD_PATH)):
        with pytest.raises(ApiError):
            send_request()
    assert len(api.requests) == 1
