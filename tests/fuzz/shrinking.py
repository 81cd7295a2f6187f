"""Cuts a failing program down to the few lines that make it fail."""

import re
import time

from program import INSIDE, NAME

DEFINITION = re.compile(r"(?:\| )?([xpwv]\d+) = (.*)")
SECONDS, HANG_AFTER = 15, 10  # for all tries, and for one


def without(lines, at):
    """The lines but for one, and for all that need what it defines."""
    kept, gone = [], set()
    for number, line in enumerate(lines):
        if number != at and not gone & set(NAME.findall(line)):
            kept.append(line)
        elif defined := DEFINITION.match(line):
            gone.add(defined[1])
    return kept


def simpler(lines):
    """Smaller programs: without a line, with a line bypassed, or with less of a line."""
    for at, line in reversed(list(enumerate(lines))):
        defined = DEFINITION.match(line)
        if defined and defined[1] == "x0":
            continue
        yield without(lines, at)
        if defined:
            for operand in dict.fromkeys(NAME.findall(defined[2])):
                yield lines[:at] + [re.sub(rf"\b{defined[1]}\b", operand, text) for text in lines[at + 1 :]]
        if line.endswith(".backward()") and len(names := NAME.findall(line)) > 1:
            form = "loss({}).backward()" if line.startswith("loss") else "{}.sum().backward()"
            yield from (lines[:at] + [form.format(name)] + lines[at + 1 :] for name in names)
    if any(line.startswith(INSIDE) for line in lines):
        yield [line.removeprefix(INSIDE) for line in lines]


def shrink(judge, program, result):
    """The smallest program found whose result is of the same kind, and that result."""
    deadline, tried = time.monotonic() + SECONDS, set()
    candidates = simpler(program.lines)
    while time.monotonic() < deadline and (lines := next(candidates, None)) is not None:
        if tuple(lines) not in tried:
            tried.add(tuple(lines))
            found = judge(candidate := program._replace(lines=lines), HANG_AFTER)
            if found and found.kind == result.kind:
                program, result, candidates = candidate, found, simpler(lines)
    return program, result
