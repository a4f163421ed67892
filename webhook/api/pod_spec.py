"""The pod spec fields that affect scheduling, and the pod's effective requests and limits."""

from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct, field

from webhook.api.meta import Json
from webhook.api.quantity import parse_quantity
from webhook.api.selectors import LabelSelector, NodeSelectorTerm, Toleration

type Quantities = dict[str, str | float]

_REQUIRED_FIELD = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED_FIELD = "preferredDuringSchedulingIgnoredDuringExecution"


class Resources(Struct, gc=False):
    requests: Quantities | None = None
    limits: Quantities | None = None


class _Port(Struct, rename="camel", gc=False):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"


class Container(Struct, rename="camel", gc=False):
    name: str = ""
    resources: Resources | None = None
    restart_policy: str = ""
    ports: list[_Port] | None = None


class _NodeSelector(Struct, rename="camel"):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class _NodeAffinity(Struct):
    required: _NodeSelector | None = field(default=None, name=_REQUIRED_FIELD)
    preferred: list[Json] | None = field(default=None, name=_PREFERRED_FIELD)


class PodAffinityTerm(Struct, rename="camel"):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: list[str] | None = None
    namespace_selector: Json | None = None


class _PodAffinity(Struct):
    required: list[PodAffinityTerm] | None = field(default=None, name=_REQUIRED_FIELD)
    preferred: list[Json] | None = field(default=None, name=_PREFERRED_FIELD)


class _Affinity(Struct, rename="camel"):
    node_affinity: _NodeAffinity = field(default_factory=_NodeAffinity)
    pod_affinity: _PodAffinity = field(default_factory=_PodAffinity)
    pod_anti_affinity: _PodAffinity = field(default_factory=_PodAffinity)


class _TopologySpreadConstraint(Struct, rename="camel"):
    topology_key: str = ""
    when_unsatisfiable: str = ""


class _VolumeSource(Struct, gc=False):
    """Decodes no fields, so that pods that differ only in claim names share one `PodRequirements`."""


class _Volume(Struct, rename="camel", omit_defaults=True, gc=False):
    persistent_volume_claim: _VolumeSource | None = None
    ephemeral: _VolumeSource | None = None


class SchedulingSpec(Struct, rename="camel", omit_defaults=True, gc=False):
    containers: list[Container] | None = None
    init_containers: list[Container] | None = None
    overhead: Quantities | None = None
    resources: Resources | None = None
    host_network: bool | None = None
    node_selector: dict[str, str] | None = None
    affinity: _Affinity | None = None
    tolerations: tuple[Toleration, ...] | None = None
    topology_spread_constraints: list[_TopologySpreadConstraint] | None = None
    volumes: list[_Volume] | None = None
    scheduler_name: str | None = None
    priority: int | None = None
    preemption_policy: str | None = None

    def get_affinity(self) -> _Affinity:
        return self.affinity or _NO_AFFINITY

    def iter_long_running_containers(self) -> Iterator[Container]:
        """Yield the regular containers and the sidecars."""
        yield from self.containers or ()
        yield from (
            container for container in self.init_containers or () if container.restart_policy == "Always"
        )

    def compute_requests(self) -> dict[str, int]:
        return self._compute_total(_parse_requests, self.resources.requests if self.resources else None)

    def compute_limits(self) -> dict[str, int]:
        return self._compute_total(_parse_limits, self.resources.limits if self.resources else None)

    def _compute_total(
        self, parse_resources: Callable[[Resources | None], dict[str, int]], pod_level: Quantities | None
    ) -> dict[str, int]:
        """Return the pod's peak amount of each resource, during or after its init containers.

        `pod_level` overrides the containers' total, and `overhead` is added to the result.
        """
        running: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.init_containers or ():
            if container.restart_policy == "Always":
                running.update(parse_resources(container.resources))
            else:
                peak |= running + Counter(parse_resources(container.resources))
        for container in self.containers or ():
            running.update(parse_resources(container.resources))
        total = (
            _parse_limits(self.resources)
            | dict(running | peak if peak else running)
            | parse_quantities(pod_level)
        )
        for resource, amount in parse_quantities(self.overhead).items():
            total[resource] = total.get(resource, 0) + amount
        return {resource: amount for resource, amount in total.items() if amount > 0}


_NO_AFFINITY = _Affinity()


def _parse_limits(resources: Resources | None) -> dict[str, int]:
    return parse_quantities(resources.limits) if resources else {}


def _parse_requests(resources: Resources | None) -> dict[str, int]:
    # The API server copies limits into missing requests on pods, but not on templates.
    return parse_quantities((resources.limits or {}) | (resources.requests or {})) if resources else {}


def parse_quantities(quantities: Quantities | None) -> dict[str, int]:
    return {resource: parse_quantity(resource, text) for resource, text in (quantities or {}).items()}
