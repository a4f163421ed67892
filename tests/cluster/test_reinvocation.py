"""Reinvocation: the API server calls muster again after another webhook mutates the pod."""

import base64
import json

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.namespace import get_muster_metadata
from tests.cluster.foreign_webhook import serve_foreign_webhook

SIDECAR = {"name": "sidecar", "image": "busybox"}


@pytest.fixture
def reviewed_pods(namespace, tmp_path):
    """The pods as received by a webhook that runs after muster and injects `SIDECAR`."""
    patch = json.dumps([{"op": "add", "path": "/spec/containers/-", "value": SIDECAR}]).encode()
    response = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
    with serve_foreign_webhook(
        namespace, tmp_path, "MutatingWebhookConfiguration", lambda _: response
    ) as pods:
        yield pods


def test_reinvocation_does_not_patch_the_pod_again(namespace, muster, reviewed_pods):
    def fetch_unpatched_count():
        labels = {"webhook": "mutate", "kind": "Pod", "verdict": "allowed"}
        return muster.wait_for_leader().fetch_metric("muster_admission_duration_seconds_count", **labels)

    job = namespace.create(manifests.build_job("train", 2, suspend=True, settings={"min-members": "all"}))
    named_group_pod = manifests.build_pod(settings={"group": "team", "group-size": 2})
    initial_count = fetch_unpatched_count()
    for pod in (manifests.build_pod(), named_group_pod, manifests.build_pod(owner=job)):
        admitted = namespace.create(pod, dry_run=True)
        assert len(admitted["spec"]["containers"]) == 2
        assert len(get_muster_metadata(admitted)) == 3
        assert get_muster_metadata(admitted) == get_muster_metadata(reviewed_pods[-1])
        assert admitted["spec"].get("schedulingGates") == reviewed_pods[-1]["spec"].get("schedulingGates")
    wait_until(
        lambda: fetch_unpatched_count() >= initial_count + 3, 5, description="3 reinvocations without a patch"
    )
