"""A program in the making, and the small random choices from which its lines are built."""

import collections
import contextlib
import itertools
import math
import random

import torch
from program import DECLARATION, INSIDE, MESHES, NAME, variables, vocabulary

STATEMENT = "!"  # begins a drawn text that is no expression


def listed(numbers):
    return ", ".join(map(str, numbers))


def addresses(t):
    """The addresses of a plain tensor's elements, in units of four bytes or of one element, whichever is less."""
    size = t.element_size()
    offsets = torch.arange(t.untyped_storage().nbytes() // size).as_strided(t.shape, t.stride(), t.storage_offset())
    return (offsets.reshape(-1, 1) * size + torch.arange(0, size, 4)).flatten().tolist()


def clashes(target, source=None):
    """Whether torch leaves a write undefined, since the target overlaps itself or its source."""
    written = addresses(target)
    if len(set(written)) < len(written):
        return True
    if source is None or source.untyped_storage().data_ptr() != target.untyped_storage().data_ptr():
        return False
    return not set(addresses(source)).isdisjoint(written)


class Draft:
    """The lines so far, and their variables in one process. With `even`, inputs are larger and are cut evenly."""

    def __init__(self, seed, ranks, even):
        self.random, self.even = random.Random(seed), even
        self.mesh = self.one(*MESHES[ranks], "line")
        self.parts = MESHES[ranks][self.mesh]
        self.scope, self.lines, self.count = vocabulary(), [], collections.Counter()
        self.split = set()  # the names whose values come from a split tensor or from a factory in `forward`
        self.inside = False

    def declare_inputs(self):
        extra = 8 if self.even else 0
        rows, columns = self.random.randint(4, 12) + extra, self.random.randint(4, 9) + extra
        batch, channels = self.random.randint(1, 2), self.random.randint(1, 4)
        shapes = [(batch, channels, rows, columns)] * 3 + [(channels, rows, columns), (rows, columns), (rows, columns)]
        if len(self.parts) == 1:
            shapes.append((rows * 2,))
        self.shape = self.one(*shapes, (batch, rows, rows))
        for at in range(self.one(1, 1, 2, 2, 3)):
            grad = ".requires_grad_()" if self.random.random() < (0.8 if at == 0 else 0.5) else ""
            self.declare("x", f"cut(rand({self.seed()}, {listed(self.shape)}), {self.cut(self.shape)}){grad}")

    def seed(self):
        return self.random.randrange(1000)

    def one(self, *options):
        return self.random.choice(options)

    def number(self):
        return self.one(0.3, 0.7, -0.6, 1.5, 2.0, -1.0)

    def sizes(self, extent, parts):
        if self.random.random() < 0.2 or self.even:
            full = math.ceil(extent / parts)
            return tuple(min(full, max(extent - at * full, 0)) for at in range(parts))
        bounds = [0, *sorted(self.random.randint(0, extent) for _ in range(parts - 1)), extent]
        return tuple(b - a for a, b in itertools.pairwise(bounds))

    def cut(self, shape):
        """The last two arguments of `cut`: dims and sizes."""
        dims = list(range(len(shape)))[-2 if self.random.random() < 0.85 else 0 :]
        if len(self.parts) == 1 or len(dims) < 2 or self.random.random() < 0.1:
            dim = self.random.choice(dims)
            return f"{dim}, {self.sizes(shape[dim], math.prod(self.parts))}"
        dims = tuple(self.random.sample(dims, 2))
        return f"{dims}, {tuple(self.sizes(shape[d], n) for d, n in zip(dims, self.parts))}"

    def declare(self, kind, text):
        name = f"{kind}{self.count[kind]}"
        self.count[kind] += 1
        exec(line := f"{name} = {text}", self.scope)
        self.lines.append(line)
        if kind == "x":
            self.split.add(name)
        return name

    def plain(self, shape, kinds="pw"):
        """Declare a plain tensor or a parameter."""
        kind, numbers = self.random.choice(kinds), listed((self.seed(), *shape))
        return self.declare(kind, f"{'param' if kind == 'w' else 'rand'}({numbers})")

    def pick(self, test=lambda t: True, real=True, plain=0.12):
        """A variable's name and value, more likely a recent one's. Raises IndexError if none passes the test."""
        names = [
            name
            for name, t in variables(self.scope).items()
            if test(t) and (not real or t.is_floating_point()) and (name in self.split or self.random.random() < plain)
        ]
        name = self.random.choices(names, [1.5**at for at in range(len(names))])[0]
        return name, self.scope[name]

    def dim(self, t):
        return (
            self.random.randrange(t.ndim)
            if self.random.random() < 0.5
            else self.random.randrange(max(t.ndim - 2, 0), t.ndim)
        )

    def dims(self, t):
        return tuple(sorted({self.dim(t) for _ in range(self.random.randint(1, 3))}))

    def subscript(self, t):
        def part(n):
            a, b = sorted((self.random.randint(0, n), self.random.randint(0, n)))
            return self.one(":", ":", ":", "1:", ":-1", "1:-1", f"{a}:{b + 1}", "::2", "1::3", "0", "-1", f"{a % n}")

        count = self.random.randint(1, t.ndim)
        parts = ", ".join(map(part, t.shape[-count:]))
        return f"[..., {parts}]" if count < t.ndim else f"[{parts}]"

    def operand(self, shape):
        """An expression that broadcasts to `shape`."""

        def fits(t):
            return t.ndim <= len(shape) and all(n in (1, m) for n, m in zip(t.shape[::-1], shape[::-1]))

        if (roll := self.random.random()) < 0.55:
            with contextlib.suppress(IndexError):
                return self.pick(fits, real=self.random.random() < 0.8, plain=0.7)[0]
        if roll < 0.75:  # a window of a larger tensor
            with contextlib.suppress(IndexError):
                name, t = self.pick(lambda t: t.ndim == len(shape) > 0 and all(n >= m for n, m in zip(t.shape, shape)))
                starts = [self.random.randint(0, n - m) for n, m in zip(t.shape, shape)]
                parts = (":" if n == m else f"{a}:{a + m}" for a, n, m in zip(starts, t.shape, shape))
                return f"{name}[{listed(parts)}]"
        return self.plain(
            [n if self.random.random() < 0.6 else 1 for n in shape][self.random.randint(0, len(shape) // 2) :]
        )

    def indices(self, size, *shape, distinct=False):
        """A variable that indexes a dim of `size`: an old one, a plain one or a split one."""

        def fit(t):
            return t.dtype == torch.int64 and t.ndim == len(shape) and t.numel() and 0 <= t.min() <= t.max() < size

        if distinct:
            return self.declare("p", f"rand({self.seed()}, {size}).argsort()[:{shape[0]}]")
        if self.random.random() < 0.5:
            with contextlib.suppress(IndexError):
                return self.pick(fit, real=False, plain=1)[0]
        text = f"ints({self.seed()}, {size}, {listed(shape)})"
        return (
            self.declare("p", text)
            if self.random.random() < 0.5
            else self.declare("x", f"cut({text}, {self.cut(shape)})")
        )

    def add(self, text):
        """Run a statement or an expression, and make it the next line."""
        name = None if text.startswith(STATEMENT) else f"v{self.count['v']}"
        exec(line := f"{name} = {text}" if name else text.removeprefix(STATEMENT), self.scope)
        if name:
            t = self.scope[name]
            small = t.numel() <= 3000 and t.ndim <= 5 and (t.numel() or self.random.random() < 0.1)
            if not (small and bool((t.detach().to(torch.complex128).abs() < 1e4).all())):
                raise ValueError("not a useful value")
            self.count["v"] += 1
            if self.split & set(NAME.findall(text)) or "cut(" in text or (self.inside and not NAME.search(text)):
                self.split.add(name)
        self.lines.append(INSIDE + line if self.inside else line)

    def attempt(self, draw):
        """Add the line that `draw` gives, unless torch refuses it. Returns whether it did."""
        before = len(self.lines)
        try:
            self.add(draw())
        except Exception:
            self.scope.pop(f"v{self.count['v']}", None)
        used = set() if DECLARATION.match(self.lines[-1]) else set(NAME.findall(self.lines[-1]))
        for line in self.lines[before:]:  # drop the operands that were made for options not taken
            if DECLARATION.match(line) and (name := line.split()[0]) not in used:
                self.lines.remove(line)
                del self.scope[name]
        return len(self.lines) > before
