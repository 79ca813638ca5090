from dataclasses import replace
from types import SimpleNamespace

import pytest

from autoreorder import AutoreorderError
from autoreorder.compiler.collective_order import collective_order
from autoreorder.hlo.text_reader import parse_module
from autoreorder.job.dispatch import Answer
from autoreorder.job.hosts import KeyValueStore
from autoreorder.job.machine import Machine
from autoreorder.job.meeting import HOSTS, SharedMeeting
from tests.compiler.support import finish, free_port, needs_gpu_compiler, needs_hook, start_python

ONE, OTHER = (Answer("reordered", "", collectives=order) for order in ("ab", "ba"))
TWINS = parse_module("""HloModule m, is_scheduled=true
add {
  p = f32[] parameter(0)
  q = f32[] parameter(1)
  ROOT s = f32[] add(p, q)
}
one_shot {
  p = f32[4] parameter(0)
  ROOT s = f32[4] all-reduce(p), replica_groups={{0,1}}, to_apply=add
}
ENTRY e {
  x = f32[4] parameter(0)
  y = f32[4] parameter(1)
  a = f32[8] all-gather(x), replica_groups={{0,1}}, dimensions={0}
  b = f32[8] all-gather(y), replica_groups={{0,1}}, dimensions={0}
  f = f32[4] fusion(x), kind=kCustom, calls=one_shot
  k = f32[4] sine(x)
  ROOT r = (f32[8], f32[8], f32[4], f32[4]) tuple(a, b, f, k)
}
""")


class Client(dict):
    """The job's store, with the errors of JAX's."""

    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_set_bytes(self, key, value):
        if self.setdefault(key, value) is not value:
            raise RuntimeError("ALREADY_EXISTS: Config key")

    def key_value_try_get_bytes(self, key):
        if key not in self:
            raise RuntimeError("NOT_FOUND: Config key")
        return self[key]

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.items() if key.startswith(folder)]


def meetings(client, all_came=False):
    stores = [KeyValueStore(client, process, AutoreorderError) for process in range(3)]
    return [SharedMeeting(each, "p", {0, 1, 2}, "jit_step", AutoreorderError, all_came) for each in stores]


def order(names):
    entry = replace(TWINS.entry, instructions=tuple(TWINS.entry.by_name[name] for name in names))
    return collective_order(TWINS, replace(TWINS, computations=TWINS.computations | {"e": entry}))


def test_twins_and_fused_all_reduces_count_in_the_order_and_kernels_do_not():
    assert order("xyabfkr") == order("xykabfr")
    assert len({order("xyabfkr"), order("xybafkr"), order("xyafbkr")}) == 3


def test_the_first_result_and_the_first_decision_hold():
    first, second, third = meetings(Client())
    assert (first.result(), first.settle(ONE), second.settle(ONE)) == (None, None, None)
    assert third.settle(OTHER) == third.result() == ONE.to_json() | {"process": 0}
    with pytest.raises(AutoreorderError, match="processes 0 and 2 would issue its collectives in different orders"):
        third.confirm(OTHER, third.result())
    assert (second.decide("again"), first.decide("done"), first.result()) == ("again", "again", None)


def test_the_machine_is_the_worst_of_those_that_have_spoken():
    client, own = Client(), Machine(gpu="H100", is_present=True, device_bytes=100, pool_bytes=90, to_gpu_rate=50.0)
    first, second, _ = meetings(client)
    KeyValueStore(client, 2, AutoreorderError).post(HOSTS, {"pool_bytes": 70, "resident_bytes": None})
    KeyValueStore(client, 3, AutoreorderError).post(HOSTS, {"pool_bytes": 10})  # it has no GPU of this program's
    second.introduce(replace(own, resident_bytes=5, to_gpu_rate=14.0))
    assert first.smallest(own) == replace(own, pool_bytes=70, resident_bytes=5, to_gpu_rate=14.0)


def test_a_process_that_failed_or_runs_without_us_is_named():
    client = Client()
    first, second, _ = meetings(client, all_came=True)
    KeyValueStore(client, 0, AutoreorderError).post(HOSTS, {})
    first.confirm(Answer("kept", ""), None)
    with pytest.raises(AutoreorderError, match="autoreorder is not on in processes 1 and 2"):
        first.confirm(ONE, None)
    second.fail()
    with pytest.raises(AutoreorderError, match="process 1 failed to compile it"):
        first.confirm(ONE, None)


def test_a_store_that_is_gone_is_an_error():
    def refuse(*_):
        raise RuntimeError("UNAVAILABLE: failed to connect to all addresses")

    with pytest.raises(AutoreorderError, match="process 2 cannot reach the job's store"):
        KeyValueStore(SimpleNamespace(key_value_try_get_bytes=refuse), 2, AutoreorderError).get("key")


def test_a_compile_of_one_host_alone_does_not_shift_the_others():
    client = Client()
    first, second = (KeyValueStore(client, process, AutoreorderError) for process in range(2))
    assert [first.folder_of("p", variant) for variant in ("alone", "shared", "own constants")] == ["p/0", "p/1", "p/2"]
    assert [second.folder_of("p", variant) for variant in ("shared", "other constants")] == ["p/1", "p/2"]


def run_hosts(kind, count, *arguments):
    processes = [start_python("-m", "tests.compiler.hosts", kind, process, *arguments) for process in range(count)]
    try:
        return [finish(each)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()


@needs_hook
def test_a_process_goes_ahead_alone_and_the_other_takes_its_order_even_from_jaxs_cache(tmp_path):
    first, second = run_hosts("cpus", 2, tmp_path, free_port())
    order = first["cold"][1]
    assert first["restart"] == ["from JAX's compilation cache", order]
    assert second["cold"] == second["restart"] == ["the result of process 0", order]
    assert "processes 0 and 1 would issue its collectives in different orders" in second["passed over"]
    assert second["shared binary"][1] == first["shared binary"][1]
    assert "another host" in second["shared binary"][0]


@needs_gpu_compiler
def test_four_processes_that_differ_compile_one_module_which_fits_the_smallest(tmp_path):
    for run in zip(*run_hosts("gpus", 4, tmp_path, free_port(), free_port()), strict=True):
        assert len({each["workspaces"][0] for each in run}) == 4
        assert all(each["order"] == run[0]["order"] for each in run)
        assert all(each["bytes"] <= 15 * 10**9 and each["record"]["fits"] for each in run)
        assert len({each["record"]["target"]["host_gb_per_s"] for each in run}) == 1
