"""The embedded point clouds: potential flow past a cylinder in the unit square, which is known in closed form.

With the cylinder's radius R, the flow's angle a and z counted from the centre, the velocity is

    u - iv = exp(-ia) - exp(ia) R^2 / z^2

and the pressure coefficient is 1 - u^2 - v^2. A point follows from its number, so a rank computes only its own.
"""

import numpy as np

from ..io.arrays import Arrays, LazyArray

GOLDEN = (5**0.5 - 1) / 2
COUNTS = (1.0, 0.77, 1.23)  # few, so that samples of a batch are computed together


def cylinder_arrays(sample: int, points: int) -> Arrays:
    """Return the flow past a cylinder of random place and size, at about `points` points that crowd its wall."""
    draw = np.random.default_rng(sample).uniform
    count, centre = max(1, round(points * COUNTS[sample % len(COUNTS)])), complex(*draw(0.35, 0.65, 2))
    radius, inflow, turn = draw(0.08, 0.2), np.exp(1j * draw(-0.6, 0.6)), draw()

    def fields(rows: slice) -> dict[str, np.ndarray]:
        number = np.arange(*rows.indices(count))
        ray = np.exp(2j * np.pi * (number / count + turn))
        exits = [((step > 0) - start) / step for start, step in ((centre.real, ray.real), (centre.imag, ray.imag))]
        z = ray * radius * (np.minimum(*np.abs(exits)) / radius) ** (number * GOLDEN % 1)
        velocity = np.conj(1 / inflow - inflow * radius**2 / z**2)
        return {
            "positions": np.stack([(centre + z).real, (centre + z).imag], -1),
            "distance": np.abs(z) - radius,
            "normal": np.stack([ray.real, ray.imag], -1),
            "pressure": 1 - np.abs(velocity) ** 2,
            "velocity": np.stack([velocity.real, velocity.imag], -1),
        }

    def array(name: str, *channels: int) -> LazyArray:
        return LazyArray((count, *channels), lambda region: fields(region[0])[name][:, *region[1:]])

    arrays = {name: array(name, *empty.shape[1:]) for name, empty in fields(slice(0)).items()}
    return arrays | {"inflow": LazyArray((1, 2), np.array([[inflow.real, inflow.imag]]).__getitem__)}
