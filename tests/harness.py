"""The one checker: a program on pieces against the same program on the whole tensors. It runs on the ranks."""

import contextlib
import copy
import functools
import itertools
from dataclasses import dataclass

import machine
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import domain_parallel as dp

# name: the mesh, and for each axis every coordinate's share of a dim
CUTS = {
    "uneven": ({"domain": 4}, [(0.2, 0.35, 0.15, 0.3)]),
    "thin": ({"domain": 4}, [(0.4, 0, 0.01, 0.59)]),  # an empty piece, and one of a single row
    "grid": ({"domain": (2, 2)}, [(0.6, 0.4), (0.3, 0.7)]),
}


@functools.cache
def mesh_of(domain, data=1):
    return dp.init_mesh(domain=domain, data=data)


def sizes_of(extent, shares):
    sizes = []
    for share in shares[:-1]:
        sizes.append(min(max(round(extent * share), int(share > 0)), extent - sum(sizes)))
    return [*sizes, extent - sum(sizes)]


@dataclass(frozen=True)
class Input:
    """Mesh axis `i` cuts `dims[i]`; the axes that are left replicate. With no dims it is a plain tensor."""

    shape: tuple
    dims: tuple = ()
    reverse: bool = False
    dtype: torch.dtype = torch.float64

    def make(self):
        # The ramp gives each piece statistics of its own.
        value = torch.randn(self.shape, dtype=self.dtype)
        for dim in self.dims:
            value += torch.linspace(-1, 1, self.shape[dim]).view(-1, *[1] * (len(self.shape) - dim - 1))
        return value


def cut_up(value, dims, cut, reverse=False):
    """`value` as a ShardTensor, cut by one of CUTS or by an entry like theirs."""
    options, shares = CUTS.get(cut) if isinstance(cut, str) else cut
    mesh = mesh_of(**options)
    placements = [Replicate()] * mesh.ndim
    for axis, (dim, share) in enumerate(zip(dims, shares)):
        sizes = sizes_of(value.shape[dim], share[::-1] if reverse else share)
        value = value.split(sizes, dim)[mesh.get_coordinate()[axis]]
        placements[axis] = Shard(dim)
    return dp.ShardTensor.from_local(value.detach().clone(), mesh, placements)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, dp.ShardTensor | DTensor) else tensor


def assert_same(got, expected, name="", **tolerance):
    assert (got is None) == (expected is None), f"{name} is missing on one side"
    if got is not None:
        tolerance = tolerance or ({"rtol": 1e-8, "atol": 1e-8} if expected.element_size() > 4 else {})
        assert_close(whole(got).detach(), expected.detach(), equal_nan=True, msg=lambda m: f"{name}: {m}", **tolerance)


def _peak(tensor):
    return tensor.detach().abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0


def _run(program, inputs, scales=None):
    """The reference, which runs first, fills `scales`. They keep the loss from amplifying rounding errors."""
    outputs = tree_leaves(program(*inputs))
    real = [torch.view_as_real(o.resolve_conj()) if o.is_complex() else o for o in outputs if o.requires_grad]
    if scales == []:
        scales += [max(_peak(o) / 3, 1) for o in real]
    if real:
        weights = (o.detach() / scales[at] if scales else o.detach() for at, o in enumerate(real))
        sum((o * (weight + 0.3).cos()).sum() for o, weight in zip(real, weights)).backward()
    found = {f"output {i}": output for i, output in enumerate(outputs)}
    found |= {f"gradient of input {i}": tensor.grad for i, tensor in enumerate(inputs)}
    if isinstance(program, torch.nn.Module):
        found |= {f"gradient of {name}": p.grad for name, p in program.named_parameters()}
        found |= {f"buffer {name}": buffer for name, buffer in program.named_buffers()}
    return found


def check(program, inputs, cut, gathers=False, relative=None, options=None, **tolerance):
    """Compare values and gradients on this rank. Unless `gathers`, the program must not gather.

    With `relative`, errors count against a tensor's largest value, or a hundredth of the largest of all. `options` go
    to `parallelize`.
    """
    values = [spec.make() for spec in inputs]
    sharded = [cut_up(v, s.dims, cut, s.reverse) if s.dims else v.clone() for s, v in zip(inputs, values)]
    for tensor in itertools.chain(values, sharded):
        tensor.requires_grad_()
    parallel = program
    if isinstance(program, torch.nn.Module):
        if inputs[0].dtype == torch.float64:
            program.double()
        mesh = next(tensor.device_mesh for tensor in sharded if isinstance(tensor, dp.ShardTensor))
        held = (value for module in program.modules() for value in vars(module).values())
        ops = {id(op): op for op in held if isinstance(op, torch.library.CustomOpDef)}  # they cannot be copied
        parallel = dp.parallelize(copy.deepcopy(program, ops), mesh, **options or {})
    scales = [] if relative else None
    expected = _run(program, values, scales)
    with contextlib.nullcontext() if gathers else dp.strict():
        found = _run(parallel, sharded, scales)
    for index, tensor in enumerate(sharded):
        if tensor.grad is not None:
            assert type(tensor.grad) is type(tensor), f"gradient of input {index} is a {type(tensor.grad)}"
            assert not inputs[index].dims or tensor.grad.sharding_shapes() == tensor.sharding_shapes()
    inexact = {name: t for name, t in expected.items() if t is not None and (t.is_floating_point() or t.is_complex())}
    peaks = {name: _peak(tensor) for name, tensor in inexact.items() if relative}
    for name, reference in expected.items():
        own = {"rtol": 0, "atol": relative * max(peaks[name], max(peaks.values()) / 100)} if name in peaks else None
        assert_same(found[name], reference, name, **own or tolerance)
    return found


@contextlib.contextmanager
def largest_allocation():
    """Gives a list whose one entry, after the block, is the size of the largest allocation in bytes."""
    result = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield result
    result.append(max(event.nbytes() for event in profile.kineto_results.events()))


@functools.cache
def mesh_on(*ranks):
    """A mesh of some ranks; a tuple for each row makes it 2-D. All ranks must ask for it."""
    return DeviceMesh(machine.device(), list(ranks))


def assert_same_inside(got, expected, name="", **tolerance):
    """Like `assert_same` on the ranks of the tensor's mesh. The others must hold nothing."""
    if not isinstance(got, dp.ShardTensor | DTensor) or got.device_mesh.get_coordinate() is not None:
        return assert_same(got, expected, name, **tolerance)
    assert got.shape == expected.shape and got.to_local().numel() == 0, name


@contextlib.contextmanager
def kernels():
    """Gives a list that, after the block, has the names of the ops that ran on plain tensors."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    for event in profile.function_events:
        if not any(child.name == "PythonSubclass" for child in event.cpu_children):
            names.append(event.name)


@contextlib.contextmanager
def largest_tensor():
    """Like `largest_allocation`, on any device: the largest storage that an op on plain tensors returns."""
    result = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if dp.ShardTensor in types:
                return NotImplemented
            outputs = op(*args, **kwargs or {})
            real = (t for t in tree_leaves(outputs) if type(t) is torch.Tensor and not t.is_meta)
            result[0] = max(result + [t.untyped_storage().nbytes() for t in real])
            return outputs

    with Watch():
        yield result
