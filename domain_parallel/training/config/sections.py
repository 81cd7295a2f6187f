"""Every key of the configuration, with its type and its meaning. The defaults are in `configs/`.

The string below a key is its meaning for users: `--help` prints it, and `make keys` writes it to docs/command/keys.md.
"""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt

from .values import (
    AUTO,
    AXES,
    CHANNELS,
    DIRECTIONS,
    DOMAIN,
    ONE_OR_MORE,
    REFERENCE,
    SPLIT,
    START,
    Count,
    Few,
    Label,
    Names,
    NotNegative,
    Number,
    PathText,
    Positive,
    Share,
    Size,
    Sizes,
    Switch,
    Values,
    as_callbacks,
    as_start,
    must_be,
)

UNSET: Any = None  # for a key that only some models have
OPEN = ("loss", "optimizer", "schedule", "data")  # the sections besides `model` that may have a `_target_`

# The meaning of each section's `_target_`, which pydantic does not allow as the name of a field.
TARGETS = {
    "model": "The class of the model, such as `my_package.MyModel`. The section's other keys are its arguments.",
    "loss": "A function or class of your own to use as the loss. Further keys of this section are its arguments.",
    "optimizer": (
        "An optimizer to use in place of AdamW, such as `torch.optim.SGD`. "
        "Further keys of this section are its arguments."
    ),
    "schedule": (
        "A scheduler of torch's or your own, such as `torch.optim.lr_scheduler.StepLR`. "
        "Further keys of this section are its arguments."
    ),
    "data": "A map-style dataset of your own to train on. Further keys of this section are its arguments.",
}


class Keys(pydantic.BaseModel):
    """The configuration, or a section of it."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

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


class ModelConfig(Keys, extra="allow"):
    """Each of our models has some of these keys. With `_target_`, all keys are that class's arguments, unchecked."""

    name: str
    """Which model is trained. On the command line, choose it as in `model=dit`."""
    patch: Size = UNSET
    """The number of grid points along each axis that make one token."""
    modes: Size = UNSET
    """The number of Fourier modes: along each axis, the wavenumbers below this are kept."""
    width: Size = UNSET
    """The number of channels inside the model. A UNet has this many at full resolution, and doubles them at each
    level."""
    depth: Few = UNSET
    """The number of blocks. For a UNet, it is the number of times that the grid is halved."""
    heads: Few = UNSET
    """The number of attention heads, which must divide `model.width`."""
    window: Size | None = None
    """The number of tokens along each axis that a token attends to, such as 7. By default it attends to all."""
    dilation: Size = UNSET
    """The step between the tokens of a window, in every second block."""
    padding: Annotated[NotNegative, Field(le=10), must_be("a number of at least 0, and at most 10")] = UNSET
    """The fraction by which the domain is extended with zeros, to keep opposite edges apart. With 0, the Fourier
    transform is periodic."""
    scale: Size = UNSET
    """The factor by which the grid of the blocks is coarser than that of the data."""
    slices: Size = UNSET
    """For each head, the number of slices: the learned parts of the domain that attend to each other."""
    neighbors: Size = UNSET
    """The number of nearest points that send messages to a point, the point itself included."""
    radius: Positive | None = None
    """If set, all points within this distance are neighbours, in place of the nearest ones. The unit is the longest
    side of the box around the training points."""
    channels_last: Switch = UNSET
    """Whether your model takes and returns tensors of shape `(batch, *grid, channels)`, with the channels last."""


class TaskConfig(Keys):
    name: str
    """Which task the model learns. On the command line, choose it as in `task=forecast`."""
    history: Annotated[StrictInt, Field(ge=0), must_be("a whole number of frames")] | None = 0
    """The number of past frames that a forecast is given. Diffusion is a forecast if this is above 0, and there null
    means 0 if the data has targets or is downscaled, and otherwise 4."""
    steps: Few = 1
    """The number of frames that the model predicts in a training step, each from its own prediction of the one
    before."""
    members: Few = 1
    """The size of the ensemble: the number of samples that are drawn for each example."""
    sampler_steps: Few = 1
    """The number of calls of the model that it takes to draw one sample."""
    rollout: Count = 1
    """The number of lead times at which a forecast is scored, as far as the test split reaches."""
    test_examples: Annotated[Count | None, must_be("a whole number of at least 1, or null")] = None
    """The number of evenly spaced test examples that are scored, or null for all."""


class PdeConfig(Keys):
    grid: Annotated[Sizes, must_be("a list of 1 to 3 sizes, such as [128,256]")]
    """The size of the grid along each of its 1 to 3 axes."""
    channels: Annotated[Size | tuple[Size, Size] | None, must_be(CHANNELS)]
    """The number of independent solutions that each field has as channels, such as 73. Two numbers, such as `[4,2]`,
    are those of the inputs and of the targets."""
    samples: Annotated[Count, Field(le=10**7), must_be("a whole number of at least 1, and at most 10,000,000")]
    """The number of samples, of which a fifth is held out for testing."""
    points: Annotated[Count, Field(le=10**9), must_be("a whole number of at least 1, and at most 1,000,000,000")]
    """For a model of points, the typical number of points in a sample. Samples have 0.77, 1 or 1.23 times as many."""


class DataConfig(OpenKeys):
    path: PathText | None
    """The data: a file, a folder or a quoted glob. Without it, the command trains on a data set that it computes
    itself."""
    test_path: PathText | None
    """Separate test data, which may have another resolution. Without it, `data.split` says what is held out."""
    valid_path: PathText | None
    """Separate validation data, in place of a `valid` part in `data.split`."""
    coarse_path: PathText | None
    """For downscaling, a coarse data set whose fields are interpolated to the grid of the targets and given to the
    model."""
    split: Annotated[dict[Literal["train", "valid", "test"], Share | tuple[Label, Label]], must_be(SPLIT)]
    """How the data is divided, by fractions such as `{valid:0.1,test:0.2}` or by dates such as
    `{train:[1979,2015],valid:[2016,2017],test:[2018,2020]}`. By default the last fifth is held out for testing."""
    shuffle_split: Switch
    """Whether samples are assigned to the splits at random. The assignment is the same for every `seed`."""
    select: Annotated[dict[str, Label | tuple[Label, ...]], must_be("labels by axis, such as {level:[500,850]}")]
    """The part of the data to use, by coordinates, such as `{level:[500,850],latitude:[30,60],time:[1990,2019]}`.
    Levels and samples are listed, while the grid and the time are given by their two ends."""
    time_step: Annotated[Positive | str | None, must_be("a duration such as 6h, or a number in the file's units")]
    """If set, only frames this far apart are used. It is a duration such as `6h`, or a number in the units of the
    file's time; at points without times, it counts frames."""
    inputs: Names
    """The fields that the model is given, such as `[u,v]`. By default a regression takes `x`, and a forecast takes
    every time series that has no other role."""
    targets: Names
    """The fields that the model predicts, by default `y`. A forecast has none, because it predicts its own inputs."""
    forcings: Names
    """The fields that the model is given at every step and never predicts. On a grid, `time_of_day`, `day_of_year`,
    `cos_zenith`, `latitude` and `longitude` are computed from the dates and the coordinates."""
    diagnostics: Names
    """The fields that a forecast predicts but is never given, such as precipitation."""
    conditions: Names
    """Scalars, such as a viscosity, that the model gets as an argument instead of as channels."""
    bounds: Annotated[dict[str, tuple[Number | None, Number | None]], must_be("limits by field, such as {tp:[0,null]}")]
    """The lower and upper limits to which predictions are clamped, by field and in the data's units, such as
    `{tp:[0,null]}`."""
    positions: Annotated[str | tuple[str, ...], must_be("a name or a list of names, such as [u,v]")] | None
    """For points, the array of their coordinates, or a list with an array for each axis; usual names are found without
    it. `cell_centers` takes the cells of a CFD mesh, and `grid` takes a grid as points."""
    cases: PathText | None
    """For points, a table of cases in CSV or .xlsx format, whose columns `data.inputs` and the `forces` keys may name.
    A prediction on another `data.path` never takes it from the run."""
    surface: PathText | None
    """For points, a file, a folder or a glob of the surface meshes to which the input `signed_distance` is measured.
    A prediction on another `data.path` never takes it from the run."""
    area_weights: Annotated[StrictBool | str, must_be("true or false, or the name of an array of weights")]
    """For points, whether the loss and the scores weigh each point by the array `areas`. The name of another array
    takes the weights from that."""
    graph: Annotated[Literal["cells", "neighbors"], must_be("cells or neighbors")] | None
    """For points, whether the model's graph is made of the file's `cells` or of each point's `neighbors`. By default a
    forecast takes the cells, where there are any."""
    axes: Annotated[str | dict[str, str] | None, must_be("letters such as ntxy, or letters by name: {x:nxy,y:ncxy}")]
    """What the axes of the arrays mean, with a letter for each, such as `ntxy`: `n` for samples, `t` for time, `c` for
    channels, and `x`, `y` and `z` for the grid. By default their names or the shapes tell."""
    join: Annotated[Literal["time", "samples"], must_be("time or samples")] | None
    """Whether the files of a glob are joined along `time` or along `samples`, for files that do not tell."""
    coarsen: Count
    """A value above 1 makes the task a downscaling, whose inputs are the targets' means over blocks of this many points
    along each axis."""
    periodic: Annotated[tuple[StrictInt | str, ...], ONE_OR_MORE, must_be(AXES)]
    """The grid axes that wrap around, in the model and in the loss. Give them by name or by number from 0, such as
    `longitude` or `[0,1]`."""
    latitude_weights: Switch
    """Whether each grid point is weighted by its area on the globe, in the normalisation, the loss and the scores. It
    needs an axis of latitudes in degrees."""
    limit_gb: Positive
    """The most memory, in gigabytes, that one chunk, one rank's part of an example, or the arrays that are read whole
    may take. A file that needs more is refused."""
    pde: PdeConfig
    """The data set that the command computes itself when there is no `data.path`."""

    @property
    def dataset(self) -> Values | None:
        return self.own


class MeshConfig(Keys):
    domain: Annotated[Count | Sizes | Literal["auto"] | None, must_be(DOMAIN)]
    """The number of pieces that each sample is cut into: `4` cuts the first grid axis, `[2,2]` cuts the first two, and
    `auto` chooses by predicted time. By default it takes all the ranks that `mesh.data` leaves."""
    data: Annotated[Count | Literal["auto"], must_be("a whole number of at least 1")]
    """The number of data-parallel replicas, which share out each batch. It may be `auto` if `mesh.domain` is too."""
    ranks: Count | None
    """The number of ranks to start or to plan for, where `mesh.domain` does not tell. By default it is those of the job
    or else one, and with `auto` one for each GPU, or two without GPUs."""
    align: Count
    """Cuts through a grid fall on multiples of this number, such as the model's patch size."""
    speeds: Annotated[tuple[Positive, ...] | None, must_be("a number above 0 for each rank, such as [1,0.5]")]
    """The relative speed of each rank, such as `[1,0.5]`. Faster ranks get larger pieces of a grid."""
    memory_gb: Positive | None
    """For planning, the memory of one device in gigabytes. By default it is that of the job's GPUs, or 80."""
    link_gb_per_s: Positive | None
    """For planning, the bandwidth from a rank to the network in GB/s each way, by default 25."""
    latency_us: NotNegative | None
    """For planning, the latency of the network in microseconds, by default 10."""
    tflops: Positive | None
    """For planning, the speed of one device in TFLOP/s, by default 100."""
    ranks_per_node: Count | None
    """For planning, the number of ranks in a node, by default that of the job, or 8. If you describe the network's link
    and nothing of a node, it is 1, so that all ranks use that link."""
    node_link_gb_per_s: Positive | None
    """For planning, the bandwidth from a rank to the others of its node in GB/s each way, by default 300."""
    node_latency_us: NotNegative | None
    """For planning, the latency within a node in microseconds, by default 2."""

    @property
    def replicas(self) -> int:
        """`data` as a number: 1 until `auto` has been replaced."""
        return 1 if self.data == AUTO else self.data


class TrainConfig(Keys):
    epochs: Count
    """The number of passes over the training examples. The schedule of the learning rate spans them."""
    steps: Count | None
    """If set, training stops after this many steps, without a change to the schedule. A larger value continues the run
    later."""
    batch_size: Count
    """The number of examples in a step, over all ranks together."""
    gradient_weight: NotNegative
    """In the `sobolev` loss on a grid, the weight of the error's differences between neighbouring points."""
    checkpoint_every: Count
    """The number of steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count
    """How many of the newest checkpoints are kept, besides the best one. With 1, a damaged checkpoint has none to fall
    back on."""
    validate_every: Annotated[Count | None, must_be("a whole number of steps, or null")]
    """The number of steps between validations. By default a run validates once an epoch, if it has a validation
    split."""
    patience: Annotated[Count | None, must_be("a whole number of validations, or null")]
    """If set, training stops after this many validations in a row without a new best loss."""
    init_from: PathText | None
    """For fine-tuning, the folder of an earlier run whose best weights and whose normalisation this run starts from."""
    accumulate: Count
    """The number of micro-batches in which a batch is computed, one after the other, to save memory."""
    precision: Annotated[Literal["fp32", "bf16"], must_be("fp32 or bf16")]
    """With `bf16` the model runs under autocast, and with `fp32` it does not."""
    tf32: Switch | None
    """Whether a GPU computes float32 matrix products and convolutions in TF32. By default it does so only for
    convolutions, as in torch."""
    shard_parameters: Annotated[StrictBool | Literal["data", "domain"], must_be("true or false, data or domain")]
    """Whether the weights and the optimizer's state are sharded over all ranks, to save memory. `data` or `domain`
    shards them over that part of the device mesh only."""
    activation_checkpointing: Switch
    """Whether each block of the model is computed again in the backward pass, to save memory."""
    ema: Annotated[Number, Field(gt=0, lt=1), must_be("a decay between 0 and 1, such as 0.999, or null")] | None
    """If set, the decay of an exponential moving average of the weights, such as 0.999. The average is then what is
    validated, scored and exported."""
    profile: Switch
    """Whether each rank writes a trace of three steps, as `profile/rank<N>.json` in the run folder."""
    capture: Switch
    """Whether training steps, scoring and prediction are recorded once and then replayed. That spares the host most of
    its work, and changes no result."""


class LossConfig(OpenKeys):
    name: Annotated[Literal["sobolev", "mse", "l1", "relative_l2"] | None, must_be("sobolev, mse, l1 or relative_l2")]
    """One of `sobolev`, `mse`, `l1` and `relative_l2`, which may also be given as `loss=mse`. By default it is
    `sobolev`, or `mse` for diffusion."""
    weights: Annotated[dict[str, NotNegative], must_be("numbers of at least 0 by field or channel, such as {z:2}")]
    """The weights of fields or channels in the loss, such as `{z:2,t850:0.5}`. Those that are not named have 1."""


class OptimizerConfig(OpenKeys):
    lr: Positive
    """The peak learning rate. Each model has its own default, which you should lower for a wider model."""
    weight_decay: Annotated[NotNegative | None, must_be("a number of at least 0")]
    """The weight decay, which spares biases. By default it is 0.2, or with `optimizer._target_` that optimizer's
    own."""
    clip: Annotated[Positive | None, must_be("a number above 0, or null")]
    """The norm to which larger gradients are clipped, or null for no clipping."""


class ForcesConfig(Keys):
    pressure: Annotated[str | None, must_be("the name of a target")]
    """The name of the target that is the pressure."""
    shear: Annotated[str | None, must_be("the name of a target")]
    """The name of the target that is the shear stress on the body. Put a minus in front if it is the stress on the
    fluid."""
    directions: Annotated[dict[str, tuple[Number, ...] | str], must_be(DIRECTIONS)]
    """The direction of each force, as a vector or the name of a case's vector, such as `{drag:inflow,lift:[0,0,1]}`. By
    default drag is along the first axis and lift along the last."""
    reference: Annotated[tuple[Positive | str, ...], ONE_OR_MORE, must_be(REFERENCE)]
    """What the forces are divided by: a number, the name of a case's number, or a list of such factors, such as
    `[0.6,speed,speed,area]`."""
    normals: Annotated[Literal["outward", "inward"], must_be("outward or inward")] | None
    """Which way the surface's normals point: `outward` if into the fluid, and otherwise `inward`. By default the fluid
    is taken to be outside the body. A duct or an open sheet needs this key."""


class ReportConfig(Keys):
    channels: Names
    """The channels that get maps and curves, such as `[t2m,z500]`. By default they are the first channel of each of up
    to four fields."""
    leads: Annotated[tuple[Count, ...], ONE_OR_MORE, must_be("numbers of steps, such as [1,6]")]
    """The lead times of a forecast that get maps, in steps, such as `[1,6]`. By default they are the first and the
    last."""


class RunConfig(Keys):
    dir: PathText | None
    """The run folder, by default `runs/<model>-<task>-<date>-<time>`. A folder that already holds a run is resumed."""
    timeout: Annotated[Number, Field(ge=1, le=1800), must_be("a number of seconds from 1 to 1800")]  # torch's limit
    """The seconds, up to 1800, for which a rank may be silent, or all ranks may wait for each other, before the job is
    ended."""
    debug: Switch
    """Whether the ranks compare each op before they run it. That is slow, but shows where they diverge."""
    tensorboard: Switch
    """Whether the metrics and the scores are also logged to `tensorboard/` in the run folder. It needs the
    `tensorboard` extra."""


class PredictConfig(Keys):
    """The keys of the commands `predict` and `evaluate`, which are typed without the section's name."""

    output: PathText = ""
    """Where to write: a new `.nc` file or `.zarr` store. For points, `predict` also takes a folder, a `.npz`,
    `.pt`, `.h5`, `.csv`, `.vtu`, `.vtp` or `.vtk` file, or a pattern such as `'out/*.vtu'`."""
    steps: Annotated[Count, Field(lt=10**6), must_be("a whole number from 1 to 999999")] = 1
    """The number of frames that a forecast predicts, each from the one before. By default `predict` takes one, and
    `evaluate` takes the run's `task.rollout`."""
    start: Annotated[str | Number, AfterValidator(as_start), must_be(START)] = "all"
    """Where forecasts start: from every time in the file with `all`, from its end with `last`, or from a date such as
    `2019-03-25T06`."""
    coarse: Switch | None = None
    """For a run with `data.coarsen`, whether the file is on the coarse grid or on the fine one. By default its size
    tells."""
    checkpoint: Annotated[Literal["best", "last"], must_be("best or last")] = "best"
    """Whether to use the weights with the `best` validation loss, or the `last` ones. A run that has not validated has
    only the last."""
    climatology: PathText | None = None
    """A file with the climatology for the anomaly correlation, by `dayofyear`, `month` or `hour`, or with frames to
    average. By default it is each point's mean over the scored frames."""
    page: PathText | None = None
    """An HTML file to write a report to, with maps for `report.channels` and `report.leads`."""
    table: PathText | None = None
    """For points, a CSV file to write with a row for each case, which has its scores and its forces."""
    scored: Literal["file", "test split"] | None = None  # what `evaluate` scores; no key of the user's


class ExplainConfig(Keys):
    """The keys that `explain` and `check` take besides those of `train`."""

    grid: Sizes | None = None
    """The grid of a sample where there is no file, such as `[721,1440]`. It is short for `data.pde.grid`."""
    channels: Size | tuple[Size, Size] | None = None
    """The channels of a sample where there is no file, such as `73`, or `[4,2]` for the inputs and the targets. It is
    short for `data.pde.channels`."""
    page: PathText | None = "explain.html"
    """The HTML file that `explain` writes, or null for none."""


class Config(Keys):
    optimizer: OptimizerConfig
    """The optimizer, which is AdamW unless you name another."""
    model: ModelConfig
    """The model and its size. Each model has keys of its own."""
    task: TaskConfig
    """What the model learns. Each task has keys of its own."""
    data: DataConfig
    """Which files are read, and what their fields are used for."""
    mesh: MeshConfig
    """The device mesh: how samples and batches are divided among the ranks. The keys for planning describe the hardware
    to `explain` and `mesh.domain=auto`."""
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63), must_be("a whole number of at least 0")]
    """The seed of the initial weights, the order of the batches and the noise of diffusion."""
    loss: LossConfig
    """What training minimises."""
    schedule: OpenKeys
    """The schedule of the learning rate, which is a linear warm-up and a cosine decay unless you name another."""
    callbacks: Annotated[tuple[Values, ...], BeforeValidator(as_callbacks)]
    """Classes of your own that are told of each step. Give one name, or a list such as
    `[{_target_:my_module.Logger,every:10}]`."""
    forces: ForcesConfig
    """Forces such as drag and lift, which are integrated over a surface from its true and its predicted fields."""
    report: ReportConfig
    """What the report shows."""
    train: TrainConfig
    """How long and in what way the model is trained."""
    run: RunConfig
    """Where the run is kept, and how its job is watched."""
    predict: PredictConfig = PredictConfig()
