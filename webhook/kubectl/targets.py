"""Parses KIND/NAME arguments as kubectl does, and resolves them to Gangs."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from webhook.api import names
from webhook.api.gang import API_VERSION, Gang
from webhook.api.kinds import BUILT_IN_KINDS, POD, Kind
from webhook.api.meta import ObjectReference
from webhook.kubectl.errors import CommandError
from webhook.kubectl.queue import get_sort_key, is_terminated
lazy from webhook.kubectl.cluster import ClusterClient

_GANG = Kind(API_VERSION, "Gang", "gangs")
_SHORT_NAMES = {
    "po": "pod",
    "cj": "cronjob",
    "deploy": "deployment",
    "rs": "replicaset",
    "sts": "statefulset",
    "js": "jobset",
    "lws": "leaderworkerset",
    "wf": "workflow",
    "sparkapp": "sparkapplication",
}


class Target(Struct, frozen=True, kw_only=True):
    """A KIND[.GROUP]/NAME argument. `kind` and `api_group` are lower case."""

    kind: str
    api_group: str = ""
    name: str

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def built_in_kind(self) -> Kind | None:
        kinds = (_GANG, *BUILT_IN_KINDS)
        return next((kind for kind in kinds if self._matches_kind(kind.api_version, kind.kind)), None)

    @property
    def creates_independent_runs(self) -> bool:
        kind = self.built_in_kind
        return kind is not None and kind.creates_independent_runs

    def matches_reference(self, reference: ObjectReference) -> bool:
        return reference.name == self.name and self._matches_kind(reference.api_version, reference.kind)

    def _matches_kind(self, api_version: str, kind: str) -> bool:
        group, _, version = api_version.rpartition("/")
        singular = kind.lower()
        return self.kind in (singular, singular + "s") and self.api_group in ("", group, f"{version}.{group}")


class ResolvedTarget(Struct, frozen=True, kw_only=True):
    target: Target
    gangs: list[Gang]
    # The target object, if it had to be fetched: it is a pod, or no Gang refers to it.
    reference: ObjectReference | None = None


def parse_target(text: str) -> Target:
    """Parse `text`, or raise ValueError if it is not KIND/NAME."""
    kind, _, name = text.partition("/")
    if not (names.is_object_name(kind.lower()) and names.is_object_name(name)):
        raise ValueError(f"{text!r} is not KIND/NAME, such as job/train")
    kind, _, api_group = kind.lower().partition(".")
    return Target(kind=_SHORT_NAMES.get(kind, kind), api_group=api_group, name=name)


def filter_gangs(target: Target, gangs: Iterable[Gang]) -> list[Gang]:
    """Return the `gangs` that `target` names directly, or as a workload or owner."""
    if target.built_in_kind is _GANG:
        return [gang for gang in gangs if gang.name == target.name]
    return [
        gang
        for gang in gangs
        if any(map(target.matches_reference, gang.status.workloads))
        or (gang.owner and target.matches_reference(gang.owner))
    ]


def select_current_gangs(gangs: Sequence[Gang]) -> list[Gang]:
    """Return the `gangs` that have not terminated, or all if every one has, in display order."""
    return sorted([gang for gang in gangs if not is_terminated(gang)] or gangs, key=get_sort_key)


def resolve_target(cluster: ClusterClient, target: Target, gangs: Sequence[Gang]) -> ResolvedTarget:
    """Find the current Gangs of `target` in `gangs`, if necessary through its group label or controller."""
    kind, matching_gangs = target.built_in_kind, filter_gangs(target, gangs)
    if matching_gangs and kind is not POD:
        return ResolvedTarget(target=target, gangs=select_current_gangs(matching_gangs))
    if kind is None or kind is _GANG:
        raise CommandError(f'no Gang matches {target} in the namespace "{cluster.namespace}"')
    metadata = cluster.get_metadata(ObjectReference(kind.api_version, kind.kind, target.name))
    if kind is POD:
        group_name = (metadata.labels or {}).get(names.GROUP)
        matching_gangs = [gang for gang in gangs if gang.name == group_name]
    elif owner := metadata.find_controller():
        matching_gangs = filter_gangs(Target(kind=owner.kind.lower(), name=owner.name), gangs)
    reference = ObjectReference(kind.api_version, kind.kind, metadata.name, metadata.uid)
    return ResolvedTarget(target=target, gangs=select_current_gangs(matching_gangs), reference=reference)
