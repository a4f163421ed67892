"""Corrupted AdmissionReviews of every kind never cause a 5xx response."""

import copy
import random

import pytest

from sandbox import manifests
from tests.support.fuzzing import GANG_SETTINGS, SEED_OBJECTS, corrupt_field
from tests.support.reviews import (
    WebhookClient,
    build_review,
    parse_response,
)
from webhook.api import names
from webhook.api.settings import TimeLimitAction

KINDS = sorted({obj["kind"] for obj in SEED_OBJECTS})


def assert_valid_responses(webhook, review):
    for path in ("/mutate", "/validate"):
        http_response = webhook.post_review(path, review)
        assert http_response.status_code in (200, 400), review
        if http_response.status_code == 200:
            response = parse_response(review, http_response)
            assert response.allowed or (path == "/validate" and response.message), review


@pytest.fixture(scope="module")
def webhook():
    return WebhookClient(*SEED_OBJECTS)


@pytest.mark.parametrize("kind", KINDS)
def test_corrupted_review_gets_400_or_valid_patch(webhook, kind):
    rng, objects = random.Random(kind), [obj for obj in SEED_OBJECTS if obj["kind"] == kind]
    for _ in range(500 if kind == "Pod" else 60):
        obj = copy.deepcopy(rng.choice(objects))
        # Validation returns early for an object without settings.
        obj["metadata"].setdefault("annotations", {}).setdefault(names.MIN_MEMBERS, "2")
        obj["metadata"]["annotations"][names.ON_TIME_LIMIT] = rng.choice(list(TimeLimitAction))
        old = copy.deepcopy(rng.choice(objects)) if rng.random() < 0.2 else None
        review = build_review(obj, "UPDATE" if old else "CREATE", old)
        for _ in range(rng.randint(1, 3)):
            corrupt_field(review if rng.random() < 0.15 else obj, rng)
        assert_valid_responses(webhook, review)


@pytest.mark.parametrize("indexes", ["x", "1-", 1.5, ["1"]])
def test_invalid_job_status_does_not_cause_5xx(webhook, indexes):
    assert_valid_responses(
        webhook,
        build_review(manifests.build_job(settings=GANG_SETTINGS) | {"status": {"failedIndexes": indexes}}),
    )
