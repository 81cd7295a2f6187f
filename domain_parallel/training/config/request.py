"""The keys of `predict`, and the configuration that they make together with a trained run's."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from omegaconf import DictConfig, OmegaConf

from ...errors import UserError
from .arguments import Arguments, value_of
from .compose import defaults_for, load_config, merged
from .schema import AUTO, Config, PredictConfig, Values, validated

# Keys of `train` that say where and how to compute. Those of `predict` never come from the run,
FRESH = ("run.dir", "run.timeout", "data.path", "mesh.domain", "mesh.data", "mesh.align", "mesh.speeds", "mesh.ranks")
# and these do unless they are given.
KEPT = (
    *("seed", "task.members", "task.sampler_steps", "train.batch_size", "train.tf32", "train.capture"),
    *("data.positions", "data.axes", "data.join", "data.limit_gb"),
)
OWN = tuple(PredictConfig.model_fields)
USAGE = "For example: domain-parallel predict run.dir=runs/darcy data.path=new.pt output=predicted.nc"


class PredictRequest(NamedTuple):
    given: dict[str, str]  # the keys of `train`, as typed
    own: Config  # has the right values for the FRESH and the OWN keys


def read_request(words: Sequence[str]) -> PredictRequest:
    given = {}
    for key, equals, value in (word.partition("=") for word in words):
        if not equals:
            raise UserError(f"'{key}' is not of the form key=value. {USAGE}")
        if (key := key.lstrip("+")) not in (*FRESH, *KEPT, *OWN) and not key.startswith("model."):
            raise UserError(f"predict has no key '{key}'. Its keys are: {', '.join((*OWN, *FRESH, *KEPT))}.")
        given[key] = value
    for key in ("run.dir", "output"):
        if given.get(key, "null") == "null":
            raise UserError(f"predict needs {key}. {USAGE}")
    wanted = {key: value_of(key, given.pop(key)) for key in OWN if key in given}
    own = load_config(Arguments({key: value for key, value in given.items() if key in FRESH}))
    if own.mesh.domain == AUTO:
        raise UserError("mesh.domain=auto is for train and explain. Give predict a number of pieces, such as 4.")
    return PredictRequest(given, validated(own.as_dict() | {"predict": wanted}))


def config_for(request: PredictRequest, run: DictConfig) -> Config:
    """Combine the request with the configuration that a run stored, whose interpolations are never worked out."""
    stored, given = cast(Values, OmegaConf.to_container(run)), request.given
    if stored["data"]["path"] and not request.own.data.path:
        raise UserError(f"predict needs data.path. {USAGE}")
    model = stored["model"]
    if model["name"] == "custom" and "model._target_" not in given:
        raise untrusted("_target_", model.get("_target_"))
    for key in (key for key in given if key.startswith("task.") and key[5:] not in stored["task"]):
        raise UserError(f"{key} is not for this run, which has task={stored['task']['name']}.")
    checked = load_config(Arguments({"model": model["name"], "task": stored["task"]["name"], **given})).as_dict()
    ours = checked["model"]
    for key, value in model.items():
        if "_target_" in f"{key}{value}" and ours.get(key) != value:
            raise untrusted(key, value)
    for key in ours.keys() & {key.split(".")[1] for key in given if key.startswith("model.")}:
        if ours[key] != model.get(key):
            raise UserError(f"the run was trained with model.{key}={model.get(key)}, which predict cannot change.")
    if request.own.predict.coarse is not None and stored["data"]["coarsen"] == 1:
        raise UserError("coarse is for a run that downscales, and this one has no data.coarsen.")

    for key in (*FRESH, *(key for key in KEPT if key in given)):
        section, _, name = key.rpartition(".")
        stored.get(section, stored)[name] = checked.get(section, checked)[name]
    if "train.batch_size" in given:
        stored["train"]["accumulate"] = 1
    # The defaults give an older run the keys that have been added since.
    return validated(merged(defaults_for(stored), stored) | {"predict": request.own.predict})


def untrusted(key: str, value: object) -> UserError:
    return UserError(
        "the run's model is built by code that its checkpoint names, and predict runs only code that you name. "
        f"If you trust it, add model.{key}={value}"
    )
