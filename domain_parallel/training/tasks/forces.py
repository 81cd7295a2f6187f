"""The `forces` keys: drag, lift and their like, integrated over a surface. Ranks exchange only sums."""

import math

import numpy as np

from ...data.grid.examples import with_channels
from ...data.io.arrays import Region, listed
from ...data.points.samples import Cloud, Clouds
from ...errors import UserError
from ...points.orientation import SHEET
from ..config.schema import ForcesConfig


class Forces:
    """The force on a body is the sum of (shear - pressure * normal) * area, with normals that point into the fluid."""

    def __init__(self, keys: ForcesConfig, clouds: Clouds) -> None:
        """Check that all of these samples have what is needed."""
        self.keys, self.dims, first = keys, clouds.schema.dims, clouds.example(0)
        if clouds.grid is not None or self.dims < 2:
            raise UserError("the forces keys are for a surface or a curve, given as a mesh or as points with normals.")
        self._targets = {field.name: own for field, own in with_channels(first.targets)}
        is_reversed = bool(keys.shear and keys.shear.startswith("-") and keys.shear not in self._targets)
        self.pressure, self.sign = self._channels("pressure", keys.pressure, 1), -1 if is_reversed else 1
        self.shear = self._channels("shear", keys.shear and keys.shear[is_reversed:], self.dims)
        axes = np.eye(self.dims).tolist()
        self.directions = dict(keys.directions) or {"drag": tuple(axes[0]), "lift": tuple(axes[-1])}
        self.width = 6 * self.dims + 2
        for cloud in clouds.samples:
            self._area_vectors(cloud, (slice(0, 0),))
            self._factors(cloud, 0)

    def _channels(self, key: str, name: str | None, count: int) -> slice | None:
        if name and name not in self._targets:
            raise UserError(f"forces.{key} names '{name}', but the targets are: {', '.join(listed([*self._targets]))}.")
        if (own := self._targets.get(name or "")) and own.stop - own.start != count:
            raise UserError(f"forces.{key} needs {count} value(s) at a point, but {name} has {own.stop - own.start}.")
        return own

    def _area_vectors(self, cloud: Cloud, region: Region) -> np.ndarray:
        """Take those of the cells, which are exact at sharp edges too, or else the file's normals and areas."""
        if cloud.cells and cloud.cells.is_surface:
            return cloud.read("area_vectors", region)
        try:
            normals, areas = cloud.read("normals", region), cloud.read("areas", region)
        except UserError as error:
            raise UserError(f"forces need a surface mesh, or the arrays normals and areas: {error}") from error
        if (len(normals), len(areas)) != (self.dims, 1):
            raise UserError(
                f"forces need normals of {self.dims} values and areas of one, unlike those in {cloud.path}."
            )
        if not (np.isfinite(normals).all() and (areas >= 0).all()):
            raise UserError(f"{cloud.name} in {cloud.path} has missing normals, or areas that are missing or negative.")
        return normals / np.maximum(np.linalg.norm(normals, axis=0), 1e-300) * areas

    def _factors(self, cloud: Cloud, step: int) -> np.ndarray:
        """Return the unit vector of each direction, over the reference."""

        def value(key: str, own: object, size: int) -> np.ndarray:
            values = cloud.read(own, step=step) if isinstance(own, str) else np.ravel(np.array(own, np.float64))
            if len(values) != size or not 0 < np.linalg.norm(values) < math.inf:
                raise UserError(f"forces.{key} needs {size} number(s), not all 0, but has {values} for {cloud.name}.")
            return values

        vectors = np.array([value(f"directions.{name}", own, self.dims) for name, own in self.directions.items()])
        reference = math.prod(value("reference", own, 1) for own in self.keys.reference)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) / reference

    def sums(self, cloud: Cloud, region: Region, positions: np.ndarray, fields: np.ndarray) -> np.ndarray:
        """Return a rank's `width` sums. `fields` are the truth and the prediction, each as (channel, point)."""
        vectors, nothing = self._area_vectors(cloud, region), np.zeros((2, self.dims))
        areas = np.linalg.norm(vectors, axis=0)
        pushed = -fields[:, self.pressure.start] @ vectors.T if self.pressure else nothing
        dragged = self.sign * fields[:, self.shear] @ areas if self.shear else nothing
        shape = positions @ areas, vectors.sum(1), [areas.sum(), np.sum(positions * vectors)]
        return np.concatenate([pushed.ravel(), dragged.ravel(), *shape])

    def finished(self, cloud: Cloud, step: int, sums: np.ndarray) -> np.ndarray:
        """Turn the sums of all ranks into the true and the predicted force along each direction."""
        (pushed, dragged, (moment, opening)), (area, flux) = sums[:-2].reshape(3, 2, self.dims), sums[-2:]
        if not self.keys.normals and np.linalg.norm(opening) > SHEET * area:
            raise UserError(
                f"{cloud.name} in {cloud.path} is a sheet that encloses no body, so the side of the fluid is unclear. "
                "Give forces.normals. If it is the domain of a flow in 2-D, forces need its wall's points instead."
            )
        # By Gauss's theorem. Taken about the centre, the sign of the volume is right for half a body too.
        is_inward = self.keys.normals == "inward" if self.keys.normals else flux < moment @ opening / (area or 1)
        return (dragged + (-pushed if is_inward else pushed)) @ self._factors(cloud, step).T


def forces_of(keys: ForcesConfig, clouds: Clouds) -> Forces | None:
    if keys.pressure or keys.shear:
        return Forces(keys, clouds)
    if keys.directions or keys.normals or keys.reference not in ((), (1,)):
        raise UserError("the forces keys need forces.pressure or forces.shear, which name the fields to integrate.")
    return None
