"""Parsing and formatting of resource quantities."""

import pytest

from webhook.api.quantity import format_quantity, parse_quantity


@pytest.mark.parametrize(
    ("resource", "amounts"),
    [
        ("cpu", {"1": 1000, "100m": 100, "0.1": 100, 0.1: 100, ".5": 500, "1.": 1000, "1u": 1, "+2": 2000}),
        ("memory", {"1Ki": 1024, "1k": 1000, "1.5Gi": 3 << 29, "129e6": 129 * 10**6, "1500m": 2}),
        ("memory", {"1E": 10**18, "1E3": 1000, "1Ei": 1 << 60, "1e-3": 1, "9007199254740993": 2**53 + 1}),
    ],
)
def test_quantities_are_exact_and_round_up(resource, amounts):
    assert {text: parse_quantity(resource, text) for text in amounts} == amounts


@pytest.mark.parametrize("text", ["", "1K", "1ki", "1GB", "1 Gi", "1e3Ki", "1.2.3", "nan"])
def test_invalid_quantity_is_rejected(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity("memory", text)


@pytest.mark.parametrize(
    ("resource", "text"), [("cpu", "2"), ("cpu", "1500m"), ("memory", "1.5Gi"), ("a/b", "8")]
)
def test_format_quantity_round_trips(resource, text):
    assert format_quantity(resource, parse_quantity(resource, text)) == text
