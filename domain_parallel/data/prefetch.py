"""Batches travel to the GPU through pinned memory, on a stream of their own, while the step before them runs."""

from collections.abc import Callable

import numpy as np
import torch

from ..devices import upload

Upload = Callable[[], torch.Tensor]  # gives the tensor, for use on the calling thread's stream


class Uploader:
    def __init__(self, device_type: str) -> None:
        self.device = torch.empty(0, device=device_type).device  # with its index, which a new thread would not know
        self._stream = torch.cuda.Stream(self.device) if device_type == "cuda" else None

    def start(self, array: np.ndarray) -> Upload:
        """Begin to copy `array`, as float32. Any thread may call this, and neither call waits for the device."""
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
