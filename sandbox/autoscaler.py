"""A fake of the cluster autoscaler's ProvisioningRequest controller. It adds no nodes.

Like the real controller, it reads a request's PodTemplates once, when it first observes the request, and
fails the request permanently if one is missing. Any other request gets the condition `initial_condition`,
unless that is None.

    with FakeAutoscaler(namespace.api, initial_condition="Accepted") as autoscaler:
        autoscaler.set_conditions(autoscaler.wait_for_request(1), "Provisioned")
"""

import itertools
import threading
import time

from sandbox.api import TRANSIENT_ERRORS, ApiError, wait_until


class FakeAutoscaler:
    """A context manager that serves the namespace of `api`, or all namespaces if it has none.

    `requests` and `templates` (by name) hold the objects as first observed. `failed_request_names` lists the
    requests that lacked a PodTemplate.
    """

    def __init__(self, api, initial_condition="Provisioned"):
        self._api, self._initial_condition = api, initial_condition
        self._stopped, self._processed_uids = threading.Event(), set()
        self.requests, self.templates, self.failed_request_names = [], {}, []

    def __enter__(self):
        threading.Thread(target=self._watch_requests, name="autoscaler", daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()

    def wait_for_request(self, number, timeout=30):
        """Wait until `number` requests have been processed, and return the last of those."""
        description = f"ProvisioningRequest number {number}"
        wait_until(lambda: len(self.requests) >= number, timeout, description=description)
        return self.requests[number - 1]

    def set_conditions(self, request, *condition_types, status="True", reason=None, message=""):
        """Set `condition_types` on `request` in one write, preserving its other conditions."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        common_fields = {"status": status, "message": message, "lastTransitionTime": now}
        existing = self._api.get(request).get("status", {}).get("conditions", [])
        preserved = [condition for condition in existing if condition["type"] not in condition_types]
        added = [
            {"type": condition_type, "reason": reason or condition_type, **common_fields}
            for condition_type in condition_types
        ]
        self._api.patch_status(request, {"conditions": preserved + added})

    def _watch_requests(self):
        while not self._stopped.is_set():
            try:
                # On etcd 3.4, a watch without a resource version can fail repeatedly.
                listed, version = self._api.list_with_version("ProvisioningRequest")
                watched = (
                    request
                    for _, request in self._api.watch(
                        "ProvisioningRequest", resource_version=version, timeout=30
                    )
                )
                for request in itertools.chain(listed, watched):
                    if self._stopped.is_set():
                        return
                    if request["metadata"]["uid"] not in self._processed_uids:
                        self._process_request(request)
            except TRANSIENT_ERRORS:
                self._stopped.wait(0.3)

    def _process_request(self, request):
        metadata = request["metadata"]
        names = [pod_set["podTemplateRef"]["name"] for pod_set in request["spec"]["podSets"]]
        templates = {
            name: self._api.find_object("PodTemplate", name, metadata["namespace"]) for name in names
        }
        self.templates |= templates
        try:
            if not all(templates.values()):
                self.failed_request_names.append(metadata["name"])
                self.set_conditions(request, "Failed", reason="FailedToCreatePods")
            elif self._initial_condition:
                self.set_conditions(request, self._initial_condition)
        except ApiError as error:
            if error.code != 404:  # 404 means deleted; after any other error, the next list retries it
                raise
        self._processed_uids.add(metadata["uid"])
        self.requests.append(request)
