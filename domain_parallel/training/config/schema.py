"""The configuration's keys: what each accepts, alone and together. `configs/` has their defaults and meanings."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal, Self, cast

import pydantic
import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
    WrapValidator,
)

from domain_parallel.models import POINT_MODELS

from ...data.io.dates import parts_of
from ...errors import UserError

Values = dict[str, Any]  # nested and unchecked, as YAML gives them

AUTO: Final = "auto"
OPEN = ("loss", "optimizer", "schedule", "data")  # the sections besides `model` that may have a `_target_`
UNSET: Any = None  # for a key that only some models have


def must_be(expected: str) -> WrapValidator:
    """Replace pydantic's complaints about a value, one for each member of a union, by what the key expects."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(validate)


ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] * (value is not None))
AS_PATH = BeforeValidator(lambda value: str(value) if type(value) is int else value or None)  # 2019 is one, "" is none

Number = StrictInt | StrictFloat
Count = Annotated[StrictInt, Field(ge=1), must_be("a whole number of at least 1")]
Size = Annotated[Count, Field(le=10**5), must_be("a whole number of at least 1, and at most 100,000")]
Few = Annotated[Count, Field(le=10**4), must_be("a whole number of at least 1, and at most 10,000")]
Positive = Annotated[Number, Field(gt=0), must_be("a number above 0")]
NotNegative = Annotated[Number, Field(ge=0), must_be("a number of at least 0")]
Switch = Annotated[StrictBool, must_be("true or false")]
PathText = Annotated[str, AS_PATH, must_be("a path")]
Names = Annotated[tuple[str, ...], ONE_OR_MORE, must_be("a name or a list of names, such as [u,v]")]
Sizes = Annotated[tuple[Annotated[Count, Field(le=10**9)], ...], Field(min_length=1, max_length=3)]
Label = Number | str | None
Share = Annotated[Number, Field(ge=0, le=1)]

AXES = "grid axes by name or by number from 0, such as longitude or [0,1]"
CHANNELS = "a number of channels, or two for the inputs and the targets, such as 73 or [4,2]"
SPLIT = "shares such as {valid:0.1,test:0.2}, or ends such as {train:[1979,2015],valid:[2016-01-01,2017-12-31]}"
CALLBACKS = "a list of classes, such as [{_target_:my_module.Logger,every:10}]"
START = "all or last, or a time such as 2019-03-25T06"
DIRECTIONS = "vectors, or names of the cases' vectors, such as {drag:inflow,lift:[0,0,1]}"
REFERENCE = "a number above 0, a name of a case's number, or a list of their factors, such as [0.6,speed,speed,area]"
MOST_RANKS = 1 << 20
USUAL_WEIGHT_DECAY = 0.2
DOMAIN = "1 to 3 numbers of pieces, such as 4 or [2,2], or auto"


class Keys(pydantic.BaseModel):
    """The configuration, or a section of it."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **keys: object) -> Self:
        """Return a copy with other values, which are not checked."""
        return self.model_copy(update=keys)

    def as_dict(self) -> Values:
        """Return the keys, nested, without those that this model, task or command lacks."""
        return self.model_dump(exclude_unset=True, warnings=False)


class OpenKeys(Keys, extra="allow"):
    """A section that may name the user's own code by `_target_`. Its unknown keys are then arguments of that."""

    @property
    def own(self) -> Values | None:
        """`_target_` and its arguments, if it has one."""
        return dict(self.model_extra) if self.model_extra and self.model_extra.get("_target_") else None


class LossConfig(OpenKeys):
    name: Annotated[Literal["sobolev", "mse", "l1", "relative_l2"] | None, must_be("sobolev, mse, l1 or relative_l2")]
    weights: Annotated[dict[str, NotNegative], must_be("numbers of at least 0 by field or channel, such as {z:2}")]


class ReportConfig(Keys):
    channels: Names
    leads: Annotated[tuple[Count, ...], ONE_OR_MORE, must_be("numbers of steps, such as [1,6]")]


def as_callbacks(value: object) -> object:
    """Take one, a list or a section of them, each as a name or as keys."""
    entries = [value] if isinstance(value, str) or (isinstance(value, dict) and "_target_" in value) else value or []
    entries = [entry for entry in entries.values() if entry] if isinstance(entries, dict) else entries
    found = (
        [{"_target_": entry} if isinstance(entry, str) else entry for entry in cast(list, entries)]
        if isinstance(entries, list | tuple)
        else [None]
    )
    if not all(isinstance(entry, dict) and isinstance(entry.get("_target_"), str) for entry in found):
        raise ValueError(CALLBACKS)
    return found


def as_start(value: str | float) -> str | float:
    if isinstance(value, str) and value not in ("all", "last") and not parts_of(value):
        raise ValueError(START)
    return value


class OptimizerConfig(OpenKeys):
    lr: Positive
    weight_decay: Annotated[NotNegative | None, must_be("a number of at least 0")]
    clip: Annotated[Positive | None, must_be("a number above 0, or null")]


class ModelConfig(Keys, extra="allow"):
    """Each of our models has some of these keys. With `_target_`, all keys are that class's arguments, unchecked."""

    name: str
    patch: Size = UNSET
    modes: Size = UNSET
    width: Size = UNSET
    depth: Few = UNSET
    heads: Few = UNSET
    window: Size | None = None
    dilation: Size = UNSET
    padding: Annotated[NotNegative, Field(le=10), must_be("a number of at least 0, and at most 10")] = UNSET
    scale: Size = UNSET
    slices: Size = UNSET
    neighbors: Size = UNSET
    radius: Positive | None = None


class TaskConfig(Keys):
    name: str
    history: Annotated[StrictInt, Field(ge=0), must_be("a whole number of frames")] | None = 0
    steps: Few = 1
    members: Few = 1
    sampler_steps: Few = 1
    rollout: Count = 1
    test_examples: Annotated[Count | None, must_be("a whole number of at least 1, or null")] = None


class PdeConfig(Keys):
    grid: Annotated[Sizes, must_be("a list of 1 to 3 sizes, such as [128,256]")]
    channels: Annotated[Size | tuple[Size, Size] | None, must_be(CHANNELS)]
    samples: Annotated[Count, Field(le=10**7), must_be("a whole number of at least 1, and at most 10,000,000")]
    points: Annotated[Count, Field(le=10**9), must_be("a whole number of at least 1, and at most 1,000,000,000")]


class DataConfig(OpenKeys):
    path: PathText | None
    test_path: PathText | None
    valid_path: PathText | None
    coarse_path: PathText | None
    split: Annotated[dict[Literal["train", "valid", "test"], Share | tuple[Label, Label]], must_be(SPLIT)]
    shuffle_split: Switch
    select: Annotated[dict[str, Label | tuple[Label, ...]], must_be("labels by axis, such as {level:[500,850]}")]
    time_step: Annotated[Positive | str | None, must_be("a duration such as 6h, or a number in the file's units")]
    inputs: Names
    targets: Names
    forcings: Names
    diagnostics: Names
    conditions: Names
    bounds: Annotated[dict[str, tuple[Number | None, Number | None]], must_be("limits by field, such as {tp:[0,null]}")]
    positions: Annotated[str | tuple[str, ...], must_be("a name or a list of names, such as [u,v]")] | None
    cases: PathText | None
    surface: PathText | None
    area_weights: Annotated[StrictBool | str, must_be("true or false, or the name of an array of weights")]
    graph: Annotated[Literal["cells", "neighbors"], must_be("cells or neighbors")] | None
    axes: Annotated[str | dict[str, str] | None, must_be("letters such as ntxy, or letters by name: {x:nxy,y:ncxy}")]
    join: Annotated[Literal["time", "samples"], must_be("time or samples")] | None
    coarsen: Count
    periodic: Annotated[tuple[StrictInt | str, ...], ONE_OR_MORE, must_be(AXES)]
    latitude_weights: Switch
    limit_gb: Positive
    pde: PdeConfig

    @property
    def dataset(self) -> Values | None:
        return self.own


class ForcesConfig(Keys):
    pressure: Annotated[str | None, must_be("the name of a target")]
    shear: Annotated[str | None, must_be("the name of a target")]
    directions: Annotated[dict[str, tuple[Number, ...] | str], must_be(DIRECTIONS)]
    reference: Annotated[tuple[Positive | str, ...], ONE_OR_MORE, must_be(REFERENCE)]
    normals: Annotated[Literal["outward", "inward"], must_be("outward or inward")] | None


class MeshConfig(Keys):
    domain: Annotated[Count | Sizes | Literal["auto"] | None, must_be(DOMAIN)]
    data: Annotated[Count | Literal["auto"], must_be("a whole number of at least 1")]
    ranks: Count | None
    align: Count
    speeds: Annotated[tuple[Positive, ...] | None, must_be("a number above 0 for each rank, such as [1,0.5]")]
    memory_gb: Positive | None
    link_gb_per_s: Positive | None
    latency_us: NotNegative | None
    tflops: Positive | None
    ranks_per_node: Count | None
    node_link_gb_per_s: Positive | None
    node_latency_us: NotNegative | None

    @property
    def replicas(self) -> int:
        """`data` as a number: 1 until `auto` has been replaced."""
        return 1 if self.data == AUTO else self.data


class TrainConfig(Keys):
    epochs: Count
    steps: Count | None
    batch_size: Count
    gradient_weight: NotNegative
    checkpoint_every: Count
    keep_checkpoints: Count
    validate_every: Annotated[Count | None, must_be("a whole number of steps, or null")]
    patience: Annotated[Count | None, must_be("a whole number of validations, or null")]
    init_from: PathText | None
    accumulate: Count
    precision: Annotated[Literal["fp32", "bf16"], must_be("fp32 or bf16")]
    tf32: Switch | None
    shard_parameters: Annotated[StrictBool | Literal["data", "domain"], must_be("true or false, data or domain")]
    activation_checkpointing: Switch
    ema: Annotated[Number, Field(gt=0, lt=1), must_be("a decay between 0 and 1, such as 0.999, or null")] | None
    profile: Switch
    capture: Switch


class RunConfig(Keys):
    dir: PathText | None
    timeout: Annotated[Number, Field(ge=1, le=1800), must_be("a number of seconds from 1 to 1800")]  # torch's limit
    debug: Switch
    tensorboard: Switch


class PredictConfig(Keys):
    """The keys of the commands `predict` and `evaluate`, which are typed without the section's name."""

    output: PathText = ""
    steps: Annotated[Count, Field(lt=10**6), must_be("a whole number from 1 to 999999")] = 1
    start: Annotated[str | Number, AfterValidator(as_start), must_be(START)] = "all"
    coarse: Switch | None = None
    checkpoint: Annotated[Literal["best", "last"], must_be("best or last")] = "best"
    climatology: PathText | None = None
    page: PathText | None = None
    table: PathText | None = None
    scored: Literal["file", "test split"] | None = None  # what `evaluate` scores; no key of the user's


class Config(Keys):
    optimizer: OptimizerConfig
    model: ModelConfig
    task: TaskConfig
    data: DataConfig
    mesh: MeshConfig
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63), must_be("a whole number of at least 0")]
    loss: LossConfig
    schedule: OpenKeys
    callbacks: Annotated[tuple[Values, ...], BeforeValidator(as_callbacks)]
    forces: ForcesConfig
    report: ReportConfig
    train: TrainConfig
    run: RunConfig
    predict: PredictConfig = PredictConfig()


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
    _check_combination(config)
    return config


def _check_combination(config: Config) -> None:
    mesh, task, data = config.mesh, config.task, config.data
    _check_roles(config)
    if ranks_wanted(config) > MOST_RANKS:
        raise UserError(f"the mesh.* keys make {ranks_wanted(config):,} ranks, which is more than any machine has.")
    if mesh.data == AUTO and mesh.domain != AUTO:
        raise UserError("mesh.data=auto needs mesh.domain=auto.")
    if mesh.speeds is not None and mesh.domain == AUTO:
        raise UserError("mesh.domain=auto takes all ranks to be equally quick. With mesh.speeds, give the mesh.")
    if on_points(config) and (mesh.speeds is not None or mesh.align > 1):
        raise UserError("mesh.speeds and mesh.align are for a grid. Points are cut evenly.")
    if mesh.ranks and (ranks_wanted(config) != mesh.ranks or mesh.ranks % mesh.replicas):
        domain = list(mesh.domain) if isinstance(mesh.domain, tuple) else mesh.domain
        raise UserError(f"mesh.data={mesh.data} and mesh.domain={domain} do not make mesh.ranks={mesh.ranks}.")
    if task.name == "forecast" and not task.history:
        raise UserError(f"task.history must be a whole number of at least 1, but is {task.history}.")
    if on_points(config) and task.name == "diffusion":
        raise UserError("task=diffusion is for fields on a grid. At points, use task=regression or task=forecast.")
    for part in (part for part in ("valid", "test") if getattr(data, f"{part}_path")):
        if not (data.path or data.own):
            raise UserError(f"data.{part}_path needs data.path: the embedded data set brings its own test samples.")
        if part in data.split:
            raise UserError(f"data.{part}_path and data.split.{part} say the same thing twice. Leave one out.")
    if task.history and data.targets:
        raise UserError("data.targets is not for a forecast, which predicts the fields in data.inputs.")
    if data.coarse_path and (task.history or data.coarsen > 1):
        raise UserError("data.coarse_path is for downscaling: neither for a forecast, nor beside data.coarsen.")
    if task.history and data.coarsen > 1:
        raise UserError("data.coarsen is not for a forecast: it makes inputs from the targets of the same time.")


def _check_roles(config: Config) -> None:
    data = config.data
    roles = {
        "forcings": data.forcings,
        "diagnostics": data.diagnostics,
        "conditions": data.conditions,
        "targets": data.targets,
    }
    for name in (name for names in roles.values() for name in names):
        if len(own := [f"data.{role}" for role, names in roles.items() for other in names if other == name]) > 1 and {
            *own
        } != {"data.targets"}:
            raise UserError(f"{name} can have only one role, but is in {' and '.join(own)}.")
    for name, (low, high) in data.bounds.items():
        if low is not None and high is not None and low > high:
            raise UserError(f"data.bounds.{name} must have the lower limit first, but is [{low},{high}].")
    if config.loss.own and config.loss.name:
        raise UserError("loss.name and loss._target_ name two losses. Set one to null.")
    if config.schedule.model_extra and "_target_" not in config.schedule.model_extra:
        raise UserError(
            "the keys of schedule are arguments of a schedule._target_, such as torch.optim.lr_scheduler.StepLR."
        )


def validates(config: Config) -> bool:
    train, data = config.train, config.data
    return bool(train.validate_every or train.patience or data.valid_path or data.split.get("valid"))


def on_points(config: Config) -> bool:
    return config.model.name in POINT_MODELS or bool(config.data.positions)


def domain_shape(config: Config) -> tuple[int, ...]:
    """Count the pieces along each axis that is cut, once `auto` has been replaced. Points have one axis to cut."""
    domain = config.mesh.domain or max(1, (config.mesh.ranks or 1) // config.mesh.replicas)
    assert domain != AUTO
    shape = (domain,) if isinstance(domain, int) else domain
    return (math.prod(shape),) if on_points(config) else shape


def ranks_wanted(config: Config) -> int:
    if config.mesh.domain == AUTO:
        return config.mesh.ranks or torch.cuda.device_count() or 2 * config.mesh.replicas
    return config.mesh.replicas * math.prod(domain_shape(config))
