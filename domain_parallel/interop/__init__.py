"""Rules for other packages' kernels and tensors. Each module here loads only if its package does.

So a program that does not use a package neither imports it nor waits for it, and the order of imports does not matter.
"""

from __future__ import annotations

import functools
import importlib
import warnings

from .._torch import patches

# The other package's module that defines what we adapt, and our module, which is imported right after it.
MODULES: dict[str, str] = {
    "neuralop.layers.integral_transform": ".neuralop",
    "physicsnemo.domain_parallel.shard_tensor": ".physicsnemo_tensors",
    "physicsnemo.nn.functional": ".physicsnemo_kernels",
    "torch_harmonics": ".harmonics",
    "torch_scatter": ".torch_scatter",
    "lightning.fabric": ".lightning",
    "lightning_fabric": ".lightning",
    "safetensors.torch": ".safetensors",
    "torchmetrics.metric": ".torchmetrics",
}


def _load(theirs: str, ours: str) -> None:
    """A release that lacks what our module adapts must still import: the program may never split what it touches."""
    try:
        importlib.import_module(ours, __name__)
    except (AttributeError, ImportError) as error:
        warnings.warn(f"domain-parallel has no rules for this release of {theirs}: {error}", stacklevel=1)


def load_with(theirs: str, ours: str) -> None:
    """Import the module `ours` as soon as `theirs` has been imported, which may be now."""
    patches.when_imported(theirs, functools.partial(_load, theirs, ours))


def watch() -> None:
    """Called last in our own import, so that the modules here may use all of the package."""
    for theirs, ours in MODULES.items():
        load_with(theirs, ours)
