"""The lookups that admission needs, implemented against the API server or against manifest files."""

from collections.abc import Sequence
from typing import Protocol

from webhook.api.meta import ObjectReference
from webhook.api.namespaces import Namespace
from webhook.api.workloads import Workload


class LookupFailedError(Exception):
    """A lookup failed or timed out, so it is unknown whether the object exists."""


class Lister(Protocol):
    def get_namespace_and_owners(
        self, namespace: str, owner: ObjectReference | None
    ) -> tuple[Namespace, Sequence[Workload]]:
        """Return `namespace` and the chain of supported owners that starts at `owner`, nearest first."""

    def list_missing_templates(self, namespace: str, templates: Sequence[str]) -> list[str]:
        """Return the PodTemplate names in `templates` that do not exist or are being deleted."""
