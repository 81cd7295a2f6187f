"""Split parameters, data parallelism, FSDP2 and checkpoints."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import assert_same, cut_up, largest_allocation, mesh_of
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel.api import fsdp
from domain_parallel.comm import traffic

POINTS = 11


class Net(nn.Module):
    """With a table as large as the domain, and unused, frozen, tied, scalar and complex parameters."""

    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Parameter(torch.randn(1, POINTS, 4)), nn.Parameter(torch.tensor(0.7))
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 4), nn.LayerNorm(4))
        self.tied = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)])
        self.tied[1].weight = self.tied[0].weight
        self.unused, self.late = nn.Linear(3, 3), nn.Linear(4, 4)
        self.register_buffer("mask", torch.rand(POINTS, 1))

    def forward(self, x):
        x = self.layers(x + self.table) * self.mask
        for layer in self.tied:
            x = x + layer(x - x.mean(1, keepdim=True)).tanh()
        return checkpoint(self.late, x, use_reentrant=False) * self.gain


def users_ddp(model, mesh, **options):
    model = dp.parallelize(model, mesh["domain"], **options)
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("data"), find_unused_parameters=True)


def users_fsdp(model, mesh, over=None, **options):
    model = dp.parallelize(model, mesh if over == "all" else mesh["domain"], **options)
    ignored = {p for p in model.parameters() if isinstance(p, dp.ShardTensor) or not p.ndim}
    fully_shard(model.late, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"], ignored_params=ignored)


SPLIT = {"table": {"dim": 1, "sizes": (8, 3)}, "mask": 0}
# name: how the model is prepared, and whether the samples form one batch or lie on mesh["domain"]
SETUPS = {
    "data axis": (dp.parallelize, True),
    "data axis, split": (lambda model, mesh: dp.parallelize(model, mesh, split=SPLIT), True),
    "data axis, own samples": (dp.parallelize, False),
    "DDP": (users_ddp, False),
    "DDP, split": (lambda model, mesh: users_ddp(model, mesh, split=SPLIT), False),
    "DDP, one batch": (users_ddp, True),
    "FSDP2": (users_fsdp, False),
    "FSDP2, split": (lambda model, mesh: users_fsdp(model, mesh, split=SPLIT), False),
    "FSDP2, one batch": (lambda model, mesh: users_fsdp(model, mesh, "all", split=SPLIT), True),
    "sharded": (lambda model, mesh: dp.parallelize(model, mesh, shard_parameters=True, split=SPLIT), True),
    "sharded over data": (lambda model, mesh: dp.parallelize(model, mesh, shard_parameters="data"), True),
    "sharded over the domain": (lambda model, mesh: dp.parallelize(model, mesh, shard_parameters="domain"), False),
    "sharded, own samples": (lambda model, mesh: dp.parallelize(model, mesh, shard_parameters=True), False),
}


def loss_of(model, x, mesh, one_batch):
    if one_batch:
        return model(dp.shard(x, mesh, 1, (8, 3))).square().mean()
    own = x.chunk(2)[mesh.get_coordinate()[0]]
    return model(dp.shard(own, mesh["domain"], 1, (8, 3))).square().mean() * (2 * len(own) / len(x))


def assert_same_model(found, expected, grads=False):
    for got, (name, wanted) in zip(found.parameters(), expected.named_parameters(), strict=True):
        assert_same(*((got.grad, wanted.grad) if grads else (got, wanted)), name)


@pytest.mark.parametrize("setup", SETUPS)
@on_ranks
def test_raw_gradients_steps_and_ema_equal_those_of_one_process(setup):
    (prepare, one_batch), mesh, model = SETUPS[setup], mesh_of(2, 2), Net().double()
    fsdp.UNIT_ELEMENTS, parallel = 1, copy.deepcopy(model)
    early = torch.optim.AdamW(parallel.parameters(), 0.05)
    twin = copy.deepcopy(model)
    parallel = prepare(parallel, mesh)
    optimizers = [torch.optim.AdamW(model.parameters(), 0.05), early]
    if "FSDP2" in setup:  # torch's own rules: the optimizer comes after it, and the copy before
        optimizers[1], twin = torch.optim.AdamW(parallel.parameters(), 0.05), prepare(twin, mesh)
    else:
        twin = copy.deepcopy(getattr(parallel, "module", parallel))
    emas = copy.deepcopy(model), twin
    for _ in range(2):
        for batch in (3, 1 if one_batch else 4):  # accumulated, and not divided by the axis
            x = torch.randn(batch, POINTS, 4, dtype=torch.float64)
            model(x).square().mean().backward()
            with dp.strict():
                loss_of(parallel, x, mesh, one_batch).backward()
        assert_same_model(parallel, model, grads=True)
        for module, optimizer, ema in zip((model, parallel), optimizers, emas):
            with dp.strict():
                nn.utils.clip_grad_norm_(module.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
                get_ema_multi_avg_fn(0.5)(list(ema.parameters()), list(module.parameters()), None)
    assert_same_model(parallel, model)
    assert_same_model(*emas[::-1])
    with torch.no_grad():
        assert_same(emas[1](dp.shard(x, mesh if one_batch else mesh["domain"], 1, (8, 3))), emas[0](x))


@on_ranks
def test_replicas_may_have_samples_of_other_sizes_and_use_other_parameters():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return self[x.shape[1] % 2](x)

    mesh, model = mesh_of(2, 2), Branches(nn.Linear(3, 2) for _ in range(3)).double()
    parallel, samples = dp.parallelize(copy.deepcopy(model), mesh), [torch.randn(1, n, 3).double() for n in (5, 8)]
    parallel(dp.shard(samples[mesh.get_coordinate()[0]], mesh["domain"], 1)).square().mean().backward()
    (sum(model(x).square().mean() for x in samples) / 2).backward()
    assert_same_model(parallel, model, grads=True)


@pytest.mark.parametrize("domain,data", [(4, 1), ((2, 2), 1), (1, 4), (2, 2)])
@on_ranks
def test_sharded_parameters_on_any_mesh(domain, data):
    mesh, model, x = mesh_of(domain, data), Net().double(), torch.randn(3, POINTS, 4, dtype=torch.float64)
    fsdp.UNIT_ELEMENTS, parallel = 1 << 18, dp.parallelize(copy.deepcopy(model), mesh, shard_parameters=True)
    ema, optimizer = AveragedModel(parallel), torch.optim.Adam(parallel.parameters(), fused=True)
    model(x).square().mean().backward()
    loss = parallel(dp.shard(x, mesh, 1)).square().mean()
    loss.backward()
    assert_same_model(parallel, model, grads=True)
    optimizer.step()
    ema.update_parameters(parallel)
    assert_same(ema.module.late.weight, parallel.late.weight.full_tensor())
    for tensor in (parallel.late.weight, ema.module.late.weight, optimizer.state[parallel.late.weight]["exp_avg"]):
        assert isinstance(tensor, DTensor) and len(tensor.to_local()) == 1
    assert_same(
        nn.functional.linear(dp.shard(x, mesh, 1), parallel.late.weight), x @ ema.module.late.weight.full_tensor().T
    )


@on_ranks
def test_sharded_parameters_leave_the_dtensors_of_their_mesh_right():
    mesh, x = mesh_of((2, 2)), torch.arange(126.0)
    dp.parallelize(nn.Linear(8, 8), mesh, shard_parameters=True)
    assert_same(distribute_tensor(x, mesh, [Shard(0), Shard(0)]).full_tensor(), x)


@on_ranks
def test_weights_of_few_rows_are_not_padded_to_many_times_their_size():
    fsdp.UNIT_ELEMENTS, mesh = 1, mesh_of((2, 2))
    for size, placements in ((8, (Shard(2),)), (7, None)):
        model, x = Positions(size).double(), torch.randn(1, 2, size, size, dtype=torch.float64)
        parallel = copy.deepcopy(dp.parallelize(copy.deepcopy(model), mesh, shard_parameters=True))
        assert getattr(parallel.table, "placements", None) == placements and isinstance(parallel.mix.bias, DTensor)
        model(x).square().mean().backward()
        parallel(dp.shard(x, mesh, (2, 3))).square().mean().backward()
        assert_same_model(parallel, model, grads=True)
    with pytest.raises(dp.LayoutError, match="'rows' names no axis of mesh"):
        dp.parallelize(model, mesh, shard_parameters="rows")
    assert type(dp.parallelize(model, mesh, shard_parameters="data").mix.bias) is nn.Parameter


@on_ranks
def test_sharded_gradients_are_summed_once():
    fsdp.UNIT_ELEMENTS = 1 << 18
    mesh, model = mesh_of(2, 2), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    x = dp.shard(torch.randn(2, 9, 8), mesh, 1)
    (loss := dp.parallelize(model, mesh, shard_parameters="data")(x).sum()).item()
    with traffic() as sent:
        loss.backward()
    assert (sent.messages, sent.bytes) == (1, 2 * 72 * 4 // 2)  # FSDP2's shard, across the domain
    (loss := dp.parallelize(nn.Linear(8, 8), mesh, shard_parameters=True)(x).sum()).item()
    with traffic() as sent:
        loss.backward()
    assert sent.messages == 0  # FSDP2's reduce-scatter does it all
    with pytest.raises(dp.LayoutError, match="create_graph.*Leave out shard_parameters"):
        torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)


class Positions(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table, self.mix = nn.Parameter(torch.randn(1, 2, size, size)), nn.Conv2d(2, 2, 1)
        self.alias = self.table

    def forward(self, x):
        return self.mix(x + self.table) * self.alias


@on_ranks
def test_a_split_parameter_keeps_its_optimizer_and_is_never_gathered():
    mesh, models, x = mesh_of((2, 2)), [Positions(64).double()], torch.randn(1, 2, 64, 64, dtype=torch.float64)
    models.append(copy.deepcopy(models[0]))
    optimizers, table = [torch.optim.Adam(model.parameters(), 0.1) for model in models], models[1].table

    def step(which, x):
        optimizers[which].zero_grad()
        (loss := models[which](x).square().mean()).backward()
        optimizers[which].step()
        return loss

    kept = [step(which, x) for which in (0, 1, 0)]
    dp.shard(x, mesh, (2, 3))  # an earlier cut, which the table must not take
    split = dp.shard(x, mesh, (2, 3), ((40, 24), (30, 34)))
    dp.parallelize(models[1], mesh, split={"tab*": (2, 3)})
    assert models[1].table is models[1].alias is table and isinstance(table, nn.Parameter)
    assert_same(step(1, split), kept[2])
    with dp.strict(), traffic() as sent, largest_allocation() as peak:
        step(1, split)
    step(0, x)
    assert sent.bytes < 500 and peak[0] < x.nbytes / 2
    assert_same_model(models[1], models[0])
    for tensor in (table, table.grad, optimizers[1].state[table]["exp_avg"]):
        assert tensor.sharding_shapes() == split.sharding_shapes()
    models[1].load_state_dict(Positions(64).state_dict())
    assert models[1].float().table.sharding_shapes() == split.sharding_shapes()

    for words, bad in {
        "Did you mean 'table'": {"tabel": 2},
        "cannot split mix.bias": {"table": 2, "mix.bias": 2},
    }.items():
        with pytest.raises(dp.LayoutError, match=words):
            dp.parallelize(model := Positions(4), mesh, split=bad)
        assert type(model.table) is nn.Parameter


@on_ranks
def test_weights_on_the_data_axis_meet_a_batch_outside_fsdp():
    mesh, x, w = mesh_of(2, 2), torch.randn(3, 9, 4).double(), torch.randn(6, 4).double().requires_grad_()
    sharded = torch.distributed.tensor.distribute_tensor(w.detach(), mesh["data"], [Shard(0)]).requires_grad_()
    for data, weight in ((x, w), (dp.shard(x, mesh, 1), sharded)):
        nn.functional.linear(data, weight).sin().sum().backward()
    assert sharded.grad.placements == (Shard(0),)
    assert_same(sharded.grad, w.grad)


def save_and_load(folder):
    x = torch.randn(6, 8, dtype=torch.float64)
    layouts = [
        lambda t: cut_up(t, (0,), "thin").flatten(),
        lambda t: cut_up(t, (0, 1), "grid").flatten(),  # periodic
        lambda t: cut_up(t.flatten(), (0,), "grid"),  # replicated along one axis
        lambda t: cut_up(torch.stack([t.flatten() / 2] * 2), (0,), "uneven").sum(0),  # pending
        lambda t: torch.distributed.tensor.distribute_tensor(t.flatten(), mesh_of(2, 2), [Replicate(), Shard(0)]),
        torch.flatten,
    ]
    state = {str(at): layout(x) for at, layout in enumerate(layouts)}
    dcp.save({**state, "empty": cut_up(x[:0], (1,), "thin")}, checkpoint_id=f"{folder}/now")
    dcp.async_save(state, checkpoint_id=f"{folder}/later").result()
    for name, layout in itertools.product(("now", "later"), layouts):
        loaded = {key: layout(torch.zeros_like(x)) for key in state}
        dcp.load(loaded, checkpoint_id=f"{folder}/{name}")
        for key, tensor in loaded.items():
            assert_same(tensor, x.flatten(), key)
    dist.barrier()


def test_a_checkpoint_loads_into_any_cut(ranks, tmp_path):
    ranks.run(save_and_load, str(tmp_path))
