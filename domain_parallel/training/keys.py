"""What each key of the configuration accepts."""

import math
from collections.abc import Callable
from typing import Any

Check = tuple[Callable[[Any], bool], str]


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 1


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def is_sizes(value: Any) -> bool:
    return isinstance(value, list) and 1 <= len(value) <= 3 and all(map(is_count, value))


def is_text(value: Any, container: type[list[Any] | dict[str, Any]]) -> bool:
    items = (value.values() if isinstance(value, dict) else value) if isinstance(value, container) else [value]
    return all(isinstance(item, str) for item in items)


COUNT: Check = is_count, "a whole number of at least 1"
POSITIVE: Check = (lambda value: is_number(value) and value > 0), "a number above 0"
NOT_NEGATIVE: Check = is_number, "a number of at least 0"
NAMES: Check = (lambda value: is_text(value, list)), "a name or a list of names, such as [u,v]"

# Any other key is a count.
CHECKS: dict[str, Check] = {
    "seed": (lambda value: type(value) is int and 0 <= value < 2**63, "a whole number of at least 0"),
    "mesh.domain": (lambda value: is_count(value) or is_sizes(value), "1 to 3 numbers of pieces, such as 4 or [2,2]"),
    "model.padding": NOT_NEGATIVE,
    "train.gradient_weight": NOT_NEGATIVE,
    "optimizer.lr": POSITIVE,
    "optimizer.clip": POSITIVE,
    "optimizer.weight_decay": NOT_NEGATIVE,
}
