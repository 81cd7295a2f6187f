"""Random bits as a function of a key and a counter (SplitMix64), and the keys that generators give."""

from __future__ import annotations

import functools
import math

import torch

from .._torch import private

Tensor = torch.Tensor
Key = int | Tensor  # a tensor while a compiler traces, or a step is recorded

BITS = 52
INCREMENT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

_AS_ONE_KERNEL = f"""
template <typename T> T splitmix(T start, T counter) {{
  unsigned long long z = (unsigned long long)start + (unsigned long long)counter * {INCREMENT}ULL;
  z = (z ^ (z >> 30)) * {FIRST_FACTOR}ULL;
  z = (z ^ (z >> 27)) * {SECOND_FACTOR}ULL;
  return (T)((z ^ (z >> 31)) >> {64 - BITS});
}}"""


def _signed(word: int) -> int:
    return word - (1 << 64) if word >> 63 else word


def _shifted(words: Tensor, bits: int) -> Tensor:
    return (words >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def random_bits(key: Key, rows: Tensor, columns: Tensor) -> Tensor:
    """`BITS` bits for each of the counters `rows + columns`, which are int64 and broadcast."""
    starts = (rows * _signed(INCREMENT)).add_(key)
    if fused := private.elementwise_kernel(_AS_ONE_KERNEL, rows.device):
        return fused(starts, columns)
    words = torch.add(starts, columns, alpha=_signed(INCREMENT))
    words.bitwise_xor_(_shifted(words, 30)).mul_(_signed(FIRST_FACTOR))
    words.bitwise_xor_(_shifted(words, 27)).mul_(_signed(SECOND_FACTOR))
    return _shifted(words.bitwise_xor_(_shifted(words, 31)), 64 - BITS)


def as_unit(bits: Tensor) -> Tensor:
    """As float64 in the open interval from 0 to 1."""
    return bits.double().add_(0.5).mul_(2.0**-BITS)


def with_chance(bits: Tensor, p: float) -> Tensor:
    """`as_unit(bits) < p`, in one kernel."""
    return bits < math.ceil(p * 2**BITS - 0.5)


def _default_generator(device: torch.device) -> torch.Generator:
    """The device's own generator, which `torch.cuda.manual_seed` seeds, or else the CPU's."""
    generators = getattr(torch.get_device_module(device), "default_generators", ())
    return generators[device.index] if generators else torch.default_generator


def _next_key(generator: torch.Generator) -> int:
    if generator.device.type == "cpu":
        return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
    # A GPU's generator is a seed and an offset, both on the host. A draw on the device would have to be waited for.
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return _mixed(_mixed(generator.initial_seed()) + offset) >> 2


def _mixed(word: int) -> int:
    word = (word + INCREMENT) % 2**64
    word = (word ^ word >> 30) * FIRST_FACTOR % 2**64
    word = (word ^ word >> 27) * SECOND_FACTOR % 2**64
    return word ^ word >> 31


def for_replica(key: Key, replica: int) -> Key:
    """The key of a data-parallel replica's own draws. The first replica draws what one process would."""
    return key ^ (_mixed(replica) >> 2) if replica else key


@functools.cache
def _traced_draw() -> private.Op:
    """An op that draws a key when a compiled graph runs."""
    name = "domain_parallel::draw_key"
    torch.library.define(name, "(Device on) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
    torch.library.impl(name, "CompositeExplicitAutograd", lambda on: torch.tensor(draw_key(on), device="cpu"))
    torch.library.register_fake(name, lambda on: torch.empty((), dtype=torch.int64, device="cpu"))
    return torch.ops.domain_parallel.draw_key.default


def draw_key(device: torch.device, generator: torch.Generator | None = None) -> Key:
    """Take one key from the generator. Every rank does so for each op, even if it holds nothing."""
    may_record = generator is None or generator.device.type == "cpu"
    if not may_record and (recorder := private.recording()):
        recorder.refuse("it draws from a GPU's generator of its own")
    if not (private.is_tracing() or (may_record and private.recording())):
        return _next_key(generator or _default_generator(device))
    if generator is None:
        return _traced_draw()(device)
    return torch.randint(1 << 62, (), generator=generator, device=generator.device)
