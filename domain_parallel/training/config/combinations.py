"""What follows from several keys together, and which combinations of keys are refused."""

import math

import torch

from domain_parallel.models import POINT_MODELS

from ...errors import UserError
from .sections import Config
from .values import AUTO

MOST_RANKS = 1 << 20


def check_combination(config: Config) -> None:
    """Raise a `UserError` if keys that are each valid contradict one another."""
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
