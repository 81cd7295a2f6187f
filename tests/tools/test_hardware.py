"""The model of links and of time."""

import pytest
import torch
from torch import nn

import domain_parallel as dp
from domain_parallel.comm.transport import ALL, Round
from domain_parallel.tools.hardware import Transfer
from domain_parallel.tools.timeline import Timeline

MB = 1 << 20


def buffer(size):
    return torch.empty(size, dtype=torch.uint8, device="meta")


def collective(kind, group, size):
    sent, received = (size // len(group) if kind == small else size for small in ("all_gather", "reduce_scatter"))
    return Round(kind, [(ALL, buffer(sent))], [(ALL, buffer(received))], group)


def exchange(sizes):
    messages = [(peer, buffer(size)) for peer, size in sizes.items()]
    return Round("exchange", messages, messages)


@pytest.mark.parametrize(
    ("round", "expected"),
    [
        (collective("all_reduce", range(8), 64 * MB), Transfer(112 * MB, 0, 14, 0)),
        (collective("all_reduce", range(16), 512 * MB), Transfer(960 * MB, 120 * MB, 28, 2)),  # a ring
        (collective("all_reduce", range(1024), 8), Transfer(16, 2, 14, 14)),  # trees
        (collective("all_gather", range(16), 16 * MB), Transfer(15 * MB, 15 * MB / 8, 14, 1)),
        (collective("reduce_scatter", range(0, 128, 8), 16 * MB), Transfer(0, 15 * MB, 0, 4)),
        (collective("all_to_all", range(16), 16 * MB), Transfer(7 * MB, 8 * MB, 0, 1)),
        (collective("broadcast", range(0, 16, 4), MB), Transfer(MB, MB / 2, 2, 1)),
        (exchange({1: 10, 7: 20, 8: 40}), Transfer(30, 40, 0, 1)),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_what_a_round_asks_of_the_links_of_rank_0(round, expected):
    assert dp.Hardware().transfer(round, 0) == expected


def test_a_link_that_is_given_alone_joins_all_ranks():
    alone = dp.Hardware(80e9, 1e6, 1e-3)
    assert alone.link_seconds(exchange({1: 1000})) == (1e-3, 1e-3)
    for nodes in ({"ranks_per_node": 2}, {"node_bandwidth": 100e9}):
        assert dp.Hardware(bandwidth=1e6, **nodes).transfer(exchange({1: 1000}), 0) == Transfer(1000, 0, 1, 0)
    for bad in ({"ranks_per_node": 0}, {"ranks_per_node": 1.5}, {"node_bandwidth": None}, {"sharded_op": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            dp.Hardware(**bad)


def test_a_step_takes_the_longer_of_a_gpus_timelines_and_their_sum_on_a_cpu():
    hardware = dp.Hardware(bandwidth=1, latency=1, flops=1, launch=2)
    for is_gpu, clocks in ((True, (6, 11, 8)), (False, (6, 15, 6))):
        timeline = Timeline(hardware, 0, is_gpu)
        end = timeline.start(exchange({1: 10}))
        timeline.kernel(flops=3, touched=0)
        timeline.wait(end)
        assert (timeline.host, timeline.seconds, timeline.waiting) == clocks


def test_another_stream_hides_behind_the_kernels_since_it_began():
    timeline = Timeline(dp.Hardware(bandwidth=1, latency=0, flops=1, launch=0), 0, is_gpu=True)
    began = timeline.read()
    timeline.kernel(flops=5, touched=0)
    timeline.wait(timeline.start(exchange({1: 2})))
    with timeline.aside(began):
        timeline.wait(timeline.start(exchange({1: 8})))
        assert timeline.device == 10  # the link has carried both
    assert (timeline.device, timeline.waiting) == (7, 2)


def test_views_and_allocations_launch_nothing_but_take_the_hosts_time():
    def played(function):
        x = torch.empty(8, 8, device="meta")
        return dp.explain(function, x, domain=1, optimizer=None, loss=lambda y: torch.empty(()), quiet=True).ranks[0]

    one, viewed, two = map(played, (torch.sin, lambda x: (x.sin().t().t(), torch.empty(8)), lambda x: x.sin().cos()))
    assert (one.launches, viewed.launches, two.launches) == (1, 1, 2)
    assert viewed.host_seconds > two.host_seconds > one.host_seconds and viewed.device_seconds == one.device_seconds


def test_a_captured_host_pays_for_launches_alone():
    x, options = torch.empty(8, 8, device="meta"), {"optimizer": None, "loss": lambda y: torch.empty(()), "quiet": True}
    eager, captured = (
        dp.explain(lambda x: x.sin().t().cos(), x, domain=2, dim=0, hardware=dp.Hardware(captured=on), **options).ranks[
            0
        ]
        for on in (False, True)
    )
    assert (
        captured.host_seconds == pytest.approx(2 * dp.Hardware().launch) and eager.host_seconds > captured.host_seconds
    )
    assert captured.device_seconds == eager.device_seconds


def test_the_choice_keeps_the_longest_borders_within_a_node():
    model, x = nn.Conv2d(64, 64, 3, padding=1, groups=64), torch.empty(1, 64, 4096, 4096, device="meta")

    def best(**links):
        hardware = dp.Hardware(bandwidth=1e6, **links)
        return dp.choose_mesh(model, x, ranks=16, hardware=hardware, optimizer=None, quiet=True)[0]

    flat, in_nodes = best(), best(ranks_per_node=8)
    assert flat.pieces == (4, 4) and in_nodes.pieces == (2, 8)  # a node has a row of eight tall pieces
    assert in_nodes.bytes > flat.bytes and in_nodes.network_bytes < flat.network_bytes / 3
