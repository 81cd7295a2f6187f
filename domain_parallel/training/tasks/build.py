"""From a configuration to its mesh and its task."""

import math
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from ... import init_mesh
from ...data.outline import Outline
from ...data.points.cloud_loading import FOR_POINTS, holds_points, refuse_keys_of_points
from ...errors import UserError
from ...runtime import job
from ..checkpoint import resume
from ..config.arguments import PATHS
from ..config.schema import Config, domain_shape, on_points
from ..trained import Trained
from .base import Task
from .diffusion import Diffusion
from .grid import GridTask
from .points import PointTask


def build_mesh(config: Config) -> DeviceMesh:
    """Build the mesh of the `mesh` keys. Where they leave the domain open, it takes all the ranks that there are."""
    domain, data, shape = config.mesh.domain, config.mesh.replicas, domain_shape(config)
    if domain is None and not config.mesh.ranks:
        domain = max(1, job.size() // data)
        shape = (domain,)
    if data * math.prod(shape) != job.size():
        raise UserError(
            f"mesh.data={data} and mesh.domain={domain} make {data * math.prod(shape)} rank(s), "
            f"but the job has {job.size()}. Change the mesh, or the number of processes that torchrun starts."
        )
    return init_mesh(domain=shape, data=data)


def open_task(
    config: Config, mesh: DeviceMesh, trained: Trained | None = None, like: Outline | None = None
) -> Task[Any]:
    """Open the files, but read no field and send nothing. With `trained`, they are to be predicted for or scored.

    Training data is aligned to `like`, the outline of the run whose weights it starts from.
    """
    if on_points(config):
        return PointTask(config, mesh, trained, like)
    try:
        refuse_keys_of_points(config.data)
        if config.forces.pressure or config.forces.shear or config.data.graph or config.predict.table:
            raise UserError(f"data.graph, table and the forces keys are for points or meshes, with {FOR_POINTS}.")
        return (Diffusion if config.task.name == "diffusion" else GridTask)(config, mesh, trained, like)
    except UserError as error:
        if trained or not holds_points(config.data):
            raise
        raise UserError(f"{error}\nThe data seem to be points. For those, use {FOR_POINTS}.") from error


def check_ranks_agree(task: Task[Any], config: Config) -> None:
    """Check that all ranks have the same fields, and the same keys but for paths: each node has its own of both."""
    seen = job.collect((task.fingerprint(), resume.describe(config, {})["config"]))
    for rank, (fields, keys) in enumerate(seen):
        if fields != seen[0][0]:
            raise UserError(
                f"the ranks' pieces do not fit together: rank 0 reads {seen[0][0]}, but rank {rank} reads {fields}. "
                "Give every node the same files and keys."
            )
        for key, first, other in resume.differences(
            seen[0][1],
            keys,
            free=[*PATHS, *(f"predict.{key}" for key in PATHS)],
        ):
            raise UserError(f"{key} is {first} on rank 0, but {other} on rank {rank}. Give all nodes the same keys.")
