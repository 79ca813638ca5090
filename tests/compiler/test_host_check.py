from dataclasses import replace

import pytest

from autoreorder import AutoreorderError
from autoreorder.compiler.host_check import HostCheck
from autoreorder.hlo.text_reader import parse_module

TWINS = parse_module("""HloModule m, is_scheduled=true
ENTRY e {
  x = f32[4] parameter(0)
  y = f32[4] parameter(1)
  a = f32[8] all-gather(x), replica_groups={{0,1}}, dimensions={0}
  b = f32[8] all-gather(y), replica_groups={{0,1}}, dimensions={0}
  k = f32[4] sine(x)
  ROOT r = (f32[8], f32[8], f32[4]) tuple(a, b, k)
}
""")


class Store(dict):
    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.items() if key.startswith(folder)]


def ordered(names):
    entry = replace(TWINS.entry, instructions=tuple(TWINS.entry.by_name[name] for name in names))
    return replace(TWINS, computations={"e": entry})


def test_a_process_that_nobody_answers_warns_and_the_late_ones_still_compare(caplog):
    store = Store()
    first, second, third = (HostCheck(store, process, 3, patience=0) for process in range(3))
    first.confirm(TWINS, TWINS)
    assert "compared on only 1 of 3 processes" in caplog.messages[-1]
    second.confirm(TWINS, ordered("xykabr"))  # kernels may differ
    with pytest.raises(AutoreorderError, match="processes 2 and 0"):
        third.confirm(TWINS, ordered("xybakr"))
