"""`muster uninstall`: leaves no webhook registered, no pod gated and no workload suspended by muster."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import gevent
import msgspec
from msgspec import Raw

from webhook.api import names
from webhook.api.kinds import Kind
from webhook.api.pods import parse_pod
from webhook.api.policy import Policy
from webhook.api.provisioning_requests import parse_dependent_fields
from webhook.api.selectors import LabelSelector
from webhook.api.workloads import Workload, parse_workload
from webhook.controller.parallel import Task, run_parallel
from webhook.gang import actions, eviction, provisioning
from webhook.kube import resources
from webhook.kube.client import STRATEGIC_MERGE_PATCH, ApiError, Client, Resource
from webhook.kube.informer import parse_identity

# API servers learn of a removed webhook by a watch, and reviews and suspensions may be in flight until then.
_QUIET_PERIOD_SECONDS = 2
_TIMEOUT_SECONDS = 240

# By the line that reports it: a function that lists the tasks of one step.
type _Steps = dict[str, Callable[[], Iterator[Task]]]


def uninstall_muster(client: Client, name: str, policy: Policy, report: Callable[[str], None]) -> None:
    """Repeat until two rounds in a row find nothing to undo. Raise ApiError if that cannot be reached."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    suspendable_kinds = [kind for kind in policy.kinds.values() if kind.suspend_path]
    steps: _Steps = {
        "Webhook configurations removed": partial(_unregister_webhooks, client, name),
        "Pods ungated": partial(_ungate_pods, client),
        "Job finalizers restored": partial(_restore_finalizers, client),
        **{f"{kind.kind}s resumed": partial(_resume_workloads, client, kind) for kind in suspendable_kinds},
        "Provisioning objects removed": partial(_delete_requests, client),
    }
    with suppress(ApiError):
        if not any(_unregister_webhooks(client, name)):
            report(
                f"No webhook configuration is named {name}. If muster's has another name, pass it as --name."
            )
    was_quiet = False
    while True:
        has_changed, errors = _run_steps(steps, report)
        is_quiet = not (has_changed or errors)
        if is_quiet and was_quiet:
            return
        if time.monotonic() > deadline or any(error.is_permanent or error.code == 401 for error in errors):
            raise errors[0] if errors else ApiError(0, "something keeps registering webhooks or gating pods")
        was_quiet = is_quiet
        gevent.sleep(0 if has_changed else _QUIET_PERIOD_SECONDS)


def _run_steps(steps: _Steps, report: Callable[[str], None]) -> tuple[bool, list[ApiError]]:
    """A step that fails, such as for a kind that cannot be read, does not stop the others."""
    has_changed, errors = False, []
    for description, list_tasks in steps.items():
        try:
            run_parallel(tasks := list(list_tasks()))
        except ApiError as error:
            errors.append(error)
            report(f"{description}: not finished: {error}")
            continue
        if tasks:
            has_changed = True
            report(f"{description}: {len(tasks)}")
    return has_changed, errors


def _unregister_webhooks(client: Client, name: str) -> Iterator[Task]:
    for resource in (resources.MUTATING_WEBHOOKS, resources.VALIDATING_WEBHOOKS):
        if raw := client.find_object(resource, "", name):
            yield partial(client.delete, resource, parse_identity(raw))


def _ungate_pods(client: Client) -> Iterator[Task]:
    for raw in client.list_objects(resources.PODS.build_path(), fieldSelector="status.phase=Pending"):
        pod = parse_pod(raw, LabelSelector())
        request_name = pod.grouping.metadata_values.get(provisioning.CONSUME_ANNOTATION, "")
        has_request = bool(
            pod.group_label and provisioning.is_generated_request_name(request_name, pod.group_label)
        )
        if pod.gated or has_request:
            patch = actions.build_ungate_patch(pod, remove_request=has_request)
            yield partial(client.patch, resources.PODS.build_path(*pod.key), patch, STRATEGIC_MERGE_PATCH)


def _restore_finalizers(client: Client) -> Iterator[Task]:
    for raw in client.list_objects(resources.PODS.build_path(), labelSelector=names.GROUP):
        if eviction.has_unfinished_eviction(pod := parse_pod(raw, LabelSelector())):
            patch = eviction.build_tracking_patch(pod)
            yield partial(client.patch, resources.PODS.build_path(*pod.key), patch, STRATEGIC_MERGE_PATCH)


def _resume_workloads(client: Client, kind: Kind) -> Iterator[Task]:
    for raw in _list_if_installed(client, Resource.from_kind(kind)):
        if (workload := parse_workload(kind, msgspec.json.decode(raw))).suspended_for:
            yield partial(_resume_workload, client, workload)


def _resume_workload(client: Client, workload: Workload) -> None:
    group = workload.suspended_for or ""
    selector = f"{names.GROUP}={group}" if names.is_object_name(group) else names.GROUP
    for raw in client.list_objects(resources.PODS.build_path(workload.namespace), labelSelector=selector):
        if eviction.should_block_resume(pod := parse_pod(raw, LabelSelector())):
            raise ApiError(409, f"the pod {pod.key} is still terminating, and would fail its workload")
    path = Resource.from_kind(workload.kind).build_path(*workload.key)
    client.patch(path, eviction.build_suspend_patch(workload, None))


def _delete_requests(client: Client) -> Iterator[Task]:
    selector = f"{names.MANAGED_BY_SELECTOR},{names.GROUP}"
    for resource in (resources.PROVISIONING_REQUESTS, resources.POD_TEMPLATES):
        for raw in _list_if_installed(client, resource, labelSelector=selector):
            if not parse_dependent_fields(msgspec.json.decode(raw))["deleting"]:
                yield partial(client.delete, resource, parse_identity(raw))


def _list_if_installed(client: Client, resource: Resource, **query: str) -> Iterator[Raw]:
    try:
        yield from client.list_objects(resource.build_path(), **query)
    except ApiError as error:
        if error.code != 404:
            raise
