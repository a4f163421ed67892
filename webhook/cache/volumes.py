"""Applies the rules of kube-scheduler's VolumeBinding, VolumeZone and VolumeRestrictions plugins to pods.

Where muster cannot tell, a pod is ready and may use more nodes than kube-scheduler allows, never fewer.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from webhook.api.meta import CachedObject, Key
from webhook.api.pods import DependencyProblem, Pod
from webhook.api.requirements import NodeSelector
from webhook.api.selectors import NodeSelectorTerm, SelectorRequirement
from webhook.api.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass
from webhook.cache.dependencies import DependencyIndex, DependencyKind, Resolution

# A class whose available volumes have more distinct node affinities restricts no pod. Otherwise, with local
# volumes on every node, each binding would change the requirements of every pod that waits for the class.
_MAX_AVAILABLE_AFFINITIES = 32
# A terminating pod still blocks its ReadWriteOncePod claims while more of its grace period remains.
_MAX_GRACE_PERIOD_SECONDS = 600

_CLAIM = DependencyKind.VOLUME_CLAIM


class VolumeInventory:
    """Each method that applies a change returns the UIDs of the pods that must be resolved again."""

    def __init__(
        self, pods: Mapping[str, Pod], dependencies: DependencyIndex, clock: Callable[[], float]
    ) -> None:
        self._pods, self._dependencies, self._clock = pods, dependencies, clock
        self._claims: dict[Key, PersistentVolumeClaim] = {}
        self._volumes: dict[str, PersistentVolume] = {}
        self._classes: dict[str, StorageClass] = {}
        # The bound, unfinished pods by their claims. `dependencies` has the unbound ones.
        self._holders = DependencyIndex()
        self._volume_count_by_claim: Counter[Key] = Counter()
        # By class: the number of available volumes with each node affinity.
        self._available_affinities: dict[str, Counter[NodeSelector | None]] = {}
        # By class: the result of `_find_eligible_nodes`.
        self._eligible_nodes: dict[str, NodeSelector | None] = {}

    def update_claim(self, claim: PersistentVolumeClaim, is_deleted: bool) -> list[str]:
        _update_object(self._claims, claim.key, claim, is_deleted)
        holders = self._holders.get_uids(_CLAIM, claim.key) if claim.is_read_write_once_pod else ()
        return [*self._dependencies.get_uids(_CLAIM, claim.key), *holders]

    def update_class(self, storage_class: StorageClass, is_deleted: bool) -> list[str]:
        _update_object(self._classes, storage_class.name, storage_class, is_deleted)
        self._eligible_nodes.pop(storage_class.name, None)
        return list(self._dependencies.get_uids(DependencyKind.STORAGE_CLASS, storage_class.key))

    def update_volume(self, volume: PersistentVolume, is_deleted: bool) -> list[str]:
        old = self._volumes.get(volume.name)
        _update_object(self._volumes, volume.name, volume, is_deleted)
        uids = list(self._dependencies.get_uids(DependencyKind.VOLUME, volume.key))
        for version, increment in ((self._volumes.get(volume.name), 1), (old, -1)):
            if version and version.claim_key:
                _add_count(self._volume_count_by_claim, version.claim_key, increment)
                uids += self._dependencies.get_uids(_CLAIM, version.claim_key)
            elif version and version.is_available:
                uids += self._count_available_volume(version, increment)
        return uids

    def _count_available_volume(self, volume: PersistentVolume, increment: int) -> list[str]:
        name = volume.storage_class
        affinities = self._available_affinities.setdefault(name, Counter())
        _add_count(affinities, volume.node_affinity, increment)
        if not affinities:
            del self._available_affinities[name]
        # A pod has been resolved with the class only if the class has an entry.
        if name not in self._eligible_nodes or self._eligible_nodes.pop(name) == self._find_eligible_nodes(
            name
        ):
            return []
        return list(self._dependencies.get_uids(DependencyKind.STORAGE_CLASS, Key("", name)))

    def update_pod(self, old: Pod | None, new: Pod | None) -> list[str]:
        """Return the pods that compete with this one for a ReadWriteOncePod claim, if it affects them.

        Call it once `pods` and `dependencies` have `new`.
        """
        pod = new or old
        if not (pod and pod.volume_claims) or _get_usage(old) == _get_usage(new):
            return []
        keys = [Key(pod.namespace, name) for name in pod.volume_claims]
        is_holder = bool(new and new.node and not new.finished)
        self._holders.set_keys(pod.uid, [(_CLAIM, *key) for key in keys] if is_holder else ())
        uids: list[str] = []
        for key in keys:
            if key in self._claims and self._claims[key].is_read_write_once_pod:
                uids += self._holders.get_uids(_CLAIM, key)
                if pod.node:
                    uids += self._dependencies.get_uids(_CLAIM, key)
        return uids

    def resolve_bound_pod(self, pod: Pod, resolution: Resolution) -> None:
        """Charge `pod` for each ReadWriteOncePod claim that an unbound pod waits for."""
        for name in () if pod.finished else pod.volume_claims:
            claim = self._claims.get(Key(pod.namespace, name))
            if claim and claim.is_read_write_once_pod and self._dependencies.get_uids(_CLAIM, claim.key):
                resolution.pseudo_resources.append(_build_pseudo_resource(claim))

    def resolve_unbound_pod(self, pod: Pod, resolution: Resolution) -> None:
        for name in pod.volume_claims:
            if not (claim := self._find_usable_claim(Key(pod.namespace, name), resolution)):
                continue
            resolution.claim_states.append(f"{claim.uid}={claim.volume_name if claim.is_bound else ''}")
            # The VolumeZone and VolumeRestrictions plugins ignore ephemeral volumes.
            if volume := self._resolve_binding(claim, resolution):
                resolution.node_selectors += volume.zone_selectors
            if claim.is_read_write_once_pod:
                self._resolve_holders(pod, claim, resolution)
        for volume_name in pod.ephemeral_volumes:
            claim = self._find_usable_claim(Key(pod.namespace, f"{pod.name}-{volume_name}"), resolution)
            if claim and claim.pod_uid != pod.uid:
                resolution.add_problem(_CLAIM, claim.name, DependencyProblem.IN_USE)
            elif claim:
                self._resolve_binding(claim, resolution)

    def _find_usable_claim(self, key: Key, resolution: Resolution) -> PersistentVolumeClaim | None:
        resolution.add_key(_CLAIM, key)
        if not (claim := self._claims.get(key)):
            resolution.add_problem(_CLAIM, key.name, DependencyProblem.NOT_FOUND)
        elif claim.is_lost:
            resolution.add_problem(_CLAIM, key.name, DependencyProblem.LOST)
        elif claim.is_terminating:
            resolution.add_problem(_CLAIM, key.name, DependencyProblem.TERMINATING)
        else:
            return claim
        return None

    def _resolve_binding(
        self, claim: PersistentVolumeClaim, resolution: Resolution
    ) -> PersistentVolume | None:
        """Apply the VolumeBinding plugin to `claim`, and return the volume that it is bound to."""
        if not claim.is_bound:
            self._resolve_unbound_claim(claim, resolution)
            return None
        resolution.add_key(DependencyKind.VOLUME, Key("", claim.volume_name))
        if not (volume := self._volumes.get(claim.volume_name)):
            resolution.add_problem(DependencyKind.VOLUME, claim.volume_name, DependencyProblem.NOT_FOUND)
        elif volume.node_affinity is not None:
            resolution.node_selectors.append(volume.node_affinity)
        return volume

    def _resolve_unbound_claim(self, claim: PersistentVolumeClaim, resolution: Resolution) -> None:
        # A claim that names its volume, or has no class, binds immediately.
        class_name = "" if claim.volume_name else claim.storage_class
        if class_name:
            resolution.add_key(DependencyKind.STORAGE_CLASS, Key("", class_name))
            if DependencyKind.STORAGE_CLASS in resolution.unlisted_kinds:
                return
        storage_class = self._classes.get(class_name)
        if not (storage_class and storage_class.waits_for_first_consumer):
            resolution.add_problem(_CLAIM, claim.name, DependencyProblem.UNBOUND)
            return
        selectors: list[NodeSelector | None] = []
        if claim.selected_node:
            selectors = [_build_node_name_selector(claim.selected_node), storage_class.provisionable_nodes]
        # A claim that a volume is reserved for is about to be bound to it, wherever that volume is.
        elif not (
            claim.key in self._volume_count_by_claim or DependencyKind.VOLUME in resolution.unlisted_kinds
        ):
            selectors = [self._find_eligible_nodes(class_name)]
        resolution.node_selectors += [selector for selector in selectors if selector is not None]

    def _find_eligible_nodes(self, class_name: str) -> NodeSelector | None:
        """Return the nodes on which a class has an available volume or can provision one. None is all nodes.

        The sizes, modes and labels of the volumes are not compared with a claim's.
        """
        if class_name not in self._eligible_nodes:
            provisionable_nodes = self._classes[class_name].provisionable_nodes
            affinities = self._available_affinities.get(class_name, Counter())
            if (
                provisionable_nodes is None
                or None in affinities
                or len(affinities) > _MAX_AVAILABLE_AFFINITIES
            ):
                self._eligible_nodes[class_name] = None
            else:
                terms = {*provisionable_nodes, *(term for affinity in affinities for term in affinity or ())}
                self._eligible_nodes[class_name] = tuple(sorted(terms, key=repr))
        return self._eligible_nodes[class_name]

    def _resolve_holders(self, pod: Pod, claim: PersistentVolumeClaim, resolution: Resolution) -> None:
        """Apply the VolumeRestrictions plugin to the ReadWriteOncePod `claim` of the unbound `pod`.

        kube-scheduler would preempt a holder of lower priority, and nominate `pod` for the holder's node. A
        pseudo-resource that both request on that node makes muster choose that victim instead.
        """
        for uid in self._holders.get_uids(_CLAIM, claim.key):
            holder = self._pods[uid]
            if holder.deleting and holder.deleted_at <= self._clock() + _MAX_GRACE_PERIOD_SECONDS:
                continue
            is_preemptible = holder.requirements.priority < pod.requirements.priority and not holder.deleting
            if is_preemptible and pod.requirements.can_preempt:
                resolution.node_selectors.append(_build_node_name_selector(holder.node))
                resolution.pseudo_resources.append(_build_pseudo_resource(claim))
            else:
                resolution.add_problem(_CLAIM, claim.name, DependencyProblem.IN_USE)


def _update_object[K, T: CachedObject](objects: dict[K, T], key: K, obj: T, is_deleted: bool) -> None:
    """After a new list, an informer reports an object's deletion later than the creation of its successor."""
    if not is_deleted:
        objects[key] = obj
    elif key in objects and objects[key].uid == obj.uid:
        del objects[key]


def _add_count[K: Hashable](counts: Counter[K], key: K, increment: int) -> None:
    counts[key] += increment
    if not counts[key]:
        del counts[key]


def _get_usage(pod: Pod | None) -> tuple[str, bool, float] | None:
    """Return the mutable fields of `pod` that affect other users of its claims."""
    return (pod.node, pod.finished, pod.deleted_at) if pod else None


def _build_node_name_selector(name: str) -> NodeSelector:
    return (NodeSelectorTerm(match_fields=(SelectorRequirement("metadata.name", "In", (name,)),)),)


def _build_pseudo_resource(claim: PersistentVolumeClaim) -> str:
    return f"ReadWriteOncePod claim {claim.key}"
