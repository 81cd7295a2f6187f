"""Draws a program, line by line, from families of ops.

The order of the random choices fixes a seed's program. Put new families behind a flag, to keep old seeds' programs.
"""

import collections
import contextlib
import math
import re

from draft import STATEMENT, Draft, clashes, listed
from program import NAME, Program, variables

WEIGHTS = {
    "view": 16,
    "unary": 6,
    "binary": 12,
    "write": 22,
    "reduce": 10,
    "assemble": 7,
    "factory": 8,
    "window": 5,
    "norm": 3,
    "product": 6,
    "fourier": 3,
    "index": 7,
    "cast": 2,
    "autograd": 7,
    "layout": 2,
    "again": 3,
}
HIDDEN_STATE_WEIGHTS = {"on_one_rank": 14, "copies": 6, "foreach": 6, "data": 6}


def draw(seed, ranks, even, hidden_state):
    return Drawer(seed, ranks, even).program(WEIGHTS | HIDDEN_STATE_WEIGHTS if hidden_state else WEIGHTS)


class Drawer(Draft):
    """Each family is a method that returns an expression, or a statement marked by "!". An option may be listed
    several times, to make it more likely. A line that torch refuses is drawn again.
    """

    def view(self):
        a, t = self.pick(real=False)
        if t.is_complex() and self.random.random() < 0.6:
            return self.one(f"{a}.real", f"{a}.imag", f"{a}.conj()", f"torch.view_as_real({a})")
        if not t.ndim:
            return self.one(f"{a}[None]", f"{a}.view(1, 1)", f"{a}.expand{self.shape}", f"{a}.detach()", f"{a}[...]")
        d, e, left, shape = self.dim(t), self.dim(t), t.numel(), []
        while left > 1 and len(shape) < 3:
            shape.append(self.random.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        factor = self.random.choice([n for n in range(1, t.shape[d] + 1) if t.shape[d] % n == 0])
        grown = [self.random.choice(self.shape) if n == 1 else n for n in t.shape]
        return a + self.one(
            *[self.subscript(t)] * 8,
            f".transpose({d}, {e})",
            f".permute{tuple(self.random.sample(range(t.ndim), t.ndim))}",
            f".reshape{(*shape, left)}",
            f".view{(*shape, left)}",
            f".flatten({min(d, e)}, {max(d, e)})",
            ".reshape(-1)",
            ".flatten(-2)",
            f".unflatten({d}, ({factor}, -1))",
            f".unsqueeze({d})",
            ".squeeze()",
            f".expand({grown})",
            f".chunk(2, {d})[{self.one(0, -1)}]",
            f".split(2, {d})[{self.one(0, 1, -1)}]",
            f".unbind({d})[-1]",
            ".detach()",
            ".data",
            ".contiguous()",
            ".clone()",
            ".clone()",
            ".mT",
            f".reshape{self.shape}",
            self.one(
                f".diagonal(0, {d}, {e})", f".unfold({d}, 2, 2)", ".contiguous(memory_format=torch.channels_last)"
            ),
        )

    def unary(self):
        a, _ = self.pick(real=self.random.random() < 0.7)
        k = self.number()
        return self.one(
            f"{a}.sin()",
            f"{a}.tanh()",
            f"{a} * {k}",
            f"{a} / {k}",
            f"-{a}",
            f"{a} + {k}",
            f"{a}.square()",
            f"{a}.clone()",
            f"F.gelu({a})",
            f"{a}.relu()",
            f"{a}.abs()",
            f"{k} - {a}",
            f"{a}.clamp(max={k})",
            f"{a}.tril()",
            f"{a} > {k}",
        )

    def binary(self):
        a, t = self.pick(real=self.random.random() < 0.8)
        b = self.pick(plain=0.5)[0] if self.random.random() < 0.3 else self.operand(t.shape)
        a, b = self.random.sample([a, b], 2)
        return self.one(
            *[f"{a} + {b}", f"{a} * {b}"] * 4,
            f"{a} - {b}",
            f"{a} / ({b}.square() + 1)",
            f"torch.maximum({a}, {b})",
            f"torch.add({a}, {b}, alpha={self.number()})",
            f"torch.where({a} > 0.1, {a}, {b})",
            f"{a} * {b}.sum().item()",
            f"torch.addcmul({a}, {b}, {self.operand(t.shape)})",
            f"F.mse_loss(*torch.broadcast_tensors({a}, {b}))",
            f"{a}.expand_as({b})",
            f"{a}[..., None] * {b}.reshape(-1)[:5]",
        )

    def write(self):
        a, t = self.pick(real=self.random.random() < 0.75, plain=0.35)
        target = a + (self.subscript(t) if t.ndim and self.random.random() < 0.55 else "")
        view = eval(target, self.scope)
        b, k = self.operand(view.shape), self.number()
        if clashes(view, eval(b, self.scope)) or (
            a not in self.split and b[:2] in self.split and self.random.random() < 0.9
        ):
            return None
        options = [
            *[f"{target}.add_({b})", f"{target}.mul_({b})", f"{target}.copy_({b})", f"{target}.mul_({k})"] * 2,
            f"{target}.add_({k})",
            f"{target}.fill_({k})",
            f"{target}.zero_()",
            f"{target}.clamp_(max={k})",
            f"{target}.tanh_()",
            f"{target}.relu_()",
            f"{target}.masked_fill_({b} > 0.1, {k})",
            f"{target}.sub_({b}, alpha={k})",
            f"{target}[{target} > 0.1] = {k}",
            f"{target}[{target} > 0.1] *= {k}",
            f"{target}.sub_({target}.mean())",
            f"torch.mul({target}, {b}, out={target})",
            f"torch._foreach_add_([{target}], [{b}])",
            f"{target}.add_({target})",
            f"{a}.data.mul_({k})" if not t.requires_grad or t.is_leaf else f"{target}.neg_()",
        ]
        if target != a:
            options += [f"{target} = {b}", f"{target} += {b}", f"{target} = {k}"] * 3
        if not view.is_floating_point():
            options += [f"{target}.copy_({target}.flip(-1))", f"{target}.fill_(1)", f"{target}.floor_divide_(2)"] * 4
        if view.ndim and view.numel() and self.random.random() < 0.2:
            d = self.dim(view)
            rows = self.indices(view.shape[d], n := self.random.randint(1, view.shape[d]), distinct=True)
            source = self.operand(shape := (*view.shape[:d], n, *view.shape[d + 1 :]))
            source, at = f"{source}.expand({list(shape)}).clone()", f"[{':, ' * d}{rows}]"
            options = [
                f"{target}.index_add_({d}, {rows}, {source})",
                f"{target}{at} = {source}",
                f"{target}{at} += {source}",
                f"{target}.index_fill_({d}, {rows}, {k})",
                f"{target}.index_copy_({d}, {rows}, {source})",
                f"{target}.cumsum_({d})",
                f"{target}.scatter_({d}, {target}.argmax({d}, True), {k})",
            ]
        if a[0] == "v" and self.random.random() < 0.05:
            options = [f"{a}.unsqueeze_(0)", f"{a}.transpose_(0, -1)", f"{a}.squeeze_()", f"{a}.detach_()"]
        guard = (t.requires_grad and (t.is_leaf or a[0] != "v")) or self.random.random() < 0.08
        return STATEMENT + ("with torch.no_grad(): " if guard else "") + self.random.choice(options)

    def reduce(self):
        a, t = self.pick(real=self.random.random() < 0.85)
        if not t.ndim or self.random.random() < 0.25:
            return f"{a}.{self.one('sum', 'sum', 'mean', 'mean', 'max', 'norm', 'std', 'argmax')}()"
        d, over = self.dim(t), f"{self.dims(t)}, keepdim={self.one(True, True, False)}"
        return a + self.one(
            *[f".sum({over})", f".mean({over})"] * 6,
            f".amax({over})",
            f".amin({over})",
            f".var({over})",
            f".norm(2, {over})",
            f".logsumexp({over})",
            f".softmax({d})",
            f".log_softmax({d})",
            f".cumsum({d})",
            f".max({d})[{self.one(0, 1)}]",
            f".tanh().prod({d})",
            f".sort(dim={d}, stable=True)[{self.one(0, 1)}]",
            f".gt(0.1).sum({over})",
            f".gt(0.9).any({d})",
            f".argmin({d})",
            f".diff(dim={d})",
            f".sum_to_size({[1] * (t.ndim - 1) + [t.shape[-1]]})",
        )

    def assemble(self):
        a, t = self.pick(lambda t: t.ndim, real=self.random.random() < 0.8)
        d = self.dim(t)
        like = f"{self.operand(t.shape)}.expand({list(t.shape)})"
        other = self.pick(
            lambda u: u.ndim == t.ndim and u.shape[:d] + u.shape[d + 1 :] == t.shape[:d] + t.shape[d + 1 :], plain=1
        )[0]
        pads = tuple(self.one(0, 0, 1, 1, 2, -1) for _ in range(2 * self.random.randint(1, min(2, t.ndim))))
        return self.one(
            f"torch.cat([{a}, {other}], {d})",
            f"torch.cat([{other}, {a}, {like}], {d})",
            f"torch.stack([{a}, {like}], {d})",
            f"{a}.roll({self.random.randint(-3, 3)}, {d})",
            f"{a}.flip({self.dims(t)})",
            f"F.pad({a}, {pads}, value={self.number()})",
            f"F.pad({a}, {tuple(map(abs, pads))}, {self.one('reflect', 'replicate', 'circular')!r})",
            f"F.pad({a}, {pads})",
            f"{a}.repeat({[self.one(1, 1, 2) for _ in t.shape]})",
            f"{a}.repeat_interleave(2, {d})",
            f"torch.stack({a}.unbind({d})[::-1], {self.dim(t)})",
            f"torch.cat({a}.chunk(3, {d})[::-1], {d})",
        )

    def factory(self):
        a, t = self.pick(real=False)
        shape = list(self.one(t.shape, t.shape, self.shape, self.shape[-2:], [self.one(n, 1, n + 2) for n in t.shape]))
        n, (rows, columns), k = self.random.choice(self.shape), (self.shape * 2)[-2:], self.number()
        return self.one(
            *[f"torch.zeros({shape})"] * 3,
            f"torch.ones({shape})",
            f"torch.full({shape}, {k})",
            f"torch.empty({shape}).fill_({k})",
            f"torch.arange({n})",
            f"torch.arange({float(n)})",
            f"torch.linspace(0, 1, {columns})",
            f"torch.linspace(-1, 1, {rows})[:, None]",
            f"torch.meshgrid(torch.arange({float(rows)}), torch.linspace(0, 1, {columns}), indexing='ij')"
            f"[{self.one(0, 1)}]",
            f"torch.linspace(0, 1, {rows})[:, None] + torch.arange({columns})",
            f"torch.zeros({shape}, dtype=torch.complex128)",
            f"torch.zeros_like({a})",
            f"torch.full_like({a}, {k})",
            f"{a}.new_zeros({shape})",
            f"{a}.new_ones({shape})",
            f"torch.zeros({shape}).requires_grad_()",
            "torch.zeros(())",
        )

    def window(self):
        a, t = self.pick(lambda t: t.ndim >= 2)
        n = 2 if t.ndim == 4 or (t.ndim == 3 and self.random.random() < 0.5) else 1
        k, s, channels = self.one(1, 2, 3, 3), self.one(1, 1, 2), t.shape[-n - 1]
        pad, out = self.random.randint(0, k // 2), self.one(channels, 2)
        if self.random.random() < 0.5:
            bias, up = self.one("None", self.plain([out], "w")), self.random.random() < 0.3
            weight = self.plain([channels, out, *[k] * n] if up else [out, channels, *[k] * n], "wwp")
            return f"F.conv{'_transpose' if up else ''}{n}d({a}, {weight}, {bias}, {s}, {pad})"
        factors, mode = (0.7, 1.0, 1.5, 2.0), "bilinear" if t.ndim == 4 else "linear"
        return self.one(
            f"F.avg_pool{n}d({a}, {k}, {s}, {pad})",
            f"F.max_pool{n}d({a}, {k}, {s}, {pad})",
            f"F.adaptive_avg_pool{n}d({a}, {self.one(1, 3)})",
            f"F.interpolate({a}, scale_factor={self.one(*factors)})",
            f"F.unfold({a}, {k}, padding={pad})",
            f"F.interpolate({a}, scale_factor={self.one(*factors)}, mode={mode!r})",
        )

    def norm(self):
        a, t = self.pick(lambda t: t.ndim >= 2)
        kind, last = self.one("group", "layer", "batch", "instance", "rms"), list(t.shape[-self.one(1, 2) :])
        if kind in ("layer", "rms"):
            return f"F.{kind}_norm({a}, {last}, {self.one('None', self.plain(last, 'w'))}, eps={self.one(0.3, 0.7)})"
        affine = ", ".join(self.plain([t.shape[1]], "w") for _ in "wb")
        if kind == "group":
            return f"F.group_norm({a}, {self.one(1, t.shape[1])}, {affine}, {self.one(0.3, 0.7)})"
        running = f"{self.plain([t.shape[1]], 'p')}, {self.declare('p', f'torch.ones({t.shape[1]})')}"
        return f"F.{kind}_norm({a}, {running}, {affine}, {self.one(True, True, False)}, {self.one(0.3, 0.7)}, 0.3)"

    def product(self):
        a, t = self.pick(lambda t: t.ndim)
        m, n, roll = self.one(2, 3, *self.shape), t.shape[-1], self.random.random()
        if roll < 0.2:
            return self.one(
                f"{a} @ {self.plain([n, m])}", f"F.linear({a}, {self.plain([m, n], 'w')}, {self.plain([m], 'w')})"
            )
        if roll < 0.35 and t.ndim > 1:
            return f"{self.plain([m, t.shape[-2]])} @ {a}"
        b, u = self.pick(lambda t: t.ndim, plain=0.5)
        if roll < 0.7:
            return self.one(
                f"{a} @ {b}",
                f"{a} @ {b}.mT",
                f"{a}.mT @ {b}",
                f"{b} @ {a}",
                f"torch.dot({a}.flatten(), {b}.flatten())",
                f"F.scaled_dot_product_attention({a}, {b}, {b}, is_causal={self.one(True, False)}, "
                f"scale={self.one(0.3, 0.7)})",
            )
        left, right = "abcde"[: t.ndim], ""
        for size, new in zip(u.shape, "vwxyz"):
            same = [letter for letter, extent in zip(left, t.shape) if extent == size and letter not in right]
            right += self.random.choice(same) if same and self.random.random() < 0.85 else new
        kept = [letter for letter in dict.fromkeys(left + right) if self.random.random() < 0.65]
        return f"torch.einsum('{left},{right}->{''.join(self.random.sample(kept, len(kept)))}', {a}, {b})"

    def fourier(self):
        a, t = self.pick(lambda t: t.ndim, real=False)
        d = self.dim(t)
        if t.is_complex():
            return "torch.fft." + self.one(
                f"ifft({a}, dim={d})", f"irfft2({a}, {self.shape[-2:]})", f"irfft({a}, dim={d})", f"ifft2({a})"
            )
        return "torch.fft." + self.one(
            f"rfft2({a})", f"fft({a}, dim={d})", f"rfft({a}, dim={d})", f"fft2({a})", f"fftshift({a})"
        )

    def index(self):
        a, t = self.pick(lambda t: t.ndim and t.numel(), plain=0.3)
        d, roll = self.dim(t), self.random.random()
        if roll < 0.3:
            mask = f"{self.operand(t.shape)}.expand({list(t.shape)}) > 0.1"
            return self.one(
                f"{a}[{mask}]", f"{a}[{a} > 0.1]", f"{a}.masked_fill({mask}, 0.3)", f"{a}[({mask}).flatten(1)[:, 0]]"
            )
        if roll < 0.45:
            at = self.indices(t.shape[d], *t.shape)
            return self.one(
                f"{a}.gather({d}, {at})",
                f"{a}.scatter_add({d}, {at}, {a})",
                f"torch.zeros({list(t.shape)}).scatter_add({d}, {at}, {a})",
            )
        rows = self.indices(t.shape[d], self.one(t.shape[d], t.shape[d], 3, 11))
        rows += self.one("", "", "", "[1:]", "[:-1]", ".flip(0)")
        return self.one(
            f"{a}[{':, ' * d}{rows}]",
            f"{a}.index_select({d}, {rows})",
            f"{a}.index_add({d}, {rows}, {a}.index_select({d}, {rows}))",
            f"torch.zeros({list(t.shape)}).index_add_({d}, {rows}, {a})",
            f"{a}[..., {rows}, {rows}]",
            f"{a}.flatten()[{rows}]",
        )

    def cast(self):
        a, _ = self.pick(real=False)
        return a + self.one(
            ".float()", ".double()", ".double()", ".mul(3.1).long()", ".to(torch.complex128)", ".gt(0.1).int()"
        )

    def autograd(self):
        a, t = self.pick(lambda t: t.requires_grad, real=False, plain=0.4)
        b, _ = self.pick(lambda t: t.requires_grad, real=False, plain=1)
        c, k = self.pick(plain=0.5)[0], self.number()
        reentrant = self.one(True, False, False)
        return self.one(
            *[f"torch.autograd.grad(loss({a}), {b}, create_graph=True)[0]"] * 3,
            f"torch.autograd.grad({a}.sum(), {b}, retain_graph=True)[0]",
            f"torch.autograd.grad({a}, {b}, torch.ones_like({a}), create_graph=True)[0]",
            f"!loss({a}).backward(retain_graph=True)",
            f"!{a}.mean().backward(retain_graph=True)",
            # A copy, since torch may or may not take the given gradient's memory for a `.grad`.
            f"!{a}.backward({self.operand(t.shape)}.detach().clone().expand({list(t.shape)}), retain_graph=True)",
            f"!loss({a}).backward(inputs=[{b}], retain_graph=True)",
            f"!{a}.retain_grad()",
            f"!{a}.register_hook(lambda g: g * {k})",
            f"!{a}.register_hook(lambda g: g - g.mean())",
            f"!{a}.register_hook(lambda g: g + {self.plain(t.shape, 'p')})",
            f"{b}.grad[...]",
            f"!{b}.grad.mul_({k})",
            f"!with torch.no_grad(): {b} -= 0.1 * {b}.grad",
            f"{c}.detach().requires_grad_()",
            f"Twice.apply({a})[{self.one(0, 1)}]",
            *[f"checkpoint(lambda {a}, {c}: {self.within(a, c)}, {a}, {c}, use_reentrant={reentrant})"] * 3,
        )

    def within(self, a, c):
        """The body of a checkpointed function of two variables."""
        shape = list(self.scope[a].shape)
        return self.one(
            f"({a} * {c}).sin()",
            f"({a}.sum() * {c}).tanh()",
            f"(torch.ones({shape}).add_({a}) * {a}).sin()",
            f"{a}.sin().mean(-1).square()",
            f"({a} * torch.linspace(0, 1, {[1, *shape][-1]})).sin().roll(1, -1) * {a}",
            f"({a} * {self.plain(shape[-1:], 'w')}).sin()",
        )

    def layout(self):
        a, t = self.pick(lambda t: t.ndim and t.numel(), real=False, plain=0.5)
        return self.one(*[f"cut({a}, {self.cut(t.shape)})"] * 3, f"whole({a})", f"replicate({a})")

    def again(self):
        """An earlier line with other numbers: plans and index patterns are cached."""
        text = self.random.choice([line for line in self.lines if re.match(r"(\| )?v\d+ = ", line)]).split(" = ", 1)[1]
        return re.sub(r"\b(0\.[37]|1\.5|2\.0)\b", lambda _: str(self.one(0.3, 0.7, 1.5)), text)

    def on_one_rank(self):
        """A call that sends nothing, and so must change nothing that the ranks later do together."""
        a, t = self.pick(real=False)
        shape = self.one(t.shape, self.shape, [self.random.choice(self.shape)]) or self.shape
        options = [
            f"repr({a})",
            *[f"shard(rand({self.seed()}, {listed(shape)}), {self.cut(shape)})"] * 3,
            f"loss(param({self.seed()}, {listed(shape)}).sin()).backward()",
        ]
        for name, u in variables(self.scope).items():
            if name[0] == "w" and u.requires_grad and u.is_leaf:
                options.append(f"torch.autograd.grad({name}.square().sum(), {name})")
        if self.owner_of(t) == a:  # a view may have to fetch its values
            options += [f"look_at_piece({a})"] * 3
        for name in self.fresh_from_factories():
            options += [f"{name}.detach().numpy()", f"{name}.tolist()"] * 2
        return f"!if is_rank({self.random.randrange(math.prod(self.parts))}): {self.random.choice(options)}"

    def owner_of(self, t):
        """The first variable in the memory of `t`."""
        address = t.untyped_storage().data_ptr()
        return next(name for name, u in variables(self.scope).items() if u.untyped_storage().data_ptr() == address)

    def fresh_from_factories(self):
        """The results that were made from no variable, and that no line has used since."""
        named = [NAME.findall(line) for line in self.lines]
        uses = collections.Counter(name for names in named for name in names)
        return [names[0] for names in named if len(names) == 1 and names[0][0] == "v" and uses[names[0]] == 1]

    def copies(self):
        """Copies of tensors that share memory must share it as they do in one process."""
        a, t = self.pick(lambda t: t.ndim)
        b, u = self.pick(lambda u: self.owner_of(u) == self.owner_of(t), plain=1)
        first, second = (name if self.scope[name].is_leaf else f"{name}.detach()" for name in (a, b))
        second += self.subscript(u) if u.ndim and not u.requires_grad else ""
        if clashes(t) or clashes(u):
            return None
        aliases = f"[{listed(self.random.sample([first, second], 2))}]"
        return self.one(
            f"copy.copy({first})",
            f"copy.deepcopy({first})",
            *[f"first_after_write(copy.deepcopy({aliases}), {self.number()})"] * 3,
            f"first_after_write([copy.copy(t) for t in {aliases}], {self.number()})",
        )

    def foreach(self):
        """One write to a list of tensors, which may share memory."""
        targets, sources, guard = [], [], ""
        for _ in range(self.random.randint(1, 3)):
            a, t = self.pick(plain=0.2)
            targets.append(target := a + self.subscript(t) if t.ndim and self.random.random() < 0.5 else a)
            view = eval(target, self.scope)
            sources.append(source := f"{self.operand(view.shape)}.expand({list(view.shape)})")
            if clashes(view, eval(source, self.scope)):
                return None
            if t.requires_grad:
                guard = "with torch.no_grad(): "
        ts, ss, k = f"[{listed(targets)}]", f"[{listed(sources)}]", self.number()
        return f"!{guard}torch._foreach_" + self.one(
            f"mul_({ts}, {k})",
            f"add_({ts}, {[self.number() for _ in targets]})",
            f"add_({ts}, {ss}, alpha={k})",
            f"mul_({ts}, {ss})",
            f"copy_({ts}, {ss})",
            f"lerp_({ts}, {ss}, {k})",
            f"addcmul_({ts}, {ss}, {ss}, {k})",
            f"neg_({ts})",
            f"zero_({ts})",
        )

    def data(self):
        """Reads and writes through `.data`, which autograd does not see."""
        a, t = self.pick(lambda t: t.is_leaf, plain=0.3)
        part = self.subscript(t) if t.ndim else "[...]"
        view, k = eval(a + part, self.scope), self.number()
        b = self.operand(view.shape)
        if clashes(t) or clashes(view, eval(b, self.scope)):
            return None
        return self.one(
            f"{self.pick()[0]}.data * {k}",
            f"{a}.data{part}",
            f"!{a}.data{part}.add_({b}.data)",
            f"!{a}.data{part} = {b}.data",
            f"!{a}.data.clamp_(max={k})",
            f"!{a}.data -= 0.1 * {a}.grad.data",
            f"!{a}.data = {a}.data * {k}",
            f"!{a}.data = {a}.data.roll(1, -1)",
        )

    def poke(self):
        """A last write through one variable, which shows what else is, or is not, in its memory."""
        a, t = self.pick(plain=0.5)
        a, t = (f"{a}.grad", t.grad) if t.is_leaf and t.grad is not None and self.random.random() < 0.5 else (a, t)
        return None if clashes(t) else f"!{a}.detach().add_({self.number()})"

    def program(self, weights):
        # Each program favours a few families, so that rare combinations turn up.
        favoured = [weight * self.one(0.2, 1, 1, 3) for weight in weights.values()]
        self.declare_inputs()
        length, self.inside = self.random.randint(3, 12), self.random.random() < 0.6
        for _ in range(200):
            family = self.random.choices(list(weights), favoured)[0]
            if self.attempt(getattr(self, family)):
                length -= 1
            if self.random.random() < 0.03:
                self.inside = not self.inside
            if not length:
                break
        self.inside = False
        names = [name for name, t in variables(self.scope).items() if t.requires_grad and name[0] == "v"]
        if names and self.random.random() < 0.9:
            chosen = [name for name in names[:-1] if self.random.random() < 0.4] + names[-1:]
            linear = " + ".join(f"{name}.{self.one('sum', 'mean')}().real" for name in chosen)
            self.lines.append(line := self.one(*[f"loss({', '.join(chosen)})"] * 3, f"({linear})") + ".backward()")
            with contextlib.suppress(Exception):
                exec(line, self.scope)
        for _ in range(self.one(0, 0, 1, 3)):
            self.attempt(self.poke)
        return Program(self.mesh, self.lines)
