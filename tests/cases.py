"""Programs that must give the single-device answer on every cut, without gathering."""

import einops
import torch
import torch.nn.functional as F
from harness import Input
from torch import fft, nn
from torch.utils.checkpoint import checkpoint

CASES = {}


def case(name, program, *inputs):
    module(name, lambda: program, *inputs)


def module(name, build, *inputs):
    assert name not in CASES
    CASES[name] = build, inputs


LINE = Input((2, 4, 37), (2, 0))
FIELD = Input((2, 4, 15, 12), (2, 3))
ELSEWHERE = Input(FIELD.shape, FIELD.dims, reverse=True)
CHANNELS = Input((2, 6, 9, 8), (1, 2))
BATCHED = Input((3, 4, 9, 8), (0, 2))
VOLUME = Input((2, 2, 9, 8, 7), (2, 4))
TOKENS = Input((3, 23, 6), (1, 0))
HEADS3, HEADS4 = (Input((2, heads, 19, 4), (2, 0)) for heads in (3, 4))
COMPLEX = Input(FIELD.shape, FIELD.dims, dtype=torch.complex128)
KERNEL = Input((4, 4, 3, 3))

# Pointwise
case("pointwise chain", lambda x: F.silu(2 - x).exp() / (1 + x.abs()), FIELD)
case("other cut", lambda x, y: torch.addcmul(x, x, y).maximum(y), FIELD, ELSEWHERE)
case("other dims", lambda x, y: x * y, FIELD, Input(FIELD.shape, (3, 2)))
case("plain of full size", lambda x, w: w * x, FIELD, Input(FIELD.shape))
case("broadcast", lambda x, w, s: x * w[:, None] + s, FIELD, Input((15,), (0,)), Input(()))
case("outer", lambda a, b: a[:, None] * b, Input((15,), (0,)), Input((7,), (0,)))
case("pairs", lambda p: (p[:, None] - p, torch.cdist(p, p.cos())), Input((30, 3), (0,)))
case("in place", lambda x, y: x.clone().mul_(y).masked_fill_(x > 0, 2).clamp_(min=-1), FIELD, ELSEWHERE)
case("out", lambda x: torch.add(x.detach(), 1, out=torch.empty_like(x)), FIELD)
case("casts", lambda x: (x.float().double(), (x * 3).long() // 2, x.bool()), FIELD)
case(
    "activations",
    lambda x, w: F.hardswish(F.prelu(F.logsigmoid(x), w)) + F.glu(x.repeat(1, 2, 1, 1), 1),
    FIELD,
    Input((4,)),
)
case("conjugates", lambda z: (z.conj() * z.mH.mT.sin(), z.conj().imag, z.conj().sum(2), z.conj().flip(2)), COMPLEX)
case("factories", lambda x: x.new_full((2, 1, 15, 12), 3) * x + torch.ones_like(x) + x.new_ones(15, 1), FIELD)
case("triangles", lambda x: x.tril(2) + x.triu(-1), FIELD)

# Views
case("flatten", lambda x: x.flatten(2).mT.sin().reshape(-1, 4).cos().view(2, 15, 12, 4), FIELD)
case("patches", lambda x: einops.rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=3, q=4), FIELD)
case("refactor", lambda x: (x.reshape(2, 4, 12, 15), x.reshape(9, -1, 5), x.mT.reshape(-1)), FIELD)
case("slices", lambda x: (x[:, :, 1::4, 3:-2], x[:, 1, -1], x[..., 5, 7], x[:, :, 3:3]), FIELD)
case("slices of tokens", lambda x: (x.flatten(2)[..., 1:], x.flatten(2)[..., ::7], x.flatten(2)[..., 12:36]), FIELD)
case("pieces", lambda x: (*x.split([2, 9, 4], 2), *x.unbind(3)[:2], x.chunk(2, 1)[0]), FIELD)
case("expand", lambda x: x[:, :, 4:5].expand(3, -1, -1, 15, -1) * x, FIELD)
case(
    "as_strided that only slices",
    lambda x: [(y := x * 2).as_strided((), (), 7), y.as_strided((8, 3, 2, 5), (180, 0, 1, 36), 14)],
    FIELD,
)
case("diagonal", lambda x: x.diagonal(1, 2, 3), Input((9, 8, 7, 6), (2, 3)))
case("reinterpret", lambda z: torch.view_as_complex(torch.view_as_real(z).mT.contiguous().mT.contiguous() * 2), COMPLEX)
case("in-place views", lambda x: x.clone().unsqueeze_(0).transpose_(1, 3).squeeze_(0) + 1, FIELD)
case("shuffles", lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3)), FIELD)


def writes_through_moved_views(x):
    y = x * 1
    rows, patches = y.view(2, 4, 12, 15), y.view(2, 4, 5, 3, 12)
    rows[:, :, 3:9] *= 2
    patches[:, :, :, 1].add_(rows[:, :, :5, :12] * 3)
    y.flatten(2)[..., 1::5] = 7
    y.sub_(x.sin())
    return y, rows, patches


def boundary_conditions(x):
    u = x.clone()
    u[:, :, 0], u[..., -1] = u[:, :, -2] * 2, 0
    u[:, :, 1:-1] += x[:, :, 2:] - x[:, :, :-2]
    return u


def writes_into_new_tensors(x):
    wide, total = x.new_zeros(2, 4, 20, 12), x.sum((2, 3))
    alias = total[0]
    wide[:, :, 2:17] = x
    total.add_(1)
    return wide, alias


case("writes through moved views", writes_through_moved_views, FIELD)
case("boundary conditions", boundary_conditions, FIELD)
case("writes into new tensors", writes_into_new_tensors, FIELD)

# Assembly and padding
case(
    "cat",
    lambda x, y: (torch.cat([x, y], 1), torch.cat([x, y[:, :, :2], x], 2), torch.stack([x, y], 3)),
    FIELD,
    ELSEWHERE,
)
case("class token", lambda x, t: torch.cat([t.expand(2, 4, 1), x.flatten(2)], 2), FIELD, Input((1, 4, 1)))
case("roll and flip", lambda x: (x.roll((9, -1), (2, 3)), x.roll(5), x.flip(2, 3), x.flatten(2).flip(2)), FIELD)
for mode in ("constant", "reflect", "replicate", "circular"):
    case(f"pad {mode}", lambda x, mode=mode: F.pad(x, (1, 11, 8, 2), mode), FIELD)
    case(f"pad {mode} 1d", lambda x, mode=mode: F.pad(x, (-3, 5), mode), LINE)
    case(f"pad {mode} 3d", lambda x, mode=mode: F.pad(x, (2, 0, 1, 1, 0, 3), mode).sum(), VOLUME)
case(
    "pad circular, second derivative",
    lambda x: torch.autograd.grad(F.pad(x, (1, 2, 3, 1), "circular").sin().sum(), x, create_graph=True),
    FIELD,
)

# Reductions
case("sums", lambda x: (x.sum(), x.mean((0, 2)), x.mean(3, keepdim=True), (x.sum(2) * 2 - x.mean(2)).tanh()), FIELD)
case("extremes", lambda x: (x.amax(2), x.min(), *x.max(3), *x.min(2, True), x.argmax(), *x.detach().aminmax()), FIELD)
case("ties", lambda x: (*x.round().max(2), x.round().argmin(), x.round().amax((2, 3))), FIELD)
case("nan", lambda x: (x.detach().log().amax(2), x.detach().log().argmin(2), x.detach().log().nansum(3)), FIELD)
case("logic", lambda x: ((x > 1).any(2), (x > -3).all(), (x > 0).sum(3), x.round().count_nonzero(2)), FIELD)
case("product", lambda x: x.detach().prod(2), FIELD)
case("moments", lambda x: (x.var(), x.std((0, 2)), *torch.var_mean(x + 1e6, 3, correction=0)), FIELD)
case("complex moments", lambda z: (z.var(2), z.mean(), z.norm()), COMPLEX)
case("norms", lambda x: (x.norm(), x.norm(3, 2), x.norm(torch.inf, (2, 3)), F.normalize(x, dim=3)), FIELD)
case("softmax", lambda x: (x.softmax(2), x.flatten(2).log_softmax(2), x.softmax(1), x.logsumexp((2, 3))), FIELD)
case(
    "losses",
    lambda x, y: (F.mse_loss(x, y), F.smooth_l1_loss(x, y, reduction="sum"), F.huber_loss(x, y, reduction="none")),
    FIELD,
    ELSEWHERE,
)
case(
    "entropies",
    lambda x, y: (F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.binary_cross_entropy(x.sigmoid(), y.sigmoid())),
    FIELD,
    FIELD,
)

# Products
module("linear", lambda: nn.Linear(6, 5), TOKENS)
module("linear over the cut", lambda: nn.Linear(12, 12), Input(FIELD.shape, (3, 2)))
module("linear down the cut", lambda: nn.Linear(37, 2), LINE)
case("gram", lambda x: x.mT @ x.cos(), TOKENS)
case("scores", lambda x, y: (x @ y.mT).softmax(-1) @ y, TOKENS, TOKENS)
case(
    "vectors",
    lambda x, v: (x[0] @ v, x[0, :, 0] @ x[1, :, 1], torch.addmv(v, x[2].T, x[0, :, 3], beta=2)),
    TOKENS,
    Input((6,)),
)
case("modes and back", lambda x, a, b: x + a.T @ (a @ x @ b).tanh() @ b.T, FIELD, Input((2, 15)), Input((12, 3)))
case("complex product", lambda z: z.mH @ z[..., :3], COMPLEX)

# Norms
module("layer norm", lambda: nn.LayerNorm(6), TOKENS)
case("layer norm over space", lambda x, w, b: F.layer_norm(x, (15, 12), w, b), FIELD, Input((15, 12)), Input((15, 12)))
case("layer norm, bare", lambda x: F.layer_norm(x + 1e5, (12,)), FIELD)
for name, field in {"space": FIELD, "channels": CHANNELS, "batch": BATCHED}.items():
    affine = [Input(field.shape[1:2])] * 2
    case(f"group norm, cut in {name}", lambda x, w, b: F.group_norm(x, 2, w, b), field, *affine)
case("group norm, whole samples", lambda x: F.group_norm(x, 2), Input((5, 4, 3), (0,)))

# Convolutions
WINDOWS = {
    "same": {"kernel_size": 3, "padding": 1},
    "even": {"kernel_size": (4, 2), "padding": "same"},
    "wider than a neighbour": {"kernel_size": 5, "dilation": 3, "padding": 6},
    "strided": {"kernel_size": (3, 5), "stride": (2, 3), "padding": (1, 0), "groups": 2},
    "gaps": {"kernel_size": 1, "stride": 4, "padding": 3, "bias": False},
    "patches": {"kernel_size": 3, "stride": 3},
    "global": {"kernel_size": (15, 12)},
    "circular": {"kernel_size": 3, "padding": 2, "padding_mode": "circular"},
}
for name, options in WINDOWS.items():
    module(f"conv {name}", lambda options=options: nn.Conv2d(4, 6, **options), FIELD)
    if name not in ("even", "circular"):
        module(f"transposed conv {name}", lambda options=options: nn.ConvTranspose2d(4, 6, **options), FIELD)
module("transposed conv, output padding", lambda: nn.ConvTranspose1d(4, 2, 2, 3, 0, 2), LINE)
module("conv 1d", lambda: nn.Conv1d(4, 4, 7, 2, 3, groups=4), LINE)
module("conv 3d", lambda: nn.Sequential(nn.Conv3d(2, 3, 3, 2, 1), nn.ConvTranspose3d(3, 2, 4, 2, 1)), VOLUME)
module("conv, cut in channels", lambda: nn.Conv2d(6, 4, 3, groups=2), CHANNELS)
module("conv, cut in the batch", lambda: nn.Conv2d(4, 2, 3), BATCHED)
case("conv, split weight", lambda x, w: F.conv2d(x, w), FIELD, Input(KERNEL.shape, (0, 1)))
case(
    "conv, channels last",
    lambda x, w: F.conv2d(x.contiguous(memory_format=torch.channels_last), w).permute(0, 2, 3, 1).view(-1),
    FIELD,
    KERNEL,
)

# Attention
attend = F.scaled_dot_product_attention
for name, heads in {"ring": HEADS3, "heads": HEADS4}.items():
    elsewhere = Input(heads.shape, heads.dims, reverse=True)
    case(f"attention by {name}", attend, heads, elsewhere, heads)
    case(
        f"causal attention by {name}",
        lambda q, k, v: attend(q, k, v, is_causal=True, scale=0.3),
        heads,
        elsewhere,
        heads,
    )
    case(
        f"masked attention by {name}", lambda q, k, v: attend(q, k, v, torch.ones(19, 19).triu(4).bool()), *[heads] * 3
    )
case("attention, grid tokens", lambda x: attend(*[x.flatten(2).mT] * 3, is_causal=True), FIELD)
case("attention, plain keys", attend, HEADS3, Input((2, 3, 5, 4)), Input((2, 3, 5, 7)))
case("attention, plain queries", attend, Input((2, 3, 1, 4)), HEADS3, HEADS3)
case("attention, cut in heads and width", attend, Input(HEADS4.shape, (1, 3)), Input(HEADS4.shape, (2, 1)), HEADS4)
case("attention, grouped", lambda q, k, v: attend(q, k, v, enable_gqa=True), HEADS4, *[Input((2, 2, 11, 4), (2,))] * 2)
case("attention, learned bias", attend, HEADS3, HEADS3, HEADS3, Input((3, 19, 19)))
case("attention, split bias", attend, HEADS4, HEADS4, HEADS4, Input((2, 1, 19, 19), (2, 0)))
case("attention, bias of keys", attend, HEADS3, HEADS3, HEADS3, Input((2, 1, 1, 19)))
case(
    "attention, finite mask",
    lambda q: attend(*[q.detach()] * 3, torch.ones(19, 19, dtype=q.dtype).tril(5) * (torch.finfo(q.dtype).min / 4)),
    HEADS3,
)
case(
    "attention, swallowed rows and a learned bias",
    lambda q, k, v, bias: attend(q, k, v, bias.index_fill(0, torch.tensor([2, 11]), torch.finfo(q.dtype).min / 4)),
    *[HEADS3] * 3,
    Input((19, 19)),
)
module("transformer layer", lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), TOKENS)

# Fourier transforms
case("fft", lambda z: (fft.fft2(z), fft.ifft(z, dim=2, norm="ortho"), fft.fftn(z, norm="forward")), COMPLEX)
case("real fft", lambda x: (fft.rfft2(x), fft.irfft2(fft.rfft2(x).conj(), s=(14, 13)), fft.rfft(x, 20, 2)), FIELD)
case("fft 3d", lambda x: fft.irfftn(fft.fftshift(fft.rfftn(x, dim=(2, 3, 4)), 2), dim=(2, 3, 4)), VOLUME)
for length in (36, 37):
    signal = Input((1, length), (1,))
    case(
        f"lone signal of {length}",
        lambda x: (fft.ifft(x, norm="ortho"), fft.irfft(fft.rfft(x) * 1j, x.shape[1])),
        signal,
    )


# Autograd
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, (grad * x).sum((0, 1, 2))


def stencil(x, w):
    return F.conv2d(x, w, stride=(1, 2), padding=1).tanh()


def into_plain_total(x):
    total = torch.zeros((), dtype=x.dtype)
    total += x.square().mean()
    return total


class MakesItsOwnGrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(2, 4)

    def spectral(self, x):
        kept = torch.zeros(2, 4, 15, 7, dtype=x.dtype.to_complex())
        kept[:, :, :3, :3] = fft.rfft2(x)[:, :, :3, :3]
        return fft.irfft2(kept)

    def forward(self, x):
        grid = torch.stack(torch.meshgrid(torch.linspace(0, 1, 15), torch.arange(12.0), indexing="ij"), -1)
        x = x + self.mix(grid.to(x.dtype)).permute(2, 0, 1) * torch.ones(3).sum()
        return checkpoint(self.spectral, x, use_reentrant=False)


case("custom function", lambda x, w: Scaled.apply(Scaled.apply(x, w), w * 2), FIELD, Input((12,)))
case(
    "second derivative", lambda x, w: torch.autograd.grad(stencil(x, w).sum(), (x, w), create_graph=True), FIELD, KERNEL
)
for reentrant in (False, True):
    case(
        f"checkpoint {reentrant=}", lambda x, w, r=reentrant: checkpoint(stencil, x, w, use_reentrant=r), FIELD, KERNEL
    )
case("into a plain total", into_plain_total, FIELD)
case("expanded plain operand", lambda x, c: torch.cat([x, c.expand(2, 3, 15, 12)], 1), FIELD, Input((2, 3, 1, 1)))
module("makes its own grid", MakesItsOwnGrid, FIELD)

# Pooling and interpolation
case("max pool", lambda x: (*F.max_pool2d(x, 2, return_indices=True), F.max_pool2d(x, 3, (2, 1), 1, 2, True)), FIELD)
case("max pool, ties", lambda x: F.max_pool2d(x.round() + x - x.detach(), 3, 2, 1, return_indices=True)[0], FIELD)
case("max pool 1d and 3d", lambda x, y: (F.max_pool1d(x, 3, 2), F.max_pool3d(y, 2, ceil_mode=True)), LINE, VOLUME)
case("adaptive max pool", lambda x: (*F.adaptive_max_pool2d(x, (7, 20), True), F.adaptive_max_pool2d(x, 1)), FIELD)
case("average pool", lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3)), FIELD)
case("average pool 1d and 3d", lambda x, y: (F.avg_pool1d(x, 5, 1, 2), F.lp_pool3d(y, 2, 2)), LINE, VOLUME)
case("adaptive average pool", lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (2, 5), (31, 12))], FIELD)
case("pool of a long signal", lambda x: F.adaptive_avg_pool1d(x, 3), Input((2, 1, 500), (2,)))
for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
    case(f"resize {mode}", lambda x, m=mode: (F.interpolate(x, (40, 5), mode=m), F.interpolate(x, None, 1.7, m)), FIELD)
case("resize with corners", lambda x: F.interpolate(x, (4, 31), mode="bicubic", align_corners=True), FIELD)
case(
    "resize with antialiasing",
    lambda x: F.interpolate(x, (4, 7), mode="bilinear", antialias=True),
    Input(FIELD.shape, (3, 2)),
)
case(
    "resize 1d and 3d",
    lambda x, y: (F.interpolate(x, 90, mode="linear"), F.interpolate(y, 5, mode="trilinear")),
    LINE,
    VOLUME,
)
case("resize whole planes", lambda x: F.interpolate(x, scale_factor=2), Input(CHANNELS.shape, (1, 0)))
case(
    "unfold and fold", lambda x: F.fold(F.unfold(x, (3, 2), 2, 1, (2, 1)).sin(), (15, 12), (3, 2), 2, 1, (2, 1)), FIELD
)
case("unpool", lambda x: F.max_unpool2d(*F.max_pool2d(x, 3, return_indices=True), 3), FIELD)
case(
    "fractional pool",
    lambda x: F.fractional_max_pool2d(x, 2, (7, 5), _random_samples=x.detach()[..., 0, :2].sigmoid()),
    FIELD,
)
case("sliding view", lambda x: x.unfold(2, 4, 3).sin(), FIELD)

# More norms
for name, field in {"space": FIELD, "channels": Input(FIELD.shape, (1, 3)), "batch": BATCHED}.items():
    module(f"batch norm, cut in {name}", lambda: nn.BatchNorm2d(4), field)
    module(f"instance norm, cut in {name}", lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), field)
module("batch norm, evaluating", lambda: nn.BatchNorm2d(4).eval(), FIELD)
module("rms norm", lambda: nn.RMSNorm((15, 12)), FIELD)

module("recurrent cell", lambda: nn.GRUCell(3, 4), Input((30, 3), (0,)))
case(
    "recurrent cell by keywords",
    lambda x, w: torch.rnn_tanh_cell(input=x, hx=x.cos(), w_ih=w, w_hh=w.T),
    Input((30, 3), (0,)),
    Input((3, 3)),
)
module("recurrent layer", lambda: nn.RNN(6, 4), Input((3, 23, 6), (1,)))

# Scans, picks and masks
case("scans", lambda x: (x.cumsum(2), x.flatten(2).cumsum(-1), x.logcumsumexp(3), x.tanh().cumprod(2)), FIELD)
case("sorting", lambda x: (*x.sort(2), *x.cummax(3), *x.median(2), x.prod(3)), FIELD)
case("top k", lambda x: (*x.topk(3, 2), *x.flatten().topk(5, largest=False), *x.topk(2, 1)), FIELD)
case(
    "cross entropy",
    lambda x, y: F.cross_entropy(x, y.argmax(1), torch.arange(4.0).to(x.dtype), ignore_index=2),
    FIELD,
    ELSEWHERE,
)
case(
    "cross entropy over the cut",
    lambda x: F.cross_entropy(x, torch.tensor([0, 22, 9]), reduction="none"),
    Input((3, 23), (1, 0)),
)
case("gather and scatter", lambda x: x.scatter_add(1, x.argsort(1), x.gather(2, x.argsort(2))), FIELD)
case(
    "channels by index", lambda x: (x[:, [3, 0, 0]], x.index_select(1, torch.tensor([2, 2])), x[:, :, [1], [2]]), FIELD
)
case("lookup", lambda x, table: F.embedding((x > 0).long(), table), TOKENS, Input((2, 3)))
case("distances", lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1)), Input((30, 3), (0,)), Input((9, 3), (0,)))
case("derived ops", lambda x: (x.rot90(1, (2, 3)), x[0, 0].trace(), F.channel_shuffle(x, 2), x.dist(x.cos())), FIELD)


def masks(x):
    u, land = x.clone(), x[0, 0] > 0
    u[x < -1] = 0
    u[:, :, land] = 2 * x[:, :, land]
    u[x > 1] += 1
    return u, x[x > 0.5], x[x > 99]


case("masks", masks, FIELD)
