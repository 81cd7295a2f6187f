"""A few values of a tensor that every rank should hold alike, and their comparison among the ranks of a mesh."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._torch import private
from ..callsite import CallSite, call_site
from ..comm import collectives, transport
from ..comm.environment import COMPARE_VARIABLE
from ..comm.mesh import DATA_AXIS, MeshInfo
from ..comm.reductions import start_all_reduce
from ..errors import DivergenceError
from .desync import listing

SUMS = 4  # that a tensor's values are folded into, with fixed signs
MOST_VALUES = 1024
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # which `take` knows


class Kind(enum.Enum):
    """What a tensor is to the program: how many values are taken, and the share of them that rounding explains."""

    SAMPLE = MOST_VALUES, 1e-4  # it was given to `shard`
    WEIGHT = 128, 1e-4
    OPERAND = 128, 1e-2  # any other plain tensor. Each rank may have computed it, in TF32 or under autocast.


class Fingerprint(NamedTuple):
    kind: Kind
    name: str  # for the user
    shape: tuple[int, ...]
    values: torch.Tensor  # on the tensor's device, so that taking them waits for nothing. Empty if unknown.
    site: CallSite | None


@functools.lru_cache(maxsize=256)
def _places(numel: int, count: int, device: torch.device) -> torch.Tensor:
    """Indices spread by the golden ratio, so that they follow no row, column or channel."""
    step = next(step for step in range(int(numel * 0.618034), numel + 1) if math.gcd(step, numel) == 1)
    with torch.inference_mode(False):
        return torch.arange(min(count, numel), device=device).mul_(step).remainder_(numel)


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """Ops that none of the program's modes sees or changes."""
    with (
        private.no_torch_function(),
        private.outside_tracing(),
        private.outside_functorch() if private.inside_functorch() else contextlib.nullcontext(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def take(tensor: torch.Tensor, kind: Kind, name: str, site: CallSite | None = None) -> Fingerprint | None:
    """The fingerprint of a plain tensor, in one kernel that no tool records. None if it has no values to read."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or private.is_tracing() or private.inside_functorch():
        return None
    with _aside():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or not private.has_values(tensor):
            return None
        tensor = tensor.view(SIGNED[tensor.dtype]) if tensor.dtype in SIGNED else tensor
        try:
            values = tensor.take(_places(tensor.numel(), kind.value[0], tensor.device))
        except NotImplementedError:  # an unusual dtype
            return None
        return Fingerprint(kind, name, tuple(tensor.shape), values, site)


def blank(found: Fingerprint) -> Fingerprint:
    """One that agrees with any other."""
    with _aside():
        return found._replace(values=found.values[:0])


def is_unchanged(tensor: torch.Tensor, before: Fingerprint | None) -> bool:
    """Whether the tensor is known to have the same bits as when that was taken. It waits for a GPU."""
    may_wait = not (torch.cuda.is_initialized() and private.is_capturing_graph())
    if not (may_wait and before and (now := take(tensor, before.kind, before.name))):
        return False
    with _aside():
        return torch.equal(now.values.view(torch.uint8), before.values.view(torch.uint8))


@functools.cache
def _signs() -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], (SUMS, 2 * MOST_VALUES))


def _on_host(prints: Sequence[Fingerprint]) -> list[np.ndarray]:
    """Their values as finite doubles. A GPU is waited for once for each dtype."""
    alike: dict[object, list[int]] = {}
    for at, found in enumerate(prints):
        alike.setdefault((found.values.dtype, found.values.device), []).append(at)
    arrays = {}
    for places in alike.values():
        parts = [prints[at].values for at in places]
        joined = torch.cat(parts).cpu()
        for at, part in zip(places, joined.split([len(part) for part in parts])):
            array = (torch.view_as_real(part).flatten() if part.is_complex() else part).double().numpy()
            arrays[at] = np.where(np.abs(array) < 1e30, array, 0)  # NaN, infinity and fill values count as zero
    return [arrays[at] for at in range(len(prints))]


def _summaries(prints: Sequence[Fingerprint]) -> tuple[np.ndarray, np.ndarray]:
    """For each, a row of sums, and by how much rounding could change them."""
    arrays = _on_host(prints)
    norms = np.array([np.linalg.norm(array) for array in arrays])
    is_weight = np.array([found.kind is Kind.WEIGHT for found in prints])
    # Values that should be zero, such as a new bias or the mean of standardised data, may be rounding alone.
    floors = {Kind.SAMPLE: 0, Kind.WEIGHT: 1e-6 * norms[is_weight].max(initial=0), Kind.OPERAND: 1e-4}
    slack = np.zeros(len(prints))
    for at, (found, norm) in enumerate(zip(prints, norms)):
        if (dtype := found.values.dtype).is_floating_point or dtype.is_complex:
            slack[at] = max(found.kind.value[1], 4 * torch.finfo(dtype).eps) * norm + floors[found.kind]
    return np.array([(_signs()[:, : len(array)] * array).sum(1) for array in arrays]), slack


def _extremes(mesh: MeshInfo, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest of each number over the mesh. A rank that gives NaN is left out."""
    both = torch.from_numpy(np.nan_to_num(np.stack([-numbers, numbers]), nan=-np.inf))
    negated, greatest = start_all_reduce(mesh, both, tuple(range(len(mesh.shape))), "max")().numpy()
    return -negated, greatest


def _checksum(note: object) -> int:
    return zlib.crc32(note if isinstance(note, bytes) else repr(note).encode())


def _random_state() -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return _checksum(b"".join(state.numpy().tobytes() for state in states))


def compare(mesh: MeshInfo, shapes: Sequence[tuple[int, ...]], lists: Sequence[Sequence[Fingerprint]]) -> None:
    """Raise a `DivergenceError` on all ranks of the mesh if their inputs' `shapes` or their fingerprints differ.

    A rank that replays a step has seen less than one that runs it. So a list is compared only if the ranks that have
    any of it have the same entries. These messages belong to no op, and pass by the tools that count those.
    """
    with _aside(), transport.unwatched():
        rows = [(_checksum([(p.kind, p.shape) for p in prints]), len(prints)) for prints in lists]
        header = [(_checksum(sorted(shapes)), _random_state()), *(row if row[1] else (np.nan, np.nan) for row in rows)]
        least, greatest = _extremes(mesh, np.array(header, dtype=np.float64))
        if least[0, 0] != greatest[0, 0]:
            found, advice = _by_rank(mesh, " and ".join(map(str, shapes))), _on_samples(mesh)
            raise DivergenceError(f"the model's inputs differ in shape, at {_line(call_site())}\n{found}\n{advice}")
        seeds_differ = least[0, 1] != greatest[0, 1]
        for prints, low, high in zip(lists, least[1:], greatest[1:]):
            if low[0] == high[0]:
                _compare_values(mesh, prints, int(high[1]), seeds_differ)


def _compare_values(mesh: MeshInfo, prints: Sequence[Fingerprint], count: int, seeds_differ: bool) -> None:
    rows = np.column_stack(_summaries(prints)) if prints else np.full((count, SUMS + 1), np.nan)
    rows[[at for at, found in enumerate(prints) if not len(found.values)]] = np.nan
    least, greatest = _extremes(mesh, rows)
    if not len(unlike := np.flatnonzero((greatest - least)[:, :SUMS].max(1) > greatest[:, SUMS])):
        return
    # Ranks may have met the same tensors in another order, as in a dict that was made from a set.
    low, high = _extremes(mesh, np.sort(rows[unlike], axis=0))
    if (high - low)[:, :SUMS].max() <= high[:, SUMS].max():
        return
    at = unlike[0]
    texts = collectives.all_gather_object(mesh, _complaint(mesh, prints[at], seeds_differ) if prints else None)
    what, advice = next(filter(None, texts.values()))
    checksum = rows[at, (greatest - least)[at, :SUMS].argmax()]
    found = _by_rank(mesh, "not seen" if np.isnan(checksum) else f"checksum {checksum:.6g}")
    raise DivergenceError(f"{what}\n{found}\n{advice}\nIf this is meant, set {COMPARE_VARIABLE}=0 on all ranks.")


def _by_rank(mesh: MeshInfo, text: str) -> str:
    texts = collectives.all_gather_object(mesh, text)
    lines = listing({mesh.ranks[coordinate]: text for coordinate, text in texts.items()}).splitlines()
    return "\n".join(lines if len(lines) <= 8 else [*lines[:8], "  ..."])


def _line(site: CallSite) -> str:
    return f"{site.place}: {site.source}" if site.source else site.place


_SAMPLES = (
    "The likely cause is different samples: a DistributedSampler, which Lightning and accelerate put in by default, "
    "or a shuffle or an augmentation that each rank draws for itself. All ranks of a domain need the same sample. "
    "Load it with domain_parallel.data_loader, or join pieces that the ranks hold with ShardTensor.from_local."
)
_SEEDS = (
    "The ranks' random generators differ, so {} different seeds, or a draw that only some ranks made, as opening a "
    "DataLoader does. Give all ranks of a domain one seed, and put a lone rank's work in torch.random.fork_rng()."
)
_WEIGHTS = (
    "Load checkpoints, step optimizers and change weights on all ranks alike. "
    "sync_module_over_mesh gives all ranks the first one's weights."
)


def _on_samples(mesh: MeshInfo) -> str:
    if mesh.data_axis is None:
        return _SAMPLES
    names = ", ".join(f'"{name}"' for name in mesh.device_mesh.mesh_dim_names or () if name != DATA_AXIS)
    return f"{_SAMPLES} With a data axis, shard takes one batch for all. Shard a replica's own over mesh[{names}]."


def _complaint(mesh: MeshInfo, found: Fingerprint, seeds_differ: bool) -> tuple[str, str]:
    """What differs, and the likely cause with the way out."""
    where = f", at {_line(found.site)}" if found.site else ":"
    shape = f", of shape {found.shape}," if found.shape else ""
    what = f"{found.name}{shape} differs between the ranks{where}"
    if found.kind is Kind.WEIGHT:
        seeds = "\n" + _SEEDS.format("the cause may be") if seeds_differ else ""
        return what, f"The ranks' weights have drifted apart. {_WEIGHTS}{seeds}"
    if found.kind is Kind.SAMPLE:
        return what, _on_samples(mesh) + ("\n" + _SEEDS.format("the cause may also be") if seeds_differ else "")
    rule = "What is not split must be the same on all ranks."
    if seeds_differ:
        return what, f"{rule} {_SEEDS.format('the likely cause is')}"
    return what, f"{rule} The likely cause is different samples, or different seeds of Python or NumPy."
