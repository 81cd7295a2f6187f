"""A rank's piece as `torch.distributed.checkpoint` sees it: boxes of the whole tensor."""

from __future__ import annotations

import itertools

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .._torch import private
from .base import ShardTensorBase


def chunks_of(tensor: ShardTensorBase) -> list[ChunkStorageMetadata]:
    """A periodic cut has many. An empty piece has none, or it would evict its neighbour at the same offset."""
    with private.below_autograd():
        tensor._value.fresh().reduce_partial()
    spec = tensor._value.spec
    if not spec.layout.numel:
        return [ChunkStorageMetadata(torch.Size([0] * spec.ndim), tensor.shape)]
    box = spec.layout.box(spec.mesh.me)
    return [
        ChunkStorageMetadata(torch.Size(run.start for run in runs), torch.Size(map(len, runs)))
        for runs in (() if box is None else itertools.product(*box))
    ]


def write_items(tensor: ShardTensorBase, name: str) -> list[WriteItem]:
    properties = TensorProperties(dtype=tensor.dtype, requires_grad=tensor.requires_grad)
    return [
        WriteItem(
            index=MetadataIndex(name, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunks_of(tensor)
    ]


def chunk_at(tensor: ShardTensorBase, index: MetadataIndex) -> torch.Tensor:
    """Its memory, which loading writes."""
    with private.below_autograd():
        piece, spec = tensor._value.expose().detach(), tensor._value.spec
        for dim, start in enumerate(index.offset or () if spec.layout.numel else ()):
            run = next(run for run in spec.layout.runs(dim, spec.mesh.me) if run.start == start)
            piece = piece.narrow(dim, spec.layout.count_below(dim, start, spec.mesh.me), len(run))
    return piece
