"""Takes the figures of docs/benchmarks.md, and writes them there. Run it on a machine that does nothing else.

Where there are GPUs it takes those of its section "On GPUs" instead, unless DOMAIN_PARALLEL_DEVICE=cpu.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import statistics
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from contenders import Step, TinyOps, first_difference
from measure import Failure, Team, hardware, interleaved, ratio, table, write_between_markers
from workloads import OVERLAPPING, WORKLOADS

DEVICE = os.environ.get("DOMAIN_PARALLEL_DEVICE") or ("cuda" if torch.cuda.device_count() else "cpu")
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
PREFIX = "" if DEVICE == "cpu" else "gpu_"  # of the markers between which the tables go
PEERS = {"PhysicsNeMo": "physicsnemo", "DTensor": "torch"}
ABSENT, BY_HAND = "not installed", "by hand"
COLOURS = {"ours": "#0072b2", "eager": "#56b4e9", "PhysicsNeMo": "#e69f00", "DTensor": "#999999"}


@contextlib.contextmanager
def teams_of(**ranks: int) -> Iterator[dict[str, Team]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Team(count, device=DEVICE)) for name, count in ranks.items()}


def _prepare_checked(team: Team, expected: dict[str, Any], kind: Any, *args: Any) -> str | None:
    """Why the contender cannot be timed, if it cannot."""
    try:
        team.prepare(kind, *args)
        return next(filter(None, (first_difference(found, expected) for found in team.apply(kind.answers))), None)
    except Failure as failure:
        lines = [line for line in str(failure).splitlines() if line and not line[0].isspace()]
        line = next((line for line in reversed(lines) if "Error" in line.split(":")[0]), lines[-1])
        return textwrap.shorten(line.split(". ")[0], 130, placeholder=" ...")


def _reference(team: Team, kind: Any, *args: Any) -> dict[str, Any]:
    team.prepare(kind, "whole", *args)
    return team.apply(kind.answers)[0]


def _require(team: Team, expected: dict[str, Any], *args: Any, library: str = "ours") -> None:
    if reason := _prepare_checked(team, expected, Step, library, *args):
        raise SystemExit(f"{args[0]}: {reason}")


def _contest(teams: dict[str, Team], rounds: int, kind: Any, *args: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The times of those that give the right answer, and why the others do not."""
    expected, failures = _reference(teams["whole"], kind, *args), {}
    for name in teams.keys() - {"whole"}:
        if name in PEERS and not importlib.util.find_spec(PEERS[name]):
            failures[name] = ABSENT
        elif reason := _prepare_checked(teams[name], expected, kind, name, *args):
            # DTensor's convolution takes a cut of the last dim only.
            is_grid = kind is Step and len(WORKLOADS[args[0]].shape) > 3
            if name not in PEERS or not is_grid or _prepare_checked(teams[name], expected, kind, name, *args, -1):
                failures[name] = reason
    return interleaved({name: team for name, team in teams.items() if name not in failures}, rounds), failures


def speed(works: list[str], rounds: int) -> str:
    rows, notes, found = [], {}, {}
    with teams_of(whole=2, ours=2, eager=2, **{BY_HAND: 2}, **dict.fromkeys(PEERS, 2)) as teams:
        for work in works:
            entrants = {name: team for name, team in teams.items() if name != BY_HAND or work.startswith("conv net")}
            times, failures = _contest(entrants, rounds, Step, work)
            found[work] = {name: ratio(times["whole"], times[name]) / 2 for name in times}
            absent = {name: failures.pop(name) for name, reason in list(failures.items()) if reason == ABSENT}
            texts = {name: f"{value:.2f}" for name, value in found[work].items()} | dict.fromkeys(failures, "fails")
            cells = [(texts | absent).get(name, "") for name in ("ours", "eager", BY_HAND, *PEERS)]
            rows.append([work, f"{1e3 * statistics.median(times['whole']):,.0f} ms", *cells])
            for name, reason in failures.items():
                notes.setdefault((name, f"`{reason.replace('`', '')}`"), []).append(work)
            print(*rows[-1], sep="  ", flush=True)
    if works == list(WORKLOADS) and DEVICE == "cpu":
        _plot(found)
    failed = table(
        ["Library", "Fails on", "With"], sorted([name, "; ".join(on), why] for (name, why), on in notes.items())
    )
    head = ["Work", "One process", "Ours, captured", "Ours, eager", "By hand", *PEERS]
    return f"{table(head, rows)}\n\n{failed if notes else ''}".strip()


def _plot(found: dict[str, dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.subplots()
    for at, (name, colour) in enumerate(COLOURS.items()):
        places = [row + (at - 1.5) * 0.22 for row in range(len(found))]
        label = {"ours": "ours, captured", "eager": "ours, eager"}.get(name, name)
        bars = axes.barh(places, [row.get(name, 0) for row in found.values()], 0.2, color=colour, label=label)
        labels = [f"{row[name]:.2f}" if name in row else "fails" for row in found.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_yticks(range(len(found)), list(found))
    axes.set(xlabel="Efficiency on two ranks (1 is twice as fast as one process)", ylim=(len(found) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def tiny_ops(works: list[str], rounds: int) -> str:
    with teams_of(whole=2, eager=2, **dict.fromkeys(PEERS, 2)) as teams:
        times, failures = _contest(teams, rounds, TinyOps)
    cells = [failures.get(name) or f"{1e6 * statistics.median(times[name]) / TinyOps.COUNT:.1f} µs" for name in teams]
    return table(["Plain tensor", "Ours", *PEERS], [cells])


def _held(team: Team) -> int:
    return team.peak() + max(team.apply(Step.bytes_held))


def memory(works: list[str], rounds: int) -> str:
    rows = []
    with teams_of(whole=1, two=2, four=4) as teams:
        for work in works:
            expected = _reference(teams["whole"], Step, work)
            for name in ("two", "four"):
                _require(teams[name], expected, work)
            whole, (messages, sent) = _held(teams["whole"]), max(teams["two"].apply(Step.traffic))
            shares = [f"{_held(teams[name]) / whole:.2f}" for name in ("two", "four")]
            rows.append([work, f"{whole / 1e6:,.0f} MB", *shares, str(messages), f"{sent:,}"])
            print(*rows[-1], sep="  ", flush=True)
    return table(["Work", "One process", "2 ranks", "4 ranks", "Messages", "Bytes"], rows)


def one_rank(works: list[str], rounds: int) -> str:
    rows = []
    with teams_of(whole=1, ours=1, eager=1) as teams:
        for work in works:
            expected = _reference(teams["whole"], Step, work)
            for name in ("ours", "eager"):
                _require(teams[name], expected, work, library=name)
            times = interleaved(teams, rounds)
            rows.append([work, *(f"{ratio(times[name], times['whole']):.2f}" for name in ("ours", "eager"))])
            print(*rows[-1], sep="  ", flush=True)
    return table(["Work", "Captured", "Eager"], rows)


def growth(works: list[str], rounds: int) -> str:
    rows = []
    with teams_of(whole=2, ours=2, whole_large=2, ours_large=2) as teams:
        for work in ("conv net, 256x256", "our FNO, 512x512", "solver, 2048x2048"):
            for suffix, scale in (("", 0.25), ("_large", 2.5)):
                _require(
                    teams["ours" + suffix],
                    _reference(teams["whole" + suffix], Step, work, None, scale),
                    work,
                    None,
                    scale,
                    library="eager",
                )
            times, row = interleaved(teams, rounds), [work.split(",")[0]]
            row += [f"{ratio(times[name + '_large'], times[name]):.1f}" for name in ("whole", "ours")]
            row += [f"{_held(teams[name + '_large']) / _held(teams[name]):.1f}" for name in ("whole", "ours")]
            sent = [max(size for _, size in teams[name].apply(Step.traffic)) for name in ("ours", "ours_large")]
            rows.append([*row, f"{sent[1] / sent[0]:.2f}"])
    return table(["Work", "Time, one process", "Time, ours", "Memory, one process", "Memory, ours", "Traffic"], rows)


def overlap(works: list[str], rounds: int) -> str:
    from overlap import BANDWIDTH, LATENCY, LinkedStep

    rows = []
    with teams_of(fast=2, slow=2, blocking=2) as teams:
        for work in OVERLAPPING:
            for link, team in teams.items():
                team.prepare(LinkedStep, work, link)
            fast, slow, blocking = map(statistics.median, interleaved(teams, 2 * rounds).values())
            times = (f"{1e3 * seconds:.0f} ms" for seconds in (fast, slow, blocking))
            rows.append([work, *times, f"{(blocking - slow) / (blocking - fast):.0%}"])
    link = f"{1e3 * LATENCY:.0f} ms and {BANDWIDTH / 1e6:.0f} MB/s"
    return table(["Messages", "No delay", f"Over {link}", "The same, waiting at once", "Hidden"], rows)


def compiled(works: list[str], rounds: int) -> str:
    rows = []
    with teams_of(whole=1) as reference, teams_of(eager=2, compiled=2) as teams:
        for work in ("UNet, 512x512", "our DiT, 4,096 tokens", "our FNO, 512x512"):
            expected = _reference(reference["whole"], Step, work)
            for name, team in teams.items():
                _require(team, expected, work, None, 1, name == "compiled", library="eager")
            times = interleaved(teams, rounds)
            cells = [f"{1e3 * statistics.median(times[name]):,.0f} ms" for name in teams]
            rows.append([work, *cells, f"{ratio(times['eager'], times['compiled']):.2f}"])
    return table(["Work", "Eager", "Compiled", "Speed-up"], rows)


def planning(works: list[str], rounds: int) -> str:
    import planning

    planning.seconds_to_plan(8)  # torch's own first calls
    sizes, steps = [64, 256, 1024], [5_000, 10_000, 20_000, 30_000]
    seconds = [f"{1e3 * planning.seconds_to_plan(ranks):.0f} ms" for ranks in sizes]
    torch.set_num_threads(1)
    clouds = [2_000, 4_000, 20_000]
    costs = [f"{planning.cost_of_new_counts(points):.2f}" for points in clouds]
    objects = [f"{count:,}" for count in planning.objects_held(steps)]
    return "\n\n".join(
        [
            table(["Ranks", *(f"{n:,}" for n in sizes)], [["First step", *seconds]]),
            table(["Points", *(f"{n:,}" for n in clouds)], [["A new count against a fixed one", *costs]]),
            table(["Steps", *(f"{n:,}" for n in steps)], [["Objects alive", *objects]]),
        ]
    )


SECTIONS: list[Callable[[list[str], int], str]] = [speed, tiny_ops, memory, one_rank]
if DEVICE == "cpu":
    SECTIONS += [growth, overlap, compiled, planning]


def main() -> None:
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)}; by default all")
    parser.add_argument("--work", default="", help="only workloads with this in their name; nothing is then written")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    works = [work for work in WORKLOADS if options.work in work]
    if not works or options.rounds < 1 or not sections.keys() >= set(options.sections):
        parser.error(f"the sections are {', '.join(sections)}, and the workloads {'; '.join(WORKLOADS)}")
    torch.set_num_threads(1)
    for name in options.sections or sections:
        text = sections[name](works, options.rounds)
        print(f"\n{name}\n{text}\n", flush=True)
        if not options.work:
            write_between_markers(PAGE, PREFIX + name, text)
    if not options.work and "speed" in (options.sections or sections):
        installed = importlib.util.find_spec("physicsnemo")
        peer = f", PhysicsNeMo {importlib.metadata.version('nvidia-physicsnemo')}" if installed else ""
        write_between_markers(PAGE, PREFIX + "hardware", f"Taken on {hardware(DEVICE)}{peer}.")


if __name__ == "__main__":
    main()
