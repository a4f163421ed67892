"""Leader election through a Lease."""

import logging
import time
from contextlib import suppress

import gevent
import msgspec

from webhook.api.meta import Json
from webhook.api.times import format_timestamp
from webhook.kube.client import ApiError, Client
from webhook.kube.resources import LEASES

log = logging.getLogger(__name__)

_LEASE_DURATION_SECONDS = 15
# The leader stops writing this long after its last renewal, well before the Lease expires.
_RENEW_DEADLINE_SECONDS = 10
_RENEW_INTERVAL_SECONDS = 2
# The followers' poll interval, which bounds the failover time after a graceful shutdown.
_POLL_INTERVAL_SECONDS = 1
_REQUEST_TIMEOUT_SECONDS = 3


class LeaderElector:
    def __init__(self, client: Client, *, namespace: str, name: str, identity: str) -> None:
        self._client, self._namespace, self._name, self._identity = client, namespace, name, identity
        self._lease: Json = {}
        # When the spec last changed, on the local monotonic clock: `renewTime` is subject to clock skew.
        self._observed_at = 0.0
        self._leader_until = 0.0

    def is_leader(self) -> bool:
        return time.monotonic() < self._leader_until

    def acquire(self) -> None:
        """Block until this replica holds the Lease."""
        while not self._try_acquire_or_renew(read_first=True):
            gevent.sleep(_POLL_INTERVAL_SECONDS)

    def renew_until_lost(self) -> None:
        is_renewed = True
        while True:
            gevent.sleep(_RENEW_INTERVAL_SECONDS if is_renewed else _POLL_INTERVAL_SECONDS / 2)
            if not self.is_leader():
                return
            is_renewed = self._try_acquire_or_renew(read_first=not is_renewed)

    def release(self) -> None:
        """Release the Lease if this replica holds it. The caller must have stopped all writers."""
        if self.is_leader():
            self._leader_until = 0
            with suppress(ApiError):
                self._read_lease()
                if self._lease.get("spec", {}).get("holderIdentity") == self._identity:
                    self._write_lease({"holderIdentity": "", "leaseDurationSeconds": 1})

    def _try_acquire_or_renew(self, *, read_first: bool) -> bool:
        try:
            if read_first:
                self._read_lease()
            spec = self._lease.get("spec", {})
            started_at, timestamp = time.monotonic(), format_timestamp(time.time())
            spec_update: Json = {"renewTime": timestamp, "leaseDurationSeconds": _LEASE_DURATION_SECONDS}
            if (holder := spec.get("holderIdentity")) != self._identity:
                duration_seconds = spec.get("leaseDurationSeconds", _LEASE_DURATION_SECONDS)
                if holder and started_at < self._observed_at + duration_seconds:
                    self._leader_until = 0
                    return False
                spec_update |= {
                    "holderIdentity": self._identity,
                    "acquireTime": timestamp,
                    "leaseTransitions": spec.get("leaseTransitions", -1) + 1,
                }
            self._write_lease(spec_update)
        except ApiError as error:
            if not error.is_race:
                log.warning("cannot acquire or renew the lease", extra={"cause": str(error)})
            return False
        self._leader_until = started_at + _RENEW_DEADLINE_SECONDS
        return True

    def _read_lease(self) -> None:
        raw = self._client.find_object(LEASES, self._namespace, self._name, _REQUEST_TIMEOUT_SECONDS)
        # Retain a deleted Lease's spec until it expires, because its holder may not have noticed yet.
        lease = msgspec.json.decode(raw) if raw else {"spec": self._lease.get("spec", {})}
        if lease.get("spec") != self._lease.get("spec"):
            self._observed_at = time.monotonic()
        self._lease = lease

    def _write_lease(self, spec_update: Json) -> None:
        lease = self._lease | {"spec": self._lease.get("spec", {}) | spec_update}
        if "metadata" in lease:
            path = LEASES.build_path(self._namespace, self._name)
            raw = self._client.replace(path, lease, _REQUEST_TIMEOUT_SECONDS)
        else:
            path = LEASES.build_path(self._namespace)
            raw = self._client.create(path, lease | {"metadata": {"name": self._name}})
        self._lease = msgspec.json.decode(raw)
