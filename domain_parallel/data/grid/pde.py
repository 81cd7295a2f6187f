"""The embedded data set: advection and diffusion in a periodic unit box, from random smooth initial states.

    du/dt + v . grad(u) = nu * laplace(u)

Each Fourier mode drifts and decays on its own, so the exact solution is known at any point and time, and a rank
computes its slab and nothing else. A sample is the same function at every resolution.
"""

from collections.abc import Sequence

import numpy as np

from ..io.arrays import LazyArray, Region

VELOCITY = (0.2, 0.3, -0.1)
VISCOSITY = 0.004
WAVENUMBERS = np.arange(-3, 4)
TIMES = np.linspace(0, 1, 8)


def solve(sample: int, time: float, points: Sequence[np.ndarray]) -> np.ndarray:
    """The solution on the grid spanned by `points`, which holds the coordinates along each axis."""
    squared = sum(k**2 for k in np.meshgrid(*[WAVENUMBERS] * len(points), indexing="ij"))
    amplitude = 1 / (1 + np.asarray(squared) / 4)
    real, imaginary = np.random.default_rng(sample).standard_normal((2, *amplitude.shape))
    u = (real + 1j * imaginary) * amplitude / np.linalg.norm(amplitude)
    k = 2 * np.pi * WAVENUMBERS[:, None]
    for x, velocity in zip(points, VELOCITY):
        u = np.tensordot(u, np.exp(1j * k * (x - velocity * time) - VISCOSITY * k**2 * time), axes=(0, 0))
    return u.real


def _with_channels(flat: LazyArray, samples: int, count: int) -> LazyArray:
    def read(region: Region) -> np.ndarray:
        own = range(samples)[region[0]]
        starts = (channel * samples for channel in range(count)[region[-1]])
        return np.stack(
            [flat.read((slice(at + own.start, at + own.stop, own.step), *region[1:-1])) for at in starts], -1
        )

    return LazyArray((samples, *flat.shape[1:], count), read, (*(flat.dims or ()), "channel"), f"{flat.axes}c")


def pde_arrays(samples: int, grid: Sequence[int], channels: int | Sequence[int] | None = None) -> dict[str, LazyArray]:
    """The trajectories `u`, their first frames `x` and their last frames `y`.

    `channels` gives each a last axis of that many independent solutions. A pair is for `x` and for the other two.
    """
    if channels is not None:
        counts = [channels] if isinstance(channels, int) else list(channels)
        flat = pde_arrays(samples * max(counts), grid)
        return {name: _with_channels(a, samples, counts[0 if name == "x" else -1]) for name, a in flat.items()}

    def frames(times: np.ndarray, region: Region) -> np.ndarray:
        points = [np.arange(*part.indices(n)) / n for part, n in zip(region[1:], grid)]
        return np.array([[solve(sample, time, points) for time in times] for sample in range(samples)[region[0]]])

    names, space = tuple(f"grid_{axis}" for axis in "xyz"[: len(grid)]), "x" * len(grid)
    return {
        "x": LazyArray(
            (samples, *grid), lambda region: frames(TIMES[:1], region)[:, 0], ("sample", *names), "n" + space
        ),
        "y": LazyArray(
            (samples, *grid), lambda region: frames(TIMES[-1:], region)[:, 0], ("sample", *names), "n" + space
        ),
        "u": LazyArray(
            (samples, len(TIMES), *grid),
            lambda region: frames(TIMES[region[1]], region[:1] + region[2:]),
            ("sample", "time", *names),
            "nt" + space,
        ),
    }
