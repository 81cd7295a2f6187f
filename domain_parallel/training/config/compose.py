"""Composes the run's configuration with hydra, and checks every key before any rank starts."""

import copy
import difflib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from domain_parallel.models import POINT_MODELS

from ...errors import UserError
from .arguments import PATHS, parse_arguments
from .files import NAMED, OURS, ROOT, UserConfigs
from .schema import AUTO, COUNT, NAMES, POSITIVE, Check, is_count, is_sizes, is_text
from .schema import CHECKS as RUN_CHECKS

GROUPS = ("model", "task", "data", "mesh", "optimizer")
LISTS = ("inputs", "targets", "periodic")  # keys of `data` that also take one item


def is_axes(value: Any) -> bool:
    return all(type(axis) in (str, int) for axis in (value if isinstance(value, list) else [value]))


CHECKS: dict[str, Check] = {
    **RUN_CHECKS,
    **dict.fromkeys(PATHS, (lambda value: type(value) in (str, int) and value != "", "a path")),
    "data.inputs": NAMES,
    "data.targets": NAMES,
    "data.positions": NAMES,
    "model.radius": POSITIVE,
    "data.axes": (lambda value: is_text(value, dict), "letters such as ntxy, or letters by name: {x:nxy,y:ncxy}"),
    "data.join": (lambda value: value in ("time", "samples"), "time or samples"),
    "data.periodic": (is_axes, "grid axes by name or by number from 0, such as longitude or [0,1]"),
    "data.latitude_weights": (lambda value: type(value) is bool, "true or false"),
    "data.limit_gb": POSITIVE,
    "data.pde.channels": (
        lambda value: is_count(value) or (is_sizes(value) and len(value) == 2),
        "a number of channels, or two for the inputs and the targets, such as 73 or [4,2]",
    ),
    "data.pde.grid": (is_sizes, "a list of 1 to 3 sizes, such as [128,256]"),
}


def load_config(words: Sequence[str]) -> DictConfig:
    """The configuration for what follows the command: each `key=value`, and any configuration files of the user's."""
    arguments = parse_arguments(words)
    # Which keys there are is checked below, so hydra's `+` for a new one matters only to a group of the user's.
    pairs = [(key.lstrip("+") if "." in key else key, v) for key, v in arguments.overrides]
    if "model._target_" in dict(pairs) and "model" not in dict(pairs):
        pairs.insert(0, ("model", "custom"))
    where = f" in {arguments.file or arguments.folder}" if arguments.folder else ""

    with initialize_config_module("domain_parallel.configs", version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        ours = {group: loader.get_group_options(group) for group in GROUPS}
        user = arguments.folder and UserConfigs(arguments.folder, arguments.file, ours, dict(pairs))
        if user:
            loader.get_sources().insert(0, user)
        choices = {}
        for key, value in pairs:
            if key in GROUPS and value not in (options := loader.get_group_options(key)):
                raise UserError(f"there is no {key}={value}. Choose from: {', '.join(options)}.")
            if key in GROUPS or (user and key not in ("run", "train") and loader.get_group_options(key.lstrip("+"))):
                choices[key] = f"{key}={value}"
        config = base = composed(ROOT if user else OURS, list(choices.values()), where)
        if user:  # a user's files need not be complete, and do not decide which keys there are
            loader.get_sources().remove(user)
            base = composed(OURS, [f"{group}={kind_of(config, group, ours[group], where)}" for group in NAMED])
            loader.get_sources().insert(0, user)

        defaults = dict(leaves(OmegaConf.to_container(base)))
        keys = [key for key in defaults if not key.endswith(".name")]  # a name is set by choosing from its group
        open_ended = "model." if "model._target_" in defaults else ()
        for key, _ in pairs:
            if key not in keys and key not in choices and (key == "model.name" or not key.startswith(open_ended)):
                raise unknown_key(key, keys)
        for key, value in leaves(OmegaConf.to_container(config)):
            is_empty_section = value is None and any(known.startswith(key + ".") for known in keys)
            if key not in defaults and not key.startswith(open_ended) and not is_empty_section:
                raise unknown_key(key, keys, where)
        changes = [f"++{key}={value}" for key, value in pairs if key not in PATHS and key not in choices]
        if changes:
            config = composed(ROOT if user else OURS, [*choices.values(), *changes], where)

    config = completed(config, base, {key: as_path(key, value) for key, value in pairs if key in PATHS}, where)
    values = dict(leaves(OmegaConf.to_container(config)))
    if open_ended and not isinstance(values.get("model._target_"), str):
        raise UserError("model._target_ must name a class, such as model._target_=my_package.MyModel.")
    for key in (key for key in keys if not key.startswith(open_ended)):
        accepts, expected = CHECKS.get(key, COUNT)
        if key not in values:
            raise UserError(f"{key} must be {expected}.")
        if not (accepts(values[key]) or (values[key] is None and defaults[key] is None)):
            raise UserError(f"{key} must be {expected}, but is {values[key]!r}.")
        if key in PATHS and isinstance(values[key], int):  # a folder such as 2019
            OmegaConf.update(config, key, str(values[key]))
    for key in LISTS:
        if not OmegaConf.is_list(config.data[key]):
            config.data[key] = [values[f"data.{key}"]]
    check_combination(config)
    return config


def check_combination(config: DictConfig) -> None:
    mesh = config.mesh
    if mesh.data == AUTO and mesh.domain != AUTO:
        raise UserError("mesh.data=auto needs mesh.domain=auto.")
    if mesh.speeds is not None and mesh.domain == AUTO:
        raise UserError("mesh.domain=auto takes all ranks to be equally quick. With mesh.speeds, give the mesh.")
    if on_points(config) and (mesh.speeds is not None or mesh.align > 1):
        raise UserError("mesh.speeds and mesh.align are for a grid. Points are cut evenly.")
    if mesh.ranks and (ranks_wanted(config) != mesh.ranks or (mesh.data != AUTO and mesh.ranks % mesh.data)):
        raise UserError(f"mesh.data={mesh.data} and mesh.domain={mesh.domain} do not make mesh.ranks={mesh.ranks}.")
    if config.task.name == "forecast" and not config.task.history:
        raise UserError("task.history must be a whole number of at least 1, but is 0.")
    if on_points(config) and config.task.name != "regression":
        raise UserError(f"task={config.task.name} is for fields on a grid. At points, use task=regression.")
    if config.data.test_path and not config.data.path:
        raise UserError("data.test_path needs data.path: the embedded data set brings its own test samples.")
    if config.task.get("history") and config.data.targets:
        raise UserError("data.targets is not for a forecast, which predicts the fields in data.inputs.")
    if config.task.get("history") and config.data.coarsen > 1:
        raise UserError("data.coarsen is not for a forecast: it makes inputs from the targets of the same time.")


def on_points(config: DictConfig) -> bool:
    return config.model.name in POINT_MODELS or bool(config.data.get("positions"))


def domain_shape(config: DictConfig) -> tuple[int, ...]:
    """Points have one axis to cut."""
    domain = config.mesh.domain or max(1, (config.mesh.get("ranks") or 1) // config.mesh.data)
    shape = (domain,) if isinstance(domain, int) else tuple(domain)
    return (math.prod(shape),) if on_points(config) else shape


def ranks_wanted(config: DictConfig) -> int:
    if config.mesh.domain == AUTO:
        return (
            config.mesh.ranks or torch.cuda.device_count() or 2 * (1 if config.mesh.data == AUTO else config.mesh.data)
        )
    return config.mesh.data * math.prod(domain_shape(config))


@functools.lru_cache(maxsize=64)
def _ours(*overrides: str) -> DictConfig:
    """Hydra takes a tenth of a second for this, and a sweep asks for it again and again."""
    return compose(OURS, list(overrides))


def composed(name: str, overrides: list[str], where: str = "") -> DictConfig:
    try:
        return copy.deepcopy(_ours(*overrides)) if name == OURS else compose(name, overrides)
    except OverrideParseException as error:
        word = error.override.removeprefix("++")
        raise UserError(f"cannot parse '{word}'. Lists look like [2,2], and text may need quotes.") from error
    except RecursionError as error:
        raise UserError(f"the `defaults`{where} lead back to the file that names them.") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        words = " ".join(word.removeprefix("++") for word in overrides)
        what = " and ".join([f"'{words}'"] * bool(words) + [f"the keys{where}"] * bool(where))
        problem = (str(error) or str(error.__context__)).splitlines()[0].replace("'++", "'")
        hint = " To run once for each value, add --multirun." * problem.startswith("Ambiguous value")
        raise UserError(f"cannot apply {what}: {problem.rstrip('.')}.{hint}") from error


def kind_of(config: DictConfig, group: str, options: Sequence[str], where: str) -> str:
    """Which of our models or tasks a user's files describe."""
    section = cast(dict[str, Any], OmegaConf.to_container(config)).get(group)
    section = section if isinstance(section, dict) else {}
    if section.get("name") in options:
        return section["name"]
    if "_target_" in section and "custom" in options:
        return "custom"
    raise UserError(f"the {group}{where} needs a `name`, which is one of: {', '.join(options)}.")


def completed(config: DictConfig, base: DictConfig, paths: dict[str, str | None], where: str) -> DictConfig:
    """With the keys of `base` that it lacks, and with every interpolation replaced by its value."""

    def merged(default: Any, value: Any) -> Any:
        if isinstance(default, dict) and isinstance(value, dict | None):
            return default | {key: merged(default.get(key), item) for key, item in (value or {}).items()}
        return default if value == "???" else value

    try:
        config = OmegaConf.create(merged(OmegaConf.to_container(base), OmegaConf.to_container(config)))
        for key, path in paths.items():
            OmegaConf.update(config, key, literal(path))
        config = OmegaConf.create(literal(OmegaConf.to_container(config, resolve=True)))
    except OmegaConfBaseException as error:
        raise UserError(f"cannot work out {error.full_key}{where}: {str(error).splitlines()[0]}") from error
    OmegaConf.set_struct(config, True)
    return config


def literal(value: Any) -> Any:
    """With all text escaped that omegaconf would take for an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def leaves(content: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        key = f"{prefix}{name!s}"
        if isinstance(value, dict) and key not in CHECKS:
            yield from leaves(value, key + ".")
        else:
            yield key, value


def unknown_key(key: str, keys: list[str], where: str = "") -> UserError:
    close = [known for known in keys if known.endswith("." + key) or key.endswith("." + known)]
    close = close or difflib.get_close_matches(key, [*keys, *GROUPS], 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"unknown key '{key}'{where}.{hint}\nWith this model and task, the keys are: {', '.join(keys)}")


def as_path(key: str, text: str) -> str | None:
    if text == "null":
        return None
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # quoted for hydra, out of habit
        text = text[1:-1]
    if not text:
        raise UserError(f"{key} is empty. Give a path, or leave the key out.")
    return text
