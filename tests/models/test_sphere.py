"""torch-harmonics, unmodified. It needs the `sphere` extra."""

import copy
import importlib.util
import warnings

import pytest
import torch
from harness import Input, assert_same, check, cut_up
from jobs import losses, train

import domain_parallel as dp
from domain_parallel.comm import traffic
from domain_parallel.tools.inputs import copy_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_harmonics"), reason="`make test-models` runs these")

FINE, COARSE = (25, 48), (13, 24)


def field(*shape, dtype=torch.float32):
    return Input(shape, (len(shape) - 2, len(shape) - 1), dtype=dtype)


def round_trip(analysis, synthesis):
    return torch.nn.Sequential(analysis(*FINE, lmax=12), synthesis(*FINE, lmax=12))


def disco(th, channels=(4, 6), shapes=(FINE, FINE), **options):
    return th.DiscreteContinuousConvS2(*channels, *shapes, (3, 3), **options)


def small(model, **options):
    return model(img_size=FINE, scale_factor=2, in_chans=4, out_chans=2, embed_dim=8, num_layers=2, **options)


def attention(th, keys=FINE, queries=FINE):
    return th.NeighborhoodAttentionS2(4, keys, queries, num_heads=2, out_channels=6, theta_cutoff=0.3)


IMAGE = [field(2, 4, *FINE)]
# name: a function of the package and its example models, and the inputs
LAYERS = {
    "transform": (lambda th, _: round_trip(th.RealSHT, th.InverseRealSHT), [field(2, 4, *FINE, dtype=torch.float64)]),
    "vector transform": (
        lambda th, _: round_trip(th.RealVectorSHT, th.InverseRealVectorSHT),
        [field(3, 2, *FINE, dtype=torch.float64)],
    ),
    "DISCO": (lambda th, _: disco(th, groups=2), IMAGE),
    "DISCO to fewer channels and points": (lambda th, _: disco(th, (4, 2), (FINE, COARSE)), IMAGE),
    "DISCO fused": (lambda th, _: disco(th, fused=True, theta_cutoff=0.5), IMAGE),
    "DISCO transposed": (
        lambda th, _: th.DiscreteContinuousConvTransposeS2(4, 3, COARSE, FINE, (3, 3)),
        [field(2, 4, *COARSE)],
    ),
    "attention": (lambda th, _: attention(th), IMAGE),
    "attention to a coarser grid": (lambda th, _: attention(th, FINE, COARSE), [field(2, 4, *COARSE), *IMAGE * 2]),
    "attention to a finer grid": (lambda th, _: attention(th, COARSE), [*IMAGE, *[field(2, 4, *COARSE)] * 2]),
    "global attention": (lambda th, _: th.AttentionS2(4, 2, COARSE, COARSE), [field(2, 4, *COARSE)]),
    "resampling": (lambda th, _: th.ResampleS2(*COARSE, *FINE, grid_in="legendre-gauss"), [field(2, 4, *COARSE)]),
    "SFNO": (lambda _, m: small(m.SphericalFourierNeuralOperator, normalization_layer="layer_norm"), IMAGE),
    "LSNO": (lambda _, m: small(m.LocalSphericalNeuralOperator), IMAGE),
    "transformer": (lambda _, m: small(m.SphericalTransformer), IMAGE),
}


def build(name):
    import torch_harmonics
    from torch_harmonics.examples import models

    with warnings.catch_warnings(action="ignore"):
        return LAYERS[name][0](torch_harmonics, models)


def run_layer(name, cut):
    inputs = LAYERS[name][1]
    output = check(build(name), inputs, cut, relative=1e-9 if inputs[0].dtype == torch.float64 else 1e-3)["output 0"]
    assert output.to_local().numel() <= 0.7 * output.numel()


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("name", LAYERS)
def test_runs_split(ranks, name, cut):
    ranks.run(run_layer, name, cut)


def run_steps(name):
    plain, value = build(name), IMAGE[0].make()
    x = cut_up(value, (2,), "uneven")
    assert dp.explain(plain, x, split="auto", quiet=True, ranks=[0]).gathers == []
    model = dp.parallelize(copy_of(plain, torch.clone), x.device_mesh, split="auto")
    plain(value).square().mean().backward()

    @dp.capture
    def passes(x):
        model(x).square().mean().backward()

    with dp.strict(), warnings.catch_warnings(action="error"):
        for _ in range(4):
            model.zero_grad()
            with traffic() as meter:
                passes(x)
    for (key, ours), theirs in zip(model.named_parameters(), plain.parameters()):
        assert_same(ours.grad, theirs.grad, key, rtol=1e-3, atol=1e-4)
    if name == "SFNO":
        large = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.numel() > 200]
        assert len(large) >= 6 and all(tensor.to_local().numel() <= 0.4 * tensor.numel() for tensor in large)
    else:
        assert meter.bytes < 1.5 * value.nbytes  # halos of two rows, of up to 10 channels in place of 4


@pytest.mark.parametrize("name", ["SFNO", "DISCO", "attention"])
def test_captured_with_tables_cut(ranks, name):
    ranks.run(run_steps, name)


def run_compiled():
    plain, value = build("DISCO"), IMAGE[0].make()
    x = cut_up(value, (2,), "uneven")
    model = torch.compile(dp.parallelize(copy.deepcopy(plain), x.device_mesh), backend="aot_eager")
    assert_same(model(x), plain(value))


def test_compiled(ranks):
    ranks.run(run_compiled)


def run_solver(cut):
    from torch_harmonics.examples import ShallowWaterSolver

    plain = ShallowWaterSolver(*FINE, dt=300, lmax=16, mmax=16, grid="legendre-gauss")
    start = plain.galewsky_initial_condition()
    state = cut_up(plain.spec2grid(start), (1, 2), cut)
    solver = dp.parallelize(copy.deepcopy(plain), state.device_mesh, split="auto")
    with dp.strict(), dp.deferred(state.device_mesh):
        found = solver.spec2grid(solver.timestep(solver.grid2spec(state), 4))
    assert_same(found, plain.spec2grid(plain.timestep(plain.grid2spec(plain.spec2grid(start)), 4)))
    for tensor in (found, solver.sht.weights, solver.isht.pct, solver.vsht.weights, solver.ivsht.dpct):
        assert tensor.to_local().numel() <= 0.6 * tensor.numel()


@pytest.mark.parametrize("cut", ["thin", "grid"])
def test_shallow_water(ranks, cut):
    ranks.run(run_solver, cut)


def test_sfno_trains_through_the_command(ranks, tmp_path):
    keys = ["model=sfno", "model.width=8", "model.depth=2", "model.scale=2", "data.pde.grid=[21,40]"]
    for folder, mesh in {"line": "mesh.domain=4", "grid": "mesh.domain=[2,2]", "data": "mesh.data=4"}.items():
        output = ranks.run(train, *keys, "data.pde.samples=10", "train.steps=3", mesh, f"run.dir={tmp_path / folder}")[
            0
        ]
        assert "test RMSE" in output and "Gather" not in output, output
    for folder in ("line", "grid"):
        assert losses(tmp_path / folder) == pytest.approx(losses(tmp_path / "data"), rel=1e-4)
