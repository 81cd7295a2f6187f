"""From the `data` and `task` keys to training and test examples."""

from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from .arrays import open_arrays
from .examples import Examples
from .fields import Source
from .pde import pde_arrays


def load_examples(data: DictConfig, task: DictConfig) -> tuple[Examples, Examples]:
    def examples(source: Source, inputs: list[str], targets: list[str]) -> Examples:
        if task.name == "regression":
            return Examples.of(*source.regression_fields(inputs, targets))
        fields = source.forecast_fields(inputs)
        return Examples.of(fields, fields, task.history)

    def file(name: str) -> Source:
        path = Path(name).expanduser()
        return Source(path, open_arrays(path), data.axes)

    if data.path:
        source = file(data.path)
    else:
        source = Source(Path("the embedded data set"), pde_arrays(data.pde.samples, data.pde.grid), data.axes)
    train = examples(source, list(data.inputs), list(data.targets))
    if not data.test_path:
        return train.split()

    # The test file is read as the training file was, even where its other sizes would suggest another reading.
    source = file(data.test_path)
    axes = {field.name: field.axes for field in [*train.inputs, *train.targets]}
    arrays = [source.arrays.get(name) for name in axes]
    if all(
        array and not array.dims and len(array.shape) == len(letters) for array, letters in zip(arrays, axes.values())
    ):
        source = replace(source, axes=axes)
    test = examples(source, [field.name for field in train.inputs], [field.name for field in train.targets])
    for seen, new in zip([*train.inputs, *train.targets], [*test.inputs, *test.targets]):
        if (seen.size("c"), len(seen.grid)) != (new.size("c"), len(new.grid)):
            raise source.error(
                f"the test field {new} does not fit the training field {seen}: "
                "they need the same channels and the same number of grid axes."
            )
    return train, test
