"""A run's numbers for TensorBoard, if they are asked for. Rank 0 writes them."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...runtime import job
from .. import disk


class TensorBoard:
    def __init__(self, folder: Path, wanted: bool) -> None:
        self.path = folder / "tensorboard"
        self._kind: Any = None
        self._writer: Any = None
        if wanted and job.rank() == 0:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise UserError(
                    "run.tensorboard needs the extra 'tensorboard': pip install \"domain-parallel[tensorboard]\""
                ) from error
            self._kind = SummaryWriter

    @contextlib.contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """TensorBoard drops what an earlier start logged after `step`."""
        with job.together(), disk.writing(self.path):
            self._writer = self._kind and self._kind(self.path, purge_step=step + 1, flush_secs=10)
        try:
            yield
        finally:
            if self._writer:
                with contextlib.suppress(OSError):
                    self._writer.close()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """The single numbers among `metrics`, at its `step`."""
        with job.together(), disk.writing(self.path):
            for name, value in metrics.items() if self._writer else ():
                if isinstance(value, float):
                    self._writer.add_scalar(name, value, metrics["step"])
