"""The configuration's keys: what each means and accepts, alone and together. Their defaults are in `configs/`."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final, Literal, Self

import pydantic
import torch
from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, ValidationError, WrapValidator

from domain_parallel.models import POINT_MODELS

from ...errors import UserError

AUTO: Final = "auto"


def must_be(expected: str) -> WrapValidator:
    """Replace pydantic's complaints about a value, one for each member of a union, by what the key expects."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(validate)


def key(description: str, default: object = ...) -> Any:
    """Declare a key. It has a `default` here only for the models, tasks or commands that lack it."""
    return Field(default, description=description)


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
Grid = Annotated[Sizes, must_be("a list of 1 to 3 sizes, such as [128,256]")]
Domain = Annotated[Count | Sizes | Literal["auto"], must_be("1 to 3 numbers of pieces, such as 4 or [2,2], or auto")]
Speeds = Annotated[tuple[Positive, ...], must_be("a number above 0 for each rank, such as [1,0.5]")]
Letters = Annotated[str | dict[str, str], must_be("letters such as ntxy, or letters by name: {x:nxy,y:ncxy}")]
Decay = Annotated[Number, Field(gt=0, lt=1), must_be("a decay between 0 and 1, such as 0.999, or null")]
Timeout = Annotated[Number, Field(ge=1, le=1800), must_be("a number of seconds from 1 to 1800")]  # torch's own limit
Axes = Annotated[
    tuple[StrictInt | str, ...],
    ONE_OR_MORE,
    must_be("grid axes by name or by number from 0, such as longitude or [0,1]"),
]
Channels = Annotated[
    Count | tuple[Count, Count],
    must_be("a number of channels, or two for the inputs and the targets, such as 73 or [4,2]"),
]


class Keys(pydantic.BaseModel):
    """The configuration, or a section of it."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **keys: object) -> Self:
        """Return a copy with other values, which are not checked."""
        return self.model_copy(update=keys)

    def as_dict(self) -> dict[str, Any]:
        """Return the keys, nested, without those that this model, task or command lacks."""
        return self.model_dump(exclude_unset=True, warnings=False)


class OptimizerConfig(Keys):
    lr: Positive = key("AdamW's peak rate, between a linear warm-up and a cosine decay")
    weight_decay: NotNegative = key("of all weights but biases")
    clip: Annotated[Positive | None, must_be("a number above 0, or null")] = key("the largest gradient norm")


class ModelConfig(Keys, extra="allow"):
    """Each of our models has some of these keys. With `_target_`, all keys are that class's arguments, unchecked."""

    name: str = key("chosen by model=")
    patch: Count = key("points along each axis of a token", None)
    modes: Count = key("wavenumbers below this are kept, along each axis", None)
    width: Count = key("hidden channels", None)
    depth: Count = key("blocks, or for a UNet halvings of the grid", None)
    heads: Count = key("of attention", None)
    window: Count | None = key("tokens along each axis that a token attends to", None)
    dilation: Count = key("of the window, in every second block", None)
    padding: NotNegative = key("the share of zeros that keeps opposite edges apart", None)
    slices: Count = key("for each head: the parts of the domain that attend to each other", None)
    neighbors: Count = key("the nearest points that a point hears from, itself included", None)
    radius: Positive | None = key("a point hears from all within this share of the training points' box", None)


class TaskConfig(Keys):
    name: str = key("chosen by task=")
    history: Annotated[StrictInt, Field(ge=0), must_be("a whole number of frames")] | None = key("frames given", 0)
    steps: Count = key("frames predicted in training, each from the prediction of the one before", 1)
    members: Count = key("samples that diffusion draws for each example", 1)
    sampler_steps: Count = key("calls of the model for each sample", 1)
    rollout: Count = key("lead times that are scored", 1)
    test_examples: Annotated[Count | None, must_be("a whole number of at least 1, or null")] = key("scored", None)


class PdeConfig(Keys):
    grid: Grid = key("the sizes of a sample")
    channels: Channels | None = key("of each field, or of the inputs and of the targets")
    samples: Count = key("for training and testing together")
    points: Count = key("for a model of points: about this many in a sample")


class DataConfig(Keys):
    path: PathText | None = key("a file, a folder or a glob; without it, the embedded data set")
    test_path: PathText | None = key("without it, the last 20% is held out")
    inputs: Names = key("names of fields")
    targets: Names = key("names of fields, unless the task is a forecast")
    positions: Annotated[str | tuple[str, ...], must_be("a name or a list of names")] | None = key("of points")
    axes: Letters | None = key("n: sample, t: time, c: channel, x, y, z: grid")
    join: Annotated[Literal["time", "samples"], must_be("time or samples")] | None = key("how a glob's files join")
    coarsen: Count = key("above 1, the inputs are the targets' means over blocks of this size")
    periodic: Axes = key("the grid axes that wrap around")
    latitude_weights: Switch = key("whether points count by their area on the globe")
    limit_gb: Positive = key("the most memory that a chunk, a slab or the arrays that are read whole may take")
    pde: PdeConfig = key("the embedded data set")


class MeshConfig(Keys):
    domain: Domain | None = key("pieces along the first grid axes; by default all the ranks that there are")
    data: Annotated[Count | Literal["auto"], must_be("a whole number of at least 1")] = key("pieces of the batch")
    ranks: Count | None = key("to start or to plan for, where the domain does not tell")
    align: Count = key("cuts fall on multiples of this")
    speeds: Speeds | None = key("quicker ranks get larger pieces")
    memory_gb: Positive | None = key("of a device, for auto and explain")
    link_gb_per_s: Positive | None = key("of a device's link, for auto and explain")
    latency_us: NotNegative | None = key("of a device's link, for auto and explain")
    tflops: Positive | None = key("of a device, for auto and explain")

    @property
    def replicas(self) -> int:
        """`data` as a number: 1 until `auto` has been replaced."""
        return 1 if self.data == AUTO else self.data


class TrainConfig(Keys):
    epochs: Count = key("passes over the examples, which the learning rate's schedule spans")
    steps: Count | None = key("stop after this many, if that is sooner")
    batch_size: Count = key("over all ranks together")
    gradient_weight: NotNegative = key("in the loss, of the error's differences between neighbours")
    checkpoint_every: Count = key("in steps; the last step is always saved")
    keep_checkpoints: Count = key("the newest ones")
    accumulate: Count = key("micro-batches that a batch is computed in")
    precision: Annotated[Literal["fp32", "bf16"], must_be("fp32 or bf16")] = key("bf16 runs the model under autocast")
    tf32: Switch | None = key("whether a GPU rounds float32 products and convolutions to TF32")
    shard_parameters: Switch = key("cut weights and optimizer state over the ranks too")
    activation_checkpointing: Switch = key("compute each block again in the backward pass")
    ema: Decay | None = key("of an average of the weights, which is then scored and exported")
    profile: Switch = key("whether each rank writes a trace of three steps")


class RunConfig(Keys):
    dir: PathText | None = key("the run's folder; one that holds a run is resumed")
    timeout: Timeout = key("of silence from a rank, after which the job ends")
    debug: Switch = key("whether the ranks compare each op before they run it")
    tensorboard: Switch = key("whether to log to <dir>/tensorboard too")


class PredictConfig(Keys):
    """The keys of the command `predict`, which are typed without the section's name."""

    output: PathText = key("the file to write", "")
    steps: Annotated[Count, Field(lt=10**6), must_be("a whole number from 1 to 999999")] = key("frames ahead", 1)
    start: Annotated[Literal["all", "last"], must_be("all or last")] = key("the times to forecast from", "all")
    coarse: Switch | None = key("whether a file to downscale is on the coarse grid", None)


class Config(Keys):
    optimizer: OptimizerConfig
    model: ModelConfig
    task: TaskConfig
    data: DataConfig
    mesh: MeshConfig
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63), must_be("a whole number of at least 0")] = key("of all draws")
    train: TrainConfig
    run: RunConfig
    predict: PredictConfig = PredictConfig()


def validated(values: Mapping[str, Any]) -> Config:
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
    """The pieces along each axis that is cut, once `auto` has been replaced. Points have one axis to cut."""
    domain = config.mesh.domain or max(1, (config.mesh.ranks or 1) // config.mesh.replicas)
    assert domain != AUTO
    shape = (domain,) if isinstance(domain, int) else domain
    return (math.prod(shape),) if on_points(config) else shape


def ranks_wanted(config: Config) -> int:
    if config.mesh.domain == AUTO:
        return config.mesh.ranks or torch.cuda.device_count() or 2 * config.mesh.replicas
    return config.mesh.replicas * math.prod(domain_shape(config))
