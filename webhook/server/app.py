"""The Flask application: HTTP transport for the admission handlers, and the health probes."""

import logging
import time
from collections.abc import Callable
from functools import partial

from flask import Flask, Response, request
from gunicorn.http.errors import ParseException
from werkzeug.exceptions import Forbidden, HTTPException, RequestEntityTooLarge, UnsupportedMediaType

from webhook.admission.lister import Lister, LookupFailedError
from webhook.admission.mutate import mutate_object
from webhook.admission.review import (
    MAX_REVIEW_BYTES,
    AdmissionRequest,
    AdmissionResponse,
    MalformedReviewError,
    encode_response,
    parse_request,
)
from webhook.admission.validate import NON_WORKLOAD_KINDS, validate_object
from webhook.api.policy import Policy
from webhook.server.lean_flask import JsonResponse, LeanFlask
from webhook.server.metrics import AdmissionMetrics

log = logging.getLogger(__name__)

type Handler = Callable[[AdmissionRequest, Lister, Policy, float], AdmissionResponse]


def create_app(
    lister: Lister,
    policy: Policy,
    metrics: AdmissionMetrics,
    *,
    find_unready_reason: Callable[[], str | None] = lambda: None,
    requires_client_certificate: bool = False,
) -> Flask:
    app = LeanFlask(__name__)
    # Clients choose the kind, so unknown kinds share one label value to bound the metric's cardinality.
    known_kinds = {kind for _, kind in policy.kinds} | NON_WORKLOAD_KINDS

    def handle_review(handler: Handler, webhook: str) -> Response:
        started_at, kind, outcome, uid = time.perf_counter(), "other", "malformed", ""
        try:
            if requires_client_certificate and not request.environ["gunicorn.socket"].getpeercert():
                raise Forbidden("a client certificate is required")
            review = parse_request(_read_body())
            kind, uid = review.kind.kind if review.kind.kind in known_kinds else kind, review.uid[:64]
            response = handler(review, lister, policy, time.time())
            outcome = response.outcome
            if response.denial_message:
                log.info("denied", extra={"uid": uid, "kind": kind, "cause": response.denial_message[:300]})
            else:
                log.debug(outcome, extra={"uid": uid, "kind": kind})
            return JsonResponse(encode_response(review, response))
        except MalformedReviewError as error:
            return _build_text_response(400, str(error))
        except HTTPException:
            raise
        # Other errors are 5xx, so that the webhook's failurePolicy decides.
        except LookupFailedError as error:
            outcome = "error"
            log.warning("cannot process a review", extra={"uid": uid, "kind": kind, "cause": str(error)})
            return _build_text_response(
                503, f"muster could not read from the API server, so try again: {error}"
            )
        except Exception:
            outcome = "error"
            log.exception("cannot process a review", extra={"uid": uid, "kind": kind})
            return _build_text_response(500, "internal error in muster; its log has the cause")
        finally:
            metrics.observe_review(webhook, kind, outcome, time.perf_counter() - started_at)

    for webhook, handler in (("mutate", mutate_object), ("validate", validate_object)):
        app.add_url_rule(f"/{webhook}", webhook, partial(handle_review, handler, webhook), methods=["POST"])

    @app.get("/healthz")
    def check_liveness() -> Response:
        return _build_text_response(200, "ok")

    @app.get("/readyz")
    def check_readiness() -> Response:
        reason = find_unready_reason()
        return _build_text_response(503, reason) if reason else _build_text_response(200, "ok")

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Response:
        return _build_text_response(error.code or 500, error.description or error.name)

    return app


def _read_body() -> bytes:
    """Return the request's body. Raise if it is not application/json, is unreadable or is too large."""
    environ = request.environ
    if environ.get("CONTENT_TYPE", "").partition(";")[0].strip().lower() != "application/json":
        raise UnsupportedMediaType("the Content-Type must be application/json")
    # A chunked body has no Content-Length, so read one byte beyond the limit to detect an oversized one.
    length = int(environ.get("CONTENT_LENGTH") or MAX_REVIEW_BYTES + 1)
    if length <= MAX_REVIEW_BYTES or not environ.get("CONTENT_LENGTH"):
        try:
            body: bytes = environ["wsgi.input"].read(length)
        except OSError, ParseException:
            raise MalformedReviewError("the body could not be read") from None
        if len(body) <= MAX_REVIEW_BYTES:
            return body
    raise RequestEntityTooLarge(f"the body exceeds the limit of {MAX_REVIEW_BYTES >> 20} MiB")


def _build_text_response(status: int, message: str) -> Response:
    return Response(message + "\n", status, mimetype="text/plain")
