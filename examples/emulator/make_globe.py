"""Writes globe.nc: three months of made-up weather, in the layout of ERA5. Waves travel east, and the sun goes west."""

import numpy as np
import xarray

hours = np.arange(0, 91 * 24, 3)
level = np.array([250, 500, 850])
latitude = np.linspace(82.5, -82.5, 12)
longitude = np.arange(0, 360, 15.0)
t, north, east = hours[:, None, None], np.radians(latitude)[:, None], np.radians(longitude)

random = np.random.default_rng(0)
waves = sum(
    np.cos(k * east - speed * t + random.uniform(0, 6)) * np.cos(north) * np.cos(k * north + random.uniform(0, 6)) / k
    for k, speed in zip((1, 2, 3, 4), (0.021, 0.047, 0.062, 0.093))
)
sun = np.maximum(-np.cos(east + 2 * np.pi * t / 24) * np.cos(north), 0)

orography = 2000 * np.maximum(np.sin(2 * east) * np.sin(3 * north), 0)
geopotential = np.stack([70_000 * np.log(1000 / p) + (1200 - p) * (waves + 3 * np.cos(north)) for p in level], 1)
temperature = 255 + 40 * np.cos(north) - 0.0065 * orography + 8 * sun + 3 * waves
precipitation = 2e-3 * np.maximum(-waves - 0.2, 0)

fields = {
    "z": (("time", "level", "latitude", "longitude"), geopotential, {"units": "m2 s-2"}),
    "t2m": (("time", "latitude", "longitude"), temperature, {"units": "K"}),
    "tp": (("time", "latitude", "longitude"), precipitation, {"units": "m"}),
    "orography": (("latitude", "longitude"), orography, {"units": "m"}),
}
coordinates = {
    "time": ("time", hours, {"units": "hours since 2020-01-01"}),
    "level": ("level", level, {"units": "hPa"}),
    "latitude": ("latitude", latitude, {"units": "degrees_north"}),
    "longitude": ("longitude", longitude, {"units": "degrees_east"}),
}
xarray.Dataset(fields, coordinates).astype("f4").to_netcdf("globe.nc")
