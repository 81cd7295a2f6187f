"""Random PyTorch programs on ShardTensors, against the same programs in one process. Needs Linux.

    python tests/fuzz --seed 1 --programs 500 --ranks 9
    python tests/fuzz --replay FILE      (programs as this tool prints them, separated by blank lines)

A program is a few lines of Python. They are drawn one at a time and tried on plain tensors, so each is valid.
Then a long-lived pool of gloo ranks runs them, and every variable and every `.grad` is compared on every rank.
Lines that begin with "| " run inside the `forward` of a parallelized module.

Verdicts: ok; wrong; error; hang; refused (a LayoutError on all ranks); gathered (right, with a GatherWarning);
silent (right, but a tensor as large as the domain came to lie on every rank, without a warning).
Exits 1 on any wrong, error or hang.
"""

import argparse
import collections
import math
import os
import sys
import time
import warnings
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # before torch starts threads, which a fork would not copy
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
from drawing import draw
from internals import lower_thresholds
from judging import FAILURES, VERDICTS, Judge
from program import MESHES, Program
from ranks import alone
from shrinking import shrink

# For each `--shrink`, how many results of one kind are shrunk. All wrong values are of one kind, and so are all hangs.
SHRUNK = {"wrong": 20, "hang": 5, "silent": 2, "error": 1, "refused": 1, "gathered": 0}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--programs", type=int, default=200)
    add("--ranks", type=int, choices=MESHES, default=4)
    add("--low-thresholds", action="store_true", help="tiny tensors take the paths of large ones")
    add("--watch-memory", action="store_true", help="even cuts; no rank may make a whole-sized tensor")
    add("--hidden-state", action="store_true", help="also draw calls on one rank, copies, list ops and .data")
    add("--shrink", type=int, default=1, help="failures of each kind to shrink; 20 times as many wrong ones")
    add("--seconds", type=float, default=math.inf, help="draw no more programs after this long")
    add("--hang-after", type=float, default=45, help="seconds after which a program counts as hanging")
    add("--replay", type=Path, help="a file of programs to run instead")
    return parser.parse_args()


def programs(args):
    """Each program with its label. A program is None if drawing it crashed torch."""
    if args.replay:
        for number, block in enumerate(args.replay.read_text().strip().split("\n\n")):
            yield f"block {number}", Program.parse(block)
    else:
        for number in range(args.programs):
            label = f"{args.seed}/{number}"
            yield label, alone(draw, label, args.ranks, args.watch_memory, args.hidden_state)


def show(label, program, result):
    print(f"# {result.verdict} {label}: {result.detail}\n{program}\n", flush=True)


def main():
    args = arguments()
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    if args.low_thresholds:
        lower_thresholds()
    judge, deadline = Judge(args.ranks, args.watch_memory), time.monotonic() + args.seconds
    counts, kinds = collections.Counter(), collections.Counter()
    try:
        for label, program in programs(args):
            if time.monotonic() > deadline:
                break
            result = judge(program, args.hang_after)
            counts[result.verdict if result else "discarded"] += 1
            if not result or result.verdict == "ok":
                continue
            kinds[result.kind] += 1
            if kinds[result.kind] <= args.shrink * SHRUNK[result.verdict]:
                show(label, *shrink(judge, program, result))
            elif result.verdict in FAILURES or args.replay:
                show(label, program, result)
    finally:
        judge.pool.close()
    for (verdict, text), count in sorted(kinds.items()):
        print(f"# {count:4} {verdict} {text}")
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{counts.total() - counts['discarded']} programs: {tally} ({counts['discarded']} more discarded)")
    return int(any(counts[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
