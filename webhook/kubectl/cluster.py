"""Reads and patches the cluster with the user's credentials, and converts API errors to `CommandError`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlencode

import msgspec
from msgspec import Raw

from webhook.api import devices, names
from webhook.api.gang import Gang, parse_gang
from webhook.api.kinds import BUILT_IN_KINDS
from webhook.api.meta import Json, Key, ObjectMeta, ObjectReference, PartialObjectMetadata, iter_field_values
from webhook.api.nodes import Node, parse_node
from webhook.api.pods import Pod, parse_pod
from webhook.api.selectors import LabelSelector
from webhook.cache.devices import DeviceInventory
from webhook.kube.client import ApiError, Client, Page, Resource
from webhook.kube.resources import GANGS, NODES, PODS
from webhook.kubectl.errors import CommandError, ForbiddenError, NotFoundError

_UNFINISHED_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"
_LIST_TIMEOUT_SECONDS = 60
# Also the refresh interval of `queue --watch`, which redraws after each watch request.
_WATCH_TIMEOUT_SECONDS = 1
_CLUSTER_SCOPED_PLURALS = ("nodes", "deviceclasses", "resourceslices")
_BUILT_IN_PLURALS = {(kind.api_version, kind.kind): kind.plural for kind in BUILT_IN_KINDS}


class ClusterClient:
    """An API client scoped to `namespace`, or to all namespaces if that is ""."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self.namespace = client, namespace

    def with_all_namespaces(self) -> ClusterClient:
        return ClusterClient(self._client, "")

    def list_gangs(self) -> list[Gang]:
        return list(map(parse_gang, self._list_items(GANGS, self.namespace)))

    def watch_gangs(self) -> Iterator[list[Gang]]:
        """Yield all Gangs now, and again every `_WATCH_TIMEOUT_SECONDS`."""
        while True:
            page = self._fetch_list(GANGS, self.namespace)
            gangs = {gang.key: gang for gang in map(parse_gang, page.items or ())}
            version: str | None = page.metadata.version
            while version:
                yield list(gangs.values())
                version = self._apply_watch_events(gangs, version)

    def _apply_watch_events(self, gangs: dict[Key, Gang], version: str) -> str | None:
        """Update `gangs` from one watch. Return the next resourceVersion, or None if `version` expired."""
        path = GANGS.build_path(self.namespace)
        with _convert_api_errors(f"watch gangs {_describe_scope(self.namespace)}"):
            try:
                for event in self._client.watch(path, version, _WATCH_TIMEOUT_SECONDS):
                    version = _parse_metadata(event.object).resource_version
                    if event.type == "DELETED":
                        gangs.pop(parse_gang(event.object).key, None)
                    elif event.type != "BOOKMARK":
                        gang = parse_gang(event.object)
                        gangs[gang.key] = gang
            except ApiError as error:
                if error.code == 410:
                    return None
                raise
        return version

    def list_nodes(self) -> list[Node]:
        return list(map(parse_node, self._list_items(NODES, "")))

    def list_bound_pods(self) -> list[Pod]:
        """Return the unfinished pods of all namespaces that have a node."""
        items = self._list_items(PODS, "", fieldSelector=f"spec.nodeName!=,{_UNFINISHED_SELECTOR}")
        match_all = LabelSelector()
        return [parse_pod(raw, match_all) for raw in items]

    def load_devices(self) -> DeviceInventory:
        """Return the cluster's DeviceClasses and, if there are any, its ResourceSlices and ResourceClaims."""

        def list_objects(plural: str) -> list[Json]:
            items = self._list_items(Resource(devices.API_VERSION, plural), "")
            return [msgspec.json.decode(raw) for raw in items]

        inventory = DeviceInventory()
        for device_class in map(devices.parse_device_class, list_objects("deviceclasses")):
            inventory.classes[device_class.name] = device_class
        if inventory.classes:
            for resource_slice in map(devices.parse_resource_slice, list_objects("resourceslices")):
                inventory.slices[resource_slice.uid] = resource_slice
            for claim in map(devices.parse_resource_claim, list_objects("resourceclaims")):
                inventory.claims.add(claim.uid, claim.pod_uid, claim)
        return inventory

    def list_unfinished_pods(self, gang: Gang) -> list[ObjectMeta]:
        if not names.is_object_name(gang.name, names.MAX_LABEL_LENGTH):
            return []
        selectors = {"labelSelector": f"{names.GROUP}={gang.name}", "fieldSelector": _UNFINISHED_SELECTOR}
        return list(map(_parse_metadata, self._list_items(PODS, gang.namespace, **selectors)))

    def get_metadata(self, reference: ObjectReference) -> ObjectMeta:
        description = self._describe_object(reference)
        with _convert_api_errors(f"get {description}", f"{description} does not exist"):
            return _parse_metadata(self._client.get(self._build_path(reference)))

    def patch_metadata(self, reference: ObjectReference, metadata: Json) -> None:
        """Merge-patch `metadata`. `reference.uid`, if set, protects a newer object of the same name."""
        body = {"metadata": metadata | ({"uid": reference.uid} if reference.uid else {})}
        description = self._describe_object(reference)
        with _convert_api_errors(f"patch {description}", f"{description} does not exist"):
            self._client.patch(self._build_path(reference), body)

    def _list_items(self, resource: Resource, namespace: str, **query: str) -> Sequence[Raw]:
        return self._fetch_list(resource, namespace, **query).items or ()

    def _fetch_list(self, resource: Resource, namespace: str, **query: str) -> Page:
        # resourceVersion=0 is served from the watch cache in one response; pages would be read from etcd.
        url = f"{resource.build_path(namespace)}?{urlencode(query | {'resourceVersion': '0'})}"
        scope = "" if resource.plural in _CLUSTER_SCOPED_PLURALS else f" {_describe_scope(namespace)}"
        not_found_message = "muster is not installed: the Gang CRD is missing" if resource is GANGS else ""
        with _convert_api_errors(f"list {resource.plural}{scope}", not_found_message):
            return msgspec.json.decode(self._client.get(url, _LIST_TIMEOUT_SECONDS), type=Page)

    def _describe_object(self, reference: ObjectReference) -> str:
        return f"{reference.kind.lower()}/{reference.name} {_describe_scope(self.namespace)}"

    def _build_path(self, reference: ObjectReference) -> str:
        api_version = reference.api_version
        plural = _BUILT_IN_PLURALS.get((api_version, reference.kind)) or self._discover_plural(reference)
        return Resource(api_version, plural).build_path(self.namespace, reference.name)

    def _discover_plural(self, reference: ObjectReference) -> str:
        """Look up the plural of a custom kind in the discovery API."""
        if all(map(names.is_object_name, reference.api_version.split("/"))):
            resource_list = msgspec.json.decode(self._client.get(f"/apis/{reference.api_version}"))
            for resource in iter_field_values(resource_list, "resources.*"):
                if resource["kind"] == reference.kind and "/" not in resource["name"]:
                    return str(resource["name"])
        raise CommandError(f"the cluster has no kind {reference.kind} in {reference.api_version}")


def _parse_metadata(raw: bytes | Raw) -> ObjectMeta:
    return msgspec.json.decode(raw, type=PartialObjectMetadata).metadata


def _describe_scope(namespace: str) -> str:
    return f'in the namespace "{namespace}"' if namespace else "in all namespaces"


@contextmanager
def _convert_api_errors(action: str, not_found_message: str = "") -> Iterator[None]:
    """Re-raise an API or decoding error as a `CommandError` that names `action`."""
    try:
        yield
    except ApiError as error:
        if error.code == 401:
            raise CommandError("the API server does not accept your credentials; log in again") from None
        # Admission denials are 403 too, and keep their own message.
        if error.code == 403 and "is forbidden: User" in str(error):
            raise ForbiddenError(f"you are not allowed to {action}") from None
        if error.is_object_deleted:
            raise NotFoundError(not_found_message or f"cannot {action}: {error}") from None
        raise CommandError(f"cannot {action}: {error}") from None
    except msgspec.DecodeError:
        raise CommandError(f"cannot {action}: the response is not from a Kubernetes API server") from None
