"""The chart on a real API server, with no muster replica running.

With `failurePolicy: Fail`, any request that matches a webhook fails, which reveals the webhooks' scope.
"""

import json

import pytest

from sandbox import manifests
from sandbox.api import ApiError, wait_until
from sandbox.binaries import ROOT
from sandbox.controlplane import ControlPlane
from sandbox.process import find_free_port

OWNER = {"apiVersion": "apps/v1", "name": "owner", "uid": "1", "controller": True}
RELABEL = {"metadata": {"labels": {"new": "label"}}}
ANNOTATE = {"metadata": {"annotations": {"new": "note"}}}
FINALIZE = {"metadata": {"finalizers": ["example.com/hold"]}}


def find_called_webhook(request, *arguments, **options):
    """Call `request`, and return the short name of the first webhook that it matches, or None."""
    try:
        request(*arguments, **options)
    except ApiError as error:
        if "failed calling webhook" not in error.message:
            raise
        return error.message.split('"')[1].removesuffix(".muster.dev")
    return None


def build_bound_pod(**metadata):
    pod = manifests.build_pod(node_name="node")
    pod["metadata"] |= metadata
    return pod


def deploy_chart(control_plane, subcommand, helm_version):
    values = {
        "failurePolicy": "Fail",
        "service": {"port": find_free_port()},
        "networkPolicy": {"enabled": True},
    }
    arguments = [subcommand, "muster", ROOT / "charts/muster", "--namespace=ops", "--values=-"]
    return control_plane.run_helm(*arguments, version=helm_version, input=json.dumps(values))


@pytest.fixture(params=[3, 4], ids=["helm3", "helm4"])
def helm_version(request):
    return request.param


@pytest.fixture
def control_plane():
    with ControlPlane(scheduler=False, controller_manager=False) as control_plane:
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        control_plane.api.create(manifests.build_namespace("ops", labels=restricted))
        control_plane.api.create(manifests.build_namespace("team"))
        yield control_plane


def test_pods_are_restricted_and_upgrade_keeps_runtime_fields(control_plane, helm_version):
    api = control_plane.api.with_namespace("ops")
    assert "muster.dev/enabled=true" in deploy_chart(control_plane, "install", helm_version).stdout
    hooks = control_plane.run_helm("get", "hooks", "muster", "--namespace=ops", version=helm_version).stdout
    control_plane.run_kubectl("create", "--filename=-", input=hooks)
    for owner in [api.get("Deployment", "muster"), api.get("Job", "muster-uninstall")]:
        api.create(manifests.build_object("v1", "Pod", "pod-", spec=owner["spec"]["template"]["spec"]))
    with pytest.raises(ApiError, match="violates PodSecurity"):
        api.create(manifests.build_pod())

    injection = [{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": "Y2E="}]
    api.patch("MutatingWebhookConfiguration", injection, "muster", type="json")
    api.patch("Secret", {"data": {"ca.crt": "Y2E="}}, "muster-tls")
    api.patch("Lease", {"spec": {"holderIdentity": "one"}}, "muster")
    deploy_chart(control_plane, "upgrade", helm_version)
    hook = api.get("MutatingWebhookConfiguration", "muster")["webhooks"][0]
    assert hook["clientConfig"]["caBundle"] == "Y2E="
    assert api.get("Secret", "muster-tls")["data"] == {"ca.crt": "Y2E="}
    assert api.get("Lease", "muster")["spec"] == {"holderIdentity": "one"}


def test_api_server_calls_webhooks_only_in_scope(control_plane):
    api = control_plane.api.with_namespace("team")
    standalone_pod, job = api.create(build_bound_pod()), api.create(manifests.build_job())
    deploy_chart(control_plane, "install", 4)
    wait_until(lambda: find_called_webhook(api.create, build_bound_pod()) == "pods")
    wait_until(
        lambda: find_called_webhook(api.create, manifests.build_deployment(), dry_run=True) == "workloads"
    )

    owned_pod = build_bound_pod(ownerReferences=[OWNER | {"kind": "ReplicaSet"}])
    assert find_called_webhook(api.create, owned_pod) == "pods"
    assert find_called_webhook(
        api.create, build_bound_pod(ownerReferences=[OWNER | {"kind": "DaemonSet", "controller": None}])
    )
    assert not find_called_webhook(
        api.create, build_bound_pod(ownerReferences=[OWNER | {"kind": "DaemonSet"}])
    )
    assert not find_called_webhook(
        api.create, build_bound_pod(annotations={"kubernetes.io/config.mirror": "x"})
    )
    assert not find_called_webhook(api.create, build_bound_pod(labels={"muster.dev/ignore": "true"}))
    assert not find_called_webhook(api.create, build_bound_pod(namespace="default"))
    api.patch("Namespace", {"metadata": {"labels": {"muster.dev/enabled": "true"}}}, "kube-system")
    assert not find_called_webhook(api.create, build_bound_pod(namespace="kube-system"))

    namespace = api.get("Namespace", "team")
    for target, hook in [(standalone_pod, "pods"), (job, "workloads"), (namespace, "namespaces")]:
        assert (
            find_called_webhook(api.patch, target, RELABEL)
            == find_called_webhook(api.patch, target, ANNOTATE)
            == hook
        )
        assert not find_called_webhook(api.patch, target, FINALIZE)
    assert find_called_webhook(api.patch, job, {"spec": {"suspend": True}}) == "workloads"
    assert find_called_webhook(api.create, manifests.build_namespace("new")) == "namespaces"

    # /mutate fails first, so remove it to observe whether a creation calls /validate.
    api.delete("MutatingWebhookConfiguration", "muster")
    wait_until(lambda: not find_called_webhook(api.create, owned_pod))
    assert find_called_webhook(api.create, build_bound_pod()) == "pods"
    assert not find_called_webhook(
        api.patch, namespace, {"metadata": {"labels": {"muster.dev/enabled": None}}}
    )
