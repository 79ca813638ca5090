import pytest

from autoreorder.errors import InputError
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.reader import read_module
from autoreorder.hlo.replica_groups import device_count, device_groups, device_pairs
from autoreorder.hlo.text_reader import parse_module
from tests.hlo.samples import dump, entry_module

SPELLINGS = {
    "{{0,1,2,3},{4,5,6,7}}": "0123 4567",
    "[2,4]<=[8]": "0123 4567",
    "[2,4]<=[4,2]T(1,0)": "0246 1357",
    "[4,2]<=[2,2,2]T(0,2,1)": "02 13 46 57",
    "mesh['x'=2,'y'=4] {'x'}": "04 15 26 37",
    "mesh['x'=2,'y'=4] {'y'}": "0123 4567",
    "mesh['x'=2,'y'=4] {'y','x'}": "04152637",
    "mesh['x'=2,'y'=4] {'y':(1)2}": "02 13 46 57",
    "mesh['x'=2,'y'=4] {'y':(2)2}": "01 23 45 67",
    "mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'y'}": "0246 1357",
    "mesh['x'=2,'y'=4], device_ids=(7,6,5,4,3,2,1,0) {'y'}": "7654 3210",
}
GLOBAL = ", channel_id=1, use_global_device_ids=true"


def collective(attributes, opcode="all-gather", header=""):
    line = f"a = f32[8] {opcode}(x), {attributes}" + ", dimensions={0}" * (opcode != "collective-permute")
    return entry_module("x = f32[8] parameter(0)", line, header=f"HloModule m{header}")


def groups_of(module):
    groups = device_groups(module, module.entry.root, device_count(module))
    return " ".join("".join(map(str, group)) for group in groups)


@pytest.mark.parametrize(("spelling", "expected"), SPELLINGS.items())
def test_spellings_in_text(spelling, expected):
    assert groups_of(parse_module(collective(f"replica_groups={spelling}{GLOBAL}"))) == expected


@pytest.mark.parametrize(("spelling", "expected"), SPELLINGS.items())
def test_spellings_in_a_proto_that_xla_made(spelling, expected):
    xla = pytest.importorskip("jaxlib._hlo")
    made = xla.hlo_module_from_text(collective(f"replica_groups={spelling}{GLOBAL}"))
    assert groups_of(parse_proto(made.as_serialized_hlo_module_proto())) == expected


@pytest.mark.parametrize(
    ("opcode", "attributes", "expected"),
    [
        ("all-gather", "replica_groups={{0,1}}", "03 14 25"),
        ("all-gather", "replica_groups={{0},{1}}, channel_id=1", "012 345"),
        ("all-gather", "replica_groups={}, channel_id=1", "012345"),
        ("all-to-all", "replica_groups={{0,2},{1}}, channel_id=1", "02 1 35 4"),
        ("all-gather", "replica_groups={{0,5},{1,4},{2,3}}" + GLOBAL, "05 14 23"),
    ],
)
def test_what_ids_mean_with_two_replicas_of_three_partitions(opcode, attributes, expected):
    assert groups_of(parse_module(collective(attributes, opcode, ", replica_count=2, num_partitions=3"))) == expected


def test_pairs():
    module = parse_module(collective("source_target_pairs={{0,1},{1,2}}, channel_id=1", "collective-permute"))
    assert device_count(module) == 3
    assert device_pairs(module, module.entry.root, 3) == ((0, 1), (1, 2))


def test_a_dump_from_2023_states_no_count_and_lists_only_replica_zero():
    module = read_module(dump("jax0.4.13_cpu_conv.txt"))
    (reduction,) = (each for each in module.entry.instructions if each.opcode == "all-reduce")
    assert device_groups(module, reduction, device_count(module)) == ((0, 1, 2, 3),)


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("[2,3]<=[8]", "8 devices do not make 2 groups of 3"),
        ("[2,4]<=[2,4]T(0,0)", "not a permutation"),
        ("[1,99999999999]<=[99999999999]", "limit of 1,048,576"),
        ("{{0,99999999999}}", "limit of 1,048,576"),
        ("{{0,1},{1,2}}", "lists a device twice"),
        ("mesh['x'=2] {'z'}", "no axis z"),
        ("mesh['x'=4] {'x':(1)3}", "does not divide"),
        ("everyone", "not an explicit, iota or mesh list"),
    ],
)
def test_bad_groups(spelling, cause):
    with pytest.raises(InputError, match=f"m.hlo:4: a: .*{cause}"):
        device_count(parse_module(collective(f"replica_groups={spelling}"), "m.hlo"))


def test_many_different_groups_of_a_million_devices_are_refused_before_they_are_spelled_out(monkeypatch):
    lines = [f"a{n} = f32[] all-reduce(x), replica_groups=[{2**n},{2 ** (20 - n)}]<=[1048576]" for n in range(9)]
    module = parse_module(entry_module("x = f32[] parameter(0)", *lines))
    monkeypatch.delattr("autoreorder.hlo.replica_groups.parse_groups")
    with pytest.raises(InputError, match="more devices than the limit of 8,388,608"):
        device_count(module)
