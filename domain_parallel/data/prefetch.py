"""Reads a batch in a thread and uploads it, while the step before it runs."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from ..devices import upload
from ..runtime import job

T = TypeVar("T")


def read_ahead(
    start: Callable[[Sequence[int]], Callable[[], T]], batches: Iterable[Sequence[int]]
) -> Generator[T, None, None]:
    """Yield `start(indices)()` for each batch. `start` runs one batch ahead, in a thread that ends with this."""
    thread = ThreadPoolExecutor(1, "prefetch")
    reads = (thread.submit(start, indices) for indices in batches)
    try:
        waiting = next(reads, None)
        while waiting:
            with job.together():
                ready = [waiting.result()]
            waiting = next(reads, None)
            yield ready.pop()()  # no name here keeps a batch alive
    finally:
        thread.shutdown(cancel_futures=True)


class Uploader:
    """Copies arrays to a GPU through pinned memory, on a stream of its own."""

    def __init__(self, device_type: str) -> None:
        self.device = torch.empty(0, device=device_type).device  # with its index, which a new thread would not know
        self._stream = torch.cuda.Stream(self.device) if device_type == "cuda" else None

    def start(self, array: np.ndarray) -> Callable[[], torch.Tensor]:
        """Begin to copy `array` as float32, in any thread. The result gives the tensor. Neither call waits."""
        tensor = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
        if self._stream is None:
            return lambda: tensor.to(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            tensor, copied = upload(tensor, self.device), self._stream.record_event()

        def finish() -> torch.Tensor:
            stream = torch.cuda.current_stream()
            stream.wait_event(copied)
            tensor.record_stream(stream)  # or its memory could go to the next upload while a kernel still reads it
            return tensor

        return finish
