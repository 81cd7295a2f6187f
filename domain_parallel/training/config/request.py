"""The keys of `predict` and `evaluate`, and the configuration that they make together with a trained run's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from omegaconf import DictConfig, OmegaConf

from ...data.io.readers.conventions import kind_of
from ...data.outline import Outline
from ...errors import UserError
from .arguments import Arguments, value_of
from .compose import completed, load_config
from .schema import AUTO, Config, DataConfig, Values, validated

# Keys of `train` that say where and how to compute. Those of `predict` never come from the run,
FRESH = ("run.dir", "run.timeout", "data.path", "mesh.domain", "mesh.data", "mesh.align", "mesh.speeds", "mesh.ranks")
# and these do unless they are given.
KEPT = (
    *("seed", "task.members", "task.sampler_steps", "train.batch_size", "train.tf32", "train.capture"),
    *("data.coarse_path", "data.positions", "data.axes", "data.join", "data.limit_gb"),
    *("data.cases", "data.surface", "data.area_weights"),
    *("forces.pressure", "forces.shear", "forces.directions", "forces.reference", "forces.normals"),
)
SCORING = ("task.rollout", "task.test_examples", "report.channels", "report.leads")  # kept too, and only for `evaluate`
DATASET = "data._target_"
OWN = {
    "predict": ("output", "steps", "start", "coarse", "table", "checkpoint"),
    "evaluate": ("output", "steps", "climatology", "page", "table", "checkpoint"),
}
USAGE = {
    "predict": "For example: domain-parallel predict run.dir=runs/darcy data.path=new.pt output=predicted.nc",
    "evaluate": "For example: domain-parallel evaluate run.dir=runs/t2m data.path=2020.nc output=scores.nc",
}


class PredictRequest(NamedTuple):
    given: dict[str, str]  # the keys of `train`, as typed
    own: Config  # has the right values for the FRESH and the OWN keys
    command: str


def read_request(words: Sequence[str], command: str = "predict") -> PredictRequest:
    given, keys = {}, (*OWN[command], *FRESH, *KEPT, *SCORING * (command == "evaluate"), "data.select")
    for key, equals, value in (word.partition("=") for word in words):
        if not equals:
            raise UserError(f"'{key}' is not of the form key=value. {USAGE[command]}")
        given[key.lstrip("+")] = value
    for key in given:
        is_of_dataset = key.startswith("data.") and key.split(".")[1] not in DataConfig.model_fields
        if not (key in keys or key.startswith(("model.", "data.select.")) or (is_of_dataset and DATASET in given)):
            raise UserError(f"{command} has no key '{key}'. Its keys are: {', '.join(keys)}.")
    for key in ("run.dir", "output")[: 1 + (command == "predict")]:
        if given.get(key, "null") == "null":
            raise UserError(f"{command} needs {key}. {USAGE[command]}")
    wanted = {key: value_of(key, given.pop(key)) for key in OWN[command] if key in given}
    own = load_config(Arguments({key: value for key, value in given.items() if key in FRESH}))
    if own.mesh.domain == AUTO:
        raise UserError(f"mesh.domain=auto is for train and explain. Give {command} a number of pieces, such as 4.")
    if command == "evaluate":
        wanted["scored"] = "file" if own.data.path else "test split"
    return PredictRequest(
        given, validated(own.as_dict() | {"predict": {k: v for k, v in wanted.items() if v is not None}}), command
    )


def config_for(request: PredictRequest, run: DictConfig, outline: Outline) -> Config:
    """Combine the request with the configuration that a run stored, whose interpolations are never worked out."""
    stored, given, wanted = completed(cast(Values, OmegaConf.to_container(run))), request.given, request.own.predict
    data, is_own_split = stored["data"], wanted.scored == "test split"
    if data["path"] and not (request.own.data.path or is_own_split or DATASET in given):
        raise UserError(f"{request.command} needs data.path. {USAGE[request.command]}")
    for key in (key for key in given if key.startswith("task.") and key[5:] not in stored["task"]):
        raise UserError(f"{key} is not for this run, which has task={stored['task']['name']}.")
    checked = with_trusted_model(stored, given)
    dataset = {key: value for key, value in checked["data"].items() if key not in DataConfig.model_fields}
    is_other = request.own.data.path or any(data.get(key) != value for key, value in dataset.items())
    if is_other and dataset.get("_target_") != data.get("_target_"):  # the stored arguments are another class's
        stored["data"] = data = {key: value for key, value in data.items() if key in DataConfig.model_fields}
        data["path"] = data["test_path"] = data["valid_path"] = None
    data |= dataset
    # A split of other frames or samples would not be the run's, so all that is asked for is scored.
    if is_own_split and (is_other or any(axis_of(key, outline) in ("t", "n") for key in checked["data"]["select"])):
        data["path"], wanted = data["test_path"] or data["path"], wanted.replace(scored="file")
    for key, value in data.items():
        if (
            "_target_" in f"{key}{value}"
            and key not in DataConfig.model_fields
            and value
            and checked["data"].get(key) != value
        ):
            raise untrusted(f"data.{key}", value)
    if wanted.coarse is not None and data["coarsen"] == 1:
        raise UserError("coarse is for a run that downscales, and this one has no data.coarsen.")

    fresh = [key for key in FRESH if key != "data.path" or request.own.data.path]
    for key in (*fresh, *(key for key in (*KEPT, *SCORING) if key in given)):
        section, _, name = key.rpartition(".")
        stored.get(section, stored)[name] = checked.get(section, checked)[name]
    if request.command == "predict" and "data.coarse_path" not in given:  # data.path has the coarse fields
        data["coarse_path"] = None
    for key in ("cases", "surface") if request.own.data.path else ():
        if f"data.{key}" not in given:  # new cases may well be numbered like those of training
            data[key] = None
    if wanted.scored != "test split":  # the dates of training say nothing of another file
        data["select"] = {key: labels for key, labels in data["select"].items() if axis_of(key, outline) != "t"}
    data["select"] = {**data["select"], **checked["data"]["select"]}
    if "train.batch_size" in given:
        stored["train"]["accumulate"] = 1
    if wanted.scored and "steps" in wanted.model_fields_set:
        stored["task"]["rollout"] = wanted.steps
    return validated(stored | {"predict": wanted})


def axis_of(key: str, outline: Outline) -> str | None:
    """Tell what kind of axis a key of `data.select` names, such as a time that is called `ocean_time`."""
    fields = (outline.get("grid") or outline).get("targets", ())
    letters = {dim.lower(): letter for field in fields for dim, letter in zip(field["dims"], field["axes"])}
    return letters.get(key.lower()) or kind_of(key, None)


def with_trusted_model(stored: Values, given: Mapping[str, str]) -> Values:
    """Check the keys that are `given` for a stored run, and that they name any class that its model needs."""
    model = stored["model"]
    if model["name"] == "custom" and "model._target_" not in given:
        raise untrusted("model._target_", model.get("_target_"))
    checked = load_config(Arguments({"model": model["name"], "task": stored["task"]["name"], **given})).as_dict()
    ours = checked["model"]
    for key, value in model.items():
        if "_target_" in f"{key}{value}" and ours.get(key) != value:
            raise untrusted(f"model.{key}", value)
    for key in ours.keys() & {key.split(".")[1] for key in given if key.startswith("model.")}:
        if ours[key] != model.get(key):
            raise UserError(f"the run was trained with model.{key}={model.get(key)}, which a later use cannot change.")
    return checked


def untrusted(key: str, value: object) -> UserError:
    return UserError(
        f"the run's {key.split('.')[0]} is built by code that its checkpoint names, "
        f"and this runs only code that you name. If you trust it, add {key}={value}"
    )
