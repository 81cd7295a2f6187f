"""Meshes as CFD and CAD programs write them."""

from unittest import mock

import meshio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_point_files import everything, read, written

from domain_parallel.data.io import vtk
from domain_parallel.errors import UserError

CORNERS = np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0], [0, 0, 2], [2, 2, 0.0]])
TETRAHEDRON = [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]]  # outwards
PYRAMID = [[0, 2, 4, 1], [0, 1, 3], [1, 4, 3], [4, 2, 3], [2, 0, 3]]
CELLS = "data.positions=cell_centers"


def piece(solids, start):
    """Polyhedra along x, with a `p` that is the x of their centres."""

    def array(name, values, kind="Int64", width=1):
        numbers = " ".join(map(str, np.ravel(values)))
        return (
            f'<DataArray type="{kind}" Name="{name}" NumberOfComponents="{width}" format="ascii">{numbers}</DataArray>'
        )

    points = np.concatenate([CORNERS + [10 * (start + i), 0, 0] for i in range(len(solids))])
    cells = [np.unique(np.concatenate(faces)) + 5 * i for i, faces in enumerate(solids)]
    streams = [[len(faces), *(n for f in faces for n in (len(f), *np.add(f, 5 * i)))] for i, faces in enumerate(solids)]
    topology = array("connectivity", np.concatenate(cells)) + array("offsets", np.cumsum([len(c) for c in cells]))
    topology += array("types", [42] * len(cells), "UInt8") + array("faces", np.concatenate(streams))
    topology += array("faceoffsets", np.cumsum([len(stream) for stream in streams]))
    data = array("p", [points[cell, 0].mean() for cell in cells], "Float64")
    return (
        f'<Piece NumberOfPoints="{len(points)}" NumberOfCells="{len(cells)}"><Points>{array("x", points, "Float64", 3)}'
        f"</Points><Cells>{topology}</Cells><CellData>{data}</CellData></Piece>"
    )


def xml(kind, content):
    return f'<VTKFile type="{kind}" version="0.1" byte_order="LittleEndian"><{kind}>{content}</{kind}></VTKFile>'


def write_pvtu(path, *sources):
    points = '<PPoints><PDataArray type="Float64" NumberOfComponents="3"/></PPoints>'
    pieces = "".join(f'<Piece Source="{source}"/>' for source in sources)
    path.write_text(
        xml("PUnstructuredGrid", f'{points}<PCellData><PDataArray type="Float64" Name="p"/></PCellData>{pieces}')
    )


@pytest.mark.parametrize("in_files", [False, True])
def test_all_pieces_are_read_and_each_polyhedron_has_its_own_value(tmp_path, in_files):
    pieces = [piece([TETRAHEDRON, PYRAMID, TETRAHEDRON], 0), piece([PYRAMID, TETRAHEDRON], 3)]
    for number, content in enumerate(pieces if in_files else ["".join(pieces)]):
        (tmp_path / f"case_{number}.vtu").write_text(xml("UnstructuredGrid", content))
    if in_files:
        write_pvtu(tmp_path / "case.pvtu", "case_0.vtu", "case_1.vtu")
    clouds = everything(tmp_path, CELLS)
    assert [cloud.points for cloud in clouds.samples] == [5]
    assert_allclose([read(clouds, 0).input[0, 0], read(clouds, 0).target[0, 0]], [[0.5, 10.8, 20.5, 30.8, 40.5]] * 2)
    written(tmp_path / "out", clouds)
    assert_allclose(read(everything(tmp_path / "out", CELLS, "data.targets=[p,true_p]"), 0).target[0, :, 1], 10.8, 1e-6)


@pytest.mark.parametrize(("source", "message"), [("../other.vtu", "outside its folder"), ("gone.vtu", "Copy that too")])
def test_a_piece_that_is_elsewhere_is_refused(tmp_path, source, message):
    write_pvtu(tmp_path / "case.pvtu", source)
    with pytest.raises(UserError, match=message):
        everything(tmp_path)


@pytest.mark.parametrize("name", ["binary.stl", "text.stl", "a.vtp", "polygons.vtk"])
def test_a_surface_has_normals_and_areas(tmp_path, name):
    surface = tmp_path / (name if name.endswith(".stl") else "first.stl")
    meshio.stl.write(surface, meshio.Mesh(CORNERS[:4], [("triangle", TETRAHEDRON)]), binary=name != "text.stl")
    if surface.name != name:
        vtk.write_mesh(tmp_path / name, vtk.read_mesh(surface), {}, False)
    block = read(everything(tmp_path / name, CELLS, "data.inputs=normals", "data.targets=areas"), 0)
    assert_allclose(block.input[0, :3].T, [[0, 0, -1], [0, -1, 0], [3**-0.5] * 3, [-1, 0, 0]], atol=1e-12)
    assert_allclose(block.target[0, 0], [2, 2, 12**0.5, 2])
    block = read(everything(tmp_path / name, "data.inputs=normals", "data.targets=areas"), 0)
    assert_allclose(block.input[0, :3, 0], -(3**-0.5))
    assert block.target[0, 0, 0] == 2 and block.target.sum() == pytest.approx(6 + 12**0.5)


def test_a_mesh_is_not_parsed_again_for_rows_that_have_been_read(tmp_path):
    (tmp_path / "a.vtu").write_text(xml("UnstructuredGrid", piece([TETRAHEDRON] * 4, 0)))
    clouds = everything(tmp_path, CELLS)
    with mock.patch.object(vtk, "read_mesh", wraps=vtk.read_mesh) as parse:
        blocks = [read(clouds, 0, rows) for rows in (slice(1, 3), slice(0, 1), slice(1, 3), slice(0, 1))]
    assert parse.call_count == 2
    assert_array_equal([blocks[2].input, blocks[0].input], [[[[10.5, 20.5], [0.5, 0.5], [0.5, 0.5]]]] * 2)


@pytest.mark.parametrize("reversed_faces", [[], [0, 1, 2, 3], [1, 2], [4, 5, 6, 7], [0, 5]])
@pytest.mark.parametrize("merged", [False, True])
def test_normals_point_out_of_each_body_however_its_faces_are_ordered(tmp_path, reversed_faces, merged):
    points, faces = np.r_[CORNERS[:4], CORNERS[:4] + 5], np.r_[TETRAHEDRON, np.add(TETRAHEDRON, 4)]
    faces[reversed_faces] = faces[reversed_faces, ::-1]
    points, faces = (points, faces) if merged else (points[faces.ravel()], np.arange(24).reshape(8, 3))
    meshio.Mesh(points, [("triangle", faces)]).write(tmp_path / "a.vtu")
    block = read(everything(tmp_path, CELLS, "data.targets=normals"), 0)
    assert_allclose(block.target[0].T, [[0, 0, -1], [0, -1, 0], [3**-0.5] * 3, [-1, 0, 0]] * 2, atol=1e-12)


def test_values_are_taken_from_where_the_positions_are(tmp_path):
    at_cells = {"p": [[5.0, 6, 7, 8]], "q": [np.ones(4)]}
    meshio.Mesh(CORNERS[:4], [("triangle", TETRAHEDRON)], {"p": np.arange(4.0)}, at_cells).write(tmp_path / "a.vtu")
    assert read(everything(tmp_path, "data.targets=p"), 0).target.ravel().tolist() == [0, 1, 2, 3]
    assert read(everything(tmp_path, CELLS, "data.targets=p"), 0).target.ravel().tolist() == [5, 6, 7, 8]
    with pytest.raises(UserError, match="For values of cells, set data.positions=cell_centers"):
        everything(tmp_path, "data.targets=q")


@pytest.mark.parametrize(("name", "cut"), [("text.vtk", 10), ("binary.stl", 50)])
def test_a_file_that_vtk_would_fill_up_is_refused(tmp_path, name, cut):
    mesh = meshio.Mesh(CORNERS[:4], [("triangle", TETRAHEDRON)], {"p": np.arange(4.0)})
    mesh.write(path := tmp_path / name, binary="binary" in name)
    assert everything(path, "data.targets=areas").samples[0].points == 4
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        everything(path, "data.targets=areas")


def test_quadratic_cells_that_share_only_an_edge_are_no_neighbours(tmp_path):
    cells = [range(10), [0, 1, 2, 10, 4, 5, 6, 11, 12, 13], [0, 1, 14, 15, 4, 16, 17, 18, 19, 20]]
    points = np.random.default_rng(0).random((21, 3))
    meshio.Mesh(points, [("tetra10", np.array(cells))], cell_data={"p": [np.ones(3)]}).write(tmp_path / "a.vtu")
    assert everything(tmp_path, CELLS).samples[0].cells.edges_into(slice(0, 1)).tolist() == [[0, 1], [0, 0]]
