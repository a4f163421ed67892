"""AdmissionReview builders, and a client that sends them to the Flask app as the API server does."""

import base64
import json
import uuid
from typing import NamedTuple

import jsonpatch
from hypothesis import HealthCheck, settings

from sandbox.manifests import build_owner_reference, build_pod
from webhook.api.policy import parse_policy
from webhook.offline.file_lister import FileLister
from webhook.server.app import create_app
from webhook.server.metrics import AdmissionMetrics


def build_hypothesis_settings(max_examples):
    return settings(
        max_examples=max_examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )


def with_uid(obj, owner=None):
    """Return a copy of `obj` with a new UID, and with `owner` as its controller if given."""
    owner_fields = {"ownerReferences": [build_owner_reference(owner)]} if owner else {}
    return obj | {"metadata": obj["metadata"] | {"uid": str(uuid.uuid4())} | owner_fields}


def build_pod_from_template(owner, name="member-"):
    """Return the pod that a controller would create from the template of `owner`, which must have a UID."""
    pod, template = build_pod(name, owner=owner), owner["spec"]["template"]
    return pod | {"metadata": template["metadata"] | pod["metadata"], "spec": template["spec"]}


def build_review(obj, operation="CREATE", old=None, namespace="team", **request_fields):
    group, _, version = (obj or old)["apiVersion"].rpartition("/")
    kind = {"group": group, "version": version, "kind": (obj or old)["kind"]}
    request = {"uid": "review-1", "kind": kind, "operation": operation, "namespace": namespace}
    request |= {"object": obj, "oldObject": old} | request_fields
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


class ReviewResponse(NamedTuple):
    allowed: bool
    message: str
    warnings: list
    patch: list
    result: dict

    @property
    def group(self):
        return (self.result["metadata"].get("labels") or {}).get("muster.dev/group")

    @property
    def size(self):
        return int(self.result["metadata"]["labels"]["muster.dev/group-size"])

    @property
    def created_at(self):
        return self.result["metadata"]["annotations"]["muster.dev/created-at"]

    @property
    def gated(self):
        return {"name": "muster.dev/gang"} in (self.result["spec"].get("schedulingGates") or ())


def parse_response(review, http_response):
    assert http_response.status_code == 200, http_response.text
    body = http_response.json
    assert (body["apiVersion"], body["kind"]) == ("admission.k8s.io/v1", "AdmissionReview")
    response = body["response"]
    assert response["uid"] == review["request"]["uid"]
    assert response.get("patchType") == ("JSONPatch" if "patch" in response else None)
    patch = json.loads(base64.b64decode(response["patch"])) if "patch" in response else []
    result = jsonpatch.apply_patch(review["request"].get("object"), patch)
    message = response.get("status", {}).get("message", "")
    return ReviewResponse(response["allowed"], message, response.get("warnings", []), patch, result)


class WebhookClient:
    """An in-process client of the webhooks, whose `lister` serves `objects`."""

    def __init__(self, *objects, policy=None, lister=FileLister):
        parsed_policy = parse_policy(json.dumps(policy or {}))
        self.client = create_app(
            lister([("test", obj) for obj in objects], parsed_policy), parsed_policy, AdmissionMetrics()
        ).test_client()

    def post_review(self, path, review):
        return self.client.post(path, data=json.dumps(review), content_type="application/json")

    def mutate_object(self, obj, **request):
        review = build_review(obj, **request)
        return parse_response(review, self.post_review("/mutate", review))

    def validate_object(self, obj, **request):
        review = build_review(obj, **request)
        return parse_response(review, self.post_review("/validate", review))

    def create(self, obj):
        """Mutate `obj`, and return the validation response for the mutated object."""
        return self.validate_object(self.mutate_object(obj).result)


def build_failing_lister(error):
    """Return a lister class whose lookups all raise `error`."""

    class FailingLister(FileLister):
        def get_namespace_and_owners(self, *_):
            raise error

        list_missing_templates = get_namespace_and_owners

    return FailingLister
