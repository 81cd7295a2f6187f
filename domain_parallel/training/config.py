"""Composes the run's configuration with hydra, and checks every key before any rank starts."""

import difflib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..comm.job import UserError
from .keys import CHECKS as RUN_CHECKS
from .keys import COUNT, NAMES, Check, is_sizes, is_text

GROUPS = ("model", "task", "data", "mesh", "optimizer")
# Hydra's grammar gives a meaning to brackets, commas and more, and refuses accents. These values bypass it.
PATHS = ("data.path", "data.test_path", "run.dir")

CHECKS: dict[str, Check] = {
    **RUN_CHECKS,
    "data.inputs": NAMES,
    "data.targets": NAMES,
    "data.axes": (lambda value: is_text(value, dict), "letters such as ntxy, or letters by name: {x:nxy,y:ncxy}"),
    "data.pde.grid": (is_sizes, "a list of 1 to 3 sizes, such as [128,256]"),
}


def load_config(overrides: Sequence[str]) -> DictConfig:
    """The configuration after `overrides`, each `key=value` as on the command line."""
    for override in overrides:
        if "=" not in override:
            raise UserError(
                f"'{override}' is not of the form key=value. `domain-parallel train --help` lists the keys."
            )
    pairs = [(key, value) for key, _, value in (override.partition("=") for override in overrides)]
    # A model by `_target_` takes any argument, so hydra's `+` for a new key is not needed there.
    pairs = [(key.lstrip("+") if key.lstrip("+").startswith("model.") else key, value) for key, value in pairs]
    if "model._target_" in dict(pairs) and "model" not in dict(pairs):
        pairs.insert(0, ("model", "custom"))

    with initialize_config_module("domain_parallel.configs", version_base="1.3"):
        for key, value in pairs:
            if key in GROUPS and value not in (
                choices := GlobalHydra.instance().config_loader().get_group_options(key)
            ):
                raise UserError(f"there is no {key}={value}. Choose from: {', '.join(choices)}.")
        defaults = dict(leaves(composed([f"{key}={value}" for key, value in pairs if key in GROUPS])))
        keys = [key for key in defaults if not key.endswith(".name")]  # a name is set by choosing from its group
        free = set()
        if "model._target_" in defaults:
            free = {key for key in (*keys, *dict(pairs)) if key.startswith("model.") and key != "model.name"}
        for key, _ in pairs:
            if key not in keys and key not in GROUPS and key not in free:
                raise unknown_key(key, keys)
        config = composed([f"{'++' * (key in free)}{key}={value}" for key, value in pairs if key not in PATHS])

    values = dict(leaves(config))
    if free and not isinstance(values.get("model._target_"), str):
        raise UserError("model._target_ must name a class, such as model._target_=my_package.MyModel.")
    for key in (key for key in keys if key not in free):
        accepts, expected = CHECKS.get(key, COUNT)
        if key not in values:
            raise UserError(f"{key} must be {expected}.")
        if not (accepts(values[key]) or (values[key] is None and defaults[key] is None)):
            raise UserError(f"{key} must be {expected}, but is {values[key]!r}.")
    for key, value in pairs:
        if key in PATHS:
            OmegaConf.update(config, key, as_path(key, value))
    for key in ("inputs", "targets"):
        if isinstance(config.data[key], str):
            config.data[key] = [config.data[key]]

    if config.data.test_path and not config.data.path:
        raise UserError("data.test_path needs data.path: the embedded data set brings its own test samples.")
    if config.task.name == "forecast" and config.data.targets:
        raise UserError("data.targets is for task=regression: a forecast predicts the fields in data.inputs.")
    return config


def domain_shape(config: DictConfig) -> tuple[int, ...]:
    domain = config.mesh.domain or 1
    return (domain,) if isinstance(domain, int) else tuple(domain)


def ranks_wanted(config: DictConfig) -> int:
    return config.mesh.data * math.prod(domain_shape(config))


def composed(overrides: list[str]) -> DictConfig:
    try:
        config = compose("train", overrides)
        OmegaConf.resolve(config)
    except OverrideParseException as error:
        raise UserError(f"cannot parse '{error.override}'. Lists look like [2,2], and text may need quotes.") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise UserError(f"cannot apply '{' '.join(overrides)}': {str(error).splitlines()[0]}") from error
    return config


def leaves(config: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        key = f"{prefix}{name!s}"
        if isinstance(value, DictConfig) and key not in CHECKS:
            yield from leaves(value, key + ".")
        else:
            yield key, OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


def unknown_key(key: str, keys: list[str]) -> UserError:
    close = [known for known in keys if known.endswith("." + key)] or difflib.get_close_matches(
        key, [*keys, *GROUPS], 1
    )
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"unknown key '{key}'.{hint}\nWith this model and task, the keys are: {', '.join(keys)}")


def as_path(key: str, text: str) -> str | None:
    if text == "null":
        return None
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # quoted for hydra, out of habit
        text = text[1:-1]
    if not text:
        raise UserError(f"{key} is empty. Give a path, or leave the key out.")
    return text.replace("${", "\\${")  # no interpolation
