"""The typed configuration, as the rest of the package sees it.

`values` has the kinds of value, `sections` the keys with their meanings, and `combinations` what concerns several keys.
"""

from pydantic import ValidationError

from ...errors import UserError
from .combinations import check_combination, domain_shape, on_points, ranks_wanted, validates
from .sections import (
    OPEN,
    Config,
    DataConfig,
    ForcesConfig,
    ModelConfig,
    OpenKeys,
    OptimizerConfig,
    PredictConfig,
    TaskConfig,
)
from .values import AUTO, Values

__all__ = [
    "AUTO",
    "OPEN",
    "Config",
    "DataConfig",
    "ForcesConfig",
    "OpenKeys",
    "OptimizerConfig",
    "PredictConfig",
    "TaskConfig",
    "Values",
    "domain_shape",
    "on_points",
    "ranks_wanted",
    "validated",
    "validates",
]

USUAL_WEIGHT_DECAY = 0.2


def validated(values: Values) -> Config:
    """Make a configuration of nested values, or raise a `UserError` that names the first wrong key."""
    if "_target_" in values["model"]:
        if not isinstance(values["model"]["_target_"], str):
            raise UserError("model._target_ must name a class, such as model._target_=my_package.MyModel.")
        values = {**values, "model": ModelConfig.model_construct(**values["model"])}
    for section in OPEN:
        if not isinstance(keys := values[section], dict) or not isinstance(keys.get("_target_", ""), str | None):
            raise UserError(f"{section} must hold keys, such as {section}._target_=my_module.MyClass.")
    if values["optimizer"]["weight_decay"] is None and not values["optimizer"].get("_target_"):
        values = {**values, "optimizer": {**values["optimizer"], "weight_decay": USUAL_WEIGHT_DECAY}}
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        name, expected = ".".join(map(str, fault["loc"])).removeprefix("predict."), fault.get("ctx", {}).get("error")
        problem = f"must be {expected}, but is {fault['input']!r}" if expected else f"is wrong: {fault['msg']}"
        raise UserError(f"{name} {problem}.") from None
    check_combination(config)
    return config
