"""The free amount of each resource on each node, indexed so that no query has to scan all nodes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Self

from webhook.api.requirements import PodRequirements, is_pseudo_resource
from webhook.scheduler.nodes import NodeSet, iter_node_indices, merge_node_sets


class Slot(NamedTuple):
    """A number of identical pods on one node."""

    node_index: int
    requirements: PodRequirements
    pod_count: int


type Placement = list[Slot]


@dataclass(slots=True)
class _ResourceIndex:
    """The free amounts of one resource."""

    free_by_node: list[int]
    # The distinct values of `free_by_node` in ascending order, followed by inf.
    thresholds: list[float]
    # `nodes_at_least[i]` is the set of nodes with `thresholds[i]` or more free.
    nodes_at_least: list[NodeSet]

    @classmethod
    def from_amounts(cls, free_by_node: list[int]) -> Self:
        nodes_by_amount: dict[float, NodeSet] = defaultdict(int, {inf: 0})
        for node, amount in enumerate(free_by_node):
            nodes_by_amount[amount] |= 1 << node
        thresholds = sorted(nodes_by_amount)
        nodes_at_least = [nodes_by_amount[threshold] for threshold in thresholds]
        for index in reversed(range(len(thresholds) - 1)):
            nodes_at_least[index] |= nodes_at_least[index + 1]
        return cls(free_by_node, thresholds, nodes_at_least)

    def copy(self) -> _ResourceIndex:
        return _ResourceIndex(self.free_by_node[:], self.thresholds[:], self.nodes_at_least[:])

    def add_amount(self, node: int, amount: int) -> None:
        thresholds, nodes_at_least = self.thresholds, self.nodes_at_least
        old_amount = self.free_by_node[node]
        new_amount = self.free_by_node[node] = old_amount + amount
        new_index = bisect_left(thresholds, new_amount)
        if thresholds[new_index] != new_amount:
            thresholds.insert(new_index, new_amount)
            nodes_at_least.insert(new_index, nodes_at_least[new_index])
        old_index, node_bit = bisect_left(thresholds, old_amount), 1 << node
        for index in range(min(old_index, new_index) + 1, max(old_index, new_index) + 1):
            nodes_at_least[index] ^= node_bit
        if nodes_at_least[old_index] == nodes_at_least[old_index + 1]:
            del thresholds[old_index], nodes_at_least[old_index]


class NodeResources:
    """Free amounts by node index and resource. An amount is negative on an overcommitted node."""

    def __init__(
        self, resources: dict[str, _ResourceIndex], pseudo_resources: dict[str, dict[int, int]]
    ) -> None:
        self._resources = resources
        # Every node has 1 of each pseudo-resource, so only other amounts are stored. Copies share the inner
        # dicts, which are therefore replaced and never mutated.
        self._pseudo_resources = pseudo_resources

    @classmethod
    def from_allocatable(
        cls, allocatable: Sequence[Mapping[str, int]], allocated: Sequence[Mapping[str, int]] = ()
    ) -> Self:
        """Return `allocatable` minus `allocated`. Both are indexed by node."""
        free = {
            resource: [amounts.get(resource, 0) for amounts in allocatable]
            for resource in {*amounts for amounts in allocatable}
        }
        pseudo_resources: dict[str, dict[int, int]] = defaultdict(dict)
        for node, amounts in enumerate(allocated):
            for resource, amount in amounts.items():
                if resource in free:
                    free[resource][node] -= amount
                elif is_pseudo_resource(resource):
                    pseudo_resources[resource][node] = 1 - amount
        return cls(
            {resource: _ResourceIndex.from_amounts(free[resource]) for resource in free},
            dict(pseudo_resources),
        )

    def copy(self) -> NodeResources:
        resources = {resource: index.copy() for resource, index in self._resources.items()}
        return NodeResources(resources, dict(self._pseudo_resources))

    def add_amounts(self, node: int, amounts: Mapping[str, int], multiplier: int = 1) -> None:
        """Add `amounts` times `multiplier` to what is free on `node`, ignoring unknown resources."""
        for resource, amount in amounts.items():
            if resource in self._resources:
                self._resources[resource].add_amount(node, amount * multiplier)
            elif is_pseudo_resource(resource):
                new_amount = self.get_free_amount(node, resource) + amount * multiplier
                free_by_node = self._pseudo_resources.pop(resource, {}) | {node: new_amount}
                if new_amount == 1:
                    del free_by_node[node]
                if free_by_node:
                    self._pseudo_resources[resource] = free_by_node

    def allocate_slots(self, slots: Iterable[Slot]) -> None:
        for node, requirements, pod_count in slots:
            self.add_amounts(node, requirements.requests, -pod_count)

    def release_slots(self, slots: Iterable[Slot]) -> None:
        for node, requirements, pod_count in slots:
            self.add_amounts(node, requirements.requests, pod_count)

    def can_allocate_slots(self, slots: Placement) -> bool:
        self.allocate_slots(slots)
        amounts = [
            self.get_free_amount(node, resource) for node, pod, _ in slots for resource in pod.requests
        ]
        self.release_slots(slots)
        return min(amounts) >= 0

    def get_free_amount(self, node: int, resource: str) -> int:
        if resource in self._resources:
            return self._resources[resource].free_by_node[node]
        return self._pseudo_resources.get(resource, {}).get(node, 1) if is_pseudo_resource(resource) else 0

    def sum_free_units(self, resource: str, nodes: NodeSet, unit_size: int = 1) -> int:
        """Return how many units of `unit_size` are free on `nodes`, rounding down on each node."""
        if is_pseudo_resource(resource):
            return (nodes & self.get_nodes_with_free(resource, 1)).bit_count()
        groups = self.group_by_free_amount(resource, unit_size, nodes)
        return sum(amount // unit_size * group.bit_count() for amount, group in groups)

    def get_nodes_with_free(self, resource: str, min_amount: int) -> NodeSet:
        """Return the nodes with `min_amount` of `resource` free. Intersect it: the mask may be negative."""
        if index := self._resources.get(resource):
            return index.nodes_at_least[bisect_left(index.thresholds, min_amount)]
        if is_pseudo_resource(resource):
            free_by_node = self._pseudo_resources.get(resource, {})
            return ~merge_node_sets(1 << node for node, amount in free_by_node.items() if amount < 1)
        return 0

    def filter_fitting_nodes(self, requirements: PodRequirements, nodes: NodeSet) -> NodeSet:
        """Return those of `nodes` on which one pod's requests are free."""
        for resource, amount in requirements.requests.items():
            if not (nodes := nodes & self.get_nodes_with_free(resource, amount)):
                break
        return nodes

    def count_fitting_pods(self, node: int, requirements: PodRequirements) -> int:
        requests = requirements.requests.items()
        return max(0, min([self.get_free_amount(node, resource) // amount for resource, amount in requests]))

    def can_fit_pods(self, requirements: PodRequirements, pod_count: int, nodes: NodeSet) -> bool:
        """Return whether the requests of `pod_count` pods are free on `nodes`."""
        nodes = self.filter_fitting_nodes(requirements, nodes)
        # Each of these nodes fits at least one pod, which often decides without a visit to any.
        remaining_count = pod_count - nodes.bit_count()
        for node in iter_node_indices(nodes):
            if remaining_count <= 0:
                break
            remaining_count -= self.count_fitting_pods(node, requirements) - 1
        return remaining_count <= 0

    def group_by_free_amount(
        self, resource: str, min_amount: int, nodes: NodeSet
    ) -> Iterator[tuple[int, NodeSet]]:
        """Yield each free amount of `min_amount` or more, ascending, with those of `nodes` that have it."""
        nodes &= self.get_nodes_with_free(resource, min_amount)
        while nodes:
            index = self._resources[resource]
            # The lowest threshold that some of `nodes` do not reach.
            next_index = bisect_left(index.nodes_at_least, True, key=lambda node_set: bool(nodes & ~node_set))
            yield int(index.thresholds[next_index - 1]), nodes & ~index.nodes_at_least[next_index]
            nodes &= index.nodes_at_least[next_index]
