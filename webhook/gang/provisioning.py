"""Which pods of a gang a ProvisioningRequest covers, and how long muster waits for the nodes."""

import re

from webhook.api.gang import RUNNING_PHASES, Phase
from webhook.api.pods import Pod
from webhook.api.provisioning_requests import build_request_name
from webhook.gang.state import GroupState

CONSUME_ANNOTATION = "autoscaling.x-k8s.io/consume-provisioning-request"
CLASS_ANNOTATION = "autoscaling.x-k8s.io/provisioning-class-name"
_CHECK_CAPACITY_CLASS = "check-capacity.autoscaling.x-k8s.io"
# The Cluster Autoscaler's default. It reports Provisioned as soon as it has requested the nodes.
_NODE_PROVISION_SECONDS = 15 * 60
# A running gang keeps its request, because its nodes may be removed with it.
_PHASES_WITH_REQUEST = (Phase.PROVISIONING, Phase.QUEUED, Phase.STARTING, *RUNNING_PHASES)


def list_requested_pods(state: GroupState) -> list[Pod]:
    """GKE accepts one pod shape per request, so pods without a device are omitted if any pod has one."""
    unbound_pods = [pod for pod, _ in state.live_members if not pod.node]
    return [pod for pod in unbound_pods if pod.grouping.has_device] or unbound_pods


def count_requested_pods(state: GroupState) -> int:
    """Include the members beyond the quorum that do not exist yet."""
    return len(list_requested_pods(state)) + max(0, state.quorum.expected_count - len(state.live_members))


def get_timeout(state: GroupState) -> float:
    return state.settings.provisioning_timeout or state.settings.ready_timeout


def get_node_startup_seconds(state: GroupState) -> float:
    """Return how long after the release the provisioned nodes may take to register."""
    request = state.provisioning_request
    adds_nodes = (
        request and request.provisioned and state.settings.provisioning_class != _CHECK_CAPACITY_CLASS
    )
    return min(_NODE_PROVISION_SECONDS, get_timeout(state)) if adds_nodes else 0


def is_generated_request_name(request_name: str, group_name: str) -> bool:
    """Return whether muster, and not the user, created the request."""
    return re.fullmatch(re.escape(group_name) + r"-[a-z2-7]{5}-[0-9]+", request_name) is not None


def find_request_name(state: GroupState) -> str | None:
    """Return the name of the request that the group needs now."""
    status = state.status
    if state.gang and state.is_managed and status.provisioning_at and status.phase in _PHASES_WITH_REQUEST:
        return build_request_name(state.gang)
    return None
