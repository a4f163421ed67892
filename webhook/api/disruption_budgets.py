"""PodDisruptionBudgets. Suspending a workload bypasses them, so muster checks them itself beforehand."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Raw, Struct

from webhook.api.meta import ObjectMeta
from webhook.api.selectors import LabelSelector


class _Spec(Struct):
    selector: LabelSelector | None = None


class _Status(Struct, rename="camel"):
    disruptions_allowed: int = 0


class PodDisruptionBudget(Struct):
    metadata: ObjectMeta
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def selects_pod(self, labels: Mapping[str, str]) -> bool:
        return self.spec.selector is not None and self.spec.selector.matches_labels(labels)


def parse_disruption_budget(raw: bytes | Raw) -> PodDisruptionBudget:
    return msgspec.json.decode(raw, type=PodDisruptionBudget)


def find_blocking_pdb(
    pdbs: Iterable[PodDisruptionBudget], ready_pod_labels: Sequence[Mapping[str, str]]
) -> str | None:
    """Return the name of a budget that forbids evicting all the pods with `ready_pod_labels` at once."""
    for pdb in pdbs:
        if sum(map(pdb.selects_pod, ready_pod_labels)) > pdb.status.disruptions_allowed:
            return pdb.metadata.name
    return None
