"""A `Lister` that serves objects from manifests instead of a cluster."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec

from webhook.api.kinds import Kind
from webhook.api.meta import Json, ObjectReference, get_field
from webhook.api.namespaces import Namespace, parse_namespace
from webhook.api.policy import Policy
from webhook.api.workloads import Workload, parse_workload, resolve_owner_chain
from webhook.offline.manifests import report_errors_at

_DEFAULT_NAMESPACE = Namespace()


class FileLister:
    """A manifest without a namespace matches every namespace, and one without a UID matches every UID."""

    def __init__(self, objects: Iterable[tuple[str, Json]], policy: Policy) -> None:
        """Index `objects`, which are (location, object) pairs. Raise ManifestError if one is invalid."""
        self._policy = policy
        self._namespaces: dict[str, Namespace] = {}
        self._templates: set[tuple[str, str]] = set()
        self._workloads: dict[tuple[Kind, str, str], list[Workload]] = {}
        for location, obj in objects:
            with report_errors_at(location):
                self._add_object(obj)
        self._get_cached_chain = lru_cache(maxsize=1024)(self._find_chain)

    def _add_object(self, obj: Json) -> None:
        if kind := self._policy.kinds.get((obj["apiVersion"], obj["kind"])):
            workload = parse_workload(kind, obj)
            self._workloads.setdefault((kind, *workload.key), []).append(workload)
        elif obj["kind"] == "Namespace":
            namespace = parse_namespace(msgspec.json.encode(obj), self._policy)
            self._namespaces[namespace.name] = namespace
        elif obj["kind"] == "PodTemplate" and not get_field(obj, "metadata.deletionTimestamp"):
            self._templates.add((get_field(obj, "metadata.namespace", ""), get_field(obj, "metadata.name")))

    def get_namespace_and_owners(
        self, namespace: str, owner: ObjectReference | None
    ) -> tuple[Namespace, Sequence[Workload]]:
        return self._namespaces.get(namespace, _DEFAULT_NAMESPACE), self._get_cached_chain(namespace, owner)

    def list_missing_templates(self, namespace: str, templates: Sequence[str]) -> list[str]:
        return [name for name in templates if not self._templates & {(namespace, name), ("", name)}]

    def _find_chain(self, namespace: str, owner: ObjectReference | None) -> list[Workload]:
        def find_owner(kind: Kind, reference: ObjectReference) -> Workload | None:
            for candidate_namespace in (namespace, ""):
                for workload in self._workloads.get((kind, candidate_namespace, reference.name), ()):
                    if workload.uid in ("", reference.uid):
                        return msgspec.structs.replace(workload, uid=reference.uid)
            return None

        return resolve_owner_chain(owner, self._policy, find_owner)
