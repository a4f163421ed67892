"""Counts devices that are allocated by resource claim, as if each DeviceClass were a node resource."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from webhook.api.devices import DeviceClass, DeviceId, ResourceClaim, ResourceSlice, matches_device_class
from webhook.api.meta import Key
from webhook.api.nodes import Node
from webhook.api.pods import DependencyProblem, Pod
from webhook.api.requirements import DEVICE_CLASS_PREFIX, PodRequirements
from webhook.cache.dependencies import DependencyKind, Resolution
from webhook.cache.index import Index


class DeviceInventory:
    def __init__(self) -> None:
        self.classes: dict[str, DeviceClass] = {}
        self.slices: dict[str, ResourceSlice] = {}
        self.templates: dict[Key, ResourceClaim] = {}
        # By the UID of the pod that owns them, or "".
        self.claims: Index[str, ResourceClaim] = Index()
        self.claims_by_key: dict[Key, ResourceClaim] = {}
        # By slice UID, slice version and selectors: the matching devices, or None if they cannot be counted.
        self._matches: dict[tuple[str, int, tuple[str, ...]], frozenset[str] | None] = {}
        self._devices_by_class: dict[str, frozenset[DeviceId]] = {}
        self._node_by_device: dict[DeviceId, str] = {}
        # Each countable class, with itself and every class that includes all its devices.
        self._superclasses: dict[str, list[str]] = {}

    def rebuild_classes(self) -> None:
        """Call it after `slices` or `classes` has changed."""
        generations: dict[tuple[str, str], int] = defaultdict(int)
        for part in self.slices.values():
            generations[part.driver, part.pool] = max(part.generation, generations[part.driver, part.pool])
        slices = [
            part for part in self.slices.values() if part.generation == generations[part.driver, part.pool]
        ]
        previous, self._matches, self._devices_by_class = self._matches, {}, {}
        self._node_by_device = {
            (part.driver, part.pool, device.name): part.node for part in slices for device in part.devices
        }
        for name, device_class in self.classes.items():
            devices: set[DeviceId] | None = set()
            for part in slices:
                key = (part.uid, part.version, device_class.selectors)
                matches = self._matches[key] = (
                    previous[key] if key in previous else _match_devices(device_class, part)
                )
                if matches is None or devices is None:
                    devices = None
                else:
                    devices.update((part.driver, part.pool, device) for device in matches)
            if devices is not None:
                self._devices_by_class[name] = frozenset(devices)
        self._superclasses = {
            name: [
                other
                for other, other_devices in self._devices_by_class.items()
                if other == name or (devices and devices <= other_devices)
            ]
            for name, devices in self._devices_by_class.items()
        }

    def add_to_nodes(self, nodes: Iterable[Node]) -> list[Node]:
        """Return `nodes` with their devices as allocatable, less those of claims charged to no pod."""
        claims = (*claims.values() for claims in self.claims.by_key.values())
        excluded = {*claim.allocated_devices for claim in claims if not is_charged_to_pod(claim)}
        counts_by_node: dict[str, Counter[str]] = defaultdict(Counter)
        for name, devices in self._devices_by_class.items():
            for device in devices - excluded:
                counts_by_node[self._node_by_device[device]][self.classes[name].resource] += 1
        return [
            _with_devices(node, counts_by_node[node.name]) if node.name in counts_by_node else node
            for node in nodes
        ]

    def compute_requirements(self, pod: Pod) -> PodRequirements:
        """Return the requirements of `pod` with its claims added as requests."""
        requests = Counter[str]()
        for resource, amount in pod.requirements.requests.items():
            name = resource.removeprefix(DEVICE_CLASS_PREFIX)
            requests[
                self.classes[name].resource if name != resource and name in self.classes else resource
            ] += amount
        claims = self._list_claims(pod)
        is_unmodeled = "" in pod.claim_templates or len(claims) < len(pod.claim_templates)
        for claim in claims:
            is_unmodeled |= claim.counts is None or claim.has_constraints
            for name, count in (claim.counts or {}).items():
                is_unmodeled |= name not in self._superclasses
                # `_superclasses` still has a deleted class until the next `rebuild_classes`.
                classes = filter(None, map(self.classes.get, self._superclasses.get(name, ())))
                requests.update({device_class.resource: count for device_class in classes})
        return pod.requirements.with_requests(dict(requests), is_unmodeled)

    def resolve_unbound_pod(self, pod: Pod, resolution: Resolution) -> None:
        """Apply the checks of kube-scheduler's DynamicResources plugin that do not depend on free devices."""
        claims = self._list_claims(pod)
        for claim in claims:
            # Such a claim is re-created once it is deleted. A template can be used until then.
            if claim.is_terminating and claim.pod_uid == pod.uid:
                resolution.add_problem(
                    DependencyKind.RESOURCE_CLAIM, claim.name, DependencyProblem.TERMINATING
                )
        # A pod needs no template once its claims exist, and those of a native group belong to its PodGroup.
        needs_templates = not (
            self._list_own_claims(pod)
            or pod.grouping.in_native_group
            or DependencyKind.RESOURCE_CLAIM in resolution.unlisted_kinds
        )
        for name in filter(None, pod.claim_templates):
            if template := self.templates.get(Key(pod.namespace, name)):
                resolution.claim_states.append(template.uid)
            elif needs_templates:
                resolution.add_problem(DependencyKind.CLAIM_TEMPLATE, name, DependencyProblem.NOT_FOUND)
        claims += filter(
            None, [self._resolve_named_claim(pod, name, resolution) for name in pod.resource_claims]
        )
        for name in (*claim.required_classes for claim in claims):
            if name not in self.classes:
                resolution.add_problem(DependencyKind.DEVICE_CLASS, name, DependencyProblem.NOT_FOUND)

    def _resolve_named_claim(self, pod: Pod, name: str, resolution: Resolution) -> ResourceClaim | None:
        key = Key(pod.namespace, name)
        resolution.add_key(DependencyKind.RESOURCE_CLAIM, key)
        if not (claim := self.claims_by_key.get(key)):
            resolution.add_problem(DependencyKind.RESOURCE_CLAIM, name, DependencyProblem.NOT_FOUND)
            return None
        resolution.claim_states.append(claim.uid)
        if claim.is_terminating:
            resolution.add_problem(DependencyKind.RESOURCE_CLAIM, name, DependencyProblem.TERMINATING)
        # kube-scheduler deallocates a claim without other consumers if the pod does not fit on its nodes.
        if claim.node_selector is not None and any(uid != pod.uid for uid in claim.consumer_uids):
            resolution.node_selectors.append(claim.node_selector)
        return claim

    def _list_claims(self, pod: Pod) -> list[ResourceClaim]:
        """Prefer the pod's own claims once they all exist, since their templates may be deleted."""
        template_keys = (Key(pod.namespace, name) for name in pod.claim_templates)
        return self._list_own_claims(pod) or [
            self.templates[key] for key in template_keys if key in self.templates
        ]

    def _list_own_claims(self, pod: Pod) -> list[ResourceClaim]:
        """Return the claims that were created from the templates of `pod`, or none if any is missing."""
        claims = [
            claim
            for claim in self.claims.list_values(pod.uid)
            if claim.namespace == pod.namespace and not claim.is_for_extended_resource
        ]
        return claims if len(claims) == sum(map(bool, pod.claim_templates)) else []


def is_charged_to_pod(claim: ResourceClaim) -> bool:
    return bool(claim.pod_uid) and claim.counts is not None


def _with_devices(node: Node, counts: Counter[str]) -> Node:
    """A resource that the node's device plugin advertises takes precedence."""
    advertised = {name: amount for name, amount in node.allocatable.items() if amount or name not in counts}
    return replace(node, allocatable=dict(counts) | advertised)


def _match_devices(device_class: DeviceClass, resource_slice: ResourceSlice) -> frozenset[str] | None:
    names = set()
    for device in resource_slice.devices:
        match matches_device_class(device_class, device):
            case None:
                return None
            case True if device.is_divisible or not resource_slice.node:
                return None
            case True:
                names.add(device.name)
    return frozenset(names)
