"""What each key of the configuration accepts."""

import math
from collections.abc import Callable
from typing import Any

Check = tuple[Callable[[Any], bool], str]

AUTO = "auto"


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
SWITCH: Check = (lambda value: type(value) is bool), "true or false"
NAMES: Check = (lambda value: is_text(value, list)), "a name or a list of names, such as [u,v]"

# Any other key is a count.
CHECKS: dict[str, Check] = {
    "seed": (lambda value: type(value) is int and 0 <= value < 2**63, "a whole number of at least 0"),
    "mesh.domain": (
        lambda value: is_count(value) or is_sizes(value) or value == AUTO,
        "1 to 3 numbers of pieces, such as 4 or [2,2], or auto",
    ),
    "mesh.data": (lambda value: is_count(value) or value == AUTO, COUNT[1]),
    "mesh.speeds": (
        lambda value: isinstance(value, list) and all(map(POSITIVE[0], value)),
        "a number above 0 for each rank, such as [1,0.5]",
    ),
    **dict.fromkeys(("mesh.memory_gb", "mesh.link_gb_per_s", "mesh.tflops"), POSITIVE),
    "mesh.latency_us": NOT_NEGATIVE,
    "run.debug": SWITCH,
    "train.profile": SWITCH,
    "train.tf32": SWITCH,
    "model.padding": NOT_NEGATIVE,
    "run.tensorboard": SWITCH,
    "task.history": (lambda value: type(value) is int and value >= 0, "a whole number of frames"),
    "task.test_examples": (lambda value: value is None or is_count(value), "a whole number of at least 1, or null"),
    "train.gradient_weight": NOT_NEGATIVE,
    "train.shard_parameters": SWITCH,
    "train.activation_checkpointing": SWITCH,
    "train.precision": (lambda value: value in ("fp32", "bf16"), "fp32 or bf16"),
    "train.ema": (lambda value: is_number(value) and 0 < value < 1, "a decay between 0 and 1, such as 0.999, or null"),
    # Torch ends any wait after half an hour.
    "run.timeout": (lambda value: is_number(value) and 1 <= value <= 1800, "a number of seconds from 1 to 1800"),
    "optimizer.lr": POSITIVE,
    "optimizer.clip": (lambda value: value is None or POSITIVE[0](value), "a number above 0, or null"),
    "optimizer.weight_decay": NOT_NEGATIVE,
}
