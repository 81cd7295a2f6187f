"""The keys of `predict`, and the configuration that they make together with a trained run's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from ...errors import UserError
from .compose import as_path, literal, load_config

# Keys of `train` that say where and how to compute. Those of `predict` never come from the run,
FRESH = ("run.dir", "run.timeout", "data.path", "mesh.domain", "mesh.data", "mesh.align", "mesh.speeds", "mesh.ranks")
# and these do unless they are given.
KEPT = (
    *("seed", "task.members", "task.sampler_steps", "train.batch_size", "train.tf32"),
    *("data.positions", "data.axes", "data.join", "data.limit_gb"),
)
OWN = ("output", "steps", "start", "coarse")
USAGE = "For example: domain-parallel predict run.dir=runs/darcy data.path=new.pt output=predicted.nc"


@dataclass(frozen=True)
class Request:
    given: dict[str, str]  # the keys of `train`, as typed
    own: DictConfig  # has the right values for the FRESH keys
    wanted: dict[str, Any]  # the OWN keys


def read_request(words: Sequence[str]) -> Request:
    given = {}
    for key, equals, value in (word.partition("=") for word in words):
        if not equals:
            raise UserError(f"'{key}' is not of the form key=value. {USAGE}")
        if (key := key.lstrip("+")) not in (*FRESH, *KEPT, *OWN) and not key.startswith("model."):
            raise UserError(f"predict has no key '{key}'. Its keys are: {', '.join((*OWN, *FRESH, *KEPT))}.")
        given[key] = value
    for key in ("run.dir", "output"):
        if key not in given or as_path(key, given[key]) is None:
            raise UserError(f"predict needs {key}. {USAGE}")
    output, steps = as_path("output", given.pop("output")), given.pop("steps", "1")
    start, coarse = given.pop("start", "all"), given.pop("coarse", "null").lower()
    if not (steps.isdecimal() and len(steps) < 7 and int(steps)):
        raise UserError(f"steps must be a whole number from 1 to 999999, but is {steps!r}.")
    if start not in ("all", "last"):
        raise UserError(f"start must be all or last, but is {start!r}.")
    if coarse not in (switch := {"true": True, "false": False, "null": None}):
        raise UserError(f"coarse must be true or false, but is {coarse!r}.")
    own = load_config([f"{key}={value}" for key, value in given.items() if key in FRESH])
    if own.mesh.domain == "auto":
        raise UserError("mesh.domain=auto is for train and explain. Give predict a number of pieces, such as 4.")
    return Request(given, own, {"output": output, "steps": int(steps), "start": start, "coarse": switch[coarse]})


def config_for(request: Request, run: DictConfig) -> DictConfig:
    """With a section `predict` for the command's own keys."""
    stored, given = cast(dict[str, Any], OmegaConf.to_container(run)), request.given
    if stored["data"]["path"] and not request.own.data.path:
        raise UserError(f"predict needs data.path. {USAGE}")
    model = stored["model"]
    if model["name"] == "custom" and "model._target_" not in given:
        raise untrusted("_target_", model.get("_target_"))
    for key in (key for key in given if key.startswith("task.") and key[5:] not in stored["task"]):
        raise UserError(f"{key} is not for this run, which has task={stored['task']['name']}.")
    words = [f"model={model['name']}", f"task={stored['task']['name']}", *map("=".join, given.items())]
    checked = load_config(words)
    ours = cast(dict[str, Any], OmegaConf.to_container(checked.model))
    for key, value in model.items():
        if "_target_" in f"{key}{value}" and ours.get(key) != value:
            raise untrusted(key, value)
    for key in ours.keys() & {key.split(".")[1] for key in given if key.startswith("model.")}:
        if ours[key] != model.get(key):
            raise UserError(f"the run was trained with model.{key}={model.get(key)}, which predict cannot change.")

    config = OmegaConf.create(literal(stored | {"predict": request.wanted}))
    for key in (*FRESH, *(key for key in KEPT if key in given)):
        OmegaConf.update(config, key, literal(OmegaConf.select(checked, key)), merge=False, force_add=True)
    if request.wanted["coarse"] is not None and config.data.coarsen == 1:
        raise UserError("coarse is for a run that downscales, and this one has no data.coarsen.")
    if "train.batch_size" in given:
        config.train.accumulate = 1
    return config


def untrusted(key: str, value: object) -> UserError:
    return UserError(
        "the run's model is built by code that its checkpoint names, and predict runs only code that you name. "
        f"If you trust it, add model.{key}={value}"
    )
