"""The embedded data set: advection and diffusion in a periodic unit box, from random smooth initial states.

    du/dt + v . grad(u) = nu * laplace(u)

Each Fourier mode drifts and decays on its own, so the exact solution is known at any point and time, and a rank
computes its slab and nothing else. A sample is the same function at every resolution.
"""

from collections.abc import Sequence

import numpy as np

from ..io.arrays import Arrays, LazyArray, Region

VELOCITY = (0.2, 0.3, -0.1)
VISCOSITY = 0.004
WAVENUMBERS = np.arange(-3, 4)
TIMES = np.linspace(0, 1, 8)


def solve(sample: int, time: float, points: Sequence[np.ndarray]) -> np.ndarray:
    """Return the solution on the grid spanned by `points`, which holds the coordinates along each axis."""
    squared = sum(k**2 for k in np.meshgrid(*[WAVENUMBERS] * len(points), indexing="ij"))
    amplitude = 1 / (1 + np.asarray(squared) / 4)
    real, imaginary = np.random.default_rng(sample).standard_normal((2, *amplitude.shape))
    u = (real + 1j * imaginary) * amplitude / np.linalg.norm(amplitude)
    k = 2 * np.pi * WAVENUMBERS[:, None]
    for x, velocity in zip(points, VELOCITY):
        u = np.tensordot(u, np.exp(1j * k * (x - velocity * time) - VISCOSITY * k**2 * time), axes=(0, 0))
    return u.real


def pde_arrays(samples: int, grid: Sequence[int], channels: int | Sequence[int] | None = None) -> Arrays:
    """Return the trajectories `u`, their first frames `x` and their last frames `y`.

    `channels` gives each a last axis of that many independent solutions. A pair is for `x` and for the other two.
    """
    counts = channels if isinstance(channels, Sequence) else [channels]
    space = {f"grid_{axis}": n for axis, n in zip("xyz", grid)}

    def array(times: np.ndarray, count: int | None) -> LazyArray:
        sizes = {"sample": samples, "time": len(times) if len(times) > 1 else None, **space, "channel": count}
        shape = {dim: n for dim, n in sizes.items() if n}

        def read(region: Region) -> np.ndarray:
            own = {dim: np.arange(*part.indices(n)) for (dim, n), part in zip(shape.items(), region)}
            points = [own[dim] / n for dim, n in space.items()]
            seeds = np.add.outer(own["sample"], samples * np.array(own.get("channel", [0])))
            values = [[[solve(seed, times[t], points) for seed in row] for t in own.get("time", [0])] for row in seeds]
            return np.moveaxis(np.array(values), 2, -1).reshape([len(indices) for indices in own.values()])

        letters = "".join({"sample": "n", "time": "t", "channel": "c"}.get(dim, "x") for dim in shape)
        return LazyArray(tuple(shape.values()), read, tuple(shape), letters)

    return {"x": array(TIMES[:1], counts[0]), "y": array(TIMES[-1:], counts[-1]), "u": array(TIMES, counts[-1])}
