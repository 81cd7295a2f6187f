"""Kernels that only CUDA has, or that behave differently there, with the checks that torch's source makes."""

import torch
from standin_counts import one_launch
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_map_only

aten, KERNELS = torch.ops.aten, {}
HALF = (torch.float16, torch.bfloat16)


def kernel(name):
    return lambda function: KERNELS.setdefault(name, one_launch()(function))


def on_cpu(op, *args, **kwargs):
    device = args[0].device
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    return tree_map_only(torch.Tensor, lambda t: t.to(device), op(*args, **kwargs))


def _wide(*tensors):
    return [t.float() if isinstance(t, torch.Tensor) and t.dtype in HALF else t for t in tensors]


# Attention: ATen/native/transformers/cuda/{attention,attention_backward}.cu and sdp_utils.cpp, as on an H100.


def _check_attention(dtypes, q, k, v, bias):
    torch._check(q.dtype in dtypes, lambda: f"this fused kernel has no form for {q.dtype}")
    alignment = 16 // q.itemsize
    for name, t in {"query": q, "key": k, "value": v, "attn_bias": bias}.items():
        if t is None:
            continue
        if not (t.is_cuda and t.dtype == q.dtype and t.numel()):
            raise RuntimeError(f"invalid {name}")
        free = [t.shape[dim] == 1 and (dim < 2 or t is bias) for dim in range(3)]
        if t.stride(3) != 1 or t.data_ptr() % 16 or any(t.stride(d) % alignment and not free[d] for d in range(3)):
            raise RuntimeError(f"{name} is not correctly aligned: strides {t.stride()}")
    torch._check(bias is None or bias.shape == (*q.shape[:3], k.shape[2]), lambda: "attn_bias: wrong shape")


def _by_token(t):
    return t.transpose(1, 2).contiguous().transpose(1, 2)


def _attend(q, k, v, bias, causal, scale):
    if bias is not None:  # the kernels multiply scores by log2(e) in float32, which overflows for finfo.min
        bias = bias.masked_fill((bias.float() * 1.4426950408889634).isneginf(), -torch.inf)
    out, lse = on_cpu(aten._scaled_dot_product_flash_attention_for_cpu, q, k, v, 0, causal, attn_mask=bias, scale=scale)
    return _by_token(out), lse.contiguous()


def _attend_back(grad, q, k, v, out, lse, bias, causal, scale):
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(map(_by_token, on_cpu(backward, grad, q, k, v, out, lse, 0, causal, attn_mask=bias, scale=scale)))


@kernel("_scaled_dot_product_efficient_attention")
def efficient(q, k, v, bias, with_lse, p=0.0, causal=False, *, scale=None):
    _check_attention((torch.float32, *HALF), q, k, v, bias)
    out, lse = _attend(q, k, v, bias, causal, scale)
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    return out, lse, torch.tensor(0), torch.tensor(0)


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, p, wanted, causal=False, *, scale=None):
    _check_attention((torch.float32, *HALF), q, k, v, bias)
    for dim in (0, 1):
        torch._check(q.shape[dim] <= 1 or lse.stride(dim) % 8 == 0, lambda: "LSE is not correctly aligned")
    lse = lse.as_strided(q.shape[:3], (*lse.stride()[:2], 1))  # the kernel has no stride for the last dim
    assert out.transpose(1, 2).is_contiguous(), "the kernel takes o_strideM to be heads * width"
    return *_attend_back(grad, q, k, v, out, lse, bias, causal, scale), None


def _check_flash(q, k, v, causal):
    _check_attention(HALF, q, k, v, None)
    assert not causal or q.shape[2] == k.shape[2], "this kernel puts the diagonal at the last key, not at the first"


@kernel("_scaled_dot_product_flash_attention")
def flash(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
    _check_flash(q, k, v, causal)
    unused = q.new_empty(0)
    return *_attend(q, k, v, None, causal, scale), None, None, q.shape[2], k.shape[2], unused, unused, unused


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, q, k, v, out, lse, starts_q, starts_k, most_q, most_k, p, causal, *seeds, scale=None):
    _check_flash(q, k, v, causal)
    assert lse.is_contiguous(), "the kernel has no strides for it"
    return _attend_back(grad, q, k, v, out, lse, None, causal, scale)


def _check_cudnn(q, k, v, bias):
    _check_attention(HALF, q, k, v, bias)
    torch._check(min(q.shape[2], k.shape[2]) > 1, lambda: "cuDNN attention does not take a sequence of length 1")


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(q, k, v, bias, with_lse, p=0.0, causal=False, debug=False, *, scale=None):
    _check_cudnn(q, k, v, bias)
    (out, lse), unused = _attend(q, k, v, bias, causal, scale), q.new_empty(0)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], unused, unused, None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *options, scale=None):
    _check_cudnn(q, k, v, bias)
    assert lse.is_contiguous() and lse.shape == (*q.shape[:3], 1), "the cached plan is keyed without its strides"
    return _attend_back(grad, q, k, v, out, lse[..., 0], bias, options[-1], scale)


def can_use_flash(params, debug=False):
    q, k = params.query, params.key
    fits = q.dtype in HALF and q.shape[3] <= 256 and not (params.is_causal and q.shape[2] != k.shape[2])
    return fits and params.attn_mask is None and torch.backends.cuda.flash_sdp_enabled()


def can_use_cudnn(params, debug=False):
    q, k = params.query, params.key
    return q.dtype in HALF and q.shape[3] <= 128 and k.shape[2] > 1 and torch.backends.cuda.cudnn_sdp_enabled()


@kernel("_fused_sdp_choice")
def choice(q, k, v, mask=None, p=0.0, causal=False, *, scale=None, enable_gqa=False):
    params = torch.backends.cuda.SDPAParams(q, k, v, mask, p, causal, enable_gqa)
    usable = {
        SDPBackend.CUDNN_ATTENTION.value: can_use_cudnn(params),
        SDPBackend.FLASH_ATTENTION.value: can_use_flash(params),
        SDPBackend.EFFICIENT_ATTENTION.value: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH.value: torch.backends.cuda.math_sdp_enabled(),
    }
    return next(backend for backend in torch._C._get_sdp_priority_order() if usable.get(backend))


# Pointwise ops and norms


@kernel("log_sigmoid_forward")
def log_sigmoid(x):
    return on_cpu(aten.log_sigmoid_forward, x)[0], x.new_empty(0)  # CUDA keeps no buffer


@kernel("log_sigmoid_backward")
def log_sigmoid_backward(grad, x, buffer):
    return grad * torch.sigmoid(-x)


@kernel("native_layer_norm")
def layer_norm(x, *args):
    out, mean, rstd = on_cpu(aten.native_layer_norm, *_wide(x, *args))
    return out.to(x.dtype), mean, rstd  # CUDA keeps them in float32


@kernel("native_layer_norm_backward")
def layer_norm_backward(grad, x, shape, mean, *args):
    assert mean.dtype not in HALF
    grads = on_cpu(aten.native_layer_norm_backward, *_wide(grad, x, shape, mean, *args))
    return tuple(g if g is None else g.to(x.dtype) for g in grads)


for _name in ("_softmax", "_log_softmax"):  # only CUDA has `half_to_float`

    @kernel(_name)
    def softmax(x, dim, half_to_float, op=getattr(aten, _name)):  # noqa: B008
        return on_cpu(op, x.float() if half_to_float else x, dim, False)

    @kernel(f"{_name}_backward_data")
    def softmax_backward(grad, out, dim, dtype, op=getattr(aten, f"{_name}_backward_data")):  # noqa: B008
        return on_cpu(op, grad, out, dim, grad.dtype).to(dtype)


@kernel("cudnn_batch_norm")
def batch_norm(x, *args):
    return *aten.native_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def batch_norm_backward(x, grad, weight, means, variances, mean, rstd, eps, reserve):
    return aten.native_batch_norm_backward(grad, x, weight, means, variances, mean, rstd, True, eps, [True] * 3)


@kernel("batch_norm_gather_stats_with_counts")
def gather_statistics(x, means, rstds, running_mean, running_variance, momentum, eps, counts):
    total, shares = counts.sum(), counts[:, None] / counts.sum()
    mean = (means * shares).sum(0)
    variance = ((rstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@kernel("cudnn_grid_sampler")
def grid_sample(x, points):
    return aten.grid_sampler_2d(x, points, 0, 0, True)


@kernel("cudnn_grid_sampler_backward")
def grid_sample_backward(x, points, grad):
    return aten.grid_sampler_2d_backward(grad, x, points, 0, 0, True, [True] * 2)


# ATen/native/cuda/RNN.cu


@kernel("_thnn_fused_gru_cell")
def gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    dtype, (*gates, state) = state.dtype, _wide(from_input, from_state, state)
    if input_bias is not None:
        gates = gates[0] + input_bias, gates[1] + state_bias
    (ir, iz, i_n), (hr, hz, hn) = (part.chunk(3, 1) for part in gates)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (i_n + r * hn).tanh()
    return (n + z * (state - n)).to(dtype), torch.cat([r, z, n, state, hn], 1).to(dtype)


@kernel("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad, workspace, has_bias):
    dtype, grad, (r, z, n, state, hn) = grad.dtype, *_wide(grad), _wide(*workspace.chunk(5, 1))
    dz, dn = grad * (state - n) * z * (1 - z), grad * (1 - z) * (1 - n * n)
    dr = dn * hn * r * (1 - r)
    gates = [torch.cat([dr, dz, last], 1).to(dtype) for last in (dn, dn * r)]
    return *gates, (grad * z).to(dtype), *(part.sum(0) if has_bias else None for part in gates)


KERNELS["record_stream"] = lambda tensor, stream: None


def _with_output_dtype(op):
    def product(*args, **scales):
        *operands, dtype = args
        torch._check(operands[-1].dtype == operands[-2].dtype, lambda: "the operands must have one dtype")
        return op(*(operand.to(dtype) for operand in operands), **scales)

    return product


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    kernel(f"{_name}.dtype")(_with_output_dtype(getattr(torch, _name)))
