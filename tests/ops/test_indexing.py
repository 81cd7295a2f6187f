"""Indexing across ranks: the one-process answer, and what it costs."""

import functools
import gc
import itertools
import random

import machine
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import CUTS, assert_same, assert_same_inside, cut_up, largest_allocation, mesh_of, mesh_on
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel.comm import traffic
from domain_parallel.dispatch import index_cache

N, E, C = 11, 23, 3
REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def derivatives(program, operands, twice):
    leaves = [t.requires_grad_() for t in operands if t.is_floating_point()]
    found = outputs = tree_leaves(program(*operands))
    for again in (True, False) if twice else (False,):
        if tracked := [output for output in outputs if output is not None and output.requires_grad]:
            loss = sum((output + 0.3).sin().sum() for output in tracked)
            outputs = torch.autograd.grad(loss, leaves, create_graph=again, allow_unused=True)
            found = [*found, *outputs]
    return found


def compare(program, operands, dims, cut, twice=True):
    """Each operand is cut along its `dims`, every other one the other way round, or stays plain."""
    pieces = [cut_up(t, d, cut, at % 2) if d else t.clone() for at, (t, d) in enumerate(zip(operands, dims))]
    expected = derivatives(program, [t.clone() for t in operands], twice)
    with dp.strict():
        found = derivatives(program, pieces, twice)
    for at, (got, reference) in enumerate(zip(found, expected, strict=True)):
        assert_same(got, reference, f"result {at} with dims {dims} on cut {cut}")


def wide(index, like):
    return index.view(-1, 1).expand_as(like)


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


# Each takes nodes (N, C), an index (E,) and messages (E, C).
PROGRAMS = {
    "index_select": lambda x, i, m: (x.index_select(0, i), x.T.index_select(-1, i.int())),
    "advanced": lambda x, i, m: (x[i - N], x.T[:, i], x[i[:22].view(11, 2)], x[i, i % C], x.take(2 * i), x[i[5]]),
    "gather": lambda x, i, m: (
        x.gather(0, wide(i, m)),
        x.gather(0, (wide(i, m) + (m.detach() > 0)) % N),
        x.gather(0, i[:, None]),
        x.take_along_dim(i[:, None], 0),
    ),
    "index_add": lambda x, i, m: (x.index_add(0, i, m, alpha=2), x.T.index_add(1, i, m.T)),
    "index_put": lambda x, i, m: (x.index_put((i - N,), m), x.index_put((i,), m, True), x.index_put((i,), m[2], True)),
    "index_copy and fill": lambda x, i, m: (x.index_copy(0, i, m), x.index_fill(0, i[:6] - N, 2.5)),
    "scatter": lambda x, i, m: (
        x.scatter_add(0, wide(i, m), m),
        x.scatter(0, (wide(i, m) + (m.detach() > 0)) % N, m),
        x.scatter_add(0, wide(i, m)[:9, :2], m.detach()),
        x.scatter(0, wide(i, m)[:5], 1.5),
    ),
    "index_reduce": lambda x, i, m: (
        x.index_reduce(0, i, m, "amax"),
        x.index_reduce(0, i, m, "mean", include_self=False),
    ),
    "bincount": lambda x, i, m: (i.bincount(), i.bincount(m[:, 0].detach(), minlength=N + 2)),
    "embedding": lambda x, i, m: (
        F.embedding(i[:22].view(11, 2), x, padding_idx=3),
        F.embedding(i, x, scale_grad_by_freq=True),
    ),
    "empty index": lambda x, i, m: (x[i[:0]], x.index_add(0, i[:0], m[:0]), x.scatter_add(0, wide(i, m)[:0], m[:0])),
}
for name in REDUCTIONS:
    PROGRAMS[f"scatter_reduce {name}"] = lambda x, i, m, name=name: [
        x.scatter_reduce(0, wide(i, m), m, name, include_self=own) for own in (True, False)
    ]
IN_PLACE = {
    "in place": lambda x, i, m: (
        x.new_zeros(N, C).index_add_(0, i, m),
        torch.zeros_like(x).scatter_add_(0, wide(i, m), m),
        x.clone().scatter_reduce_(0, wide(i, m), m, "amin", include_self=False),
        x.clone().index_put_((i,), m, accumulate=True),
        assigned(x, i[:4], 0.0),
        assigned(x.T, (slice(None), i), m.T),
    ),
    "through a view": lambda x, i, m: [y := x.clone(), y[1:, :2].index_add_(0, i % (N - 1), m[:, 1:])],
}
ROWS, PLAIN = (0,), ()
LAYOUTS = [
    ("thin", [ROWS, ROWS, ROWS]),
    ("uneven", [ROWS, PLAIN, PLAIN]),
    ("thin", [PLAIN, ROWS, ROWS]),
    ("grid", [(0, 1), ROWS, (1, 0)]),
]


def operands():
    return [torch.randn(N, C).double(), torch.randint(N - 1, (E,)), torch.randn(E, C).double()]


@pytest.mark.parametrize("name", [*PROGRAMS, *IN_PLACE])
@on_ranks
def test_values_and_derivatives(name):
    for number, (cut, dims) in enumerate(LAYOUTS):
        if name in PROGRAMS or dims[0]:  # split data cannot be written into a plain tensor
            compare((PROGRAMS | IN_PLACE)[name], operands(), dims, cut, twice=not number)


def batched(x, table):
    samples, flat = torch.arange(2)[:, None, None], table.flatten(1)
    shifted = (flat + N * torch.arange(2)[:, None]).flatten()
    picked = x.gather(1, flat[..., None].expand(-1, -1, C))
    return (
        x[samples, table],
        x[:, table[0]],
        x.mT[samples, :, table],
        x.flatten(0, 1)[shifted],  # a periodic cut
        x.mT.gather(2, flat[:, None].expand(-1, C, -1)),
        x.new_zeros(2, N, C).scatter_add_(1, flat[..., None].expand_as(picked), picked),
        x.index_put((samples, table), x[samples, table.flip(2)] + 1),
    )


@pytest.mark.parametrize(("cut", "dims"), [("thin", (1,)), ("grid", (0, 1)), ("grid", (1, 2))])
@on_ranks
def test_batches_of_neighbour_tables(cut, dims):
    compare(batched, [torch.randn(2, N, C).double(), torch.randint(N, (2, 7, 4))], [dims, dims], cut, twice=False)


def random_case(draw):
    """An op on three tensors of three dims, each cut anywhere or plain."""
    dim, shape = draw.randrange(3), [draw.choice([1, 2, 5]) for _ in range(3)]
    other = [draw.choice([1, 3, 7]) if d == dim else draw.choice([n, n, 1]) for d, n in enumerate(shape)]
    stored = [draw.choice([n, 1]) for n in other]
    reduce, own = draw.choice(REDUCTIONS), draw.random() < 0.5
    program = draw.choice(
        [
            lambda x, i, m: x.gather(dim, i.expand(other)),
            lambda x, i, m: x.scatter(dim, i.expand(other), m),
            lambda x, i, m: x.scatter_reduce(dim, i.expand(other), m, reduce, include_self=own),
            lambda x, i, m: x[(slice(None),) * dim + (i,)],
        ]
    )
    tensors = [torch.randn(shape).double(), torch.randint(shape[dim], stored), torch.randn(other).double()]
    cut = draw.choice(list(CUTS))
    return (
        program,
        tensors,
        [tuple(draw.sample(range(3), draw.choice([0, 1, 1, 2])))[: 1 + (cut == "grid")] for _ in tensors],
        cut,
    )


@on_ranks
def test_random_layouts():
    for seed in range(12):
        compare(*random_case(random.Random(seed)), twice=False)


@on_ranks
def test_other_dtypes():
    x, i, m = operands()
    for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.complex128):
        table, source = (t.mul(3).round().clamp(min=0).to(dtype) for t in (x, m))
        pieces = [cut_up(t, ROWS, "thin") for t in (table, i, source)]

        def program(x, i, m):
            reduced = [x.scatter_reduce(0, wide(i, m), m, name) for name in ("mean", "amax") if x.dtype == torch.int32]
            return x[i], x.conj().index_add(0, i, m.conj()), x.index_put((i,), m), *reduced

        for got, expected in zip(program(*pieces), program(table, i, source)):
            assert_same(got, expected, dtype)


@pytest.mark.skipif(machine.kind().startswith("cuda"), reason="a GPU asserts them, which ends the process")
@on_ranks
def test_bad_indices_raise_on_every_rank():
    x, i, m = (cut_up(t, ROWS, "thin") for t in operands())
    uses = [
        lambda i: x[i],
        lambda i: x.full_tensor()[i],
        lambda i: x.index_put_((i,), m),
        lambda i: x.index_select(0, i),
        lambda i: x.index_add_(0, i, m),
        lambda i: x.gather(0, wide(i, m)),
        lambda i: F.embedding(i, x),
    ]
    before = x.full_tensor()
    for bad, chosen in ((N, uses), (-N - 1, uses), (-1, uses[3:])):
        index = i.full_tensor().index_fill(0, torch.tensor(E - 1), bad)
        for use, given in itertools.product(chosen, (cut_up(index, ROWS, "thin"), index)):
            with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
                use(given)
    for mistake in (lambda: x.index_add(0, i, m[1:]), lambda: x.index_add(0, i, m.float()), lambda: (i - 1).bincount()):
        with pytest.raises(RuntimeError):
            mistake()
    assert_same(x, before)
    assert_same(x[i], before[i.full_tensor()])


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.message, self.update = nn.Linear(2 * width, width), nn.Linear(width, width)

    def forward(self, x, edges):
        n, c = x.shape
        m = self.message(torch.cat([x[edges[0]], x.index_select(0, edges[1])], dim=1)).tanh()
        total = torch.zeros(n, c, dtype=x.dtype).index_add_(0, edges[1], m)
        total = total + torch.zeros_like(x).scatter_add_(0, wide(edges[1], m), m)
        degree = x.new_zeros(n).index_add_(0, edges[1], torch.ones(edges.shape[1], dtype=x.dtype))
        return x + self.update(total / degree[:, None])


def ring(nodes):
    """Each node hears from the two before it and the two after it."""
    targets = torch.arange(nodes).repeat_interleave(4)
    return torch.stack([(targets + torch.tensor([-2, -1, 1, 2]).repeat(nodes)) % nodes, targets])


def split_ring(nodes, width):
    x, edges, mesh = torch.randn(nodes, width).double(), ring(nodes), mesh_of(4)
    return x, edges, dp.shard(x, mesh, 0), dp.shard(edges, mesh, 1)


class Idioms(nn.Module):
    """Self loops, a softmax over each node's edges, and pooling into a single row."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(C, 1).double()

    def attend(self, x, source, target):
        scores = self.score(x[..., source, :])
        at, shape = target[:, None].expand_as(scores), (*x.shape[:-1], 1)
        top = torch.full(shape, -torch.inf, dtype=x.dtype, device=x.device)
        top.scatter_reduce_(-2, at, scores.detach(), "amax")
        shares = (scores - top.gather(-2, at)).exp()
        shares = shares / shares.new_zeros(shape).scatter_add_(-2, at, shares)[..., target, :]
        return torch.zeros(x.shape, dtype=x.dtype).index_add_(-2, target, shares * x[..., source, :])

    def forward(self, x, edges):
        source, target = torch.cat([edges, torch.arange(N).repeat(2, 1)], dim=1)
        x = checkpoint(self.attend, x, source, target, use_reentrant=False) / target.bincount()[:, None]
        graph = torch.zeros(N, dtype=torch.int64)
        return x + torch.zeros(2, 1, C, dtype=x.dtype).index_add_(1, graph, x)[:, graph]


@pytest.mark.parametrize("options", [{"domain": 4}, {"domain": 2, "data": 2}, {"domain": (2, 2)}], ids=str)
@on_ranks
def test_idioms_of_graph_networks(options):
    mesh, model = mesh_of(**options), Idioms()
    x, edges = torch.randn(2, N, C).double(), torch.randint(N, (2, E))
    expected = derivatives(model, [x.clone(), edges], twice=False)
    placements = [Replicate() if name == "data" else Shard(1) for name in mesh.mesh_dim_names]
    pieces = [dp.shard(x, mesh, 1), dp.scatter_tensor(edges, 0, mesh, placements)]
    with dp.strict():
        found = derivatives(dp.parallelize(model, mesh), pieces, twice=False)
        with torch.inference_mode():
            found.append(model(*pieces))
    assert found[0].sharding_shapes() == pieces[0].sharding_shapes()
    for got, reference in zip(found, [*expected, expected[0]], strict=True):
        assert_same(got, reference)


def sent(function):
    with traffic() as meter:
        function()
    return meter.messages, meter.bytes


@pytest.mark.parametrize("plain_edges", [False, True])
@on_ranks
def test_message_passing_never_holds_all_points(plain_edges):
    x, edges, pieces, cut_edges = split_ring(4000, 32)
    layer, results = Layer(32).double(), []
    for given, graph in ((x, edges), (pieces, edges if plain_edges else cut_edges)):
        layer = layer if given is x else dp.parallelize(layer, mesh_of(4))
        with dp.strict(), largest_allocation() as largest:
            y = layer(layer(given.requires_grad_(), graph), graph)
            results.append([y, *torch.autograd.grad(y.mean(), [given, *layer.parameters()])])
    assert largest[0] == 2 * x.nbytes  # a rank's quarter of the edges, each with the features of two nodes
    assert y.sharding_shapes() == pieces.sharding_shapes()
    for got, expected in zip(*reversed(results)):
        assert_same(got, expected)


@pytest.mark.parametrize("plain_edges", [False, True])
@on_ranks
def test_a_fixed_graph_sends_only_distinct_rows(plain_edges):
    _, edges, x, cut_edges = split_ring(404, 8)
    graph = edges if plain_edges else cut_edges
    halo = (2, 4 * 8 * 8)  # two rows to each of two ranks, though three edges name them
    assert sent(lambda: x[graph[0]])[0] == 3 + 2 + 2  # the counts, the rows' numbers, the rows
    m = x[graph[0]]
    if dist.get_rank() == 1:
        gc.collect(1)
    assert sent(lambda: x[graph[0]]) == sent(lambda: x.index_select(0, graph[0])) == halo
    assert sent(lambda: x.gather(0, wide(graph[0], m))) == halo
    assert sent(lambda: torch.zeros_like(x).scatter_add_(0, wide(graph[0], m), m)) == halo
    assert sent(lambda: x.index_add(0, graph[1], m))[0] == 3
    assert sent(lambda: x.index_add(0, graph[1], m)) == sent(lambda: x[graph[1]]) == (0, 0)
    leaf = x.detach().requires_grad_()
    assert sent(lambda: leaf[graph[0]].backward(m)) == (2 * halo[0], 2 * halo[1])
    assert sent(lambda: x.index_fill_(0, torch.tensor([0, 399]), 0)) == (0, 0)


@on_ranks
def test_a_written_index_drops_its_pattern():
    x, edges, pieces, cut_edges = split_ring(40, 2)
    for graph in (cut_edges, edges.clone()):
        row, expected = graph[0], edges.clone()
        for write in (lambda e: e[0].add_(7).remainder_(40), lambda e: e.__setitem__((0, 3), 39)):
            pieces[row]
            write(graph), write(expected)
            assert_same(pieces[row], x[expected[0]])

    # One rank alone writes a piece that it holds, in a way that torch does not count.
    local = edges[0].chunk(4)[dist.get_rank()].clone()
    index = dp.ShardTensor.from_local(local, mesh_of(4), [Shard(0)])
    pieces[index]
    assert sent(lambda: pieces[index]) == (3 + 2, 3 + 4 * 2 * 8)
    if dist.get_rank() == 2:
        local.numpy()[:] = 1
    assert_same(pieces[index], x[index.full_tensor()])

    cut_edges.to_local().zero_()
    with pytest.raises(dp.LayoutError, match="written through to_local"):
        pieces[cut_edges[0]]


@on_ranks
def test_patterns_are_bounded():
    _, edges, x, cut_edges = split_ring(40, 2)
    for shift in range(1, 13):
        x[cut_edges[0, shift:]], x[cut_edges[1, shift:]], x[edges[0].roll(shift)]
    assert len(cut_edges._value.patterns.kept) <= 2 * index_cache.MAX_COPIES + 1
    assert len(index_cache._caches[x._value.spec.mesh].kept) <= index_cache.MAX_PATTERNS
    sizes = [kept.pattern.entries.numel for kept in index_cache._caches[x._value.spec.mesh].kept]
    assert sum(sizes) <= index_cache.MAX_COPIES * max(sizes)


@on_ranks
def test_replicas_and_ranks_outside_the_mesh():
    x, i, m = operands()
    replica = dp.ShardTensor.from_local(x.clone(), mesh_of(4), [Replicate()])
    with dp.strict():
        replica.index_add_(0, cut_up(i, ROWS, "thin"), cut_up(m, ROWS, "uneven"))
    assert_same(replica.to_local(), x.index_add(0, i, m))
    table, index = (dp.shard(t, mesh_on(3, 0, 1), 0) for t in (x, i))
    assert_same_inside(table.index_add(0, index, table[index]), x.index_add(0, i, x[i]))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic", "trilinear"])
@on_ranks
def test_grid_sample(mode):
    sizes, places = ((5, 4, 6), (7, 2, 2, 3)) if mode == "trilinear" else ((7, 6), (9, 2, 2))
    layouts = itertools.cycle(
        [
            ("thin", [(2,), (1,)]),
            ("grid", [(2, 3), (1, 2)]),
            ("grid", [(3, 1), PLAIN]),
            ("grid", [(1, 2), (1, 0)]),
            ("grid", [(2,), (0, 1)]),
            ("thin", [PLAIN, (1,)]),
            ("grid", [(0, 3), (0, 1)]),
        ]
    )
    for _ in range(len(mode)):
        next(layouts)
    for padding, aligned in itertools.product(["zeros", "border", "reflection"], [False, True]):
        field, points = torch.randn(2, 3, *sizes).double(), 1.2 * torch.randn(2, *places).double()
        points[0, :3] = torch.tensor([-1, 0, 1]).view(-1, *[1] * len(sizes))  # on the edges, and between two cells
        options = {"mode": mode.replace("tri", "bi"), "padding_mode": padding, "align_corners": aligned}
        sample = functools.partial(F.grid_sample, **options)
        cut, dims = next(layouts)
        compare(sample, [field, points], dims, cut, twice=False)


@on_ranks
def test_grid_sample_fetches_only_the_cells_that_it_needs():
    rows = torch.linspace(-1, 1, 127).double()  # on each row of the field, and half way between
    points = torch.stack([torch.full_like(rows, 0.01), rows], -1)[None, :, None]
    field, points = dp.shard(torch.randn(1, 2, 64, 512).double(), mesh_of(4), 2), dp.shard(points, mesh_of(4), 1)
    with dp.strict(), largest_allocation() as largest:
        F.grid_sample(field.requires_grad_(), points.requires_grad_(), align_corners=True).sum().backward()
    assert largest[0] < 0.26 * field.numel() * 8
    messages, size = sent(lambda: F.grid_sample(field, points, align_corners=True))
    assert messages <= 2 and size <= 2 * 2 * 2 * 8
    with dp.strict():
        F.grid_sample(field, points[:, :0], align_corners=True).sum().backward()
