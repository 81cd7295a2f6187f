"""Holds every job of the pool, which runs on gloo, to the rules of NCCL.

Each rank notes its rounds, and checks what it hands to the backend. The notes are then replayed as NCCL would run them:
a rank's rounds in order, one at a time, and each message matched with the peer's next one, whatever it is meant for.
"""

from collections import deque
from unittest import mock

import torch.distributed as dist

from domain_parallel.comm import transport


class Checked(transport.Transport):
    def __init__(self):
        super().__init__()
        self.rounds = []

    def start(self, round):
        for peer, tensor in (*round.sends, *round.receives):
            assert peer != dist.get_rank(), "a message to the rank itself"
            assert tensor.is_contiguous() and not tensor.is_conj(), "the backend would read other values"
        if round.launch:
            ((_, result),) = round.receives
            assert "reduce" not in round.kind or not result.is_complex(), "NCCL has no complex types"
            nbytes = None if round.kind == "all_to_all" else result.nbytes
            self.rounds.append((round.kind, tuple(sorted(round.group)), nbytes))
            return super().start(round)
        sizes = ([(peer, tensor.nbytes) for peer, tensor in side] for side in (round.sends, round.receives))
        self.rounds.append(("exchange", *sizes))
        with mock.patch.object(dist, "batch_isend_irecv", checked_batch):
            return super().start(round)

    def take(self):
        rounds, self.rounds = self.rounds, []
        return rounds


def checked_batch(ops, start=dist.batch_isend_irecv):
    assert not any(op.tag or op.tensor.is_complex() for op in ops), "NCCL has neither tags nor complex types"
    return start(ops)


def replay(notes):
    """Raises unless all rounds, which `notes` has for each rank, complete."""
    queues = [deque(rounds) for rounds in notes]

    def advance(rank):
        kind, first, second = queues[rank][0]
        if kind != "exchange":
            if not all(queues[peer] and queues[peer][0] == queues[rank][0] for peer in first):
                return False
            for peer in first:
                queues[peer].popleft()
            return True
        if not first and not second:
            return bool(queues[rank].popleft())
        for peer, size in first:
            receives = queues[peer][0][2] if queues[peer] and queues[peer][0][0] == "exchange" else []
            if match := next((message for message in receives if message[0] == rank), None):
                assert match[1] == size, f"rank {rank} sends {size} bytes where rank {peer} expects {match[1]}"
                first.remove((peer, size))
                receives.remove(match)
                return True
        return False

    while any(queues):
        moved = [advance(rank) for rank in range(len(queues)) if queues[rank]]
        assert any(moved), f"under NCCL these would wait for ever: {[queue[0] if queue else None for queue in queues]}"
