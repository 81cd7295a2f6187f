"""Decides which arrays of a data set are the fields of a task, and what their axes mean."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import UserError
from ..io.arrays import LazyArray, content_error
from ..io.transforms import broadcast, with_axis, without_axis
from .fields import Field, difference
from .joining import Files, join_files
from .selection import Selection

MOST_GUESSED_CHANNELS = 4
LETTERS = "a letter for each axis (n: sample, t: time, c: channel, x, y, z: grid)"
USUAL_PAIRS = [("x", "y"), ("nu", "tensor")]  # the second is PDEBench's
MATLAB_PAIRS = [("coeff", "sol"), ("a", "u")]  # the FNO paper's


@dataclass(frozen=True)
class Source:
    """A data set's arrays, each as in the first file that has it, and what the user stated of them."""

    path: Path
    arrays: Mapping[str, LazyArray]
    axes: str | Mapping[str, str] | None = None  # for all arrays, or by name
    files: Files = dataclasses.field(default_factory=dict)
    join: str | None = None
    selection: Selection = Selection({})

    @property
    def _is_matlab(self) -> bool:
        return self.path.suffix.lower() == ".mat"

    @property
    def _usual_pairs(self) -> list[tuple[str, str]]:
        return USUAL_PAIRS + MATLAB_PAIRS if self._is_matlab else USUAL_PAIRS

    def error(self, problem: str) -> UserError:
        return content_error(problem, self.path, self.arrays)

    def has_pair(self, inputs: Sequence[str]) -> bool:
        """Whether a target is there under a usual name, and inputs for it."""
        return any(y in self.arrays and y not in inputs and (inputs or x in self.arrays) for x, y in self._usual_pairs)

    def regression_fields(
        self, inputs: Sequence[str], targets: Sequence[str], further: Sequence[str] = ()
    ) -> tuple[list[Field], list[Field]]:
        """Return the inputs, which end with the `further` ones, and the targets."""
        for x, y in self._usual_pairs:
            if (inputs or x in self.arrays) and (targets or y in self.arrays):
                inputs, targets = inputs or [x], targets or [y]
        if not (inputs and targets):
            raise self.error(
                "this task needs input and target fields, and finds none named x and y. Name them with data.inputs "
                "and data.targets, give a folder with x.npy and y.npy, or use task=forecast or data.coarsen."
            )
        inputs = [*(name for name in inputs if name not in further), *further]
        fields = self.fields([*inputs, *targets], self._sample_axes([*inputs, *targets]), static=inputs)
        return self.paired(fields[: len(inputs)], fields[len(inputs) :])

    def paired(self, inputs: list[Field], targets: list[Field]) -> tuple[list[Field], list[Field]]:
        """Check that the fields fit. If the inputs have no time, the targets' frames become channels."""
        if any("n" in field.axes for field in inputs) and not any("t" in field.axes for field in inputs):
            targets = [replace(field, axes=field.axes.replace("t", "c")) for field in targets]
        self.check_alike(inputs, targets)
        return inputs, targets

    def downscaling_fields(self, inputs: Sequence[str], targets: Sequence[str]) -> tuple[list[Field], list[Field]]:
        """Return the further inputs, and the targets, whose block means are the first inputs."""
        targets = targets or (["y"] if "y" in self.arrays else self._largest("data.targets", ()))
        for name in set(inputs) & set(targets):
            raise self.error(
                f"with data.coarsen, {name} is a target, and as an input it would give the answer away. "
                "Name the fields to refine with data.targets, and only further ones with data.inputs."
            )
        fields = self.fields([*inputs, *targets], self._sample_axes([*inputs, *targets]), static=inputs)
        self.check_alike(fields[: len(inputs)], fields[len(inputs) :])
        return fields[: len(inputs)], fields[len(inputs) :]

    def forecast_fields(
        self, names: Sequence[str], forcings: Sequence[str] = (), diagnostics: Sequence[str] = ()
    ) -> list[Field]:
        """Return the series and the static fields that `names` has, then the forcings, and then the diagnostics."""
        others, is_default = [*forcings, *diagnostics], not names
        names = [name for name in names or self._largest("data.inputs", others) if name not in others]
        if not names:
            raise self.error("a forecast needs a field that is both given and predicted. Name one in data.inputs.")
        shapes = [self.array(name).shape for name in (*names, *others)]
        longest = max(shapes[: len(names)], key=len)
        axes = self._stated(names[shapes.index(longest)]) or self._series_axes(longest) or ""
        # Beside the series, an array may have only some of its axes: a static field, or a number for each sample.
        lacking = {
            tuple(n for axis, n in zip(axes, longest) if axis in kept): "".join(axis for axis in axes if axis in kept)
            for kept in ("nt", "t", "n", "xyz", "nxyz")
        }
        conventions = [lacking.get(shape) or _constant(shape) or self._series_axes(shape) for shape in shapes]
        fields = self.fields([*names, *others], conventions, [*names, *forcings], forcings)
        given, series = split_static(fields[: len(names)])
        if not series:
            raise self.error(f"a forecast needs a time axis, which {fields[0]} lacks. Set data.inputs or data.axes.")
        if is_default:  # a static field with a single date
            fields = [field for field in fields if field not in given or "t" in field.axes]
        end = len(fields) - len(diagnostics)
        self.check_alike([field for field in fields[:end] if field not in series], [*series, *fields[end:]])
        return fields

    def array(self, name: str) -> LazyArray:
        if name not in self.arrays:
            raise self.error(f"there is no field '{name}'. Check data.inputs and data.targets.")
        return self.arrays[name]

    def fields(
        self,
        names: Sequence[str],
        conventions: Sequence[str | None],
        static: Sequence[str] = (),
        forcings: Sequence[str] = (),
    ) -> list[Field]:
        """Open fields across all files. Those in `static` lose an axis of time that has one frame beside many."""
        if isinstance(self.axes, Mapping):
            for name in self.axes.keys() - self.arrays.keys():
                raise self.error(f"data.axes speaks of '{name}', but there is no such field.")
        fields = [self._field(name, convention) for name, convention in zip(names, conventions)]
        fields = join_files(fields, self.files or {self.path: self.arrays}, self.join)
        frames = max(field.size("t") for field in fields)
        fields = [without_time(own) if own.name in static and own.size("t") == 1 < frames else own for own in fields]
        if not (grids := [field for field in fields if field.grid]):
            raise self._unclear(f"the axes of {fields[0].name} {fields[0].array} are not clear")
        flattest = min(grids, key=lambda field: len(field.grid))
        fields = self.selection.apply([with_levels_as_channels(field, flattest) for field in fields], forcings)
        model = next(field for field in fields if field.grid)
        return [field if field.grid else spread_over(model, field) for field in fields]

    def check_alike(self, inputs: Sequence[Field], targets: Sequence[Field]) -> None:
        """Check that all fields share their grid, samples and time. Inputs may lack the last two."""
        first = max([*targets, *inputs], key=lambda field: (not field.runs_on, len(set(field.axes) & set("nt"))))
        if not set(first.axes) & set("nt"):
            raise self._unclear(f"{first} has neither samples nor time")
        for field in [*targets, *inputs]:
            shared = "n" if field.runs_on else "nt"
            letters = "x" + "".join(letter for letter in shared if letter in field.axes or field in targets)
            if problem := difference(first, field, letters):
                raise self.error(
                    f"{first} and {field} do not fit together: they differ in {problem}. "
                    "Choose other fields with data.inputs and data.targets, or state their axes with data.axes."
                    + " Inputs on a coarser grid need data.coarse_path."
                    * (field.grid < first.grid)
                )

    def _largest(self, key: str, without: Sequence[str]) -> list[str]:
        """Name the arrays that vary on the full grid where the file tells its axes, or the one with the most axes."""
        arrays = {name: array for name, array in self.arrays.items() if name not in without and not array.is_auxiliary}
        most = max((len(array.shape) for array in arrays.values()), default=0)
        names = [name for name, array in arrays.items() if len(array.shape) == most]
        if not any(arrays[name].dims for name in names):
            if len(names) > 1:
                raise self.error(f"it is not clear which arrays are to be predicted. Name them with {key}.")
            return names
        # An array with unclear axes is among them, so that it is asked about and not passed over.
        told = {name: re.sub("[yz]", "x", array.axes or "") for name, array in arrays.items() if array.dims}
        leading = max((set(axes) & set("nt") for axes in told.values()), key=lambda found: ("t" in found, len(found)))
        varying = {name: axes.count("x") for name, axes in told.items() if axes and leading <= set(axes)}
        full = [name for name, dims in varying.items() if dims == max(varying.values())]
        # In the order of their names, since not every format keeps another.
        return sorted(name for name, axes in told.items() if name in full or (not axes and name in names)) or names

    def _sample_axes(self, names: Sequence[str]) -> list[str | None]:
        """Guess a regression's axes. The last ones that all arrays share are the grid; ahead of it are channels."""
        shapes = [self.array(name).shape for name in names]
        longest = max(shapes, key=len)
        static = [shape for shape in shapes if len(shape) < len(longest) and shape == longest[-len(shape) :]]
        if any(shape[0] == longest[0] for shape in static):  # its first axis may as well hold the samples
            return [None] * len(names)
        # A number for each sample, such as a viscosity, or one for all.
        numbers = {
            own: "nc"[: len(own)] for own in (longest[:1], (longest[0], 1)) if own != longest and own not in static
        }
        numbers |= {shape: axes for shape in shapes if shape != longest and (axes := _constant(shape))}
        varying, dims = [shape for shape in shapes if shape not in static and shape not in numbers], 0
        while all(len(shape) > dims + 1 and shape[-1 - dims] == longest[-1 - dims] for shape in varying):
            dims += 1
        if dims and has_channel_axis(longest[-dims:]):
            dims -= 1
        leading = ["" if shape in static else "n" for shape in shapes]
        return [
            numbers.get(own) or first.ljust(len(own) - dims, "c") + "x" * dims for first, own in zip(leading, shapes)
        ]

    def _series_axes(self, shape: tuple[int, ...]) -> str | None:
        if len(shape) < 2 or self._is_matlab:  # in MATLAB, time is as often last as first
            return None
        # Beside its initial states, an array is a set of trajectories.
        trajectories = len(shape) > 2 and any(other.shape == shape[:1] + shape[2:] for other in self.arrays.values())
        if trajectories and shape[0] == shape[1]:  # those states may as well be a static field
            return None
        leading = "nt" if trajectories else "t"
        rest = shape[len(leading) :]
        if has_channel_axis(rest) and rest[0] <= MOST_GUESSED_CHANNELS:
            return leading + "c" + "x" * (len(rest) - 1)
        return leading + "x" * len(rest) if len(shape) <= 3 or trajectories else None

    def _stated(self, name: str) -> str | None:
        return self.axes.get(name) if isinstance(self.axes, Mapping) else self.axes

    def _field(self, name: str, convention: str | None) -> Field:
        """Give an array the axes that the user states, or else that the file tells, or else `convention`."""
        array, stated = self.array(name), self._stated(name)
        axes = re.sub("[yz]", "x", stated or (array.axes if array.dims else convention) or "")
        if (
            len(axes) == len(array.shape)
            and set(axes) <= set("ntcx")
            and axes.count("x") <= 3
            and max(axes.count("n"), axes.count("t")) <= 1
        ):
            return Field(name, array, axes, self.path)
        raise self._unclear(
            f"'{stated}' does not fit {name} {array}" if stated else f"the axes of {name} {array} are not clear"
        )

    def _unclear(self, problem: str) -> UserError:
        return self.error(
            f"{problem}. Set data.axes to {LETTERS}, with n, t or both and 1 to 3 grid axes: "
            "data.axes=ntxy, say, or by name 'data.axes={x:nxy,y:ncxy}'."
        )


def _constant(shape: tuple[int, ...]) -> str | None:
    return "c" * len(shape) if set(shape) == {1} else None


def without_time(field: Field) -> Field:
    if "t" not in field.axes:
        return field
    return replace(field, array=without_axis(field.array, field.axes.index("t")), axes=field.axes.replace("t", ""))


def with_levels_as_channels(field: Field, model: Field) -> Field:
    """Beside a field of the surface, the further axes of one that has all its named axes are levels."""
    if not (model.grid_names and set(model.grid_names) < set(field.grid_names)):
        return field
    letters = ("c" if own == "x" and dim not in model.grid_names else own for own, dim in zip(field.axes, field.dims))
    return replace(field, axes="".join(letters))


def spread_over(model: Field, field: Field) -> Field:
    """Repeat a field without a grid, such as a viscosity, at each point of the grid of `model`."""
    array = replace(field.array, dims=field.dims, axes=None)
    for axis in model.where("x"):
        array = with_axis(array, len(array.shape), "x", model.dims[axis])
    array = replace(broadcast(array, (*field.array.shape, *model.grid)), dims=array.dims if model.array.dims else None)
    return replace(field, array=array, axes=field.axes + "x" * len(model.grid), is_scalar=True)


def split_static(fields: Sequence[Field]) -> tuple[list[Field], list[Field]]:
    """Return the fields that a forecast is only given, as they lack time or samples, and those that it predicts."""

    def has_samples(field: Field) -> bool:
        return "n" in field.axes[field.stacked :]

    timed = [field for field in fields if "t" in field.axes and not field.is_scalar]
    series = [field for field in timed if has_samples(field)] or timed
    return [field for field in fields if field not in series], series


def has_channel_axis(sizes: Sequence[int]) -> bool:
    """Whether the first of these axes, which follow the samples or times, is taken for channels and not for grid."""
    return len(sizes) > 3 or (len(sizes) == 3 and sizes[0] <= MOST_GUESSED_CHANNELS) or (len(sizes), sizes[0]) == (2, 1)
