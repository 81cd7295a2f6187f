"""A run's configuration as the tools see it: `explain`, `check` and `mesh.domain=auto`."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import LayoutError, check, parallelize, shard
from ..api.sharding import mesh_axes
from ..comm.environment import asked_device_type, is_launched
from ..comm.mesh import playing
from ..errors import UserError
from ..runtime import job
from ..runtime.rendezvous import default_device_type
from ..tools.choice import Option, Ranking, rank_options
from ..tools.dry_run import Stage, play_rank
from ..tools.explain import explain_stage, fake_copy, stand_in, take_first_step
from ..tools.explanation import Explanation
from ..tools.hardware import Hardware
from ..tools.sharded_parameters import play_fsdp
from .config.schema import AUTO, Config, OpenKeys, domain_shape, on_points
from .loop import micro_batches, tell
from .recompute import recompute_blocks
from .schedule import Schedule
from .state import TrainState, accumulate
from .tasks.base import AnyBatch, Task
from .tasks.build import open_task
from .tasks.point_models import is_local
from .weights import own_splits

SMALL = {1: 256, 2: 48, 3: 20}  # by the number of grid axes: the most points along one that `check` takes


def hardware_of(config: Config, is_here: bool = False) -> Hardware:
    """Describe the hardware by the keys that are set, and else as this job's GPUs and nodes if the run `is_here`."""
    mesh, usual = config.mesh, Hardware()
    if is_here and default_device_type() == "cuda":
        usual = Hardware(memory=min(job.collect(torch.cuda.mem_get_info()[1])))
    hardware = Hardware(
        memory=mesh.memory_gb * 1e9 if mesh.memory_gb else usual.memory,
        bandwidth=mesh.link_gb_per_s * 1e9 if mesh.link_gb_per_s else usual.bandwidth,
        latency=usual.latency if mesh.latency_us is None else mesh.latency_us / 1e6,
        flops=mesh.tflops * 1e12 if mesh.tflops else usual.flops,
        ranks_per_node=mesh.ranks_per_node,
        captured=config.train.capture and not (config.train.shard_parameters or on_points(config)),
        node_bandwidth=mesh.node_link_gb_per_s * 1e9 if mesh.node_link_gb_per_s else usual.node_bandwidth,
        node_latency=usual.node_latency if mesh.node_latency_us is None else mesh.node_latency_us / 1e6,
    )
    if is_here and not mesh.ranks_per_node and hardware.node_size > 1:
        return replace(hardware, ranks_per_node=max(job.collect(int(os.environ.get("LOCAL_WORLD_SIZE", job.size())))))
    return hardware


def with_mesh(config: Config, **keys: object) -> Config:
    return config.replace(mesh=config.mesh.replace(**keys))


def _alone(config: Config) -> Config:
    return with_mesh(config, domain=1, data=1, speeds=None, ranks=None)


@contextlib.contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise UserError(str(error)) from error


def _model_of(config: Config, task: Task[AnyBatch]) -> nn.Module:
    model = task.build_model()
    if config.train.activation_checkpointing:
        recompute_blocks(model)
    return model


class Planner:
    """Plays the trainer's step for a configuration, on any mesh of a kind of device."""

    def __init__(self, config: Config, device: str) -> None:
        self.config, self.device, self._shape = config, device, tuple[int, ...]()

        def build(mesh: DeviceMesh) -> tuple[nn.Module, Callable[[], None]]:
            task = open_task(_alone(config), mesh)
            self._model = _model_of(config, task)
            if on_points(config) and is_local(self._model):
                raise UserError(
                    f"what model={config.model.name} holds and sends depends on the points' neighbours, so it "
                    "cannot be planned without data. Train it for a few train.steps on a mesh of your choice."
                )
            task.blank(min(config.train.batch_size, len(task)), self._note_shape)
            return nn.Identity(), lambda: None

        play_rank(build, {"domain": 1}, 0, Hardware(), "cpu")  # large weights are never allocated

    def _note_shape(self, shape: tuple[int, ...]) -> Tensor:
        self._shape = self._shape or shape
        return torch.empty(0)

    def stage(self, config: Config) -> tuple[dict[str, int], Stage]:
        """Set up the trainer's step for a dry run, and give the axes of its mesh."""

        def stage(mesh: DeviceMesh) -> tuple[nn.Module, Callable[[], None]]:
            task, model = open_task(config, mesh), fake_copy(self._model, mesh)
            play_fsdp(parallelize(model, mesh, split=own_splits(model, mesh)), mesh, config.train.shard_parameters)
            state = TrainState(config.replace(schedule=OpenKeys()), model, Schedule(config.optimizer.lr, 2), "cpu")
            take_first_step(state.optimizer)

            def tensor(shape: tuple[int, ...]) -> Tensor:
                return task.slabs.wrap(stand_in(torch.empty(task.slabs.local_shape(shape), device="meta")), shape)

            sizes = list(map(len, micro_batches(list(range(self._shape[0])), config.train.accumulate)))
            batches = {size: task.blank(size, tensor) for size in set(sizes)}

            def step() -> None:
                tell(accumulate(state.passes(task.criterion()), sizes, batches.__getitem__), False, 0, mesh)
                state.update()

            return model, step

        return mesh_axes(domain_shape(config), config.mesh.replicas), stage

    def _taking(self, option: Option) -> Config:
        pieces = list(option.pieces)
        while len(pieces) > 1 and pieces[-1] == 1:
            pieces.pop()
        domain = tuple(pieces) if len(pieces) > 1 else pieces[0]
        return with_mesh(self.config, domain=domain, data=option.data, align=max(option.align, self.config.mesh.align))

    def choose(self, ranks: int, hardware: Hardware, together: bool) -> tuple[Ranking, Config]:
        """Rank the meshes, and put the best into the configuration, or else the one that is nearest to fitting."""
        config = self.config
        data = None if config.mesh.data == AUTO else config.mesh.data
        shape = math.ceil(self._shape[0] / config.train.accumulate), *self._shape[1:]

        def stager(option: Option) -> tuple[dict[str, int], Stage]:
            return self.stage(self._taking(option))

        ranking = rank_options(stager, shape, range(2, len(shape)), ranks, data, hardware, self.device, together)
        return ranking, self._taking(ranking.leaders[0])

    def explain(self, config: Config, hardware: Hardware) -> Explanation:
        axes, stage = self.stage(config)
        return explain_stage(stage, axes, config.model.name, hardware, self.device)


def mesh_keys(config: Config) -> str:
    """Write the mesh as it is typed on the command line."""
    domain = ",".join(map(str, shape := domain_shape(config)))
    keys = f"'mesh.domain=[{domain}]'" if len(shape) > 1 else f"mesh.domain={domain}"
    align = f" mesh.align={config.mesh.align}" if config.mesh.align > 1 else ""
    return f"{keys} mesh.data={config.mesh.data}{align}"


@_as_user_error()
def with_best_mesh(config: Config) -> tuple[Config, str]:
    """Replace `auto` in the configuration, and say by what. All ranks call it, and share the work."""
    if on_points(config) and config.mesh.data != AUTO:  # which leaves no choice
        return with_mesh(config, domain=None), ""
    hardware = hardware_of(config, is_here=True)
    with job.together(), _as_user_error():
        planner = Planner(config, default_device_type())
    ranking, best = planner.choose(job.size(), hardware, together=True)
    if not ranking and not config.train.shard_parameters:  # with it there is little left to try, so the run may try
        raise UserError(
            f"mesh.domain=auto finds no mesh of {job.size()} ranks that fits:\n{ranking}\n"
            "Use more ranks, train.shard_parameters=true, train.activation_checkpointing=true or train.accumulate, "
            "or correct mesh.memory_gb."
        )
    return best, f"{mesh_keys(best)}, predicted to be the {f'quickest of {len(ranking)}' if ranking else 'smallest'}"


@_as_user_error()
def explain_run(config: Config, ranks: int) -> tuple[str, Explanation]:
    """Explain the run's mesh. With `auto` that is the best one, and the text before it has the ranking."""
    planner, hardware, preface = Planner(config, asked_device_type() or "cuda"), hardware_of(config), ""
    if config.mesh.domain == AUTO:
        ranking, config = planner.choose(ranks, hardware, together=False)
        preface = f"{ranking}\n\n{'Best' if ranking else 'Nearest'}: {mesh_keys(config)}\n\n"
    return preface, planner.explain(config, hardware)


class _Called(Exception):
    """Carries the arguments with which a task calls its model."""


def _arguments(task: Task[AnyBatch], model: nn.Module, size: int, tensor: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    def stop(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        raise _Called(*args)

    with model.register_forward_pre_hook(stop):
        try:
            task.criterion()(model, task.blank(size, tensor))
        except _Called as call:
            return tuple(arg.full_tensor() if hasattr(arg, "full_tensor") else arg for arg in call.args)
    raise AssertionError("the task did not call its model")


@_as_user_error()
def check_run(config: Config, is_small: bool) -> bool:
    """Check the model on random inputs like the task's. With `is_small`, the grid is cut down first."""
    if config.mesh.domain in (None, AUTO):
        data = config.mesh.replicas
        ranks = job.size() if is_launched() else config.mesh.ranks or 2 * data
        config = with_mesh(config, domain=max(1, ranks // data), data=data)
    with job.together(), playing(0, (1,), ("domain",)) as alone:
        task = open_task(_alone(config), alone)
        model = _model_of(config, task)
        # Another's model may have been built for its grid.
        is_small = is_small and (on_points(config) or "sample.grid" not in str(config.model))

        def tensor(shape: tuple[int, ...]) -> Tensor:
            most = SMALL[len(shape) - 2] if is_small else math.inf
            return shard(torch.rand(*shape[:2], *(int(min(n, most)) for n in shape[2:])), alone, 2)

        arguments = _arguments(task, model, max(2, config.mesh.replicas), tensor)
    domain = domain_shape(config)
    dim = 1 if on_points(config) else tuple(range(2, 2 + len(domain)))
    return bool(check(model, *arguments, domain=domain, data=config.mesh.replicas, dim=dim))
