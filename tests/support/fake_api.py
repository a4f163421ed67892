"""An in-memory Kubernetes API server, and a `Client` that is connected to it.

Objects are plain JSON. A stored object is never modified in place, and callers must not modify one either.
Watch events are delivered only by `FakeApi.deliver_events`, so a test determines how far each cache lags.
"""

import re
from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from math import inf
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec
from gevent.queue import JoinableQueue

from webhook.kube.client import STRATEGIC_MERGE_PATCH, ApiError, Client, StatusCause, WatchEvent

_DEFAULT_GRACE_SECONDS = 30
# The lists that a strategic merge patch merges, and the field that identifies an item of each.
_MERGE_KEYS = {"schedulingGates": "name", "conditions": "type", "ownerReferences": "uid"}
_DELETE_FINALIZERS = "$deleteFromPrimitiveList/finalizers"
_SERVER_METADATA = ("uid", "creationTimestamp", "deletionTimestamp", "generation", "resourceVersion")
_PATH = re.compile(
    r"/(?:api|apis(?=/[^/]+/))/(?P<api_version>v1|[^/]+/[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+))?(?:/(?P<subresource>[^/]+))?"
)


class ObjectId(NamedTuple):
    """Identifies an object, or a collection if `name` is empty."""

    api_version: str
    plural: str
    namespace: str = ""
    name: str = ""


class Request(NamedTuple):
    """A request of a `FakeClient`."""

    method: str
    target: ObjectId
    subresource: str
    query: dict
    body: dict | None

    @property
    def is_write(self):
        return self.method != "GET" and "dryRun" not in self.query


class Change(NamedTuple):
    """A stored write. `old` is None for a creation, and `new` for a deletion."""

    target: ObjectId
    version: int
    old: dict | None
    new: dict | None


class _Watch(NamedTuple):
    collection: ObjectId
    query: dict
    events: JoinableQueue


class FakeApi:
    """Each method raises ApiError as the API server does. A `target` is an object or an `ObjectId`."""

    def __init__(self, clock):
        self.clock = clock
        self.requests, self.changes = [], []
        # Each gets a `Request` before it is served, and may raise ApiError to reject it.
        self.request_hooks = []
        # Each gets an object that is being created, and may modify it or raise ApiError.
        self.admission_hooks = []
        # Each gets a `Change` as soon as it is stored.
        self.change_hooks = []
        # Both by (apiVersion, plural).
        self._objects, self._watches = defaultdict(dict), defaultdict(list)
        self._undelivered = []
        self._creation_counts = Counter()

    def find_object(self, target):
        target = get_object_id(target)
        return self._objects[target.api_version, target.plural].get(target)

    def get_object(self, target):
        if (obj := self.find_object(target)) is None:
            target = get_object_id(target)
            raise ApiError(404, f'{target.plural} "{target.name}" not found')
        return obj

    def list_objects(self, api_version, plural, namespace="", **query):
        """Return the objects in order of creation. `query` may have `labelSelector` and `fieldSelector`."""
        objects = self._objects[api_version, plural].values()
        if not (namespace or query):
            return list(objects)
        return [obj for obj in objects if _matches_query(obj, namespace, query)]

    def create_object(self, manifest, *, is_dry_run=False, skip_admission=False):
        obj = _copy_json(manifest)
        metadata, kind = obj["metadata"], obj["kind"]
        for hook in () if skip_admission else self.admission_hooks:
            hook(obj)
        self._creation_counts[kind] += 1
        serial = self._creation_counts[kind]
        metadata["name"] = metadata.get("name") or f"{metadata['generateName']}{serial:05}"
        metadata |= {"uid": f"{kind.lower()}-uid-{serial}", "generation": 1}
        metadata["creationTimestamp"] = format_time(self.clock())
        if self.find_object(obj):
            raise ApiError(409, f'{kind} "{metadata["name"]}" already exists')
        if kind != "Node":
            obj.pop("status", None)
        if kind == "Pod":
            obj["status"] = {"phase": "Pending"}
        return obj if is_dry_run else self._store_change(None, obj)

    def replace_object(self, obj, subresource="", *, is_dry_run=False):
        """`subresource` is "" or "status". `obj`'s UID and resourceVersion, if set, are preconditions."""
        old, metadata = self.get_object(obj), obj["metadata"]
        if metadata.get("uid", old["metadata"]["uid"]) != old["metadata"]["uid"]:
            causes = [StatusCause(reason="FieldValueInvalid", field="metadata.uid")]
            raise ApiError(422, "metadata.uid: field is immutable", causes)
        if metadata.get("resourceVersion") not in (None, old["metadata"]["resourceVersion"]):
            raise ApiError(409, "the object has been modified")
        if subresource == "status":
            new = _with_status(old, obj)
        else:
            server_fields = {key: old["metadata"][key] for key in _SERVER_METADATA if key in old["metadata"]}
            new = _with_status(obj, old) | {"metadata": metadata | server_fields}
            if is_terminating(old) and set(get_finalizers(new)) - set(get_finalizers(old)):
                raise ApiError(422, "metadata.finalizers: none can be added to an object that is deleted")
            if new.get("spec") != old.get("spec"):
                _validate_spec_update(old, new)
                new["metadata"]["generation"] += 1
        return new if is_dry_run or new == old else self._store_change(old, new)

    def patch_object(self, target, patch, subresource="", *, is_strategic=False, is_dry_run=False):
        """Apply a JSON merge patch or a strategic merge patch. `subresource` is "", "status" or "scale"."""
        patched = _apply_patch(self.get_object(target), _copy_json(patch), is_strategic)
        return self.replace_object(patched, subresource, is_dry_run=is_dry_run)

    def patch_status(self, target, **fields):
        """Merge `fields` into the status. `conditions` are merged by type."""
        return self.patch_object(target, {"status": fields}, "status", is_strategic=True)

    def delete_object(self, target, *, grace_seconds=None, uid=None):
        """An object is removed once it has no finalizer, and a bound pod only by `grace_seconds=0`."""
        old = self._get_with_precondition(target, uid)
        if old["kind"] != "Pod" or not old["spec"].get("nodeName") or is_finished(old):
            grace_seconds = 0
        elif grace_seconds is None:
            grace_seconds = old["spec"].get("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS)
        if not grace_seconds and not old["metadata"].get("finalizers"):
            self._store_change(old, None)
        elif grace_seconds < old["metadata"].get("deletionGracePeriodSeconds", inf):
            deletion = {
                "deletionTimestamp": format_time(self.clock() + grace_seconds),
                "deletionGracePeriodSeconds": grace_seconds,
            }
            self._store_change(old, old | {"metadata": old["metadata"] | deletion})

    def evict_pod(self, target, *, uid=None, is_dry_run=False):
        """Delete the pod unless a PodDisruptionBudget's `status.disruptionsAllowed` is exhausted."""
        pod = self._get_with_precondition(target, uid)
        pdb = self._check_budget(pod)
        if is_dry_run:
            return
        if pdb:
            self.patch_status(pdb, disruptionsAllowed=pdb["status"]["disruptionsAllowed"] - 1)
        self.disrupt_pod(pod, "EvictionByEvictionAPI")

    def disrupt_pod(self, pod, reason):
        """Add the DisruptionTarget condition with `reason` to `pod`, and delete it."""
        condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
        self.delete_object(self.patch_status(pod, conditions=[condition]))

    def list_budgets(self, pod):
        """Return the PodDisruptionBudgets that select `pod`."""
        metadata = pod["metadata"]
        pdbs = self.list_objects("policy/v1", "poddisruptionbudgets", metadata["namespace"])
        return [
            pdb for pdb in pdbs if matches_selector(pdb["spec"].get("selector"), metadata.get("labels", {}))
        ]

    def bind_pod(self, target, node_name):
        old = self.get_object(target)
        if old["spec"].get("schedulingGates") or old["spec"].get("nodeName") or is_terminating(old):
            raise ApiError(409, f"pod {old['metadata']['name']} is gated, bound or terminating")
        condition = {"type": "PodScheduled", "status": "True", "reason": None, "message": None}
        status = {
            "conditions": [condition | {"lastTransitionTime": format_time(self.clock())}],
            "nominatedNodeName": None,
        }
        patch = {"spec": {"nodeName": node_name}, "status": status}
        return self._store_change(old, _apply_patch(old, patch, is_strategic=True))

    def deliver_events(self):
        """Deliver the pending watch events in order, and return once their watchers have processed them."""
        undelivered, self._undelivered = self._undelivered, []
        for queue, batch in groupby(undelivered, key=lambda item: item[0]):
            for _, event in batch:
                queue.put(event)
            queue.join()

    def watch_objects(self, collection, resource_version, query):
        """Yield the events after `resource_version`, blocking the calling greenlet between deliveries."""
        watch = _Watch(collection, query, JoinableQueue())
        resource = collection.api_version, collection.plural
        for change in self.changes[int(resource_version) :]:
            if (change.target.api_version, change.target.plural) == resource:
                self._enqueue_event(watch, change)
        self._watches[resource].append(watch)
        try:
            while True:
                yield watch.events.get()
                watch.events.task_done()
        finally:
            self._watches[resource].remove(watch)
            self._undelivered = [item for item in self._undelivered if item[0] is not watch.events]

    def serve_request(self, request, is_strategic):
        """Log `request`, and return the JSON of its response."""
        self.requests.append(request)
        for hook in self.request_hooks:
            hook(request)
        target, body, is_dry_run = request.target, request.body, "dryRun" in request.query
        match request.method, request.subresource:
            case "GET", "" if target.name:
                return self.get_object(target)
            case "GET", "":
                items = self.list_objects(
                    target.api_version, target.plural, target.namespace, **request.query
                )
                return {"metadata": {"resourceVersion": str(len(self.changes))}, "items": items}
            case "POST", "":
                return self.create_object(_with_identity(body, target), is_dry_run=is_dry_run)
            case "POST", "eviction":
                uid = body["deleteOptions"]["preconditions"]["uid"]
                return self.evict_pod(target, uid=uid, is_dry_run=is_dry_run)
            case "PUT", "" | "status":
                obj = _with_identity(body, target)
                return self.replace_object(obj, request.subresource, is_dry_run=is_dry_run)
            case "PATCH", "" | "status" | "scale":
                return self.patch_object(
                    target, body, request.subresource, is_strategic=is_strategic, is_dry_run=is_dry_run
                )
            case "DELETE", "" if not is_dry_run:
                return self.delete_object(target, uid=body["preconditions"]["uid"])
        raise NotImplementedError(f"FakeApi does not serve {request}")

    def _check_budget(self, pod):
        """Return the budget that evicting `pod` consumes, if any, or raise ApiError if one forbids it."""
        if pod["status"]["phase"] != "Running" or is_terminating(pod) or not (pdbs := self.list_budgets(pod)):
            return None
        if len(pdbs) > 1:
            raise ApiError(500, "This pod has more than one PodDisruptionBudget")
        status = pdbs[0].get("status", {})
        is_budget_met = status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0
        if is_budget_met and not find_true_condition(pod, "Ready"):
            return None
        if status.get("disruptionsAllowed", 0) < 1:
            message = "Cannot evict pod as it would violate the pod's disruption budget."
            raise ApiError(429, message, [StatusCause(reason="DisruptionBudget")])
        return pdbs[0]

    def _get_with_precondition(self, target, uid):
        obj = self.get_object(target)
        if uid not in (None, obj["metadata"]["uid"]):
            raise ApiError(409, f"precondition failed: the object's UID is not {uid}")
        return obj

    def _store_change(self, old, new):
        """Return the stored object. Removing the last finalizer of a deleted object removes the object."""
        target, version = get_object_id(new or old), len(self.changes) + 1
        resource = target.api_version, target.plural
        if new:
            metadata = new["metadata"] | {"resourceVersion": str(version)}
            new = self._objects[resource][target] = new | {"metadata": metadata}
        else:
            del self._objects[resource][target]
        change = Change(target, version, old, new)
        self.changes.append(change)
        for watch in self._watches[resource]:
            self._enqueue_event(watch, change)
        for hook in self.change_hooks:
            hook(change)
        if new and metadata.get("deletionGracePeriodSeconds") == 0 and not metadata.get("finalizers"):
            self._store_change(new, None)
        return new

    def _enqueue_event(self, watch, change):
        was_selected, is_selected = (
            obj is not None and _matches_query(obj, watch.collection.namespace, watch.query)
            for obj in (change.old, change.new)
        )
        if is_selected:
            event_type, obj = "MODIFIED" if was_selected else "ADDED", change.new
        elif was_selected:
            metadata = change.old["metadata"] | {"resourceVersion": str(change.version)}
            event_type, obj = "DELETED", change.old | {"metadata": metadata}
        else:
            return
        event = WatchEvent(event_type, msgspec.Raw(msgspec.json.encode(obj)))
        self._undelivered.append((watch.events, event))


class FakeClient(Client):
    """Replaces only the transport, so that `Client` still builds each request."""

    def __init__(self, api):
        self._api, self._can_write = api, lambda: True
        # If set, the process crashes at its first write after this many more. No later request is served.
        self.writes_until_crash = None
        self.has_crashed = False

    def watch(self, path, resource_version, timeout_seconds, **query):
        collection, _ = _parse_path(path)
        return self._api.watch_objects(collection, resource_version, query)

    def _send_request(self, method, path, body=None, *, content_type="application/json", **_limits):
        path, _, query = path.partition("?")
        request = Request(method, *_parse_path(path), dict(parse_qsl(query)), _copy_json(body))
        if request.is_write and self.writes_until_crash is not None:
            self.has_crashed |= self.writes_until_crash == 0
            self.writes_until_crash -= 1
        if self.has_crashed or (method != "GET" and not self._can_write()):
            raise ApiError(0, "the client is disconnected")
        return msgspec.json.encode(self._api.serve_request(request, content_type == STRATEGIC_MERGE_PATCH))


def get_object_id(target):
    if isinstance(target, ObjectId):
        return target
    metadata, kind = target["metadata"], target["kind"].lower()
    plural = f"{kind}es" if kind.endswith("s") else f"{kind}s"
    return ObjectId(target["apiVersion"], plural, metadata.get("namespace", ""), metadata["name"])


def format_time(timestamp):
    """Format `timestamp` as a Kubernetes Time, which is truncated to seconds."""
    return datetime.fromtimestamp(int(timestamp), UTC).isoformat().replace("+00:00", "Z")


def parse_time(text):
    return datetime.fromisoformat(text).timestamp()


def is_finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_terminating(obj):
    return "deletionTimestamp" in obj["metadata"]


def get_finalizers(obj):
    return obj["metadata"].get("finalizers", [])


def find_true_condition(obj, condition_type):
    for condition in obj.get("status", {}).get("conditions", ()):
        if (condition.get("type"), condition.get("status")) == (condition_type, "True"):
            return condition
    return None


@lru_cache(maxsize=1024)
def _parse_path(path):
    """Return the `ObjectId` and the subresource of the URL `path`."""
    if (match := _PATH.fullmatch(path)) is None:
        raise ApiError(404, f"no resource is served at {path}")
    fields = {name: unquote(text) for name, text in match.groupdict("").items()}
    subresource = fields.pop("subresource")
    return ObjectId(**fields), subresource


def _copy_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def _with_identity(body, target):
    """Return `body` with the fields that a request may leave to its path."""
    kind = {"configmaps": "ConfigMap", "events": "Event"}.get(target.plural)
    metadata = body["metadata"] | ({"namespace": target.namespace} if target.namespace else {})
    return {"apiVersion": target.api_version, "kind": kind} | body | {"metadata": metadata}


def _with_status(obj, source):
    """Return `obj` with the status of `source`, or with none if `source` has none."""
    fields = {key: value for key, value in obj.items() if key != "status"}
    return fields | ({"status": source["status"]} if "status" in source else {})


def _validate_spec_update(old, new):
    if old["kind"] != "Pod":
        return
    old_spec, new_spec = old["spec"], new["spec"]
    old_gates = old_spec.get("schedulingGates", [])
    mutable_fields = {"schedulingGates", "activeDeadlineSeconds", "tolerations"}
    mutable_fields |= {"nodeSelector", "affinity"} if old_gates else set()
    for field in (old_spec.keys() | new_spec.keys()) - mutable_fields:
        if old_spec.get(field) != new_spec.get(field):
            raise ApiError(422, f"spec.{field}: field is immutable")
    if any(gate not in old_gates for gate in new_spec.get("schedulingGates", [])):
        raise ApiError(422, "spec.schedulingGates: only deletion is allowed")
    if new_spec.get("activeDeadlineSeconds", inf) > old_spec.get("activeDeadlineSeconds", inf):
        raise ApiError(422, "spec.activeDeadlineSeconds: must not exceed the previous value")


def _apply_patch(value, patch, is_strategic):
    """Return a patched copy of `value`, which shares its unchanged parts."""
    if not isinstance(patch, dict):
        return patch
    result = dict(value) if isinstance(value, dict) else {}
    for key, item in patch.items():
        if item is None:
            result.pop(key, None)
        elif is_strategic and key == _DELETE_FINALIZERS:
            result["finalizers"] = [name for name in result.get("finalizers", ()) if name not in item]
        elif is_strategic and key == "finalizers":
            result[key] = list(dict.fromkeys([*result.get(key, ()), *item]))
        elif is_strategic and key in _MERGE_KEYS:
            result[key] = _merge_lists(result.get(key, []), item, _MERGE_KEYS[key])
        else:
            result[key] = _apply_patch(result.get(key), item, is_strategic)
    return result


def _merge_lists(items, patches, merge_key):
    item_by_key = {item.get(merge_key): item for item in items}
    for patch in patches:
        key = patch.get(merge_key)
        if patch.get("$patch") == "delete":
            item_by_key.pop(key, None)
        else:
            item_by_key[key] = _apply_patch(item_by_key.get(key), patch, is_strategic=True)
    return list(item_by_key.values())


def _matches_query(obj, namespace, query):
    """Selectors are conjunctions of `key=value`, `key!=value`, and for labels `key`."""
    if namespace and obj["metadata"].get("namespace") != namespace:
        return False
    labels = obj["metadata"].get("labels") or {}
    for name, get_value in (
        ("labelSelector", labels.get),
        ("fieldSelector", lambda path: _get_field(obj, path)),
    ):
        for term in query[name].split(",") if query.get(name) else ():
            key, operator, expected = term.partition("=")
            value = get_value(key.removesuffix("!"))
            if ((value == expected) if operator else (value is not None)) == key.endswith("!"):
                return False
    return True


def _get_field(value, path):
    for step in path.split("."):
        value = (value or {}).get(step)
    return value


def matches_selector(selector, labels):
    """`selector` is a LabelSelector. None selects nothing."""
    if selector is None or not selector.get("matchLabels", {}).items() <= labels.items():
        return False
    for term in selector.get("matchExpressions", ()):
        is_match = labels.get(term["key"]) in term["values"] if "values" in term else term["key"] in labels
        if is_match != (term["operator"] in ("In", "Exists")):
            return False
    return True
