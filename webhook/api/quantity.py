"""Resource quantities as integers, as in kube-scheduler: millicores for CPU and base units otherwise."""

import re
from fractions import Fraction
from functools import lru_cache
from math import ceil

_BINARY_SCALES = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL_SCALES = {
    letter: Fraction(1000) ** power for power, letter in enumerate([*"num", "", *"kMGTPE"], -3)
}
_SCALES = _BINARY_SCALES | _DECIMAL_SCALES
# kube-scheduler stores amounts as int64.
_MAX_AMOUNT = 2**63 - 1
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d{1,19})|([KMGTPE]i|[numkMGTPE]?))")


def parse_quantity(resource: str, text: str | float) -> int:
    return _parse_scaled_quantity(text, 1000 if resource == "cpu" else 1)


@lru_cache(maxsize=1024)
def _parse_scaled_quantity(text: str | float, multiplier: int) -> int:
    match = _QUANTITY.fullmatch(str(text))
    if not match:
        raise ValueError(f"{str(text)[:40]!r} is not a quantity")
    digits, exponent, suffix = match.groups()
    scale = Fraction(10) ** max(-999, min(int(exponent), 999)) if exponent else _SCALES[suffix]
    return min(ceil(Fraction(digits) * scale * multiplier), _MAX_AMOUNT)


def format_quantity(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        for suffix, scale in reversed(_BINARY_SCALES.items()):
            if amount >= scale:
                return f"{amount / scale:.4g}{suffix}"
    return str(amount)
