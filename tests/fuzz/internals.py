"""All that the fuzzer knows of the library's insides."""

from importlib import import_module

from domain_parallel import errors

# Module, constant, and the value with which tiny tensors take the paths of large ones.
LOW_THRESHOLDS = [
    ("dispatch.segments", "FEWEST_ELEMENTS", 1),
    ("autograd.grad_reducer", "BUCKET_BYTES", 64),
    ("comm.collectives", "DIRECT_BYTES", 0),
    ("comm.collectives", "DIRECT_RANKS", 1),
    ("comm.index_exchange", "STEP_ON_CPU", 8),
    ("ops.attention.split", "LARGE_ON_CPU", 0),
    ("ops.attention.split", "FEWEST_KEYS_ON_CPU", 1),
]


def lower_thresholds():
    for path, name, value in LOW_THRESHOLDS:
        module = import_module(f"domain_parallel.{path}")
        if not hasattr(module, name):
            raise AttributeError(f"{module.__name__} has no {name}. Update LOW_THRESHOLDS in {__file__}.")
        setattr(module, name, value)


def forget_warnings():
    """Make every gather warn again, although its line has warned before."""
    errors._warned.clear()


def is_spread(tensor):
    """Whether no single rank holds all of a ShardTensor."""
    return tensor._layout.is_spread


def held_whole(tensor):
    """The elements that every rank stores of a ShardTensor without a cut. Plain and loose tensors are the user's."""
    spec = tensor._value.peek()
    return 0 if spec.deferred or spec.loose or spec.layout.splits or spec.layout.partial else spec.form.stored
