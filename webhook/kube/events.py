"""Records Kubernetes Events, rate-limited and asynchronously."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache
from gevent.queue import Full, Queue

from webhook.api.meta import Json, ObjectReference
from webhook.api.times import format_timestamp_seconds
from webhook.kube.client import ApiError, Client
from webhook.kube.resources import EVENTS
from webhook.kube.workqueue import TokenBucket

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 1024
# Token bucket per (object UID, reason): a burst of 8 Events, refilled at 1 per minute.
_EVENT_BURST = 8
_EVENTS_PER_SECOND = 1 / 60
_MAX_EVENT_SERIES = 1024
_MAX_PENDING_EVENTS = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class _PendingEvent:
    timestamp: float
    namespace: str
    involved_object: ObjectReference
    reason: str
    message: str
    is_warning: bool


@dataclass(slots=True)
class _EventSeries:
    """The rate limit and deduplication state of one (object UID, reason)."""

    bucket: TokenBucket
    last_event: tuple[int, str] | None = None


class EventRecorder:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._pending = Queue(_MAX_PENDING_EVENTS)
        self._series: LRUCache[tuple[str, str], _EventSeries] = LRUCache(_MAX_EVENT_SERIES)

    def record_event(
        self,
        namespace: str,
        involved_object: ObjectReference,
        reason: str,
        message: str,
        warning: bool,
        attempt: int = 0,
    ) -> None:
        """Enqueue an Event, unless it is a repeat within `attempt`, is rate-limited or the queue is full."""
        now = time.monotonic()
        series = self._series.setdefault(
            (involved_object.uid, reason), _EventSeries(TokenBucket(_EVENTS_PER_SECOND, _EVENT_BURST, now))
        )
        if (attempt, message) == series.last_event or not series.bucket.try_acquire(now):
            return
        series.last_event = attempt, message
        event = _PendingEvent(
            timestamp=time.time(),
            namespace=namespace,
            involved_object=involved_object,
            reason=reason,
            message=message,
            is_warning=warning,
        )
        with suppress(Full):
            self._pending.put_nowait(event)

    def run(self) -> None:
        """Create the enqueued Events, without retries. Never returns."""
        for event in self._pending:
            try:
                self._client.create(EVENTS.build_path(event.namespace), _build_manifest(event))
            except ApiError as error:
                if not error.is_race:
                    log.warning("cannot send an Event", extra={"cause": str(error)})


def _build_manifest(event: _PendingEvent) -> Json:
    timestamp, reference = format_timestamp_seconds(event.timestamp), event.involved_object
    return {
        "metadata": {"name": f"{reference.name[:200].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": reference.api_version,
            "kind": reference.kind,
            "name": reference.name,
            "uid": reference.uid,
            "namespace": event.namespace,
        },
        "reason": event.reason,
        "message": event.message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
        "type": "Warning" if event.is_warning else "Normal",
        "source": {"component": "muster"},
        "firstTimestamp": timestamp,
        "lastTimestamp": timestamp,
        "count": 1,
    }
