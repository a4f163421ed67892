"""Finds out why a controller cannot create a group's pods. A Job reports that only in its Events."""

from math import inf
from typing import NamedTuple

import msgspec
from cachetools import TTLCache
from msgspec import Struct

from webhook.api.gang import Phase
from webhook.api.meta import ObjectReference
from webhook.gang.state import STALL_SECONDS, GroupState
from webhook.kube.client import ApiError, Client
from webhook.kube.resources import EVENTS

# The interval grows with the time for which the gang has been stalled.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 2, 60
_MAX_MESSAGE_LENGTH = 400


class _EventSource(Struct):
    component: str = ""


class _Event(Struct, rename="camel"):
    involved_object: ObjectReference
    message: str = ""
    last_timestamp: str | None = None
    source: _EventSource | None = None


class _Poll(NamedTuple):
    polled_at: float
    error_by_owner_uid: dict[str, str]

    def get_next_time(self, stalled_at: float) -> float:
        return self.polled_at + min(max(_MIN_POLL_SECONDS, self.polled_at - stalled_at), _MAX_POLL_SECONDS)


class CreateErrorReader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._polls: TTLCache[str, _Poll] = TTLCache(inf, ttl=2 * _MAX_POLL_SECONDS)

    def poll_error(self, state: GroupState, now: float) -> tuple[str, float]:
        """Return the controller's error or "", and when to poll again."""
        is_incomplete = state.status.phase in (Phase.GATHERING, Phase.RECOVERING) and not state.is_complete
        if not (is_incomplete and state.is_in_scope and state.expects_more_pods):
            return "", inf
        stalled_at = state.get_last_progress_time(now) + min(STALL_SECONDS, state.settings.gather_timeout / 2)
        if now < stalled_at:
            return "", stalled_at
        namespace = state.key.namespace
        poll = self._polls.get(namespace) or _Poll(0, {})
        if now >= poll.get_next_time(stalled_at) or poll.polled_at < stalled_at - _MIN_POLL_SECONDS / 4:
            poll = self._polls[namespace] = _Poll(now, self._fetch_errors(namespace, poll.error_by_owner_uid))
        errors = (poll.error_by_owner_uid.get(parent.uid) for parent in state.parents)
        return next(filter(None, errors), ""), poll.get_next_time(stalled_at)

    def _fetch_errors(self, namespace: str, previous: dict[str, str]) -> dict[str, str]:
        try:
            objects = self._client.list_objects(
                EVENTS.build_path(namespace), fieldSelector="reason=FailedCreate"
            )
            events = [msgspec.json.decode(raw, type=_Event) for raw in objects]
        except ApiError:
            # Only the explanation depends on it, so the reconcile goes on.
            return previous
        return {
            # The prefix names the pod, which differs at each retry.
            event.involved_object.uid: event.message.rpartition(" is forbidden: ")[2][:_MAX_MESSAGE_LENGTH]
            for event in sorted(events, key=lambda event: event.last_timestamp or "")
            if not (event.source and event.source.component == "muster")
        }
