"""The AdmissionReview envelope: decoding of requests and encoding of responses."""

from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct

from webhook.api.meta import Json
from webhook.api.names import MAX_NAME_LENGTH

# The API server accepts objects of up to 3 MiB, and a review contains two.
MAX_REVIEW_BYTES = 7 * 1024 * 1024
_NULL = Raw(b"null")


class MalformedReviewError(Exception):
    """The request body is not a valid AdmissionReview."""


class GroupVersionKind(Struct, gc=False):
    kind: str
    version: str = "v1"
    group: str = ""

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version


class AdmissionRequest(Struct, rename="camel", gc=False):
    uid: str
    kind: GroupVersionKind
    operation: Literal["CREATE", "UPDATE", "DELETE", "CONNECT"]
    namespace: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] = ""
    sub_resource: str = ""
    dry_run: bool | None = None
    # Not decoded here, so that each handler decodes only the fields that it reads.
    object: Raw = _NULL
    old_object: Raw = _NULL


class _Review(Struct, rename="camel", gc=False):
    api_version: Literal["admission.k8s.io/v1"]
    kind: Literal["AdmissionReview"]
    request: AdmissionRequest


class AdmissionResponse(Struct, frozen=True, gc=False):
    patch: list[Json] = []
    denial_message: str | None = None
    warnings: list[str] = []

    @property
    def outcome(self) -> str:
        return "denied" if self.denial_message else "patched" if self.patch else "allowed"


ALLOWED = AdmissionResponse()
_REVIEW_DECODER = msgspec.json.Decoder(_Review)
_encode = msgspec.json.Encoder().encode


def decode_json[T](decoder: msgspec.json.Decoder[T], raw: bytes | Raw, description: str) -> T:
    """Decode `raw`, or raise MalformedReviewError with a message that starts with `description`."""
    try:
        return decoder.decode(raw)
    except RecursionError:
        raise MalformedReviewError(f"{description} is nested too deeply") from None
    except ValueError as error:
        raise MalformedReviewError(f"{description} is not valid: {str(error)[:200]}") from None


def parse_request(body: bytes) -> AdmissionRequest:
    return decode_json(_REVIEW_DECODER, body, "the AdmissionReview").request


def encode_response(request: AdmissionRequest, response: AdmissionResponse) -> bytes:
    body: Json = {"uid": request.uid, "allowed": response.denial_message is None}
    if response.denial_message:
        body["status"] = {"code": 400, "reason": "BadRequest", "message": response.denial_message}
    if response.patch:
        # msgspec writes bytes as base64.
        body["patchType"], body["patch"] = "JSONPatch", _encode(response.patch)
    if response.warnings:
        body["warnings"] = response.warnings
    return _encode({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": body})
