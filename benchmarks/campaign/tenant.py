"""A tenant whose workloads can never start. They must neither block muster nor keep capacity idle."""

from benchmarks.campaign.workloads import (
    GPUS_PER_NODE,
    HIGH_PRIORITY_CLASS,
    MIN_MEMBERS_ALL,
    NODE_COUNT,
    SHORT_TIMEOUTS,
    retry_until_success,
)
from sandbox import manifests

NAMESPACE = "faulty-tenant"
# An admission policy denies muster's updates to pods with these labels, so they stay gated.
IMMUTABLE_LABELS = {"immutable": "true"}


def prepare_namespace(api):
    api.create(manifests.build_namespace(NAMESPACE, settings=SHORT_TIMEOUTS))
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}
    constraints = {"objectSelector": {"matchLabels": IMMUTABLE_LABELS}, "resourceRules": [rule]}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": constraints,
            "validations": [{"expression": "!request.userInfo.username.endsWith(':muster')"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": NAMESPACE, "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        api.create(manifests.build_object("admissionregistration.k8s.io/v1", kind, NAMESPACE, spec=spec))


def _build_gang(size, **options):
    # It can start while the webhook is down, and must then terminate.
    return manifests.build_job("gang-", size, gpus=1, settings=MIN_MEMBERS_ALL, run_seconds=1, **options)


def _build_group_member(size, rng):
    settings = {"group": f"group-{rng.randrange(3)}", "group-size": size}
    return manifests.build_pod(gpus=1, settings=settings, run_seconds=1)


_MISSING_CLAIM_SPEC = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]}
_BUILDERS = {
    "a foreign gate": lambda _: _build_gang(GPUS_PER_NODE, gates=["example.com/never"]),
    "a missing volume claim": lambda _: _build_gang(
        2 * GPUS_PER_NODE, pod_spec=_MISSING_CLAIM_SPEC, priority_class=HIGH_PRIORITY_CLASS
    ),
    "an incomplete group": lambda rng: _build_group_member(NODE_COUNT * GPUS_PER_NODE, rng),
    "immutable pods": lambda _: _build_gang(2 * GPUS_PER_NODE, pod_labels=IMMUTABLE_LABELS),
    "no matching node": lambda _: _build_gang(
        GPUS_PER_NODE, node_selector={"no": "such"}, priority_class=HIGH_PRIORITY_CLASS
    ),
    "pods too large": lambda _: _build_gang(2, cpu=1000, priority_class=HIGH_PRIORITY_CLASS),
}


def submit_unschedulable_workload(api, rng):
    """Create a random workload from `_BUILDERS`, which is never deleted, and return its description."""
    description = rng.choice(sorted(_BUILDERS))
    manifest = _BUILDERS[description](rng)
    retry_until_success(lambda: api.with_namespace(NAMESPACE).create(manifest))
    return description
