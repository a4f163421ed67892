"""A pod's scheduling requirements: resource requests, node constraints and inter-pod rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec

from webhook.api.meta import intern_value
from webhook.api.names import compute_short_hash
from webhook.api.pod_spec import PodAffinityTerm, SchedulingSpec
from webhook.api.selectors import NodeSelectorTerm, Toleration

DEFAULT_SCHEDULER = "default-scheduler"
# Prefix of the implicit extended resource that Kubernetes defines for each DeviceClass.
DEVICE_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
# The API server adds these to every pod, but not to templates.
_DEFAULT_TOLERATIONS = [
    Toleration(f"node.kubernetes.io/{state}", "Exists", effect="NoExecute")
    for state in ("not-ready", "unreachable")
]
# Cache entries outlive their pods, and any user can submit a large spec.
_MAX_CACHED_SPEC_BYTES = 8192

decode_scheduling_spec = msgspec.json.Decoder(SchedulingSpec).decode


# Matches the nodes that match any of its terms, and so none if it is empty.
type NodeSelector = tuple[NodeSelectorTerm, ...]


class NodeConstraints(NamedTuple):
    """What restricts the nodes that a pod can run on."""

    node_selector: frozenset[tuple[str, str]] = frozenset()
    node_affinity_terms: NodeSelector | None = None
    tolerations: frozenset[Toleration] = frozenset()
    # The topology keys of its DoNotSchedule spread constraints and required pod affinity terms, sorted.
    required_labels: tuple[str, ...] = ()
    # From the volumes and allocated resource claims of an unbound pod, sorted. A node must match them all.
    claim_selectors: tuple[NodeSelector, ...] = ()


class AntiAffinityTerm(NamedTuple):
    """A required anti-affinity term that selects the pod itself, modeled as a pseudo-resource."""

    topology_key: str
    resource: str


class PlacementRules(NamedTuple):
    """Scheduling rules other than resource requests and `NodeConstraints`."""

    # Set if the pod has exactly one required pod affinity term, and that term selects the pod itself.
    affinity_topology_key: str = ""
    anti_affinity_terms: tuple[AntiAffinityTerm, ...] = ()
    # The pod has a preferred affinity or a ScheduleAnyway spread constraint.
    has_preferences: bool = False
    # The pod has other required inter-pod rules, so nominations could conflict with each other.
    has_unmodeled_pod_rules: bool = False
    # The pod's scheduler may bind it to another node than the nominated one, or to none.
    has_unmodeled_constraints: bool = False


@dataclass(frozen=True, eq=False, kw_only=True, slots=True, weakref_slot=True)
class PodRequirements:
    """What one pod requires in order to be scheduled.

    Instances compare by identity. Create them with `compute_requirements`, which interns equal values.
    """

    requests: dict[str, int]
    # Used only for ResourceQuota charges.
    limits: frozendict[str, int]
    constraints: NodeConstraints
    priority: int
    can_preempt: bool
    rules: PlacementRules
    # The resource that bin packing uses: the first device by name, else "cpu", else "pods".
    primary_resource: str
    has_device: bool
    # Selects the queue: each device has its own queue head, and pods without a device share "".
    queue_resource: str
    # Set on a result of `with_claim_constraints`: the requirements that it was called on.
    _base: PodRequirements | None = None

    @property
    def without_claim_constraints(self) -> PodRequirements:
        """The requirements that stay the same when the pod is bound, or its volumes are."""
        return self._base or self

    def with_claim_constraints(
        self, selectors: Collection[NodeSelector], pseudo_resources: Collection[str]
    ) -> PodRequirements:
        """Return a copy that is restricted to `selectors` and requests one of each of `pseudo_resources`."""
        if not (selectors or pseudo_resources):
            return self
        return _add_claim_constraints(self, frozenset(selectors), frozenset(pseudo_resources))

    def with_requests(self, requests: dict[str, int], has_unmodeled_constraints: bool) -> PodRequirements:
        """Return a copy with `requests`. `has_unmodeled_constraints` can set that flag, but not clear it."""
        has_unmodeled_constraints |= self.rules.has_unmodeled_constraints
        return _intern_requirements(
            requests=requests,
            limits=self.limits,
            constraints=self.constraints,
            priority=self.priority,
            can_preempt=self.can_preempt,
            rules=self.rules._replace(has_unmodeled_constraints=has_unmodeled_constraints),
        )


def is_device(resource: str) -> bool:
    """Return whether `resource` is an extended resource or a DeviceClass.

    Native resources have no domain, or one under kubernetes.io.
    """
    is_native = "kubernetes.io/" in resource and not resource.startswith(DEVICE_CLASS_PREFIX)
    return "/" in resource and not (is_native or is_pseudo_resource(resource))


def is_pseudo_resource(resource: str) -> bool:
    """Return whether `resource` is a synthetic resource with one unit per node, such as a host port.

    Its name contains a space, which no Kubernetes resource name can.
    """
    return " " in resource


_interned_requirements: WeakValueDictionary[object, PodRequirements] = WeakValueDictionary()


def _intern_requirements(
    *,
    requests: dict[str, int],
    limits: Mapping[str, int],
    constraints: NodeConstraints,
    priority: int,
    can_preempt: bool,
    rules: PlacementRules,
    base: PodRequirements | None = None,
) -> PodRequirements:
    """Return the one live `PodRequirements` with these values, creating it if there is none."""
    requests = {intern_value(name): intern_value(amount) for name, amount in sorted(requests.items())}
    frozen_limits = intern_value(frozendict(limits))
    scheduling_fields = intern_value((constraints, priority, can_preempt, rules))
    key = (*requests, *requests.values(), frozen_limits, scheduling_fields)
    if existing := _interned_requirements.get(key):
        return existing
    constraints, priority, can_preempt, rules = scheduling_fields
    device = min(filter(is_device, requests), default="")
    requirements = PodRequirements(
        requests=requests,
        limits=frozen_limits,
        constraints=constraints,
        priority=priority,
        can_preempt=can_preempt,
        rules=rules,
        primary_resource=device or ("cpu" if "cpu" in requests else "pods"),
        has_device=bool(device),
        queue_resource=device,
        _base=base,
    )
    return _interned_requirements.setdefault(key, requirements)


@lru_cache(maxsize=64)
def _add_claim_constraints(
    base: PodRequirements, selectors: frozenset[NodeSelector], pseudo_resources: frozenset[str]
) -> PodRequirements:
    return _intern_requirements(
        requests=base.requests | dict.fromkeys(pseudo_resources, 1),
        limits=base.limits,
        constraints=base.constraints._replace(claim_selectors=tuple(sorted(selectors, key=repr))),
        priority=base.priority,
        can_preempt=base.can_preempt,
        rules=base.rules,
        base=base,
    )


def compute_requirements(
    spec: SchedulingSpec, namespace: str = "", labels: Mapping[str, str] | None = None
) -> PodRequirements:
    """Return the interned requirements of a pod with `spec`.

    `namespace` and `labels` are the pod's own, and determine which affinity terms select the pod itself.
    """
    affinity, encoded = spec.get_affinity(), msgspec.json.encode(spec)
    if (
        affinity.pod_affinity.required
        or affinity.pod_anti_affinity.required
        or len(encoded) > _MAX_CACHED_SPEC_BYTES
    ):
        return _build_requirements(spec, namespace, labels or {})
    return _compute_cached_requirements(encoded)


@lru_cache(maxsize=256)
def _compute_cached_requirements(encoded: bytes) -> PodRequirements:
    return _build_requirements(decode_scheduling_spec(encoded), "", {})


def _build_requirements(spec: SchedulingSpec, namespace: str, labels: Mapping[str, str]) -> PodRequirements:
    rules = _build_placement_rules(spec, namespace, labels)
    node_affinity = spec.get_affinity().node_affinity.required
    constraints = NodeConstraints(
        node_selector=frozenset((spec.node_selector or {}).items()),
        node_affinity_terms=node_affinity.node_selector_terms if node_affinity else None,
        tolerations=frozenset(spec.tolerations or ()),
        required_labels=_list_required_labels(spec),
    )
    pseudo_resources = [
        f"host port {port_number}/{port.protocol}"
        for container in spec.iter_long_running_containers()
        for port in container.ports or ()
        if (port_number := port.container_port if spec.host_network else port.host_port)
    ]
    pseudo_resources += [term.resource for term in rules.anti_affinity_terms]
    return _intern_requirements(
        requests=spec.compute_requests() | dict.fromkeys(["pods", *pseudo_resources], 1),
        limits=spec.compute_limits(),
        constraints=constraints,
        priority=spec.priority or 0,
        can_preempt=spec.preemption_policy != "Never",
        rules=rules,
    )


def _list_required_labels(spec: SchedulingSpec) -> tuple[str, ...]:
    """Return the labels without which the PodTopologySpread or InterPodAffinity plugin rejects a node."""
    if spec.scheduler_name not in (None, DEFAULT_SCHEDULER):
        # Another scheduler may lack those plugins.
        return ()
    spreads = spec.topology_spread_constraints or ()
    keys = {spread.topology_key for spread in spreads if spread.when_unsatisfiable == "DoNotSchedule"}
    keys |= {term.topology_key for term in spec.get_affinity().pod_affinity.required or ()}
    return tuple(sorted(keys - {""}))


def _build_placement_rules(spec: SchedulingSpec, namespace: str, labels: Mapping[str, str]) -> PlacementRules:
    def matches_self(term: PodAffinityTerm) -> bool:
        in_own_namespace = namespace in term.namespaces if term.namespaces else not term.namespace_selector
        return (
            in_own_namespace
            and term.label_selector is not None
            and term.label_selector.matches_labels(labels)
        )

    def build_term(term: PodAffinityTerm) -> AntiAffinityTerm:
        # Named by the term's hash, so that pods of other gangs with the same term conflict with this pod.
        term_hash = compute_short_hash(namespace + msgspec.json.encode(term, order="sorted").decode())
        return AntiAffinityTerm(term.topology_key, f"pod slots for anti-affinity {term_hash}")

    affinity = spec.get_affinity()
    terms, anti_terms = affinity.pod_affinity.required or [], affinity.pod_anti_affinity.required or []
    topology_key = terms[0].topology_key if len(terms) == 1 and matches_self(terms[0]) else ""
    modeled_anti_terms = tuple(build_term(term) for term in anti_terms if matches_self(term))
    spread_modes = {spread.when_unsatisfiable for spread in spec.topology_spread_constraints or ()}
    preferences = (
        affinity.node_affinity.preferred,
        affinity.pod_affinity.preferred,
        affinity.pod_anti_affinity.preferred,
    )
    has_unmodeled_terms = len(terms) + len(anti_terms) > bool(topology_key) + len(modeled_anti_terms)
    has_unmodeled_pod_rules = has_unmodeled_terms or "DoNotSchedule" in spread_modes
    has_volumes = any(
        volume.persistent_volume_claim is not None or volume.ephemeral is not None
        for volume in spec.volumes or ()
    )
    has_custom_scheduler = spec.scheduler_name not in (None, DEFAULT_SCHEDULER)
    return PlacementRules(
        affinity_topology_key=topology_key,
        anti_affinity_terms=modeled_anti_terms,
        has_preferences=any(preferences) or "ScheduleAnyway" in spread_modes,
        has_unmodeled_pod_rules=has_unmodeled_pod_rules,
        has_unmodeled_constraints=has_unmodeled_pod_rules or has_volumes or has_custom_scheduler,
    )


def compute_template_requirements(template: Any) -> PodRequirements | None:
    """Return the requirements of a pod created from `template`, or None if the template is invalid.

    The template's `spec.priority` is ignored, because the Priority admission plugin sets that field.
    """
    try:
        spec = msgspec.convert(template["spec"], SchedulingSpec)
        tolerations = (*(spec.tolerations or ()), *_DEFAULT_TOLERATIONS)
        return compute_requirements(msgspec.structs.replace(spec, priority=0, tolerations=tolerations))
    except ValueError, LookupError, TypeError:
        return None
