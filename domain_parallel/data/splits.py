"""Which examples are for training, for validation and for testing: the keys `data.split` and `data.shuffle_split`."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..errors import UserError
from .grid.examples import Examples
from .io.dates import between, span_text
from .points.samples import Clouds

PARTS = ("train", "valid", "test")
FORM = "such as {train:0.7,valid:0.1,test:0.2} or {train:[1979,2015],valid:[2016,2017],test:[2018-01-01,null]}"

Data = TypeVar("Data", Examples, Clouds)


class Splits(NamedTuple, Generic[Data]):
    train: Data
    valid: Data | None
    test: Data


def split(whole: Data, stated: Mapping[str, Any], wanted: Collection[str], shuffle: bool) -> dict[str, Data]:
    """Return the training part, the `wanted` ones, and those that are `stated` as a share or by their ends."""
    ends = _as_ends(stated, "test" in wanted)
    by_label = not all(end is None or (_is_number(end) and 0 <= end <= 1) for pair in ends.values() for end in pair)
    if isinstance(whole, Clouds) and whole.schema.history and (by_label or len(whole.samples) == 1):
        series = [split(cloud.examples, stated, wanted, shuffle) for cloud in whole.samples]
        return {
            name: replace(whole, samples=[c._replace(examples=own[name]) for c, own in zip(whole.samples, series)])
            for name in series[0]
        }
    frames = whole.times.stop if isinstance(whole, Examples) and (by_label or len(whole.samples) == 1) else 0
    if (by_label and not frames) or (shuffle and frames):
        key = "data.split has dates" if by_label and not frames else "data.shuffle_split is for samples"
        raise UserError(f"{key}, but {whole.path} is split {'along its time' if frames else 'by samples'}.")
    if shuffle:  # alike for every seed, so that runs are scored on the same samples
        order = np.random.default_rng(0).permutation(len(whole.samples))
        whole = replace(whole, samples=[whole.samples[index] for index in order])  # type: ignore[misc]
    size, spans = frames or len(whole.samples), {}
    for name, (first, last) in ends.items():
        if not by_label:
            spans[name] = range(*(int(share * size + 1e-6) for share in (first or 0, 1 if last is None else last)))
            continue
        time = whole.example(0).targets[0].time
        spans[name] = between(time, first, last, f"data.split.{name}")
        if time and not spans[name]:
            raise UserError(f"data.split.{name} holds no frame of {whole.path}, which runs from {span_text(time)}.")
    for (one, own), (other, theirs) in itertools.combinations(spans.items(), 2):
        if max(own.start, theirs.start) < min(own.stop, theirs.stop):
            raise UserError(f"data.split.{one} and data.split.{other} overlap. Both ends belong to a split.")
    if "test" in wanted and "test" not in spans:
        spans["test"] = range(max((span.stop for span in spans.values()), default=size * 4 // 5), size)
    spans.setdefault("train", range(min((span.start for span in spans.values()), default=size)))
    if "valid" in wanted and "valid" not in spans:
        cut = len(spans["train"]) * 4 // 5
        spans["train"], spans["valid"] = spans["train"][:cut], spans["train"][cut:]
    return {name: whole.part(name, spans[name], by_label) for name in PARTS if name in spans}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _as_ends(stated: Mapping[str, Any], needs_test: bool) -> dict[str, tuple[Any, Any]]:
    """Lay shares out in the order of training, validation and testing."""
    shares = {name: value for name, value in stated.items() if _is_number(value)}
    if not shares:
        return {name: (first, last) for name, (first, last) in stated.items()}
    valid = shares.get("valid", 0)
    test = shares.get("test", (1 - shares["train"] - valid if "train" in shares else 0.2) if needs_test else 0)
    train = shares.get("train", 1 - valid - test)
    if len(shares) < len(stated) or min(train, valid, test) < -1e-6 or train + valid + test > 1 + 1e-6:
        raise UserError(f"data.split must have shares that add up to at most 1, or else ends, {FORM}.")
    ends = {"train": (0, train), "valid": (train, min(train + valid, 1)), "test": (1 - max(test, 0), 1)}
    return {
        name: pair
        for name, pair in ends.items()
        if name == "train" or shares.get(name) or (name == "test" and needs_test)
    }
