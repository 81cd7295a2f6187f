"""Ranks show each other their next step, through the job's store, which works whatever state the messages are in."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from .._torch import private
from ..comm.environment import TIMEOUT_VARIABLE, timeout
from ..errors import DivergenceError

Group = tuple[int, ...]

SLOW = 0.25  # seconds after which a rank that waits asks what the others do
PARTING = 2.0  # seconds for which a rank keeps the store alive, so that the others learn of a failure

_numbers = itertools.count()


class Step(NamedTuple):
    key: str  # must be the same on all ranks
    where: str  # the op and the user's line, which may differ
    detail: str = ""
    values: Any = None  # JSON-like, for the caller to compare


def ranks_text(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    words = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(words)}"


def listing(texts: Mapping[int, str]) -> str:
    """Write a line for each set of ranks that have the same text."""
    alike: dict[str, list[int]] = {}
    for rank in sorted(texts):
        alike.setdefault(texts[rank], []).append(rank)
    return "\n".join(f"  {ranks_text(ranks)}: {text}" for text, ranks in alike.items())


def _described(step: Step) -> str:
    return f"{step.where}\n      {step.detail}" if step.detail else step.where


class DesyncDetector:
    """Compares the ranks' steps. Each set of ranks counts its own, so meshes may run different programs."""

    def __init__(self) -> None:
        self.world, self.rank, self.size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"domain_parallel/{attempt}/{next(_numbers)}", private.default_store())
        self.failures = 0  # each begins a new count, so that a program which catches one can go on
        self._counts: Counter[Group] = Counter()
        self._apart, self._last = "", "the start"

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, (self.failures, *parts)))

    def _slot(self, group: Group, count: int) -> str:
        return self._key(len(group), zlib.crc32(repr(group).encode()), count)

    def meet(self, steps: Mapping[Group, Step], judge: Callable[[dict[int, Step]], str] | None = None) -> None:
        """Wait until each group's ranks have all come with the same step, and `judge` has no complaint."""
        slots = {}
        for group, step in steps.items():
            self._counts[group] += 1
            slots[group] = self._slot(group, self._counts[group])
            self._store.set(f"{slots[group]}/{self.rank}", json.dumps(step))
        for group, slot in slots.items():
            keys = [f"{slot}/{rank}" for rank in group]
            self._await(group, keys, steps[group])
            found = {
                rank: Step(*json.loads(note)) for rank, note in zip(group, self._store.multi_get(keys), strict=True)
            }
            if len({step.key for step in found.values()}) > 1:
                self.fail(self._diverged(found))
            if judge and (complaint := judge(found)):
                self.fail(complaint)
            lines = {rank: step.where for rank, step in found.items()}
            self._apart = (self._apart or listing(lines)) if len(set(lines.values())) > 1 else ""
            self._last = steps[group].where
            if self._counts[group] > 1:  # all have read the one before
                self._store.delete_key(f"{self._slot(group, self._counts[group] - 1)}/{self.rank}")

    def _diverged(self, steps: Mapping[int, Step]) -> str:
        since = f"They had already been on different lines since:\n{self._apart}\n" if self._apart else ""
        return (
            f"the ranks are about to do different things:\n{listing({r: _described(s) for r, s in steps.items()})}\n"
            f"{since}Every rank must run the same ops on the same global shapes. Compute a value on all ranks and "
            "print it on one; branch on global values, not on a rank's piece."
        )

    def _await(self, group: Group, keys: list[str], step: Step) -> None:
        start, pause, asked = time.monotonic(), 1e-4, 0.0
        limit = (timeout() or private.default_store().timeout).total_seconds()  # type: ignore[attr-defined]
        while not self._store.check(keys):
            time.sleep(pause := min(1.5 * pause, 0.02))
            if (waited := time.monotonic() - start) < asked + SLOW:
                continue
            if self._store.check([self._key("failure")]):
                self.fail("")
            if not asked:
                self._store.set(self._key("waits", self.rank), json.dumps([group, self._counts[group], step]))
            asked = waited
            missing = [rank for rank, key in zip(group, keys, strict=True) if not self._store.check([key])]
            waiting = self._waiting(missing[:8])
            # That rank waits for this one elsewhere, and this one cannot go there.
            stuck = [
                r for r, (other, count, _) in waiting.items() if self.rank in other and self._counts[other] < count
            ]
            if stuck and not self._store.check([keys[group.index(rank)] for rank in stuck]):
                time.sleep(2 * SLOW)  # for the remaining ranks to say where they are
                self.fail(self._diverged({r: s for r, (*_, s) in self._waiting(range(self.size)).items()}))
            if missing and waited > limit:
                texts = dict.fromkeys(missing, f"has not come here since {self._last}")
                texts |= {rank: _described(s) for rank, (*_, s) in self._waiting(range(self.size)).items()}
                self.fail(f"timed out after {limit:g} s ({TIMEOUT_VARIABLE}):\n{listing(texts)}")
        if asked:
            self._store.delete_key(self._key("waits", self.rank))

    def _waiting(self, ranks: Sequence[int]) -> dict[int, tuple[Group, int, Step]]:
        # Unlike `get`, this does not block on a key that is absent.
        notes = {rank: self._store.compare_set(self._key("waits", rank), "-", "-") for rank in ranks}
        found = {rank: json.loads(note) for rank, note in notes.items() if note != b"-"}
        return {rank: (tuple(group), count, Step(*step)) for rank, (group, count, step) in found.items()}

    def announce(self, message: str) -> str:
        """Publish a failure, and return the job's first one, once all ranks have seen it or some time has passed."""
        message = self._store.compare_set(self._key("failure"), "", message).decode()
        with contextlib.suppress(dist.DistError):
            deadline, seen = time.monotonic() + PARTING, self._store.add(self._key("seen"), 1)
            while seen < self.size and time.monotonic() < deadline:
                time.sleep(0.01)
                seen = self._store.add(self._key("seen"), 0)
        self.failures += 1
        self._counts.clear()
        self._apart = ""
        return message

    def fail(self, message: str) -> NoReturn:
        raise DivergenceError(self.announce(message))
