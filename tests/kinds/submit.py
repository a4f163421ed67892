"""Creates workloads on a real API server, and simulates their operators, which are not installed."""

from sandbox.api import wait_until
from tests.kinds.children import LWS_PREFIX, OPERATORS, build_lws_workers


def submit_workload(namespace, manifest):
    """Create `manifest` and its operator's children, and return the stored objects, owners first.

    The real controllers create the pods of Jobs and StatefulSets. Only the children that exist before any pod
    is scheduled are created; `tests.kinds.controllers` also simulates later stages and restarts.
    """
    obj = namespace.create(manifest)
    children = OPERATORS[obj["kind"]](obj) if obj["kind"] in OPERATORS else []
    objects = [obj, *(*submit_workload(namespace, child) for child in children)]
    if obj["kind"] == "LeaderWorkerSet":
        leaders = wait_until(
            lambda: namespace.api.list(
                "Pod", labels=f"{LWS_PREFIX}name={obj['metadata']['name']},{LWS_PREFIX}worker-index=0"
            ),
            predicate=lambda pods: len(pods) == obj["spec"].get("replicas", 1),
            description="the leader pods",
        )
        objects += [
            namespace.create(workers)
            for leader in leaders
            for workers in build_lws_workers(obj, leader | {"status": {}})
        ]
    return objects
