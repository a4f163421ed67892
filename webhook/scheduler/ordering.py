"""The queue order, and which earlier entry competes with a later one for the same nodes."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from webhook.scheduler.accounting import FairShares
from webhook.scheduler.nodes import NodeSet
from webhook.scheduler.types import Entry, EntryKey

_get_arrival_order = attrgetter("created_at", "key")
_get_precedence = attrgetter("priority", "is_replacement")


def iter_queue_order(entries: Sequence[Entry], shares: FairShares | None) -> Iterator[Entry]:
    """Yield `entries` by priority, then replacements first, then by `shares` if given, then by arrival.

    The iterator is lazy, so what the caller charges to `shares` for one entry affects which comes next.
    """
    ranked = sorted(entries, key=_get_arrival_order)
    ranked.sort(key=_get_precedence, reverse=True)
    ordered = _iter_by_share(ranked, shares) if shares else iter(ranked)
    return _move_incomplete_gangs(ordered, entries) if any(entry.incomplete for entry in entries) else ordered


def _iter_by_share(ranked: Iterable[Entry], shares: FairShares) -> Iterator[Entry]:
    """Among entries of equal precedence, yield next the oldest of the namespace with the lowest share."""
    for _, peers in groupby(ranked, _get_precedence):
        queues: dict[str, deque[Entry]] = defaultdict(deque)
        for entry in peers:
            queues[entry.key.namespace].append(entry)
        heap = sorted(
            (shares.get_share(namespace), queue[0].created_at, namespace)
            for namespace, queue in queues.items()
        )
        while heap:
            *_, namespace = heapq.heappop(heap)
            queue = queues[namespace]
            yield queue.popleft()
            if queue:
                heapq.heappush(heap, (shares.get_share(namespace), queue[0].created_at, namespace))


def _move_incomplete_gangs(ordered: Iterable[Entry], entries: Sequence[Entry]) -> Iterator[Entry]:
    """Move each incomplete gang behind all complete entries that were created before its `incomplete.since`.

    This overrides priority, or a stream of gangs that never complete could keep capacity idle indefinitely.
    Replacements are not moved.
    """
    remaining = deque(sorted((entry for entry in entries if not entry.incomplete), key=_get_arrival_order))
    yielded_keys: set[EntryKey] = set()
    deferred: list[tuple[float, int, Entry]] = []
    for index, entry in enumerate(ordered):
        if entry.incomplete and not entry.is_replacement:
            heapq.heappush(deferred, (entry.incomplete.since, index, entry))
        else:
            yield entry
            yielded_keys.add(entry.key)
        while remaining and remaining[0].key in yielded_keys:
            remaining.popleft()
        while deferred:
            since, _, deferred_entry = deferred[0]
            if remaining and remaining[0].created_at < since:
                break
            heapq.heappop(deferred)
            yield deferred_entry


class ContentionIndex:
    """The nodes for which entries compete, by resource. Entries are added in queue order."""

    def __init__(self) -> None:
        self._nodes: dict[str, NodeSet] = {}
        # Only entries that extended `_nodes` are listed, since no other can be the first for any node.
        self._entries: dict[str, list[tuple[EntryKey, NodeSet]]] = defaultdict(list)

    def add_entry(self, resource: str, nodes: NodeSet, key: EntryKey) -> None:
        contended_nodes = self._nodes.get(resource, 0)
        if nodes & ~contended_nodes:
            self._nodes[resource] = contended_nodes | nodes
            self._entries[resource].append((key, nodes))

    def get_nodes(self, resource: str) -> NodeSet:
        """Return the nodes on which any entry competes for `resource`."""
        return self._nodes.get(resource, 0)

    def find_first_entry(self, resource: str, nodes: NodeSet) -> EntryKey | None:
        """Return the first entry that competes for `resource` on any of `nodes`."""
        if not nodes & self._nodes.get(resource, 0):
            return None
        return next(key for key, entry_nodes in self._entries[resource] if entry_nodes & nodes)
