"""The cluster-wide policy, parsed from the chart's values."""

from dataclasses import dataclass
from math import inf
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from webhook.api import names, settings
from webhook.api.kinds import BUILT_IN_KINDS, Kind
from webhook.api.meta import MetadataValues, ObjectReference
from webhook.api.pod_counts import build_path_counter
from webhook.api.selectors import LabelSelector
from webhook.api.times import parse_duration
from webhook.api.topology import DEFAULT_TOPOLOGY_LEVELS

SchedulerIntegration = Literal["coscheduling", "fluence", "volcano", "external"]
QueueOrder = Literal["arrival", "fair"]
_FieldPath = Annotated[str, msgspec.Meta(pattern=r"^[^.]+(\.[^.]+)*$")]


class _CustomKind(Struct, rename="camel", forbid_unknown_fields=True):
    api_version: str
    kind: str
    plural: str
    replicas: tuple[_FieldPath, ...]
    suspend: Annotated[str, msgspec.Meta(pattern=r"^[^.*]+(\.[^.*]+)*$")] | None = None
    templates: tuple[_FieldPath, ...] = ()
    run_to_completion: bool = False


class _Values(Struct, rename="camel", forbid_unknown_fields=True):
    defaults: dict[str, str | int | bool] = {}
    max_schedule_timeout: str = "1h"
    pass_after: str | None = None
    order: QueueOrder = "arrival"
    topology_levels: tuple[str, ...] = DEFAULT_TOPOLOGY_LEVELS
    fair_half_life: str = "24h"
    autoscaler: bool | Literal["true", "false", "auto"] = "auto"
    schedulers: dict[str, SchedulerIntegration] = msgspec.field(
        default_factory=lambda: {
            "scheduler-plugins-scheduler": "coscheduling",
            "fluence": "fluence",
            "volcano": "volcano",
            "kai-scheduler": "external",
            "yunikorn": "external",
        }
    )
    kinds: tuple[_CustomKind, ...] = ()
    namespace_selector: LabelSelector = msgspec.field(default_factory=LabelSelector)
    object_selector: LabelSelector = msgspec.field(default_factory=LabelSelector)


@dataclass(frozen=True, slots=True)
class Policy:
    defaults: MetadataValues
    max_schedule_timeout: float
    pass_after: float
    order: QueueOrder
    topology_levels: tuple[str, ...]
    fair_half_life: float
    # None: detect whether the cluster has an autoscaler.
    autoscaler: bool | None
    schedulers: dict[str, SchedulerIntegration]
    kinds: dict[tuple[str, str], Kind]
    exempt_namespaces: frozenset[str]
    namespace_selector: LabelSelector
    object_selector: LabelSelector

    def find_kind(self, reference: ObjectReference) -> Kind | None:
        return self.kinds.get((reference.api_version, reference.kind))


def parse_policy(text: str = "{}", own_namespace: str = "muster-system") -> Policy:
    """Parse the JSON `text`. Raise ValueError with a message that names the invalid value."""
    values = msgspec.json.decode(text, type=_Values)
    return Policy(
        defaults=_parse_defaults(values.defaults),
        max_schedule_timeout=_parse_named_duration("maxScheduleTimeout", values.max_schedule_timeout),
        pass_after=_parse_named_duration("passAfter", values.pass_after) if values.pass_after else inf,
        order=values.order,
        topology_levels=values.topology_levels,
        fair_half_life=_parse_named_duration("fairHalfLife", values.fair_half_life),
        autoscaler=None if values.autoscaler == "auto" else values.autoscaler in (True, "true"),
        schedulers=values.schedulers,
        kinds={
            (kind.api_version, kind.kind): kind
            for kind in (*BUILT_IN_KINDS, *map(_build_custom_kind, values.kinds))
        },
        exempt_namespaces=frozenset(("kube-system", own_namespace)),
        namespace_selector=values.namespace_selector,
        object_selector=values.object_selector,
    )


def _parse_defaults(values: dict[str, str | int | bool]) -> MetadataValues:
    defaults = {names.PREFIX + name: _format_value(value) for name, value in values.items()}
    for key, text in defaults.items():
        if key not in settings.SETTING_PARSERS or key in (names.GROUP, names.GROUP_SIZE):
            raise ValueError(f"{key} is not a setting that accepts a default")
        if error_message := settings.find_value_error(key, text):
            raise ValueError(error_message)
    return defaults


def _format_value(value: str | int | bool) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _parse_named_duration(name: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ValueError(f"{name} is {text!r}, but must be {error}") from None


def _build_custom_kind(custom: _CustomKind) -> Kind:
    return Kind(
        custom.api_version,
        custom.kind,
        custom.plural,
        count_pods=build_path_counter(custom.replicas),
        template_paths=custom.templates,
        suspend_path=custom.suspend,
        run_to_completion=custom.run_to_completion,
        owner_paths=((), ("Job",)),
    )
