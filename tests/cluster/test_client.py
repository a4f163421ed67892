"""muster's API client against a real API server: watches, fencing, lists and errors."""

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from webhook.kube import client
from webhook.kube.informer import parse_identity
from webhook.kube.resources import CONFIG_MAPS, POD_TEMPLATES, PODS


def test_idle_watch_times_out_before_the_server_closes_it(control_plane, namespace, monkeypatch):
    monkeypatch.setattr(client, "_WATCH_READ_TIMEOUT_SECONDS", 0.2)
    api, path = client.create_client(str(control_plane.kubeconfig)), POD_TEMPLATES.build_path(namespace.name)
    resource_version = next(api.list_pages(path)).metadata.version
    # The server sends a bookmark before it closes a watch, so no events means that the client timed out.
    assert list(api.watch(path, resource_version, 20)) == []


def test_fenced_client_reads_but_does_not_write(control_plane, namespace):
    api = client.create_client(str(control_plane.kubeconfig)).with_write_fence(lambda: False)
    path = POD_TEMPLATES.build_path(namespace.name)
    with pytest.raises(client.ApiError, match="lease"):
        api.create(path, {"metadata": {"name": "late"}})
    assert list(api.list_objects(path)) == []


def test_user_client_reads_a_compressed_list(control_plane, namespace):
    namespace.create(manifests.build_object("v1", "ConfigMap", "large", data={"text": "x" * 500_000}))
    api, _ = client.create_user_client(str(control_plane.kubeconfig), None)
    assert b"x" * 500_000 in api.get(CONFIG_MAPS.build_path(namespace.name))


def test_races_are_distinguished_from_permanent_errors(control_plane, namespace):
    api = client.create_client(str(control_plane.kubeconfig))
    pod = namespace.create(manifests.build_pod("pod"))
    namespace.api.patch(pod, {"metadata": {"finalizers": ["example.com/keep"]}})

    def get_api_error(call, *arguments):
        with pytest.raises(client.ApiError) as raised:
            call(*arguments)
        return raised.value

    path = PODS.build_path(namespace.name, "pod")
    wrong_uid = {"metadata": {"uid": "another"}}
    assert get_api_error(api.patch, path, wrong_uid, client.STRATEGIC_MERGE_PATCH).is_object_deleted
    assert get_api_error(api.patch, path, {"spec": {"hostname": "other"}}).is_permanent
    namespace.api.delete(namespace.namespace_object)
    wait_until(
        lambda: (
            get_api_error(api.create, PODS.build_path(namespace.name), manifests.build_pod("pod")).code == 403
        )
    )
    assert get_api_error(api.create, PODS.build_path(namespace.name), manifests.build_pod("late")).is_race
    namespace.api.patch(pod, {"metadata": {"finalizers": None}})


def test_list_pages_are_bounded_in_bytes_when_objects_grow(control_plane, namespace):
    large_spec = {"containers": [{"name": "c", "image": "i", "env": [{"name": "A", "value": "x" * 350_000}]}]}
    names = [f"a-{index:03}" for index in range(110)] + [f"b-{index:03}" for index in range(40)]
    for name in names:
        namespace.create(
            manifests.build_pod_template(name, pod_spec=large_spec if name.startswith("b") else None)
        )
    api = client.create_client(str(control_plane.kubeconfig))

    pages = [page.items for page in api.list_pages(POD_TEMPLATES.build_path(namespace.name))]

    assert max(sum(map(len, items)) for items in pages) < 6 << 20
    assert len(pages) < 12
    assert [parse_identity(raw_object).name for items in pages for raw_object in items] == names
