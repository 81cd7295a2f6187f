"""Point clouds on two ranks against one process. Run it on a quiet machine: python benchmarks/points.py

At the full size it needs about 10 GB of memory, and writes its tables into docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from domain_parallel.models import Transolver
from measure import Step, Team, hardware, peak_bytes, ratio, table, write_between_markers
from torch import Tensor, nn

import domain_parallel as dp
from domain_parallel.comm import traffic

FULL_SIZE, NEIGHBOURS, WIDTH = 1_000_000, 6, 16
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"

mesh = functools.cache(lambda: dp.init_mesh(device_type="cpu"))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.message, self.update = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        # Not x[edges[0]]: one process differentiates that with a slower kernel, which would flatter the ranks.
        messages = self.message(x.index_select(0, edges[0]) - x.index_select(0, edges[1])).relu()
        return x + self.update(torch.zeros(len(x), WIDTH).index_add_(0, edges[1], messages) / NEIGHBOURS)


class MessagePassing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges)
        return x


def sample(count: int, split: bool) -> tuple[Tensor, Tensor]:
    """Points in the unit cube and their features. One process gets them in the curve's order too."""
    random = torch.Generator().manual_seed(0)
    points, features = torch.rand(count, 3, generator=random), torch.randn(count, WIDTH, generator=random)
    if split:
        points, features = dp.shard(points, mesh(), 0), dp.shard(features, mesh(), 0)
    part = dp.partition(points)
    return part.apply(points), part.apply(features)


def edges_of(points: Tensor) -> Tensor:
    nearest = dp.knn(points, points, NEIGHBOURS + 1)[0]  # the first is the point itself
    return torch.stack([nearest[:, 1:], nearest[:, :1].expand(-1, NEIGHBOURS)]).flatten(1)


def own(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, dp.ShardTensor) else tensor


class Training:
    """Forward, backward and an update."""

    def __init__(self, name: str, count: int, split: bool) -> None:
        points, features = sample(count, split)
        if name == "Transolver":
            self.model, self.inputs = Transolver(WIDTH, 1, 3, width=32, depth=2, slices=16), (features, points)
        else:
            self.model, self.inputs = MessagePassing(), (features, edges_of(points))
        self.model = dp.parallelize(self.model, mesh()) if split else self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        with dp.strict():
            loss = (self.model(*self.inputs) - 1).square().mean()
            loss.backward()
        self.loss = loss.item()
        self.optimizer.step()


def first_step(step: Training) -> tuple[int, float, list[float]]:
    """The peak in bytes, with the inputs and the exchange patterns; the loss; the gradients."""
    peak = peak_bytes(step) + sum(own(tensor).nbytes for tensor in step.inputs)
    return peak, step.loss, torch.cat([p.grad.flatten() for p in step.model.parameters()]).tolist()


def share_sent(step: Training) -> float:
    """The bytes that a layer's forward pass sends, over those of the rank's node features."""
    with traffic() as meter, torch.no_grad():
        step.model(*step.inputs)
    return meter.bytes / len(step.model.layers) / own(step.inputs[0]).nbytes


def searching(name: str, count: int, split: bool) -> Step:
    """One process gets the points in random order. The answers of the first queries are checked against all pairs."""
    points = sample(count, True)[0] if split else torch.rand(count, 3)
    whole = (points.full_tensor() if split else points).double()
    distances = torch.cdist(whole[:16], whole, compute_mode="donot_use_mm_for_euclid_dist")
    if name == "knn":
        find, expected = lambda queries: dp.knn(points, queries, 16)[0], distances.topk(16, largest=False).indices
    else:
        radius = (16 / count / (4 / 3 * math.pi)) ** (1 / 3)
        find, expected = lambda queries: dp.radius_search(points, queries, radius), (distances <= radius).nonzero().T
    if not torch.equal(find(points[:16]), expected):
        raise AssertionError(f"{name} found other neighbours than a search of all pairs")
    return functools.partial(find, points)


def step_rows(whole: Team, split: Team, count: int, rounds: int, clock: Callable[[], float]) -> list[list[str]]:
    rows = []
    for name in ("Message passing", "Transolver"):
        whole.prepare(Training, name, count, False)
        split.prepare(Training, name, count, True)
        (alone, loss, gradients), ranks = whole.apply(first_step)[0], split.apply(first_step)
        for _, their_loss, theirs in ranks:
            if not math.isclose(their_loss, loss, rel_tol=1e-4) or math.dist(theirs, gradients) > 1e-2 * math.hypot(
                *gradients
            ):
                raise AssertionError(f"{name}: the ranks' loss or gradients are not those of one process")
        one, two = zip(*[(whole.seconds(1, clock), split.seconds(1, clock)) for _ in range(rounds)])
        peak = max(peak for peak, *_ in ranks)
        times = [f"{statistics.median(seconds):.2f} s" for seconds in (one, two)]
        memory = f"{peak / alone:.2f} ({peak / 2**20:,.0f} of {alone / 2**20:,.0f} MiB)"
        sent = f"{max(split.apply(share_sent)):.1%}" if name == "Message passing" else ""
        rows.append([name, *times, f"{ratio(list(one), list(two)) / 2:.2f}", memory, sent])
    return rows


def search_rows(teams: list[Team], counts: list[int], clock: Callable[[], float]) -> list[list[str]]:
    rows = []
    for name in ("knn", "radius_search"):
        for team in teams:
            times = []
            for count in counts:
                team.prepare(searching, name, count, team.ranks > 1)
                times.append(team.seconds(max(counts) // count // 3 or 1, clock))
            where = "two ranks, partitioned" if team.ranks > 1 else "one process"
            rows.append([f"`{name}`, {where}", *(f"{t:.2f} s" for t in times), f"{times[1] / times[0]:.1f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=FULL_SIZE, help="only the default size is written to the manual")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a rough look on a busy machine")
    options = parser.parse_args()
    if options.points < 1000 or options.rounds < 1:
        parser.error("--points must be at least 1000, and --rounds at least 1")
    clock, counts = time.thread_time if options.cpu_time else time.perf_counter, [options.points // 10, options.points]
    with Team(2) as split:
        with Team(2) as whole:  # each of its ranks runs the whole sample, so that both cores are busy
            steps = step_rows(whole, split, options.points, options.rounds, clock)
        with Team(1) as alone:
            searches = search_rows([alone, split], counts, clock)
    head = [f"Step on {options.points:,} points", "One process", "Two ranks", "Efficiency", "A rank's peak memory"]
    text = "\n\n".join(
        [
            table([*head, "Node features sent by a layer"], steps),
            table(["Search", *(f"{count:,} points" for count in counts), "Growth"], searches),
            f"Measured on {hardware()}.",
        ]
    )
    print(text)
    if options.points == FULL_SIZE and not options.cpu_time:
        write_between_markers(PAGE, "points", text)


if __name__ == "__main__":
    main()
