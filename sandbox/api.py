"""A thread-safe API server client that sends and returns plain dicts, and polling helpers.

A `target` parameter is either an object, which supplies its own name and namespace, or a kind: "Pod",
"pods" or, if two API groups share the name, "podgroups.scheduling.volcano.sh".

    api.create(manifests.build_job("train", namespace="team"))
    team = api.with_namespace("team")
    wait_until(lambda: team.list("Pod", labels="job-name=train"), predicate=lambda pods: len(pods) == 8)
"""

import contextlib
import copy
import inspect
import pprint
import time
from urllib.parse import urlencode

import msgspec
import urllib3

PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}
_DISCOVERY_MEDIA_TYPE = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_MAX_VALUE_CHARACTERS = 6000


class ApiError(Exception):
    """An error response, with the HTTP status `code` and the server's `reason` and `message`."""

    def __init__(self, code, message, reason=""):
        super().__init__(f"{code} {reason}: {message}")
        self.code, self.message, self.reason = code, message, reason


# An interrupted watch can end in a partial line, which raises DecodeError.
TRANSIENT_ERRORS = (ApiError, urllib3.exceptions.HTTPError, msgspec.DecodeError)


def wait_until(get_value, timeout=30, *, predicate=bool, description=None, interval=0.1):
    """Poll `get_value` every `interval` seconds, and return the first value that satisfies `predicate`.

    `TRANSIENT_ERRORS`, IndexError and AssertionError are retried. KeyError propagates, so that a misspelled
    key fails at once: read a field that is set later with `dict.get`. After `timeout` seconds, raise
    AssertionError with the last value, chained to the error of the last poll if it raised one.
    """
    deadline = time.monotonic() + timeout
    while True:
        value = last_error = None
        try:
            value = get_value()
            if predicate(value):
                return value
        except (*TRANSIENT_ERRORS, IndexError, AssertionError) as error:
            last_error = error
        if time.monotonic() > deadline:
            condition = description or _describe_condition(get_value, predicate)
            message = (
                f"timed out after {timeout} s waiting for {condition}\nlast value: {_format_value(value)}"
            )
            raise AssertionError(
                message + (f"\nlast error: {last_error!r}" if last_error else "")
            ) from last_error
        time.sleep(interval)


def assert_consistently(get_value, duration_seconds=2, *, predicate=bool, description=None):
    """Raise AssertionError if `predicate(get_value())` is false at any poll during `duration_seconds`.

    The error shows the observed value, and `description` or else the source of the check. Put a comparison
    in `predicate`, not in `get_value`, so that the observed value is more informative than False.
    """
    start_time = time.monotonic()
    while (elapsed_seconds := time.monotonic() - start_time) < duration_seconds:
        value = get_value()
        if not predicate(value):
            raise AssertionError(
                f"consistency check failed after {elapsed_seconds:.1f} s of {duration_seconds} s: "
                f"{description or _describe_condition(get_value, predicate)}\n"
                f"observed value: {_format_value(value)}"
            )
        time.sleep(0.1)


def _format_value(value):
    return pprint.pformat(value, width=110)[:_MAX_VALUE_CHARACTERS]


def _describe_condition(get_value, predicate):
    functions = [get_value] if predicate is bool else [get_value, predicate]
    # Two lambdas on one line have the same source.
    return " with predicate ".join(dict.fromkeys(map(_describe_function, functions)))


def _describe_function(function):
    """Return the source lines of a lambda, and the name of any other callable."""
    name = getattr(function, "__name__", None)
    if name == "__eq__":
        return f"value == {_format_value(function.__self__)}"
    if name == "<lambda>":
        with contextlib.suppress(OSError):
            return f"`{' '.join(inspect.getsource(function).split())}`"
    return name or repr(function)


class Api:
    """A client that authenticates with `token`.

    If no namespace is set, `list` and `watch` cover all namespaces and the other methods use `default`.
    """

    def __init__(self, url, token, ca_file):
        self.url, self.namespace = url, None
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._pool = urllib3.connection_from_url(url, ca_certs=str(ca_file), maxsize=256, retries=False)
        self._kinds = {}

    def with_namespace(self, namespace):
        """Return a client that shares this connection pool and defaults to `namespace`."""
        scoped = copy.copy(self)
        scoped.namespace = namespace
        return scoped

    def close(self):
        self._pool.close()

    def send_request(self, method, path, body=None, *, query=None, headers=None, timeout=60, stream=False):
        """Return urllib3's response, or raise `ApiError` if its status is 400 or above."""
        query = urlencode({key: value for key, value in (query or {}).items() if value is not None})
        response = self._pool.urlopen(
            method,
            f"{path}?{query}" if query else path,
            body=None if body is None else msgspec.json.encode(body),
            headers=self._headers | (headers or {}),
            timeout=timeout,
            preload_content=not stream,
        )
        if response.status < 400:
            return response
        status = response.json() if response.data.startswith(b"{") else {"message": response.data.decode()}
        raise ApiError(response.status, status.get("message", ""), status.get("reason", ""))

    def create(self, obj, *, dry_run=False, warnings=None):
        """Create `obj` and return the stored object. Append Warning headers to `warnings`, if given."""
        path = self.build_path(obj, collection=True)
        response = self.send_request("POST", path, obj, query={"dryRun": "All" if dry_run else None})
        if warnings is not None:
            warnings.extend(response.headers.getlist("Warning"))
        return msgspec.json.decode(response.data)

    def get(self, target, name=None, namespace=None):
        return self._request_json("GET", self.build_path(target, name, namespace))

    def find_object(self, target, name=None, namespace=None):
        """Return the object, or None if it does not exist."""
        try:
            return self.get(target, name, namespace)
        except ApiError as error:
            if error.code != 404:
                raise
        return None

    def list(self, kind, namespace=None, *, labels=None, fields=None):
        """Return the objects that match the selector strings `labels` and `fields`."""
        return self.list_with_version(kind, namespace, labels=labels, fields=fields)[0]

    def list_with_version(self, kind, namespace=None, *, labels=None, fields=None):
        """Return the result of `list`, and the resource version to pass to `watch`."""
        path = self.build_path(kind, namespace=namespace, collection=True, all_namespaces=True)
        object_list = self._request_json(
            "GET", path, query={"labelSelector": labels, "fieldSelector": fields}
        )
        type_metadata = {
            "apiVersion": object_list["apiVersion"],
            "kind": object_list["kind"].removesuffix("List"),
        }
        return [type_metadata | item for item in object_list["items"]], object_list["metadata"][
            "resourceVersion"
        ]

    def watch(self, kind, namespace=None, *, resource_version=None, labels=None, fields=None, timeout=60):
        """Yield (event type, object) for `timeout` seconds.

        If `resource_version` is None, the existing objects are yielded first.
        """
        path = self.build_path(kind, namespace=namespace, collection=True, all_namespaces=True)
        query = {"watch": 1, "resourceVersion": resource_version, "timeoutSeconds": timeout}
        query |= {"labelSelector": labels, "fieldSelector": fields}
        response = self.send_request("GET", path, query=query, timeout=timeout + 10, stream=True)
        try:
            for line in response:
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event["type"], event["object"]
        finally:
            response.close()
            response.release_conn()

    def patch(self, target, patch, name=None, namespace=None, *, type="merge", subresource=None):
        """Apply `patch` and return the stored object. `type` is a key of `PATCH_TYPES`.

        Call it as `patch(job, {...})` or `patch("Job", {...}, "train")`.
        """
        path = self.build_path(target, name, namespace) + (f"/{subresource}" if subresource else "")
        return self._request_json("PATCH", path, patch, headers={"Content-Type": PATCH_TYPES[type]})

    def patch_status(self, target, status, name=None, namespace=None):
        """Merge `status` into the status subresource, as the kind's controller would."""
        return self.patch(target, {"status": status}, name, namespace, subresource="status")

    def replace(self, obj):
        return self._request_json("PUT", self.build_path(obj), obj)

    def delete(
        self,
        target,
        name=None,
        namespace=None,
        *,
        propagation="Background",
        grace_period_seconds=None,
        uid=None,
    ):
        options = {"propagationPolicy": propagation, "gracePeriodSeconds": grace_period_seconds}
        options["preconditions"] = {"uid": uid}
        return self._request_json("DELETE", self.build_path(target, name, namespace), options)

    def build_path(self, target, name=None, namespace=None, *, collection=False, all_namespaces=False):
        """Return the URL path of `target`, or of its collection if `collection` is true."""
        if isinstance(target, dict):
            name = name or target["metadata"].get("name")
            namespace = namespace or target["metadata"].get("namespace")
            target = (target["apiVersion"], target["kind"])
        prefix, plural, namespaced = self._resolve_kind(target)
        namespace = namespace or self.namespace or (None if all_namespaces else "default")
        path = (
            f"{prefix}/namespaces/{namespace}/{plural}" if namespaced and namespace else f"{prefix}/{plural}"
        )
        if not (collection or name):
            raise ValueError(f"`name` is required to address one of the {plural}")
        return path if collection else f"{path}/{name}"

    def _request_json(self, method, path, body=None, **options):
        return msgspec.json.decode(self.send_request(method, path, body, **options).data)

    def _resolve_kind(self, kind):
        key = kind.lower() if isinstance(kind, str) else kind
        if key not in self._kinds:
            # A new CRD appears in discovery after a short delay.
            wait_until(
                self._discover_kinds,
                10,
                predicate=lambda _: key in self._kinds,
                description=f"the kind {kind}",
            )
        if key in ("podgroup", "podgroups"):
            raise ValueError(
                f"kind {kind!r} is ambiguous: "
                "use podgroups.scheduling.x-k8s.io or podgroups.scheduling.volcano.sh"
            )
        return self._kinds[key]

    def _discover_kinds(self):
        kinds = {}
        for root in ("/api", "/apis"):
            for group in self._request_json("GET", root, headers={"Accept": _DISCOVERY_MEDIA_TYPE})["items"]:
                group_name = group["metadata"].get("name", "")
                for version in group["versions"]:
                    api_version = f"{group_name}/{version['version']}".lstrip("/")
                    for resource in version.get("resources", []):
                        kind, plural = resource["responseKind"]["kind"], resource["resource"]
                        endpoint = (f"{root}/{api_version}", plural, resource["scope"] == "Namespaced")
                        kinds[api_version, kind] = endpoint
                        # The core group and each group's preferred version are listed first, and win.
                        for alias in (
                            kind.lower(),
                            plural,
                            f"{kind.lower()}.{group_name}",
                            f"{plural}.{group_name}",
                        ):
                            kinds.setdefault(alias, endpoint)
        self._kinds.update(kinds)
