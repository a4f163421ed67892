"""An API client that exchanges raw JSON. The `kubernetes` library supplies configuration and transport."""

import os
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlencode, urlsplit
from weakref import WeakValueDictionary

import msgspec
import urllib3
from gevent.lock import BoundedSemaphore
from msgspec import Raw, Struct

from webhook.api.kinds import Kind
from webhook.api.meta import CachedObject, Json
from webhook.kube.lazy_imports import enable_lazy_imports
from webhook.kube.tls_socket import TlsSocket

# An eager import also loads OAuth, requests and pydantic, which doubles a command's start time.
with enable_lazy_imports("kubernetes"):
    from kubernetes.client import Configuration
    from kubernetes.client.rest import RESTClientObject
    from kubernetes.config import ConfigException, load_incluster_config, load_kube_config
    from kubernetes.config.kube_config import KubeConfigMerger

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"

_REQUEST_TIMEOUT_SECONDS = 10
_LIST_TIMEOUT_SECONDS = 60
# The server sends a bookmark every 60 s, so a longer silence means a dead connection.
_WATCH_READ_TIMEOUT_SECONDS = 70
# A page is buffered in memory, and object sizes range from 1 KB to 1 MB. Each page's `limit` is therefore
# computed from the previous page's size, and an oversized page is requested again with a lower `limit`.
_INITIAL_PAGE_LIMIT = 100
_MAX_PAGE_LIMIT = 500
_TARGET_PAGE_BYTES = 3 << 20
_MAX_PAGE_BYTES = 2 * _TARGET_PAGE_BYTES
_MAX_IN_FLIGHT = 48
# All requests to one namespace may hang, and must not block the other namespaces.
_MAX_IN_FLIGHT_PER_NAMESPACE = 16
# Covers the requests in flight and one watch per kind.
_CONNECTION_POOL_SIZE = 96
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class StatusCause(Struct):
    reason: str = ""
    field: str = ""


class ApiError(Exception):
    """A failed request. `code` is the HTTP status, or 0 if there was no response."""

    def __init__(
        self, code: int, message: str, causes: Sequence[StatusCause] = (), retry_after_seconds: float = 0
    ) -> None:
        super().__init__(message)
        self.code, self.causes, self.retry_after_seconds = code, causes, retry_after_seconds

    def is_caused_by(self, reason: str) -> bool:
        return any(cause.reason == reason for cause in self.causes)

    @property
    def is_object_deleted(self) -> bool:
        """Whether the object is absent, or was re-created so that the UID in a patch is invalid."""
        return self.code == 404 or any(cause.field == "metadata.uid" for cause in self.causes)

    @property
    def is_race(self) -> bool:
        """Whether the object or its namespace was modified or deleted concurrently. A re-read resolves it."""
        return self.is_object_deleted or self.code == 409 or self.is_caused_by("NamespaceTerminating")

    @property
    def is_permanent(self) -> bool:
        """Whether retries will fail until a user or an administrator intervenes."""
        return self.code in (400, 403, 413, 422) and not self.is_race


class Resource(NamedTuple):
    api_version: str
    plural: str

    @classmethod
    def from_kind(cls, kind: Kind) -> Resource:
        return cls(kind.api_version, kind.plural)

    def build_path(self, namespace: str = "", name: str | None = None, subresource: str = "") -> str:
        """Return the URL path. Raise ApiError 404 if an argument is not a valid path segment."""
        segments = ["namespaces", namespace, self.plural] if namespace else [self.plural]
        segments += [] if name is None else [name, subresource] if subresource else [name]
        if any(segment in ("", ".", "..") or "/" in segment or "%" in segment for segment in segments):
            raise ApiError(404, "invalid name or namespace: it is empty, '.' or '..', or contains '/' or '%'")
        root = "/apis/" if "/" in self.api_version else "/api/"
        return root + self.api_version + "".join("/" + quote(segment, safe="") for segment in segments)


class _ListMeta(Struct, rename={"version": "resourceVersion", "continue_token": "continue"}):
    version: str = ""
    continue_token: str = ""


class Page(Struct):
    metadata: _ListMeta
    items: list[Raw] | None = None


class WatchEvent(Struct, gc=False):
    type: str
    object: Raw


class _StatusDetails(Struct):
    causes: list[StatusCause] = []


class _Status(Struct):
    code: int = 0
    message: str = ""
    details: _StatusDetails = msgspec.field(default_factory=_StatusDetails)


_decode_watch_event = msgspec.json.Decoder(WatchEvent).decode


def create_client(kubeconfig: str | None, context: str | None = None, compress: bool = False) -> Client:
    """Return a client for `kubeconfig`, or for the pod's ServiceAccount if it is None.

    Raise ValueError if the configuration cannot be loaded.
    """
    configuration = Configuration()
    with _wrap_config_errors(kubeconfig):
        if kubeconfig:
            load_kube_config(kubeconfig, context, configuration, persist_config=False)
        else:
            load_incluster_config(configuration)
    configuration.keep_alive, configuration.connection_pool_maxsize = True, _CONNECTION_POOL_SIZE
    return Client(configuration, compress)


def create_user_client(kubeconfig: str | None, context: str | None) -> tuple[Client, str]:
    """Return a client and the default namespace, both resolved by kubectl's rules, or raise ValueError."""
    search_path = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    files = os.pathsep.join(
        path for path in search_path.split(os.pathsep) if os.path.isfile(path) and os.path.getsize(path)
    )
    if not files:
        if kubeconfig or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise ValueError(f"there is no kubeconfig at {search_path}; set KUBECONFIG or pass --kubeconfig")
        with _wrap_config_errors(None):
            namespace = _POD_NAMESPACE_FILE.read_text().strip()
        return create_client(None), namespace
    with _wrap_config_errors(files):
        merger = KubeConfigMerger(files)
        # kubectl uses the first file's current-context, whereas the library would use the last one's.
        current_contexts = (config.get("current-context") for config in merger.config_files.values())
        context = context or next(filter(None, current_contexts), None)
        contexts = {entry["name"]: entry.value["context"] for entry in merger.config.value["contexts"]}
    if context not in contexts:
        missing = f"no context {context!r}" if context else "no current context; pass --context"
        raise ValueError(f"{files} has {missing}")
    return create_client(files, context, compress=True), contexts[context].get("namespace") or "default"


@contextmanager
def _wrap_config_errors(kubeconfig: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A parser's message may quote the file, including a token.
        cause = error if isinstance(error, ConfigException | OSError) else type(error).__name__
        raise ValueError(f"cannot load {kubeconfig or 'the ServiceAccount'}: {cause}") from None


class Client:
    """Every request method raises ApiError on failure, and none retries."""

    def __init__(self, configuration: Any, compress: bool) -> None:
        """`compress` requests gzip, for users on slow links: a long queue is many megabytes of JSON."""
        self._headers = {
            "Accept": "application/json",
            "Accept-Encoding": "gzip" if compress else "identity",
            "User-Agent": "muster",
        }
        # Building the headers also refreshes a ServiceAccount or exec plugin token. Do it once per second.
        self._get_auth_headers = lru_cache(1)(lambda _second: _build_auth_headers(configuration))
        pool_manager = RESTClientObject(configuration).pool_manager
        self._pool = pool_manager.connection_from_url(
            configuration.host, {"ssl_context": _create_tls_context(configuration)}
        )
        # urllib3 parses an absolute URL on every request, and only a plain HTTP proxy needs one.
        server = urlsplit(configuration.host)
        self._url_prefix: str = server.path.rstrip("/") if server.scheme == "https" else configuration.host
        self._semaphore = BoundedSemaphore(_MAX_IN_FLIGHT)
        self._namespace_semaphores: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._can_write: Callable[[], bool] = lambda: True

    def with_write_fence(self, can_write: Callable[[], bool]) -> Self:
        """Return a copy that checks `can_write` before each write and has its own concurrency limits."""
        client = copy(self)
        client._can_write = can_write
        client._semaphore = BoundedSemaphore(_MAX_IN_FLIGHT)
        client._namespace_semaphores = WeakValueDictionary()
        return client

    def get(self, path: str, timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS) -> bytes:
        return self._send_request("GET", path, timeout_seconds=timeout_seconds)

    def find_object(
        self, resource: Resource, namespace: str, name: str, timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS
    ) -> bytes | None:
        """Return the object's JSON, or None if it does not exist."""
        try:
            return self.get(resource.build_path(namespace, name), timeout_seconds)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def create(self, path: str, body: Json) -> bytes:
        return self._send_request("POST", path, body)

    def replace(self, path: str, body: Json, timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS) -> bytes:
        return self._send_request("PUT", path, body, timeout_seconds=timeout_seconds)

    def patch(self, path: str, body: Json, content_type: str = MERGE_PATCH) -> bytes:
        return self._send_request("PATCH", path, body, content_type=content_type)

    def delete(self, resource: Resource, obj: CachedObject) -> None:
        """Delete `obj` with a UID precondition. It is no error if it was deleted or re-created already."""
        options = {"preconditions": {"uid": obj.uid}, "propagationPolicy": "Background"}
        with _skip_if_deleted():
            self._send_request("DELETE", resource.build_path(obj.namespace, obj.name), options)

    def evict_pod(self, pod: CachedObject, *, is_dry_run: bool = False) -> None:
        """Delete `pod` as `delete` does, but through the Eviction API, which enforces disruption budgets."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        with _skip_if_deleted():
            path = Resource("v1", "pods").build_path(pod.namespace, pod.name, "eviction")
            self._send_request("POST", f"{path}?dryRun=All" if is_dry_run else path, eviction)

    def list_pages(self, path: str, **query: str) -> Iterator[Page]:
        """Yield the list at `path` in pages, each smaller than `_MAX_PAGE_BYTES` or of one object."""
        continue_token, limit = "", _INITIAL_PAGE_LIMIT
        while True:
            url = f"{path}?{urlencode({**query, 'limit': limit, 'continue': continue_token})}"
            max_bytes = _MAX_PAGE_BYTES if limit > 1 else None
            body = self._send_request("GET", url, timeout_seconds=_LIST_TIMEOUT_SECONDS, max_bytes=max_bytes)
            if len(body) == max_bytes:
                limit = max(1, limit // 8)
                continue
            page = msgspec.json.decode(body, type=Page)
            if page.items:
                limit = max(1, min(_MAX_PAGE_LIMIT, len(page.items) * _TARGET_PAGE_BYTES // len(body)))
            yield page
            if not (continue_token := page.metadata.continue_token):
                return

    def list_objects(self, path: str, **query: str) -> Iterator[Raw]:
        for page in self.list_pages(path, **query):
            yield from page.items or ()

    def watch(
        self, path: str, resource_version: str, timeout_seconds: int, **query: str
    ) -> Iterator[WatchEvent]:
        """Yield the events after `resource_version` until the stream ends or a read times out."""
        query |= {
            "watch": "1",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": str(timeout_seconds),
        }
        response = self._open_response("GET", f"{path}?{urlencode(query)}")
        try:
            if response.connection and response.connection.sock:
                response.connection.sock.settimeout(_WATCH_READ_TIMEOUT_SECONDS)
            with suppress(urllib3.exceptions.ReadTimeoutError):
                yield from _parse_watch_events(response.stream(None))
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"the watch connection failed: {type(error).__name__}") from None
        finally:
            response.close()
            response.release_conn()

    def _send_request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        content_type: str = "application/json",
        timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS,
        max_bytes: int | None = None,
    ) -> bytes:
        """Return at most `max_bytes` of the response body. Applies the concurrency limits and the fence."""
        namespace = path.partition("/namespaces/")[2].partition("/")[0]
        namespace_semaphore = self._namespace_semaphores.setdefault(
            namespace, BoundedSemaphore(_MAX_IN_FLIGHT_PER_NAMESPACE)
        )
        with namespace_semaphore, self._semaphore:
            if method != "GET" and not self._can_write():
                raise ApiError(0, "this replica no longer holds the lease")
            response = self._open_response(
                method, path, body, content_type=content_type, timeout_seconds=timeout_seconds
            )
            return _read_body(response, max_bytes)

    def _open_response(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        content_type: str = "application/json",
        timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS,
    ) -> Any:
        """Send a request and return its successful response, with the body unread."""
        headers = self._headers | self._get_auth_headers(int(time.monotonic()))
        if body is not None:
            headers["Content-Type"] = content_type
        try:
            response = self._pool.urlopen(
                method,
                self._url_prefix + path,
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=timeout_seconds,
                retries=False,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"no response from the API server: {error}") from None
        if response.status >= 300:
            retry_after = response.headers.get("Retry-After", "")
            status = _parse_status(_read_body(response))
            raise ApiError(
                response.status,
                status.message or f"HTTP {response.status}",
                causes=status.details.causes,
                retry_after_seconds=int(retry_after) if retry_after.isdecimal() else 0,
            )
        return response


def _create_tls_context(configuration: Any) -> ssl.SSLContext:
    """Return a context that verifies as kubectl does. VERIFY_X509_STRICT rejects older clusters' CAs."""
    context = urllib3.util.create_urllib3_context(
        cert_reqs=ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
        verify_flags=ssl.VERIFY_X509_PARTIAL_CHAIN,
    )
    context.sslsocket_class = TlsSocket
    if not configuration.ssl_ca_cert:
        context.load_default_certs()
    return context


def _build_auth_headers(configuration: Any) -> dict[str, str]:
    settings = configuration.auth_settings().values()
    return {setting["key"]: setting["value"] for setting in settings if setting["value"]}


@contextmanager
def _skip_if_deleted() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        # The UID is the only precondition, so 409 means that the object was re-created.
        if error.code not in (404, 409):
            raise


def _read_body(response: urllib3.BaseHTTPResponse, max_bytes: int | None = None) -> bytes:
    try:
        body = response.read(max_bytes)
        if len(body) == max_bytes:
            # The remainder is unread, so the connection cannot be reused.
            response.close()
        return body
    except urllib3.exceptions.HTTPError as error:
        raise ApiError(0, f"incomplete response from the API server: {type(error).__name__}") from None
    finally:
        response.release_conn()


def _parse_status(body: bytes | Raw) -> _Status:
    try:
        return msgspec.json.decode(body, type=_Status)
    except ValueError:
        return _Status()


def _parse_watch_events(chunks: Iterator[bytes]) -> Iterator[WatchEvent]:
    """Yield one event per line of `chunks`. Raise ApiError for an ERROR event."""
    line_fragments: list[bytes] = []
    for chunk in chunks:
        *lines, remainder = chunk.split(b"\n")
        for line in lines:
            event = _decode_watch_event(b"".join([*line_fragments, line]))
            line_fragments.clear()
            if event.type == "ERROR":
                status = _parse_status(event.object)
                raise ApiError(status.code, status.message, status.details.causes)
            yield event
        line_fragments.append(remainder)
