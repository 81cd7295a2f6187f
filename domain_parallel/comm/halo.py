"""The halo exchange: each rank fetches the rows around its own that a windowed op reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from torch import Tensor

from ..layout.cut import Layout
from ..layout.transfer import box_shape
from ..layout.windows import Reach, frame_of, halo_box, intersect
from .mesh import MeshInfo
from .redistribute import RedistributePlan, RedistributeWork


class Halo:
    """Brings each rank the block of `source` that its piece of `target` depends on.

    `reach` maps some dims, in which each piece must be one interval, to the rows of `source` that given rows of
    `target` need. The two layouts must cut the other dims alike. The frames here are along the dims of `reach`.
    """

    def __init__(self, mesh: MeshInfo, source: Layout, target: Layout, reach: Mapping[int, Reach]) -> None:
        wants = functools.partial(halo_box, source, target, reach)
        self._plan, self._piece_shape = RedistributePlan(mesh, source, wants), source.local_shape(mesh.me)
        self.is_local = not (self._plan.sends or self._plan.receives)
        self.box = wants(mesh.me)  # the block's indices, or None if this rank needs nothing
        self.shape = box_shape(self.box) if self.box else (0,)
        self.frame = frame_of(self.box, reach)
        self.source_frame, self.target_frame = (frame_of(layout.box(mesh.me), reach) for layout in (source, target))
        # The frames of the parts that arrive, for a block that is one interval in each dim.
        self.edges = [intersect(frame_of(source.box(part.peer), reach), self.frame) for part in self._plan.receives]

    def start(self, piece: Tensor) -> RedistributeWork:
        """Begin the exchange. Finish it by `assemble`, or take the parts that arrive from the work's `blocks()`."""
        return self._plan.start(piece)

    def assemble(self, work: RedistributeWork) -> Tensor:
        """Wait, and join the parts into the block. It is a view of the piece if all of it was here."""
        return work.assemble(self.shape)

    def adjoint(self, block: Tensor) -> Tensor:
        """Add each rank's block to the pieces of `source` that it would have come from."""
        return self._plan.return_sums(block, self._piece_shape)
