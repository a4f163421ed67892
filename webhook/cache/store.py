"""The cached cluster objects. The store tells its listeners which keys each change makes dirty."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from cachetools import FIFOCache
from msgspec.structs import replace

from webhook.api.devices import DeviceClass, ResourceClaim, ResourceSlice
from webhook.api.gang import Gang
from webhook.api.kinds import DEPLOYMENT, Kind
from webhook.api.meta import Key, intern_strings
from webhook.api.namespaces import Namespace
from webhook.api.nodes import Node
from webhook.api.pods import Pod
from webhook.api.policy import Policy
from webhook.api.provisioning_requests import DependentObject, ProvisioningRequest
from webhook.api.requirements import DEVICE_CLASS_PREFIX
from webhook.api.resource_quotas import ResourceQuota
from webhook.api.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass
from webhook.api.workloads import Workload
from webhook.cache.dependencies import DependencyIndex, DependencyKind, Resolution
from webhook.cache.devices import DeviceInventory, is_charged_to_pod
from webhook.cache.group_index import GroupIndex
from webhook.cache.index import Index
from webhook.cache.volumes import VolumeInventory
from webhook.gang.state import GroupState
from webhook.gang.state_builder import GroupObjects, build_group_state

# A state is read several times in one reconcile, and then not again until its group changes.
_MAX_CACHED_STATES = 128


class Dependent(NamedTuple):
    """An object that muster created for a group."""

    api_version: str
    obj: DependentObject


class StoreListener:
    """Override the events of interest. A listener must not change the store from within one."""

    def on_group_change(self, key: Key) -> None: ...

    def on_ungrouped_pod_change(self, uid: str) -> None: ...

    def on_nodes_change(self) -> None: ...

    def on_quotas_change(self, namespace: str) -> None: ...

    def on_missing_owner(self, kind: Kind) -> None: ...


class Store:
    """Each `set_` method of an object takes its `old` and `new` versions, one of which may be None."""

    def __init__(self, policy: Policy, clock: Callable[[], float]) -> None:
        self.policy, self._clock = policy, clock
        self.pods: dict[str, Pod] = {}
        self.nodes: dict[str, Node] = {}
        self.namespaces: dict[str, Namespace] = {}
        self.gangs: dict[Key, Gang] = {}
        self.gang_keys_by_uid: dict[str, Key] = {}
        self.quotas: Index[str, ResourceQuota] = Index()
        self.dependents: Index[Key, Dependent] = Index(self._emit_group_change)
        # By the UID of each unbound pod: when it was last ungated or found unschedulable.
        self.pending_since: dict[str, float] = {}
        # The value of each PriorityClass, as its latest pod had it.
        self.priority_by_class: dict[str, int] = {}
        self.states: FIFOCache[Key, GroupState] = FIFOCache(_MAX_CACHED_STATES)
        self.index = GroupIndex(
            policy=policy,
            pods=self.pods,
            namespaces=self.namespaces,
            on_group_change=self._emit_group_change,
            on_ungrouped_pod_change=self._emit_ungrouped_pod_change,
            on_missing_owner=self._emit_missing_owner,
        )
        self._listeners: list[StoreListener] = []
        self._is_uninstalled = False
        self._provisioning_requests: dict[Key, ProvisioningRequest] = {}
        # Each group's deleted Gang, until a new one has a status or the group is forgotten.
        self._deleted_gangs: dict[Key, Gang] = {}
        self._gang_keys_by_owner: dict[str, tuple[Key, ...]] = {}
        self._devices, self._are_devices_stale = DeviceInventory(), False
        # Pods with volume claims or with devices by class, as parsed. `pods` has them resolved.
        self._claiming_pods: dict[str, Pod] = {}
        self._dependencies = DependencyIndex()
        self._volumes = VolumeInventory(self.pods, self._dependencies, clock)
        self._unlisted_kinds: set[DependencyKind] = set()

    def add_listener(self, listener: StoreListener) -> None:
        self._listeners.append(listener)

    def _emit_group_change(self, key: Key) -> None:
        self.states.pop(key, None)
        for listener in self._listeners:
            listener.on_group_change(key)

    def _emit_ungrouped_pod_change(self, uid: str) -> None:
        for listener in self._listeners:
            listener.on_ungrouped_pod_change(uid)

    def _emit_nodes_change(self) -> None:
        for listener in self._listeners:
            listener.on_nodes_change()

    def _emit_missing_owner(self, kind: Kind) -> None:
        for listener in self._listeners:
            listener.on_missing_owner(kind)

    def set_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = _get_either(old, new)
        old = self.pods.get(pod.uid)
        if new and (new.volume_claims or new.ephemeral_volumes or _has_device_class_request(new)):
            self._claiming_pods[pod.uid] = new
            new = self._resolve_pod(new)
        elif self._claiming_pods.pop(pod.uid, None):
            self._dependencies.set_keys(pod.uid, ())
        if new is None:
            del self.pods[pod.uid]
        else:
            self.pods[pod.uid] = new
            if old and old.has_created_at_annotation and new.has_created_at_annotation:
                # Editing the annotation must not move a pod ahead in the queue.
                new.created_at = old.created_at
            if old and old.backfill:
                # Removing the annotation must not let a pod keep reserved capacity.
                new.backfill = old.backfill
            if new.priority_class:
                self.priority_by_class[new.priority_class] = new.requirements.priority
        if new is None or new.node:
            self.pending_since.pop(pod.uid, None)
        elif old is None or _get_scheduling_state(old) != _get_scheduling_state(new):
            self.pending_since[pod.uid] = self._clock()
        self.index.update_pod(old, new)
        self._emit_successor_change(pod)
        self._refresh_pods(self._volumes.update_pod(old, new))

    def _resolve_pod(self, pod: Pod) -> Pod:
        """Return the parsed `pod` with what its claims imply, and index it by the objects that it needs."""
        requirements, resolution = pod.requirements, Resolution(self._unlisted_kinds)
        if _has_device_class_request(pod):
            requirements = self._devices.compute_requirements(pod)
        for name in filter(None, pod.claim_templates):
            resolution.add_key(DependencyKind.CLAIM_TEMPLATE, Key(pod.namespace, name))
        if pod.node:
            self._volumes.resolve_bound_pod(pod, resolution)
        elif not (pod.finished or pod.deleting):
            self._volumes.resolve_unbound_pod(pod, resolution)
            if pod.claim_templates:
                self._devices.resolve_unbound_pod(pod, resolution)
        self._dependencies.set_keys(pod.uid, resolution.keys)
        resolved_pod = replace(
            pod,
            requirements=requirements.with_claim_constraints(
                resolution.node_selectors, resolution.pseudo_resources
            ),
            unready_dependency=resolution.unready_dependency,
            claims_fingerprint=resolution.compute_fingerprint(),
        )
        return pod if _get_resolved_fields(resolved_pod) == _get_resolved_fields(pod) else resolved_pod

    def _refresh_pods(self, uids: Iterable[str]) -> None:
        """Resolve the pods `uids` again, and store those that change."""
        for pod in [self._claiming_pods[uid] for uid in uids]:
            if _get_resolved_fields(self._resolve_pod(pod)) != _get_resolved_fields(self.pods[pod.uid]):
                self.set_pod(pod, pod)

    def _emit_successor_change(self, pod: Pod) -> None:
        """Whether a Deployment's newest ReplicaSet is a gang depends on the pods of its older ones."""
        templates = self.index.templates
        if pod.grouping.owner and (group := templates.get(pod.grouping.owner.uid)) and group.is_outdated:
            for uid in self.index.iter_sibling_uids(group.owners[0]):
                if (sibling := templates.get(uid)) and not sibling.is_outdated:
                    self._emit_group_change(templates.key_by_uid[uid])

    def set_node(self, old: Node | None, new: Node | None) -> None:
        _put_object(self.nodes, _get_either(old, new).name, new)
        self._emit_nodes_change()

    def set_resource_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        _put_object(self._devices.slices, _get_either(old, new).uid, new)
        self._are_devices_stale = True
        self._emit_nodes_change()

    def set_device_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        _put_object(self._devices.classes, _get_either(old, new).name, new)
        self._are_devices_stale = True
        self._emit_nodes_change()

    def set_claim_template(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        key = _get_either(old, new).key
        _put_object(self._devices.templates, key, new)
        self._refresh_pods(self._dependencies.get_uids(DependencyKind.CLAIM_TEMPLATE, key))

    def set_resource_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        claim = _get_either(old, new)
        if new:
            self._devices.claims.add(new.uid, new.pod_uid, new)
        else:
            self._devices.claims.remove(claim.uid)
        _put_object(self._devices.claims_by_key, claim.key, new)
        if any(
            version and version.allocated_devices and not is_charged_to_pod(version) for version in (old, new)
        ):
            self._emit_nodes_change()
        owner_uids = [claim.pod_uid] if claim.pod_uid in self._claiming_pods else []
        self._refresh_pods(
            [*owner_uids, *self._dependencies.get_uids(DependencyKind.RESOURCE_CLAIM, claim.key)]
        )

    def sync_devices(self) -> None:
        """Apply the pending changes to slices and classes, which are too costly to apply one by one."""
        if self._are_devices_stale:
            self._are_devices_stale = False
            self._devices.rebuild_classes()
            self._refresh_pods(
                uid for uid, pod in self._claiming_pods.items() if _has_device_class_request(pod)
            )

    def set_volume_claim(self, old: PersistentVolumeClaim | None, new: PersistentVolumeClaim | None) -> None:
        self._refresh_pods(self._volumes.update_claim(_get_either(old, new), is_deleted=new is None))

    def set_volume(self, old: PersistentVolume | None, new: PersistentVolume | None) -> None:
        self._refresh_pods(self._volumes.update_volume(_get_either(old, new), is_deleted=new is None))

    def set_storage_class(self, old: StorageClass | None, new: StorageClass | None) -> None:
        self._refresh_pods(self._volumes.update_class(_get_either(old, new), is_deleted=new is None))

    def set_kind_listed(self, kind: DependencyKind, is_listed: bool) -> None:
        """While `is_listed` is false, the absence of an object of `kind` does not make a pod unready."""
        if is_listed == (kind in self._unlisted_kinds):
            self._unlisted_kinds ^= {kind}
            self._refresh_pods(self._claiming_pods)

    def set_workload(self, old: Workload | None, new: Workload | None) -> None:
        self.index.update_workload(old, new, self._clock())
        # Once a group has no pod, only its Gang links it to its workloads.
        for key in self._gang_keys_by_owner.get(_get_either(old, new).uid, ()):
            self._emit_group_change(key)

    def set_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        _put_object(self.namespaces, _get_either(old, new).name, new)
        if new:
            self.index.regroup_namespace(new.name)

    def set_quota(self, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        quota = _get_either(old, new)
        if new:
            self.quotas.add(new.uid, new.namespace, new)
        else:
            self.quotas.remove(quota.uid)
        if not (old and new and (old.hard.keys(), old.scopes) == (new.hard.keys(), new.scopes)):
            for key in [key for key in self.gangs if key.namespace == quota.namespace]:
                self._emit_group_change(key)
        for listener in self._listeners:
            listener.on_quotas_change(quota.namespace)

    def set_gang(self, old: Gang | None, new: Gang | None) -> None:
        gang = _get_either(old, new)
        key, old_uids, new_uids = gang.key, _get_owner_uids(old), _get_owner_uids(new)
        for uid in old_uids - new_uids:
            if others := tuple(other for other in self._gang_keys_by_owner.pop(uid) if other != key):
                self._gang_keys_by_owner[uid] = others
        for uid in new_uids - old_uids:
            self._gang_keys_by_owner[uid] = (*self._gang_keys_by_owner.get(uid, ()), key)
        _put_object(self.gangs, key, new)
        _put_object(self.gang_keys_by_uid, gang.uid, key if new else None)
        if new:
            intern_strings(new)
            if new.status.phase:
                self._deleted_gangs.pop(key, None)
        elif gang.status.phase or key not in self._deleted_gangs:
            self._deleted_gangs[key] = gang
        self._emit_group_change(key)

    def set_dependent(
        self, api_version: str, old: DependentObject | None, new: DependentObject | None
    ) -> None:
        obj = _get_either(old, new)
        if isinstance(obj, ProvisioningRequest):
            _put_object(self._provisioning_requests, obj.key, obj if new else None)
        if new and new.group:
            self.dependents.add(new.uid, Key(new.namespace, new.group), Dependent(api_version, new))
        else:
            self.dependents.remove(obj.uid)
        # A PodGroup that someone else created affects the group with its name.
        if obj.key in self.gangs:
            self._emit_group_change(obj.key)

    def set_uninstalled(self, is_uninstalled: bool) -> None:
        self._is_uninstalled = is_uninstalled
        for key in self.list_group_keys():
            self._emit_group_change(key)

    def forget_group(self, key: Key) -> tuple[Gang | None, str | None]:
        """Drop and return the deleted Gang and the last terminal phase of a group that no longer exists."""
        self.states.pop(key, None)
        return self._deleted_gangs.pop(key, None), self.index.last_terminal_phases.pop(key, None)

    def is_in_scope(self, namespace: str) -> bool:
        return (
            namespace in self.namespaces and self.namespaces[namespace].enabled and not self._is_uninstalled
        )

    def list_nodes(self) -> list[Node]:
        """Return the nodes with their devices by resource claim, as of the last `sync_devices`."""
        return self._devices.add_to_nodes(self.nodes.values())

    def list_group_keys(self) -> set[Key]:
        index = self.index
        indexes = (
            index.members,
            index.templates,
            index.unresolved_pods,
            index.suspended_workloads,
            self.dependents,
        )
        return set(self.gangs).union(*(index.by_key for index in indexes))

    def get_state(self, key: Key) -> GroupState:
        if (state := self.states.get(key)) is None:
            state = self.states[key] = self._build_state(key)
        return state

    def _build_state(self, key: Key) -> GroupState:
        index, gang, deleted_gang = self.index, self.gangs.get(key), self._deleted_gangs.get(key)
        references = last_gang.status.workloads if (last_gang := gang or deleted_gang) else ()
        objects = GroupObjects(
            members=sorted(
                index.members.list_values(key), key=lambda member: (member.pod.created_at, member.pod.name)
            ),
            templates=index.templates.list_values(key),
            gang=gang,
            deleted_gang=deleted_gang,
            # A workload whose template now gives another group has left this one.
            listed_workloads=[
                index.workloads[reference.uid]
                for reference in references
                if reference.uid in index.workloads
                and index.templates.key_by_uid.get(reference.uid, key) == key
            ],
        )
        return build_group_state(
            key,
            objects,
            is_in_scope=self.is_in_scope(key.namespace),
            is_uninstalled=self._is_uninstalled,
            is_rolling_out=any(
                self._has_active_sibling(group.owners[0])
                for group in objects.templates
                if group.owners[-1].kind is DEPLOYMENT and not group.is_outdated
            ),
            nodes=self.nodes,
            provisioning_requests=self._provisioning_requests,
        )

    def _has_active_sibling(self, replica_set: Workload) -> bool:
        pods = (*self.index.iter_child_pods(uid) for uid in self.index.iter_sibling_uids(replica_set))
        return any(not (pod.gated or pod.finished or pod.deleting) for pod in pods)


def _get_either[T](old: T | None, new: T | None) -> T:
    obj = old if new is None else new
    assert obj is not None
    return obj


def _put_object[K, V](objects: dict[K, V], key: K, obj: V | None) -> None:
    if obj is None:
        del objects[key]
    else:
        objects[key] = obj


def _has_device_class_request(pod: Pod) -> bool:
    return bool(pod.claim_templates) or pod.requirements.primary_resource.startswith(DEVICE_CLASS_PREFIX)


def _get_resolved_fields(pod: Pod) -> tuple[object, ...]:
    return pod.requirements, pod.unready_dependency, pod.claims_fingerprint


def _get_scheduling_state(pod: Pod) -> tuple[tuple[str, ...], bool]:
    return pod.grouping.gates, bool(pod.unschedulable_message)


def _get_owner_uids(gang: Gang | None) -> set[str]:
    return (
        {reference.uid for reference in (*gang.status.workloads, gang.owner) if reference} if gang else set()
    )
