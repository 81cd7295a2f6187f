"""The configuration's keys: what each accepts, alone and together. `configs/` has their defaults and meanings."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal, Self

import pydantic
import torch
from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, ValidationError, WrapValidator

from domain_parallel.models import POINT_MODELS

from ...errors import UserError

Values = dict[str, Any]  # nested and unchecked, as YAML gives them

AUTO: Final = "auto"
UNSET: Any = None  # for a key that only some models have


def must_be(expected: str) -> WrapValidator:
    """Replace pydantic's complaints about a value, one for each member of a union, by what the key expects."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(validate)


ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
AS_PATH = BeforeValidator(lambda value: str(value) if type(value) is int else value or None)  # 2019 is one, "" is none

Number = StrictInt | StrictFloat
Count = Annotated[StrictInt, Field(ge=1), must_be("a whole number of at least 1")]
Positive = Annotated[Number, Field(gt=0), must_be("a number above 0")]
NotNegative = Annotated[Number, Field(ge=0), must_be("a number of at least 0")]
Switch = Annotated[StrictBool, must_be("true or false")]
PathText = Annotated[str, AS_PATH, must_be("a path")]
Names = Annotated[tuple[str, ...], ONE_OR_MORE, must_be("a name or a list of names, such as [u,v]")]
Sizes = Annotated[tuple[Count, ...], Field(min_length=1, max_length=3)]

AXES = "grid axes by name or by number from 0, such as longitude or [0,1]"
CHANNELS = "a number of channels, or two for the inputs and the targets, such as 73 or [4,2]"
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


class OptimizerConfig(Keys):
    lr: Positive
    weight_decay: NotNegative
    clip: Annotated[Positive | None, must_be("a number above 0, or null")]


class ModelConfig(Keys, extra="allow"):
    """Each of our models has some of these keys. With `_target_`, all keys are that class's arguments, unchecked."""

    name: str
    patch: Count = UNSET
    modes: Count = UNSET
    width: Count = UNSET
    depth: Count = UNSET
    heads: Count = UNSET
    window: Count | None = None
    dilation: Count = UNSET
    padding: NotNegative = UNSET
    scale: Count = UNSET
    slices: Count = UNSET
    neighbors: Count = UNSET
    radius: Positive | None = None


class TaskConfig(Keys):
    name: str
    history: Annotated[StrictInt, Field(ge=0), must_be("a whole number of frames")] | None = 0
    steps: Count = 1
    members: Count = 1
    sampler_steps: Count = 1
    rollout: Count = 1
    test_examples: Annotated[Count | None, must_be("a whole number of at least 1, or null")] = None


class PdeConfig(Keys):
    grid: Annotated[Sizes, must_be("a list of 1 to 3 sizes, such as [128,256]")]
    channels: Annotated[Count | tuple[Count, Count] | None, must_be(CHANNELS)]
    samples: Count
    points: Count


class DataConfig(Keys):
    path: PathText | None
    test_path: PathText | None
    inputs: Names
    targets: Names
    positions: Annotated[str | tuple[str, ...], must_be("a name or a list of names, such as [u,v]")] | None
    axes: Annotated[str | dict[str, str] | None, must_be("letters such as ntxy, or letters by name: {x:nxy,y:ncxy}")]
    join: Annotated[Literal["time", "samples"], must_be("time or samples")] | None
    coarsen: Count
    periodic: Annotated[tuple[StrictInt | str, ...], ONE_OR_MORE, must_be(AXES)]
    latitude_weights: Switch
    limit_gb: Positive
    pde: PdeConfig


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
    """The keys of the command `predict`, which are typed without the section's name."""

    output: PathText = ""
    steps: Annotated[Count, Field(lt=10**6), must_be("a whole number from 1 to 999999")] = 1
    start: Annotated[Literal["all", "last"], must_be("all or last")] = "all"
    coarse: Switch | None = None


class Config(Keys):
    optimizer: OptimizerConfig
    model: ModelConfig
    task: TaskConfig
    data: DataConfig
    mesh: MeshConfig
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63), must_be("a whole number of at least 0")]
    train: TrainConfig
    run: RunConfig
    predict: PredictConfig = PredictConfig()


def validated(values: Values) -> Config:
    """Make a configuration of nested values, or raise a `UserError` that names the first wrong key."""
    if "_target_" in values["model"]:
        if not isinstance(values["model"]["_target_"], str):
            raise UserError("model._target_ must name a class, such as model._target_=my_package.MyModel.")
        values = {**values, "model": ModelConfig.model_construct(**values["model"])}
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
    if on_points(config) and task.name != "regression":
        raise UserError(f"task={task.name} is for fields on a grid. At points, use task=regression.")
    if data.test_path and not data.path:
        raise UserError("data.test_path needs data.path: the embedded data set brings its own test samples.")
    if task.history and data.targets:
        raise UserError("data.targets is not for a forecast, which predicts the fields in data.inputs.")
    if task.history and data.coarsen > 1:
        raise UserError("data.coarsen is not for a forecast: it makes inputs from the targets of the same time.")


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
