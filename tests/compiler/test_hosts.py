from dataclasses import replace

import pytest

from autoreorder.compiler.collective_order import collective_order
from autoreorder.hlo.text_reader import parse_module
from autoreorder.job.host_check import COMPILED, FAILED, PRECOMPILED, HostCheck, Report, Verdict
from tests.compiler.support import finish, free_port, needs_hook, start_python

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


class Store(dict):
    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.items() if key.startswith(folder)]


def order(names):
    entry = replace(TWINS.entry, instructions=tuple(TWINS.entry.by_name[name] for name in names))
    return collective_order(TWINS, replace(TWINS, computations=TWINS.computations | {"e": entry}))


def test_twins_and_fused_all_reduces_count_in_the_order_and_kernels_do_not():
    assert order("xyabfkr") == order("xykabfr")
    assert len({order("xyabfkr"), order("xybafkr"), order("xyafbkr")}) == 3


def test_a_process_that_nobody_answers_goes_on_and_the_late_ones_still_compare():
    store = Store()
    first, second, third = (HostCheck(store, process, patience=0) for process in range(3))
    assert first.confirm("p", range(3), Report(COMPILED, "", "ab")) == Verdict(absent=(1, 2))
    assert second.confirm("p", range(3), Report(COMPILED, "", "ab")) == Verdict(absent=(2,))
    assert "processes 2 and 0 would" in third.confirm("p", range(3), Report(COMPILED, "", "ba")).fault


@pytest.mark.parametrize(
    ("theirs", "fault"),
    [
        (Report(COMPILED, "other options", "ba", True), ""),
        (Report(PRECOMPILED, "options"), ""),
        (Report(PRECOMPILED, "other options"), "processes 7 and 3 have other options"),
        (Report(COMPILED, "options that pass it over"), "processes 7 and 3 would issue"),
        (Report(FAILED, "options"), "process 3 failed to compile it"),
    ],
)
def test_what_counts_as_a_difference(theirs, fault):
    store = Store()
    HostCheck(store, 3).publish("p", theirs)
    verdict = HostCheck(store, 7).confirm("p", {3, 7}, Report(COMPILED, "options", "ba", True))
    assert verdict.fault.startswith(fault)
    assert bool(verdict.fault) == bool(fault)


@needs_hook
def test_two_processes_stop_only_if_they_differ_and_never_wait_for_one_that_did_not_compile(tmp_path):
    port = free_port()
    processes = [start_python("-m", "tests.compiler.two_hosts", process, port, tmp_path) for process in (0, 1)]
    for number, (found, log) in enumerate(map(finish, processes)):
        differ = f"processes {number} and {1 - number} would issue its collectives in different orders"
        assert differ in found.pop("other options")
        assert differ in found.pop("other options, one device a host")
        compiled = "compiled"
        assert found == {
            "same options": [compiled],
            "restart, and a variant of the same name": ["precompiled" if number == 0 else compiled, compiled],
            "shared binary": [compiled if number == 0 else "precompiled"],
        }
        assert "compared on only" not in log
