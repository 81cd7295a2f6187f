"""The shortcuts of planning give what the long way gives."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domain_parallel.dispatch import meta
from domain_parallel.tensor.spec import TensorMeta, may_overlap

aten = torch.ops.aten


@st.composite
def forms(draw, shape):
    """Dense in any order of dims, perhaps with dims of size one or expanded ones."""
    sizes = [draw(st.sampled_from([size, size, 1])) for size in shape]
    dtype = draw(st.sampled_from([torch.float32, torch.float16]))
    tensor = torch.empty_permuted(sizes, draw(st.permutations(range(len(shape)))), dtype=dtype, device="meta")
    return TensorMeta.of(tensor.expand(shape) if draw(st.booleans()) else tensor)


@given(st.data(), st.lists(st.sampled_from([1, 2, 4, 8, 11, 64]), min_size=1, max_size=4))
@settings(max_examples=100)
def test_primes_in_the_place_of_sizes_give_the_same_forms(data, shape):
    a, b = data.draw(forms(shape)), data.draw(forms(shape))
    calls = [
        (aten.add.Tensor, (a, b), {"alpha": 2}),
        (aten.sum.dim_IntList, (a, [0], True), {}),
        (aten._softmax.default, (a, -1, False), {}),
        (aten.native_layer_norm.default, (a, list(a.shape[-1:]), None, None, 1e-5), {}),
    ]
    for call in calls:
        assert meta.results_on_meta(*call) == meta._run(*call)


@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_two_slices_of_one_shape_overlap_if_they_share_an_element(data, shape):
    base = torch.arange(7 ** len(shape)).view([7] * len(shape))
    a, b = (base[tuple(slice(at := data.draw(st.integers(0, 7 - n)), at + n) for n in shape)] for _ in range(2))
    expected = not torch.equal(a, b) and bool({*a.flatten().tolist()} & {*b.flatten().tolist()})
    assert may_overlap(TensorMeta.of(a), TensorMeta.of(b)) == expected
