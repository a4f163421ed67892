"""Creates, updates and deletes a group's PodGroup, ProvisioningRequest and PodTemplates."""

from contextlib import suppress
from typing import Any

import msgspec
from gevent.lock import Semaphore

from webhook.api import names
from webhook.api.gang import WAITING_PHASES, Gang
from webhook.api.meta import Json, Key
from webhook.api.provisioning_requests import DependentObject, ProvisioningRequest
from webhook.api.schedulers import GangScheduler
from webhook.cache.assumed import AssumedCache
from webhook.cache.store import Dependent, Store, StoreListener
from webhook.controller.informers import Informers
from webhook.gang import messages
from webhook.gang.provisioning import find_request_name
from webhook.gang.state import GroupState
from webhook.integrations import pod_groups, provisioning
from webhook.integrations.pod_groups import PodGroup
from webhook.kube.client import ApiError, Client
from webhook.kube.informer import Informer, SyncState


class CreateError(Exception):
    """Its text is shown on the Gang and in an Event."""

    def __init__(self, kind: str, cause: object) -> None:
        super().__init__(messages.format_create_error(kind, cause))


class DependentSyncer(StoreListener):
    def __init__(self, *, client: Client, informers: Informers, store: Store, assumed: AssumedCache) -> None:
        self._client, self._informers, self._store, self._assumed = client, informers, store, assumed
        self._pod_group_lock = Semaphore()
        # The groups whose PodGroup is missing, with their arrival order, and those for which that is unknown.
        self._missing_pod_groups: dict[Key, tuple[float, Key]] = {}
        self._dirty_keys: set[Key] = set()

    def on_group_change(self, key: Key) -> None:
        self._dirty_keys.add(key)

    def is_request_deleted(self, state: GroupState) -> bool:
        """Return whether the ProvisioningRequest is gone while the templates that it owned still exist."""
        owners = [obj.owner.name for _, obj in self._store.dependents.list_values(state.key) if obj.owner]
        return bool(owners) and state.provisioning_request is None and find_request_name(state) in owners

    def sync_dependents(self, state: GroupState) -> None:
        needs_pod_group = self._update_missing_pod_group(state.key)
        if scheduler := pod_groups.find_scheduler(state):
            if needs_pod_group:
                self._create_pod_groups(state.key, scheduler)
            self._update_pod_group(state, scheduler)
        elif state.gang and find_request_name(state):
            if state.provisioning_request:
                self._set_template_owners(state.key, state.provisioning_request)
            elif (
                state.status.phase in WAITING_PHASES
                and state.is_complete
                and not self.is_request_deleted(state)
            ):
                self._create_request(state, state.gang)

    def delete_obsolete(self, key: Key) -> None:
        """A live list precedes the deletion, so that an object that the watch has not delivered goes too."""
        selector = f"{names.MANAGED_BY_SELECTOR},{names.GROUP}={key.name}"
        for api_version in {dependent.api_version for dependent in self._list_obsolete(key)}:
            informer = self._informers.dependents[api_version]
            for raw in self._client.list_objects(
                informer.resource.build_path(key.namespace), labelSelector=selector
            ):
                informer.upsert_object(raw)
        for api_version, obj in self._list_obsolete(key):
            self._informers.dependents[api_version].delete(obj)

    def _list_obsolete(self, key: Key) -> list[Dependent]:
        if key not in self._store.dependents.by_key:
            return []
        state = self._store.get_state(key)
        if state.is_empty and state.gang and key in self._store.index.unresolved_pods.by_key:
            return []
        request_name, scheduler = find_request_name(state), pod_groups.find_scheduler(state)

        def is_desired(api_version: str, obj: DependentObject) -> bool:
            if isinstance(obj, PodGroup):
                return scheduler is not None and api_version == scheduler.pod_group_api
            is_request = isinstance(obj, ProvisioningRequest)
            return request_name == (obj.name if is_request else provisioning.get_request_name(obj.name))

        dependents = self._store.dependents.list_values(key)
        # A request is deleted before its templates, or the autoscaler would fail it.
        dependents.sort(key=lambda dependent: not isinstance(dependent.obj, ProvisioningRequest))
        return [
            dependent for dependent in dependents if not (dependent.obj.deleting or is_desired(*dependent))
        ]

    def _update_missing_pod_group(self, key: Key) -> bool:
        """Return whether the group's PodGroup must be created."""
        self._dirty_keys.discard(key)
        self._missing_pod_groups.pop(key, None)
        state = self._store.get_state(key)
        scheduler = pod_groups.find_scheduler(state)
        exists = scheduler and key in self._informers.dependents[scheduler.pod_group_api].by_key
        if scheduler and not exists and pod_groups.should_create(state, scheduler):
            self._missing_pod_groups[key] = state.arrival_order
        return key in self._missing_pod_groups

    def _create_pod_groups(self, key: Key, scheduler: GangScheduler) -> None:
        """Create those of all earlier groups first, since schedulers order PodGroups by creation time."""
        for other_key in [other for other in self._dirty_keys if not self._assumed.get(other).failure]:
            self._update_missing_pod_group(other_key)
        _require_crd(self._informers.dependents[scheduler.pod_group_api], "PodGroup")
        with self._pod_group_lock:
            own_order = self._missing_pod_groups.get(key, (0, key))
            for _, other_key in sorted(
                order for order in self._missing_pod_groups.values() if order < own_order
            ):
                if not self._assumed.get(other_key).failure:
                    # That group's own reconcile reports the error.
                    with suppress(CreateError):
                        self._create_pod_group(other_key)
            self._create_pod_group(key)

    def _create_pod_group(self, key: Key) -> None:
        state = self._store.get_state(key)
        if self._update_missing_pod_group(key) and (scheduler := pod_groups.find_scheduler(state)):
            self._create_object(key.namespace, pod_groups.build_manifest(state, scheduler))
            self._update_missing_pod_group(key)

    def _update_pod_group(self, state: GroupState, scheduler: GangScheduler) -> None:
        informer = self._informers.dependents[scheduler.pod_group_api]
        pod_group: PodGroup | None = informer.by_key.get(state.key)
        if pod_group is None:
            return
        if pod_group.group and (patch := pod_groups.build_patch(state, scheduler, pod_group)):
            informer.upsert_object(self._client.patch(informer.resource.build_path(*state.key), patch))
        if patch := pod_groups.build_status_patch(state, scheduler, pod_group):
            informer.upsert_object(
                self._client.patch(informer.resource.build_path(*state.key, "status"), patch)
            )

    def _create_request(self, state: GroupState, gang: Gang) -> None:
        live_uids = {pod.uid for pod, _ in state.live_members}
        _require_crd(self._informers.provisioning_requests, "ProvisioningRequest")
        # A cached pod has too few fields to build a template from.
        pods = map(msgspec.json.decode, self._informers.fetch_pods(state.key))
        live_pods = [pod for pod in pods if pod["metadata"]["uid"] in live_uids]
        if len(live_pods) < len(live_uids):
            raise ApiError(409, "the gang's pods have changed")
        try:
            templates, request = provisioning.build_manifests(state, gang, live_pods)
        except provisioning.TooManyShapesError as error:
            raise CreateError("ProvisioningRequest", error) from None
        for manifest in (*templates, request):
            self._create_object(state.key.namespace, manifest)

    def _set_template_owners(self, key: Key, request: ProvisioningRequest) -> None:
        """Make `request` the owner of its PodTemplates."""
        informer = self._informers.pod_templates
        for api_version, obj in self._store.dependents.list_values(key):
            is_template = api_version == informer.resource.api_version
            if (
                is_template
                and provisioning.get_request_name(obj.name) == request.name
                and obj.owner != request.reference
            ):
                patch = {"metadata": {"uid": obj.uid, "ownerReferences": [request.reference]}}
                informer.upsert_object(self._client.patch(informer.resource.build_path(*obj.key), patch))

    def _create_object(self, namespace: str, manifest: Json) -> None:
        informer = self._informers.dependents[manifest["apiVersion"]]
        _require_crd(informer, manifest["kind"])
        if Key(namespace, manifest["metadata"]["name"]) in informer.by_key:
            return
        try:
            informer.upsert_object(self._client.create(informer.resource.build_path(namespace), manifest))
        except ApiError as error:
            if error.is_permanent:
                raise CreateError(manifest["kind"], error) from None
            # If it already exists, its watch event triggers the next reconcile.
            if error.code != 409:
                raise


def _require_crd(informer: Informer[Any], kind: str) -> None:
    if informer.state is not SyncState.SYNCED:
        informer.retry_discovery()
        resource = informer.resource
        raise CreateError(kind, f"the CRD {resource.plural}.{resource.api_version} {informer.state.value}")
