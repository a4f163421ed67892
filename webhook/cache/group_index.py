"""Indexes pods and workloads by group, incrementally."""

from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from webhook.api import names
from webhook.api.groups import Group, find_group
from webhook.api.kinds import POD, Kind
from webhook.api.meta import Key, ObjectReference
from webhook.api.namespaces import Namespace
from webhook.api.pods import Pod, PodGroupingFields
from webhook.api.policy import Policy
from webhook.api.workloads import (
    MAX_OWNER_CHAIN_LENGTH,
    Workload,
    build_placeholder_owners,
    convert_pod_to_workload,
    find_missing_owner,
    resolve_owner_chain,
)
from webhook.cache.index import Index
from webhook.gang.quorum import Member

# The group name under which a namespace's gated pods are indexed if they are in no group.
NO_GROUP = ""


class GroupIndex:
    def __init__(
        self,
        *,
        policy: Policy,
        pods: Mapping[str, Pod],
        namespaces: Mapping[str, Namespace],
        on_group_change: Callable[[Key], None],
        on_ungrouped_pod_change: Callable[[str], None],
        on_missing_owner: Callable[[Kind], None],
    ) -> None:
        self._policy, self._pods, self._namespaces = policy, pods, namespaces
        self._on_ungrouped_pod_change, self._on_missing_owner = on_ungrouped_pod_change, on_missing_owner
        self.workloads: dict[str, Workload] = {}
        self.resized_at: dict[str, float] = {}
        self.members: Index[Key, Member] = Index(on_group_change)
        # The `Group` that each workload would give a new pod, so that it queues before its first pod exists.
        self.templates: Index[Key, Group] = Index(on_group_change)
        # Pods whose owner or namespace is being deleted or is not cached yet.
        self.unresolved_pods: Index[Key, Pod] = Index(on_group_change)
        # Workloads that muster suspended, by the group that it evicted.
        self.suspended_workloads: Index[Key, Workload] = Index(on_group_change)
        # The terminal phase of the last workload or standalone pod to leave each group. Work can finish and
        # be deleted between two reconciles.
        self.last_terminal_phases: dict[Key, str] = {}
        self._children: Index[str, None] = Index()
        self._forbidden_kinds: set[Kind] = set()
        # By parent UID: the last pod that was grouped and its group, which most of its siblings share.
        self._last_grouped: dict[str, tuple[PodGroupingFields, Group]] = {}

    def update_pod(self, old: Pod | None, new: Pod | None) -> None:
        is_leaving = old and not old.deleting and (new is None or new.deleting)
        if old and is_leaving and (member := self.members.get(old.uid)) and not member.group.sizing_owner:
            self._record_terminal_phase(self.members.key_by_uid[old.uid], old.phase if old.finished else None)
        if new is None:
            assert old
            for index in (self.members, self.unresolved_pods, self._children):
                index.remove(old.uid)
            self._on_ungrouped_pod_change(old.uid)
            self._regroup_descendants(old.uid)
        elif old and old.grouping == new.grouping and (member := self.members.get(new.uid)):
            self.members.add(new.uid, self.members.key_by_uid[new.uid], Member(new, member.group))
        elif old and (old.grouping, old.deleting) == (new.grouping, new.deleting):
            self._group_pod(new)
        else:
            self._regroup_tree(new.uid, new.grouping.owner)

    def update_workload(self, old: Workload | None, new: Workload | None, now: float) -> None:
        if new is None:
            assert old
            del self.workloads[old.uid]
            self.resized_at.pop(old.uid, None)
            self._remove_template(old.uid)
            for index in (self.suspended_workloads, self._children):
                index.remove(old.uid)
            self._regroup_descendants(old.uid)
            return
        self.workloads[new.uid] = new
        if old:
            # `status.startTime` is truncated to seconds, which can hide a suspension between two reconciles.
            new.started_at = (
                now if old.suspended and not new.suspended else max(old.started_at, new.started_at)
            )
        if old and old.pod_counts and new.pod_counts and old.pod_counts.size != new.pod_counts.size:
            self.resized_at[new.uid] = now
        if new.suspended_for:
            self.suspended_workloads.add(new.uid, Key(new.namespace, new.suspended_for), new)
        else:
            self.suspended_workloads.remove(new.uid)
        self._regroup_tree(new.uid, new.owner)

    def set_kind_forbidden(self, kind: Kind, is_forbidden: bool) -> None:
        """Pods are grouped without an owner of a `kind` that muster may not read."""
        if is_forbidden != (kind in self._forbidden_kinds):
            self._forbidden_kinds ^= {kind}
            self.regroup_namespace(None)

    def regroup_namespace(self, namespace: str | None) -> None:
        """None regroups all namespaces."""
        self._last_grouped.clear()
        for workload in self.workloads.values():
            if namespace in (None, workload.namespace):
                self._group_workload(workload)
        for pod in self._pods.values():
            if namespace in (None, pod.namespace):
                self._group_pod(pod)

    def list_owners(self, pod: Pod) -> list[Workload]:
        """Return the cached owners of a `pod` that is in no group."""
        return [owner for owner in self._resolve_owners(pod.grouping, pod.namespace) if owner.kind is not POD]

    def iter_sibling_uids(self, workload: Workload) -> Iterator[str]:
        children = self._children.by_key.get(workload.owner.uid, {}) if workload.owner else {}
        return (uid for uid in children if uid != workload.uid)

    def iter_child_pods(self, uid: str) -> Iterator[Pod]:
        return (self._pods[child] for child in self._children.by_key.get(uid, ()) if child in self._pods)

    def _regroup_tree(self, uid: str, owner: ObjectReference | None) -> None:
        if owner:
            self._children.add(uid, owner.uid, None)
        else:
            self._children.remove(uid)
        self._group_object(uid)
        self._regroup_descendants(uid)

    def _regroup_descendants(self, uid: str) -> None:
        """Owner references are not validated, so they can form a cycle or a chain of any length."""
        parents = [uid]
        for _ in range(MAX_OWNER_CHAIN_LENGTH):
            for parent in parents:
                self._last_grouped.pop(parent, None)
            parents = [
                child for parent in parents for child in self._children.by_key.get(parent, ()) if child != uid
            ]
            if not parents:
                return
            for child in parents:
                self._group_object(child)

    def _group_object(self, uid: str) -> None:
        if uid in self._pods:
            self._group_pod(self._pods[uid])
        else:
            self._group_workload(self.workloads[uid])

    def _group_workload(self, workload: Workload) -> None:
        namespace, kind, template = (
            self._namespaces.get(workload.namespace),
            workload.kind,
            workload.template_grouping,
        )
        group = None
        # A restarted JobSet must queue while the Jobs of its last attempt are still being deleted.
        creates_pods = () in kind.owner_paths or workload.has_restarted
        if namespace and namespace.enabled and workload.pod_counts and creates_pods:
            chain = self._find_complete_chain(template, namespace)
            if chain and workload.has_restarted:
                chain = [*build_placeholder_owners(workload), *chain]
                values = {**template.metadata_values, kind.revision_key: workload.revision}
                template = replace(template, metadata_values=values)
            group = chain and find_group(template, chain, namespace.metadata_values, self._policy, str)
        if group and group.sizing_owner:
            self.templates.add(workload.uid, Key(workload.namespace, group.name), group)
        else:
            self._remove_template(workload.uid)

    def _remove_template(self, uid: str) -> None:
        if (group := self.templates.get(uid)) and group.workload:
            self._record_terminal_phase(self.templates.key_by_uid[uid], group.workload.terminal_phase)
        self.templates.remove(uid)

    def _record_terminal_phase(self, key: Key, phase: str | None) -> None:
        if phase:
            self.last_terminal_phases[key] = phase
        else:
            self.last_terminal_phases.pop(key, None)

    def _group_pod(self, pod: Pod) -> None:
        namespace = self._namespaces.get(pod.namespace)
        is_enabled = namespace is not None and namespace.enabled
        chain, group = None, self._find_sibling_group(pod)
        if namespace and not group and (is_enabled or pod.gated or pod.group_label):
            chain = self._find_complete_chain(pod.grouping, namespace)
        if namespace and chain is not None:
            group = find_group(
                pod.grouping,
                chain,
                namespace.metadata_values,
                self._policy,
                lambda: _get_standalone_name(pod),
            )
            if group and group.sizing_owner and is_enabled:
                # Reuse the `Group` computed from the owner's pod template if it is equal, to save memory.
                template = self.templates.get(chain[0].uid)
                group = template if template and template == group else group
                self._last_grouped[chain[0].uid] = pod.grouping, group
        if group:
            key = Key(pod.namespace, group.name)
            self.unresolved_pods.remove(pod.uid)
            self.members.add(pod.uid, key, Member(pod, group))
            # Another webhook may have changed the pod's group, so the pod overrides its owner's template.
            if group.owners and self.templates.key_by_uid.get(group.owners[0].uid, key) != key:
                self.templates.add(group.owners[0].uid, key, group)
            return
        self.members.remove(pod.uid)
        self._on_ungrouped_pod_change(pod.uid)
        if chain and self.templates.key_by_uid.get(chain[0].uid) not in self.members.by_key:
            # The owner's pods are exempt, although its template is not.
            self.templates.remove(chain[0].uid)
        if pod.gated and namespace and (chain is not None or not is_enabled or not pod.group_label):
            self.unresolved_pods.add(pod.uid, Key(pod.namespace, NO_GROUP), pod)
        elif chain is None and pod.group_label:
            self.unresolved_pods.add(pod.uid, Key(pod.namespace, pod.group_label), pod)
        else:
            self.unresolved_pods.remove(pod.uid)

    def _find_sibling_group(self, pod: Pod) -> Group | None:
        if pod.grouping.owner and (last := self._last_grouped.get(pod.grouping.owner.uid)):
            grouping, group = last
            if group.owners[-1].namespace == pod.namespace and _strip_gate(grouping) == _strip_gate(
                pod.grouping
            ):
                return group
        return None

    def _resolve_owners(self, pod: PodGroupingFields, namespace: str) -> list[Workload]:
        def find_owner(kind: Kind, reference: ObjectReference) -> Workload | None:
            if kind is POD:
                owner = (
                    convert_pod_to_workload(self._pods[reference.uid])
                    if reference.uid in self._pods
                    else None
                )
            else:
                owner = self.workloads.get(reference.uid)
            return owner if owner and owner.namespace == namespace else None

        return resolve_owner_chain(pod.owner, self._policy, find_owner)

    def _find_complete_chain(self, pod: PodGroupingFields, namespace: Namespace) -> list[Workload] | None:
        """Return None if an owner is being deleted or is not cached, which does not prove its absence."""
        chain = self._resolve_owners(pod, namespace.name)
        missing_owner = find_missing_owner(pod.owner, chain, self._policy)
        if kind := missing_owner and self._policy.find_kind(missing_owner):
            self._on_missing_owner(kind)
            if kind not in self._forbidden_kinds:
                return None
        return None if namespace.deleting or any(owner.deleting for owner in chain) else chain


def _strip_gate(pod: PodGroupingFields) -> PodGroupingFields:
    """muster's own gate does not affect a pod's group."""
    return replace(pod, gates=()) if pod.gates == (names.GATE,) else pod


def _get_standalone_name(pod: Pod) -> str:
    if pod.group_label and names.is_derived(pod.group_label):
        return pod.group_label
    return names.derive_name(pod.name, pod.uid)
