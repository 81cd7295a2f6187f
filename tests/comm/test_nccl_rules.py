import pytest
from nccl_rules import replay


def send(peer, size=4):
    return "exchange", [(peer, size)], []


def receive(peer, size=4):
    return "exchange", [], [(peer, size)]


@pytest.mark.parametrize(
    "notes, message",
    [
        ([[send(1), receive(1)], [send(0), receive(0)]], "for ever"),
        ([[send(1, 4), send(1, 8)], [receive(0, 8), receive(0, 4)]], "sends 4 bytes where rank 1 expects 8"),
        ([[("all_reduce", (0, 1), 4)], [("all_reduce", (0, 1), 8)]], "for ever"),
        ([[send(1)], []], "for ever"),
    ],
)
def test_the_replay_finds_what_gloo_lets_pass(notes, message):
    with pytest.raises(AssertionError, match=message):
        replay(notes)
