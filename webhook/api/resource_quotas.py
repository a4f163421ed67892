"""ResourceQuotas: scope matching, and the amounts that a pod is charged."""

import msgspec
from msgspec import Raw, Struct

from webhook.api.meta import CachedObject, ObjectMeta, get_identity_fields
from webhook.api.pod_spec import Quantities
from webhook.api.quantity import parse_quantity
from webhook.api.requirements import PodRequirements
from webhook.api.selectors import SelectorRequirement


class ResourceQuota(CachedObject, kw_only=True):
    hard: dict[str, int]
    used: dict[str, int]
    scopes: tuple[SelectorRequirement, ...] = ()

    def compute_charge(
        self, requirements: PodRequirements, priority_class: str, has_deadline: bool
    ) -> dict[str, int]:
        """Return one pod's charge for each key of `hard`, or {} if the pod is outside `scopes`."""
        is_best_effort = not {"cpu", "memory"} & (requirements.requests.keys() | requirements.limits.keys())
        scopes = {
            "Terminating" if has_deadline else "NotTerminating": "",
            "BestEffort" if is_best_effort else "NotBestEffort": "",
        }
        scopes |= {"PriorityClass": priority_class} if priority_class else {}
        if not all(scope.matches_labels(scopes) for scope in self.scopes):
            return {}
        amounts = {
            key: (requirements.limits if key.startswith("limits.") else requirements.requests).get(
                get_quota_resource(key)
            )
            for key in self.hard
        }
        return {key: amount for key, amount in amounts.items() if amount}


def get_quota_resource(key: str) -> str:
    return key.removeprefix("requests.").removeprefix("limits.").removeprefix("count/")


class _Scope(Struct, rename="camel"):
    scope_name: str
    operator: str
    values: tuple[str, ...] = ()


class _Selector(Struct, rename="camel"):
    match_expressions: list[_Scope] = []


class _Spec(Struct, rename="camel"):
    scopes: list[str] = []
    scope_selector: _Selector = msgspec.field(default_factory=_Selector)


class _Status(Struct):
    hard: Quantities = {}
    used: Quantities = {}


class _WireQuota(Struct):
    metadata: ObjectMeta
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def parse_resource_quota(raw: bytes | Raw) -> ResourceQuota:
    wire = msgspec.json.decode(raw, type=_WireQuota)
    hard, used = (
        {key: parse_quantity(get_quota_resource(key), text) for key, text in amounts.items()}
        for amounts in (wire.status.hard, wire.status.used)
    )
    scopes = [SelectorRequirement(name, "Exists") for name in wire.spec.scopes]
    scopes += [
        SelectorRequirement(scope.scope_name, scope.operator, scope.values)
        for scope in wire.spec.scope_selector.match_expressions
    ]
    return ResourceQuota(**get_identity_fields(wire.metadata), hard=hard, used=used, scopes=tuple(scopes))
