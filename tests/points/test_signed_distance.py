"""Signed distances, against closed forms and against one process."""

import sys

import numpy as np
import pytest
import torch
from harness import assert_same, assert_same_inside, cut_up, largest_tensor, mesh_of, mesh_on
from pool import on_ranks

import domain_parallel as dp
from domain_parallel.comm import traffic
from domain_parallel.errors import UserError
from domain_parallel.points.surface import Surface

HALF = np.array([1.0, 0.5, 0.75])
CORNERS = np.array([[x, y, z] for x in (-1.0, 1) for y in (-1.0, 1) for z in (-1.0, 1)])
SIDES = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
FACES = SIDES[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)  # two for each side, -x first, facing outward
BOX = CORNERS * HALF
SOUP = BOX[FACES].reshape(-1, 3), np.arange(36).reshape(-1, 3)
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]


def to_box(points, half=HALF):
    beyond = np.abs(points) - half
    return np.linalg.norm(beyond.clip(0), axis=-1) + beyond.max(-1).clip(max=0)


def around_box(half=HALF):
    """Points far and near, down to 1e-10 from faces, edges and corners, and some on them."""
    random = np.random.default_rng(1)
    spread = random.uniform(-2, 2, (3000, 3)) * half
    steps = random.normal(size=spread.shape) * 10 ** random.uniform(-10, -1, (3000, 1))
    return np.concatenate([spread, spread.clip(-half, half) + steps, spread[:100].clip(-half, half)])


def box_tensors():
    return torch.tensor(BOX), torch.tensor(FACES)


SAME_BOX = {
    "as it is": (BOX, FACES),
    "facing inward": (BOX, FACES[:, ::-1]),
    "a soup": SOUP,
    "a soup with some faces flipped": (SOUP[0], np.where(np.arange(12)[:, None] % 3, SOUP[1], SOUP[1][:, ::-1])),
    "every face twice": (BOX, np.concatenate([FACES, FACES])),
    "degenerate faces and a stray vertex": (
        np.concatenate([BOX, [0.3 * BOX[0] + 0.7 * BOX[1], [1e12, 0, 0]]]),
        np.concatenate([[[0, 0, 0], [0, 1, 1], [0, 8, 1]], FACES]),
    ),
}


@pytest.mark.parametrize("name", SAME_BOX)
def test_a_box_however_it_is_given(name):
    vertices, faces = SAME_BOX[name]
    points = around_box()
    found = Surface(vertices @ TURN, faces).signed_distance(points @ TURN)
    np.testing.assert_allclose(found, to_box(points), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("half", "centre"), [([1, 1, 1e-5], 0), ([1, 1e-4, 1e-4], 0), (HALF, 1e7), (HALF * 1e-7, 0)])
def test_thin_boxes_slivers_and_odd_coordinates(half, centre):
    half = np.array(half)
    points = around_box(half)
    found = Surface(CORNERS * half @ TURN + centre, FACES).signed_distance(points @ TURN + centre)
    np.testing.assert_allclose(found, to_box(points, half), rtol=1e-9, atol=1e-6 * half.max())
    assert (found * to_box(points, half) > 0)[np.abs(to_box(points, half)) > 1e-12 + 1e-15 * centre].all()


@pytest.mark.parametrize(("absent", "warns"), [([], False), ([0], False), ([0, 1], True), ([0, 2], True)])
def test_openings_in_several_planes_give_a_warning(absent, warns, recwarn):
    Surface(SOUP[0] @ TURN, np.delete(SOUP[1].reshape(6, 2, 3), absent, 0).reshape(-1, 3))
    assert any("more than one plane" in str(warning.message) for warning in recwarn) == warns


def test_a_trailing_edge():
    wedge = np.where(CORNERS[:, :1] > 0, CORNERS * [1, 1, 0], CORNERS * [1, 1, 1e-3])
    points = np.random.default_rng(2).uniform(-1, 1, (4000, 3)) * [1e-2, 0.9, 1e-5] + [1, 0, 0]
    is_inside = np.abs(points[:, 2]) < (1 - points[:, 0]) * 5e-4
    assert ((Surface(wedge @ TURN, FACES).signed_distance(points @ TURN) < 0) == is_inside).all() and is_inside.any()


def test_several_bodies_and_a_cavity():
    vertices = np.concatenate([BOX, BOX / 2, BOX * [-1, 1, 1] + 1.6])
    surface = Surface(vertices, np.concatenate([FACES, FACES[:, ::-1] + 8, FACES + 16]))
    points = np.random.default_rng(3).uniform(-1.5, 3, (5000, 3))
    expected = np.minimum(np.maximum(to_box(points), -to_box(points, HALF / 2)), to_box(points - 1.6))
    np.testing.assert_allclose(surface.signed_distance(points), expected, atol=1e-12)


def test_cracks():
    cracked = SOUP[0] + np.random.default_rng(4).uniform(-1e-4, 1e-4, (36, 3))
    points = around_box()
    np.testing.assert_allclose(Surface(cracked, SOUP[1]).signed_distance(points), to_box(points), atol=4e-4)


def test_open_surfaces():
    """A half-model is the whole one on its own side of the plane, and in the plane. A sheet has no inside."""
    points, doubled = around_box(), HALF * [2, 1, 1]
    in_plane = np.column_stack([np.full(len(points), -1.0), points[:, 1:]])
    own, beyond = np.concatenate([points[points[:, 0] > -1], in_plane]), points[points[:, 0] < -1.01]
    for faces in (FACES[2:], FACES[2:, ::-1]):
        half = Surface(BOX @ TURN, faces)
        np.testing.assert_allclose(half.signed_distance(own @ TURN), to_box(own + [1, 0, 0], doubled), atol=1e-6)
        assert (half.signed_distance(beyond @ TURN) > 0).all()
    assert (Surface(BOX @ TURN, FACES[:2]).signed_distance(points @ TURN) >= 0).all()


def test_odd_points_and_a_missing_library(monkeypatch):
    surface = Surface(BOX.astype(np.float32), FACES.astype(np.uint8))
    assert surface.signed_distance(np.zeros((0, 3))).shape == (0,)
    odd = np.array([[0, 0, np.nan], [0, 0, 0], [np.inf, 0, 0], [1e30, 0, 0]])
    np.testing.assert_equal(surface.signed_distance(odd), [np.nan, -0.5, np.nan, 1e30])
    assert surface.nearest(np.array([[1e200, 0, 0]])).distances == np.inf
    with pytest.raises(ValueError, match=r"shape \(N, 3\)"):
        surface.signed_distance(np.zeros(3))
    monkeypatch.setitem(sys.modules, "igl", None)
    with pytest.raises(UserError, match=r"domain-parallel\[vtk\]"):
        Surface(BOX, FACES)


def test_derivatives_against_finite_differences():
    vertices, faces = box_tensors()
    random = np.random.default_rng(5)
    leaves = vertices + torch.tensor(random.normal(0, 0.05, (8, 3))), torch.tensor(random.uniform(-1.5, 1.5, (16, 3)))
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def distance(vertices, points):
        return dp.signed_distance(vertices, faces, points)

    assert torch.autograd.gradcheck(distance, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(distance, leaves, fast_mode=True)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_the_gradient_on_the_surface_is_the_outward_normal(order):
    vertices, faces = box_tensors()
    normals = torch.cat([torch.eye(3), -torch.eye(3)]).double()
    points = torch.cat([normals * torch.tensor(HALF), vertices]).requires_grad_()
    distances = dp.signed_distance(vertices, faces[:, order], points)
    (gradient,) = torch.autograd.grad(distances.sum(), points, create_graph=True)
    assert not distances.any() and ((gradient * points).sum(1) > 0).all()
    assert_same(gradient[:6], normals)
    assert torch.autograd.grad(gradient.square().sum(), points)[0].isfinite().all()


# The shape of the points, the dims that are cut, and the cut.
LAYOUTS = [
    ((40, 3), (0,), "thin"),
    ((40, 3), (0,), "grid"),
    ((40, 3), (1,), "uneven"),
    ((40, 3), (1, 0), "grid"),
    ((5, 4, 6, 3), (2, 0), "grid"),
    ((3, 11, 3), (0, 1), ({"domain": 2, "data": 2}, [(0.6, 0.4), (0.3, 0.7)])),
    ((3,), (0,), "thin"),
    ((0, 3), (0,), "thin"),
]


def with_gradients(vertices, faces, points):
    leaves = vertices.clone().requires_grad_(), points.requires_grad_()
    distances = dp.signed_distance(leaves[0], faces, points)
    return distances, *torch.autograd.grad(distances.sin().sum(), leaves)


@on_ranks
def test_every_cut_gives_the_same():
    for shape, dims, cut in LAYOUTS:
        points = (torch.randn(shape) * 4).round().double() / 4  # on the surface, and equally near to several faces
        pieces, expected = cut_up(points, dims, cut), with_gradients(*box_tensors(), points)
        with dp.strict():
            found = with_gradients(*box_tensors(), pieces)
        assert_same(found[0], torch.tensor(to_box(points.detach().cpu().numpy())))
        assert_same(found[0], expected[0], rtol=0, atol=0)
        for got, reference in zip(found, expected):
            assert_same(got, reference, f"shape {shape}, dims {dims}")
        assert len(shape) - 1 in dims or found[0].to_local().shape == pieces.to_local().shape[:-1]


@on_ranks
def test_dtypes_traffic_and_other_meshes():
    points = torch.randn(4000, 3)
    for dtype, tracked in ((torch.float32, True), (torch.bfloat16, False)):
        pieces = cut_up(points.to(dtype), (0,), "thin").requires_grad_(tracked)
        with traffic() as meter:
            found = dp.signed_distance(*box_tensors(), pieces)
        assert meter.bytes < 128  # checks of the values and the indices, and no point
        assert_same(found, dp.signed_distance(*box_tensors(), points.to(dtype).double()).to(dtype), rtol=0, atol=0)
    expected = dp.signed_distance(*box_tensors(), points)
    assert_same_inside(dp.signed_distance(*box_tensors(), dp.shard(points, mesh_on(3, 0, 1), 0)), expected)
    assert_same(dp.signed_distance(*box_tensors(), cut_up(points, (0,), "thin")[3999]), expected[3999])


@on_ranks
def test_a_split_surface_is_gathered():
    points, surface = torch.randn(20, 3).double(), [cut_up(part, (0,), "uneven") for part in box_tensors()]
    expected = with_gradients(*box_tensors(), points)
    with pytest.raises(dp.LayoutError, match="signed_distance searches the whole surface"), dp.strict():
        dp.signed_distance(*surface, points)
    with pytest.warns(dp.GatherWarning):
        for given in (points, cut_up(points, (0,), "thin")):
            for got, reference in zip(with_gradients(*surface, given), expected):
                assert_same(got, reference)


class Masking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vertices = torch.nn.Parameter(box_tensors()[0])
        self.register_buffer("faces", box_tensors()[1])

    def distances(self, shape):
        axes = [torch.linspace(-2, 2, size, dtype=torch.float64) for size in shape]
        return dp.signed_distance(self.vertices, self.faces, torch.stack(torch.meshgrid(*axes, indexing="ij"), -1))

    def forward(self, field):
        return field * self.distances(field.shape[1:]).sigmoid()


@on_ranks
def test_a_lazy_grid_is_never_whole():
    field, alone = torch.randn(2, 24, 10, 12).double(), Masking()
    expected = alone(field)
    expected.sum().backward()
    for dims, cut in (((1,), "uneven"), ((3, 1), "grid")):
        pieces = cut_up(field, dims, cut)
        model = dp.parallelize(Masking(), pieces.device_mesh)
        with dp.strict():
            (found := model(pieces)).sum().backward()
        assert_same(found, expected)
        assert_same(model.vertices.grad, alone.vertices.grad)
        assert found.sharding_shapes() == pieces.sharding_shapes()
    with dp.strict(), dp.deferred(mesh_of(4)), torch.no_grad(), largest_tensor() as largest:
        found = alone.distances(field.shape[1:])
    assert largest[0] <= 3 * field[0].nbytes / 4
    assert_same(found, alone.distances(field.shape[1:]))


@on_ranks
def test_capture_runs_it_eagerly():
    vertices, faces = box_tensors()
    step = dp.capture(lambda points: dp.signed_distance(vertices, faces, points))
    with pytest.warns(UserWarning, match="reads a value"):
        for points in torch.randn(4, 20, 3).double():
            assert_same(step(cut_up(points, (0,), "thin")), torch.tensor(to_box(points.cpu().numpy())))


def test_explain_needs_no_values():
    report = dp.explain(Masking(), torch.empty(1, 256, 256, 256, device="meta"), domain=4, dim=1, quiet=True)
    assert not report.gathers and not report.wholes and report.bytes < 10_000


@on_ranks
def test_bad_input_raises_on_every_rank():
    (vertices, faces), points = box_tensors(), cut_up(torch.rand(20, 3), (0,), "thin")
    mistakes = {
        "of points are NaN": (vertices, faces, points.index_fill(0, torch.tensor([19]), torch.inf)),
        "of vertices are NaN": (vertices / 0, faces, points),
        "range from 1 to 8": (vertices, faces + 1, points),
        "range from -1 to 6": (vertices, faces - 1, points),
        "no faces": (vertices, faces[:0], points),
        "has an area": (vertices * torch.tensor([1, 0, 0]), faces, points),
        r"vertices must be real, of shape \(V, 3\)": (vertices[None], faces, points),
        "faces must be integers": (vertices, faces.float(), points),
        "a row for each triangle": (vertices, torch.tensor(SIDES), points),
        r"shape \(20, 2\)": (vertices, faces, points[:, :2]),
        "points must be floats": (vertices, faces, points.long()),
    }
    for words, arguments in mistakes.items():
        with pytest.raises(ValueError, match=f"signed_distance: .*{words}"):
            dp.signed_distance(*arguments)
    with pytest.raises(TypeError, match="must be a tensor, not ndarray"):
        dp.signed_distance(BOX, FACES, points)
