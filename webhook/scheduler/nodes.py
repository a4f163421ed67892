"""Node sets as bit masks, and an index of the nodes by label, taint and topology."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from operator import and_, or_

from webhook.api.nodes import Node
from webhook.api.requirements import NodeConstraints, is_device
from webhook.api.selectors import NodeSelectorTerm, SelectorRequirement, Taint

# Bit i stands for the node with index i in a `NodeIndex`, so one operation filters a thousand nodes.
NodeSet = int

_MAX_CACHED_CONSTRAINTS = 8192


def iter_node_indices(nodes: NodeSet) -> Iterator[int]:
    """Yield the indices in `nodes` in ascending order."""
    while nodes:
        lowest_bit = nodes & -nodes
        yield lowest_bit.bit_length() - 1
        nodes ^= lowest_bit


def merge_node_sets(node_sets: Iterable[NodeSet]) -> NodeSet:
    return reduce(or_, node_sets, 0)


class NodeIndex:
    """An immutable list of nodes, sorted so that the nodes of a topology domain have adjacent indices."""

    def __init__(self, nodes: Collection[Node], topology_keys: Sequence[str] = ()) -> None:
        """`topology_keys` are the labels of the topology levels, the widest first."""
        topology_keys = [key for key in topology_keys if any(key in node.labels for node in nodes)]
        self.nodes = sorted(
            nodes, key=lambda node: (*(node.labels.get(key, "") for key in topology_keys), node.name)
        )
        self.names = [node.name for node in self.nodes]
        self.index_by_name = {name: index for index, name in enumerate(self.names)}
        self.all_nodes: NodeSet = (1 << len(self.nodes)) - 1
        # The domains of each level, the widest level first. A level with one domain for all nodes, or one for
        # each node, cannot affect placement and is omitted.
        levels = (self._group_by_domain(topology_keys[: depth + 1]) for depth in range(len(topology_keys)))
        self.topology_levels = [
            level
            for level in levels
            if any(domain.bit_count() > 1 for domain in level) and level != [self.all_nodes]
        ]
        self.capacity: Counter[str] = Counter()
        self._nodes_by_label: dict[str, dict[str, NodeSet]] = defaultdict(lambda: defaultdict(int))
        self._nodes_by_taint: dict[Taint, NodeSet] = defaultdict(int)
        for index, node in enumerate(self.nodes):
            self.capacity.update(node.allocatable)
            for key, value in node.labels.items():
                self._nodes_by_label[key][value] |= 1 << index
            for taint in node.taints:
                self._nodes_by_taint[taint] |= 1 << index
        self._labeled_nodes = {
            label: merge_node_sets(domains.values()) for label, domains in self._nodes_by_label.items()
        }
        self._has_soft_taints = any(taint.effect == "PreferNoSchedule" for taint in self._nodes_by_taint)
        self.device_resources = list(filter(is_device, self.capacity))
        # The weak proxy avoids a reference cycle, so a replaced index is freed without garbage collection.
        self.get_matching_nodes: Callable[[NodeConstraints], NodeSet] = lru_cache(_MAX_CACHED_CONSTRAINTS)(
            partial(NodeIndex._match_constraints, weakref.proxy(self))
        )

    def select_by_name(self, names: Iterable[str]) -> NodeSet:
        """Return the nodes with `names`, ignoring unknown names."""
        return merge_node_sets(1 << self.index_by_name[name] for name in names if name in self.index_by_name)

    def get_domains(self, label: str) -> dict[str, NodeSet]:
        """Return the nodes with each value of `label`."""
        return self._nodes_by_label.get(label, {})

    def get_node_domain(self, node: int, label: str) -> NodeSet:
        """Return the nodes with the same value of `label` as `node`, or only `node` if it lacks the label."""
        value = self.nodes[node].labels.get(label)
        return 1 << node if value is None else self._nodes_by_label[label][value]

    def get_soft_tainted_nodes(self, constraints: NodeConstraints) -> NodeSet:
        """Return the nodes with a PreferNoSchedule taint that `constraints` do not tolerate."""
        return self._select_untolerated(constraints, ("PreferNoSchedule",)) if self._has_soft_taints else 0

    def _group_by_domain(self, topology_keys: Sequence[str]) -> list[NodeSet]:
        """Return the domains of the last of `topology_keys`.

        The wider keys are part of a domain's identity, since a rack name need not be unique across blocks.
        """
        domains: dict[object, NodeSet] = defaultdict(int)
        for index, node in enumerate(self.nodes):
            if topology_keys[-1] in node.labels:
                domains[tuple(map(node.labels.get, topology_keys))] |= 1 << index
        return list(domains.values())

    def _match_constraints(self, constraints: NodeConstraints) -> NodeSet:
        """Return the nodes that satisfy every field of `constraints`."""
        nodes = self.all_nodes & ~self._select_untolerated(constraints, ("NoSchedule", "NoExecute"))
        for key, value in constraints.node_selector:
            nodes &= self.get_domains(key).get(value, 0)
        for label in constraints.required_labels:
            nodes &= self._labeled_nodes.get(label, 0)
        for terms in (constraints.node_affinity_terms, *constraints.claim_selectors):
            if terms is not None:
                nodes &= merge_node_sets(map(self._match_term, terms))
        return nodes

    def _select_untolerated(self, constraints: NodeConstraints, effects: tuple[str, ...]) -> NodeSet:
        return merge_node_sets(
            nodes
            for taint, nodes in self._nodes_by_taint.items()
            if taint.effect in effects
            and not any(toleration.matches_taint(taint) for toleration in constraints.tolerations)
        )

    def _match_term(self, term: NodeSelectorTerm) -> NodeSet:
        """Return the nodes that match `term`. As in Kubernetes, an empty term matches none."""
        node_sets = [self._match_expression(expression) for expression in term.match_expressions]
        for requirement in term.match_fields:
            named_nodes = self.select_by_name(requirement.values)
            node_sets.append(named_nodes if requirement.operator == "In" else self.all_nodes & ~named_nodes)
        return reduce(and_, node_sets) if node_sets else 0

    def _match_expression(self, expression: SelectorRequirement) -> NodeSet:
        domains = self.get_domains(expression.key)
        if expression.operator in ("In", "NotIn"):
            listed_nodes = merge_node_sets(domains.get(value, 0) for value in expression.values)
            return listed_nodes if expression.operator == "In" else self.all_nodes & ~listed_nodes
        unlabeled_nodes = (
            self.all_nodes & ~self._labeled_nodes.get(expression.key, 0)
            if expression.matches_labels({})
            else 0
        )
        return unlabeled_nodes | merge_node_sets(
            nodes for value, nodes in domains.items() if expression.matches_labels({expression.key: value})
        )
