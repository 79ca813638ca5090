"""Streams and peers, on 4 devices."""

import re

import pytest

from autoreorder.hlo.streams import Streams, may_overlap
from tests import tiny

ROWS, COLUMNS, ALL = "{{0,1},{2,3}}", "{{0,2},{1,3}}", "{}"
SCALE_UP = (
    'backend_config={"collective_backend_config":'
    '{"communication_domain":"COLLECTIVE_COMMUNICATION_DOMAIN_SCALE_UP_FABRIC"}}'
)
INSIDE = (
    f"inside {{\n given = A parameter(0)\n ROOT inner = A all-to-all(given), channel_id=1, replica_groups={ROWS}\n}}"
)


def on_stream(name):
    return f'frontend_attributes={{_xla_stream_annotation="{name}"}}'


def gathering(groups, *settings):
    return ", ".join(
        [f"(A, A) all-gather-start(x), channel_id=1, replica_groups={groups}, use_global_device_ids=true", *settings]
    )


def streams_of(*lines, **settings):
    named = "".join(f"\n v{i} = {line}" for i, line in enumerate(lines))
    for i, line in enumerate(lines):
        if start := re.search(r"([\w-]+)-start|begin", line):
            named += f"\n v{i}.done = A {start[1] or 'collective-permute'}-done(v{i})"
    text = tiny.text(f"\n x = A parameter(0)\n ready = token[] after-all(){named}", INSIDE)
    module = tiny.parse_module(text.replace("partitions=2", "partitions=4"))
    return Streams(module, **settings), module.entry.instructions[2 : 2 + len(lines)]


@pytest.mark.parametrize(
    ("line", "stream", "meets_peers"),
    [
        (gathering(ROWS), "network", True),
        ("A gather(x)", "network", True),
        (gathering(ROWS, on_stream(0)), "network", True),
        (gathering(ROWS, on_stream(1)), "network 1", True),
        (gathering(ROWS, SCALE_UP), "network 3", True),
        (gathering(ROWS, SCALE_UP, on_stream(1)), "network 1", True),
        (f"A call(x), to_apply=inside, {on_stream('Collective')}", "network", True),
        (f"A call(x), to_apply=inside, {on_stream(1)}", "stream 1", True),
        ("((A), A) fusion-start(x), kind=kCustom, calls=inside", "async compute", True),
        ("A fusion(x), kind=kCustom, calls=inside", None, True),
        ("A collective-reduce(x), replica_groups={}", None, True),
        ('A custom-call(x), custom_call_target="mosaic_gpu_v2", backend_config={xla_replica_ids = "0,1"}', None, True),
        (
            'A custom-call(x), custom_call_target="mosaic_gpu_v2", '
            "backend_config={uses_xla_collective_metadata = false}",
            None,
            False,
        ),
        ('A custom-call(x), custom_call_target="my_ring"', None, True),
        ("A work(x)", None, False),
        ("(A, u32[], token[]) send(x, ready), channel_id=1", "network", True),
        ("(A, u32[], token[]) send(x, ready), channel_id=1, is_host_transfer=true", "to host", False),
        ("(A, u32[], token[]) recv(ready), channel_id=1, is_host_transfer=true", "from host", False),
        ("(u16[20,25]{1,0:S(5)}, A, u32[]) copy-start(x)", "to host", False),
    ],
)
def test_where_an_instruction_runs(line, stream, meets_peers):
    streams, (instruction,) = streams_of(line, collective_calls=["my_ring"])
    assert (streams.stream(instruction), streams.meets_peers(instruction)) == (stream, meets_peers)


def test_multi_streaming_deals_two_streams_out_in_each_domain():
    """The synchronous one has no user, so the post-order has it first. It takes no turn."""
    lines = [gathering(ROWS), gathering(ROWS, SCALE_UP), "A gather(x)", gathering(ROWS), gathering(ROWS, SCALE_UP)]
    streams, instructions = streams_of(*lines, gathering(ROWS), multi_streaming=True)
    assert [streams.stream(each) for each in instructions] == [
        "network", "network 3", "network", "network 1", "network 4", "network"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("first", "second", "alone", "with_multi_streaming"),
    [
        (gathering(ROWS), gathering(ROWS), True, False),
        (gathering(ROWS), gathering(COLUMNS), True, True),
        (gathering(ROWS, on_stream(1)), gathering(ROWS, on_stream(1)), True, True),
        (gathering(ROWS), gathering(ROWS, on_stream(1)), False, False),
        (gathering(ALL), gathering(ROWS, SCALE_UP), False, False),
        (gathering(COLUMNS), gathering(ROWS, SCALE_UP), True, True),
        (gathering(ROWS), "((A), A) fusion-start(x), kind=kCustom, calls=inside", False, False),
        (gathering(COLUMNS), "((A), A) fusion-start(x), kind=kCustom, calls=inside", True, True),
        (gathering(COLUMNS, on_stream(1)), "(A, A) begin(x)", False, False),
    ],
)
def test_two_streams_share_at_most_one_rank(first, second, alone, with_multi_streaming):
    for multi_streaming, expected in ((False, alone), (True, with_multi_streaming)):
        streams, instructions = streams_of(first, second, multi_streaming=multi_streaming)
        assert may_overlap(*map(streams.lane, instructions)) == expected
