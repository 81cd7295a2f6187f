"""Writes Stokes flow past pitched ellipsoids, which is known in closed form (Oberbeck 1876), as a solver might."""

from pathlib import Path

import numpy as np
import pandas
import vtk
from scipy.spatial import ConvexHull
from scipy.special import elliprd, elliprf
from vtk.util.numpy_support import numpy_to_vtk

# A unit sphere in triangles, whose corners are ordered so that their normals point outwards.
height, angle = np.linspace(-1, 1, 502)[1:-1], np.arange(500) * np.pi * (3 - 5**0.5)
sphere = np.c_[np.sqrt(1 - height**2) * np.cos(angle), np.sqrt(1 - height**2) * np.sin(angle), height]
triangles = vtk.vtkCellArray()
for corners in (faces := ConvexHull(sphere).simplices):
    triangles.InsertNextCell(3, corners if np.linalg.det(sphere[corners]) > 0 else corners[::-1])
centres = sphere[faces].mean(1) / np.linalg.norm(sphere[faces].mean(1), axis=1, keepdims=True)

draw, rows = np.random.default_rng(0).uniform, []
for name in [f"bodies/body_{n}.vtp" for n in range(80)] + [f"designs/design_{n}.stl" for n in range(3)]:
    axes, pitch, speed = draw([1, 0.5, 0.5], [2, 1, 1]), draw(0.2, 0.8), draw(1, 2)
    turn = np.array([[np.cos(pitch), 0, np.sin(pitch)], [0, 1, 0], [-np.sin(pitch), 0, np.cos(pitch)]])
    a = axes**2
    resistance = 8 * np.pi / (elliprf(*a) + a * elliprd(np.roll(a, 1), np.roll(a, 2), a) / 3)  # at a viscosity of 1
    force = turn @ (resistance * (turn.T @ [speed, 0, 0]))
    slope = np.linalg.norm(centres / axes, axis=1, keepdims=True)
    normal, traction = centres / axes / slope @ turn.T, force / (4 * np.pi * axes.prod() * slope)
    pressure = -(traction * normal).sum(1)

    surface, points = vtk.vtkPolyData(), vtk.vtkPoints()
    points.SetData(numpy_to_vtk(sphere * axes @ turn.T, deep=True))
    surface.SetPoints(points)
    surface.SetPolys(triangles)
    for field, values in {"p": pressure, "shear": traction + pressure[:, None] * normal}.items():
        (array := numpy_to_vtk(values, deep=True)).SetName(field)
        surface.GetCellData().AddArray(array)
    Path(name).parent.mkdir(exist_ok=True)
    writer = vtk.vtkSTLWriter() if name.endswith(".stl") else vtk.vtkXMLPolyDataWriter()  # STL holds only the shape
    writer.SetFileName(name)
    writer.SetInputData(surface)
    writer.Write()
    rows.append({"case": Path(name).stem, "speed": speed, "exact_drag": force[0], "exact_lift": force[2]})
pandas.DataFrame(rows).round(4).to_csv("cases.csv", index=False)
