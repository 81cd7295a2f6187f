"""Pickles of ShardTensors name `domain_parallel.core.saving.restored`, so this path stays for good."""

from ..tensor.serialization import restored

__all__ = ["restored"]
