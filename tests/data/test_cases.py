"""CSV points, tables of cases, and the surfaces beside samples."""

import meshio
import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_mesh_files import CORNERS, TETRAHEDRON
from test_point_files import everything, load, read, sample, save, written

from domain_parallel.data.io.tables import Table, as_csv
from domain_parallel.errors import UserError

TABLES = {
    "plain": "case,speed,re\ncar_1,0.5,1200\ncar_2,-31.25,1200000\n",
    "semicolons": "case;speed;re\r\ncar_1;0,5;1.200\r\ncar_2;−31,25;1.200.000\r\n",
    "grouped": 'case,speed,re\ncar_1,0.5,"1,200"\ncar_2,-31.25,"1,200,000"\n',
    "titled": "sep=;\nRuns;;\nby;7;\n;;\ncase;speed [m/s];re\n;m/s;-\ncar_1;0,5;1 200\n;;\ncar_2;-31,25;1,2E6;\n",
    "tabs": "case\tspeed\tre\n car_1 \t0.5\t1200\ncar_2\t-31.25\t1.2e+06",
    "comsol": "% Nodes,2\n% case,speed,re,re\ncar_1,.5,1200,1200\n% car_3,1,1,1\ncar_2,-31.25,12e5,12e5\n",
    "millions": "#case;speed;re\ncar_1;5e-1;1,200\ncar_2;-3125e-2;1,200,000\n",
    "numpy": "# case speed re\ncar_1 5.0e-01  1.2e+03\ncar_2 -3.125e+01  1.2e+06\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_as_it_is_saved(tmp_path, kind, encoding):
    (tmp_path / "a.csv").write_bytes(TABLES[kind].encode(encoding))
    table = Table(tmp_path / "a.csv")
    assert table.texts("case") == ["car_1", "car_2"]
    assert [table.numbers(name).tolist() for name in ("speed", "re")] == [[0.5, -31.25], [1200, 1200000]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case;speed\na;1.225\n", "line 2 .* '1.225' for speed, which may have thousands or decimals"),
        ("case,speed\na,1\nb,30 m/s\n", "line 3 .* '30 m/s' for speed, which is no number"),
        ("case,speed\na,1\nb,1\nc,1,5\n", "line 4 .* more cells"),
        ("speed,speed\n1,2\n", "two columns named 'speed'"),
        ("1,2\n3,4\n", "needs a row of names"),
        ("", "needs a row of names"),
    ],
)
def test_a_table_is_not_guessed_at(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        Table(tmp_path / "a.csv").numbers("speed")


def test_a_name_is_no_formula():
    assert as_csv({"case": ["=1+1", "a,b"], "x": [-1.5, np.nan]}) == b'case,x\r\n\'=1+1,-1.5\r\n"a,b",\r\n'


@pytest.mark.parametrize("names", ["x,y,z", '"Points:0","Points:1","Points:2"', "X [ m ], Y [ m ], Z [ m ]"])
def test_points_in_rows(tmp_path, names):
    values = np.random.default_rng(0).random((20, 6))
    (tmp_path / "in").mkdir()
    np.savetxt(tmp_path / "in" / "a.csv", values, delimiter=",", header=f"{names},U:0,U:1,p", comments="")
    clouds = everything(tmp_path / "in", "data.inputs=U")
    block = read(clouds, 0, slice(3, 9))
    assert_array_equal(np.r_[block.input[0], block.target[0]].T, values[3:9, [3, 4, 0, 1, 2, 5]])
    written(tmp_path / "out", clouds)
    back = read(everything(tmp_path / "out" / "a.csv"), 0)
    assert_allclose(np.r_[back.input[0], back.target[0]].T, values[:, [0, 1, 2, 5]], rtol=1e-6)


@pytest.mark.parametrize(("last", "message"), [("3,2,1", "line 4 .* truncated"), ("Mean,1,1,2", "line 4 .* 'Mean'")])
def test_a_row_that_is_no_point_is_refused(tmp_path, last, message):
    (tmp_path / "a.csv").write_text(f"id,x,y,p\n1,0,1,2\n2,1,1,2\n{last}")
    with pytest.raises(UserError, match=message):
        everything(tmp_path)


def speeds(tmp_path, files, table, *keys):
    for name in files:
        save(tmp_path / name, sample(5))
    (tmp_path / "cases.csv").write_text(table)
    clouds = everything(tmp_path / "**" / "*.npz", f"data.cases={tmp_path / 'cases.csv'}", "data.inputs=speed", *keys)
    return [read(clouds, index).input[0, :-3, 0].tolist() for index in range(len(clouds))]


@pytest.mark.parametrize(
    ("files", "table"),
    [
        (["a.npz", "b.npz"], "speed,file\n20,B.npz\n10,a.npz\n"),
        (["run_1/wing.npz", "run_2/wing.npz"], "folder,speed\nrun_2,20\nrun_1,10\nTotal,30\n"),
        (["x/a.npz", "y/a.npz"], "path,speed\ny\\a.npz,20\nx\\a.npz,10\n"),
        (["run_1/post/surfaces/500/wall.npz", "run_2/post/surfaces/500/wall.npz"], "id,speed\n1,10\n2,20\n500,5\n"),
        (["run_1/VTK/wall_212.npz", "run_2/VTK/wall_187.npz"], "index,run,speed\n0,1,10\n1,2,20\n2,212,5\n3,187,5\n"),
        (["aoa_-5.npz", "aoa_5.npz"], "Name,Case,speed\ndown,-5,20\nup,5,10\n"),
        (["car-1.npz", "car-2.npz"], "case,speed\n1,10\n# 2,99\n2,20\n"),
        (["run_7/boundary_007.npz", "run_8/boundary_008.npz"], ",run,speed\n7,8,20\n8,7.0,10\n"),
    ],
)
def test_each_case_finds_its_row(tmp_path, files, table):
    assert speeds(tmp_path, files, table) == [[10], [20]]


@pytest.mark.parametrize(
    ("files", "table", "message"),
    [
        (["a.npz", "b.npz"], "case,speed\na,10\n", "no single row in .*cases.csv for .*b.npz"),
        (["a.npz", "b.npz"], "case,speed\na,10\nb,20\nb,30\n", "'b' fits 2"),
        (["a.npz", "b.npz"], "case,speed,angle\na,10,1\nb,,2\n", "line 3 .* has no speed for .*b.npz"),
        (["x/a.npz", "y/a.npz"], "case,speed\na,10\n", "would have the same row"),
        (["r1/patch0.npz", "r2/patch0.npz"], "case,speed\n0,5\n1,10\n", "no single row .*r2"),
        (["r1/wall_9.npz", "r2/wall_8.npz"], "case,speed\n1,1\n2,2\n8,8\n9,9\n", "several numbers: 1, 9"),
        (["v2/car_3.npz", "v2/car_4.npz"], "case,speed\n2,1\n3,2\n3,8\n4,9\n", "'3' fits 2"),
        (["car_10.npz", "car_20.npz"], "angle,speed\n10,1\n20,2\n", "no single row"),
        (["a.npz", "b.npz"], "case,Speed\na,10\nb,20\n", r"(?s)no array 'speed'.*cases.csv holds: Speed"),
    ],
)
def test_no_case_gets_another_one_s_row(tmp_path, files, table, message):
    with pytest.raises(UserError, match=message):
        speeds(tmp_path, files, table)


def test_a_workbook_with_a_vector_for_an_axis_of_samples(tmp_path):
    save(tmp_path / "all.npz", {"points": np.eye(20, 3), "y": np.ones((2, 20))})
    book = openpyxl.Workbook()
    for row in [["Wind tunnel"], [], ["Case", "inflow_x", "inflow_y"], [1, 3, 4.5], [0, 1.225, 2]]:
        book.active.append(row)
    book.save(tmp_path / "cases.xlsx")
    clouds = everything(tmp_path, f"data.cases={tmp_path / 'cases.xlsx'}", "data.inputs=inflow")
    assert [read(clouds, index).input[0, :2, 7].tolist() for index in (0, 1)] == [[1.225, 2], [3, 4.5]]


@pytest.mark.parametrize("surface", ["*/body.stl", "run_2/body.stl"])
def test_the_signed_distance_to_each_case_s_surface(tmp_path, surface):
    for run in (1, 2):
        save(
            tmp_path / f"run_{run}" / "flow.npz",
            {"points": np.array([[0.1, 0.2, 0.3], [-1, 0.2, 0.3]]), "y": np.ones(2)},
        )
        meshio.Mesh(CORNERS[:4] - [run / 20, 0, 0], [("triangle", TETRAHEDRON)]).write(tmp_path / f"run_{run}/body.stl")
    clouds = everything(tmp_path / "*" / "flow.npz", f"data.surface={tmp_path / surface}")
    first = [-0.15, 0.95] if "*" in surface else [-0.2, 0.9]
    assert_allclose([read(clouds, index).input[0, 0] for index in (0, 1)], [first, [-0.2, 0.9]], atol=1e-6)
    assert len(load(tmp_path / "run_1", split=False)[0]) == 1  # the surface beside a sample is none


def test_a_table_does_not_hide_a_folder_of_arrays(tmp_path):
    for name, values in sample(20).items():
        np.save(tmp_path / name, values)
    (tmp_path / "notes.csv").write_text("x,y,p\n1,2,3\n")
    assert everything(tmp_path, "data.positions=points").samples[0].points == 20
