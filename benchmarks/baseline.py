"""A minimal Flask webhook: it decodes the whole review, mutates a copy of the pod and diffs the two.

Unlike muster, it performs no owner lookups and records no metrics.
"""

import base64
import copy
from datetime import UTC, datetime

import jsonpatch
from flask import Flask, jsonify, request

from benchmarks.reviews import GROUP_SIZE

app = Flask(__name__)


@app.post("/mutate")
def mutate_pod():
    review = request.get_json()["request"]
    pod = copy.deepcopy(review["object"])
    metadata = pod["metadata"]
    labels = metadata.setdefault("labels", {})
    labels["muster.dev/group"] = metadata["ownerReferences"][0]["name"]
    labels["muster.dev/group-size"] = str(GROUP_SIZE)
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    metadata.setdefault("annotations", {})["muster.dev/created-at"] = now
    patch = jsonpatch.make_patch(review["object"], pod).to_string()
    response = {
        "uid": review["uid"],
        "allowed": True,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(patch.encode()).decode(),
    }
    return jsonify(apiVersion="admission.k8s.io/v1", kind="AdmissionReview", response=response)
