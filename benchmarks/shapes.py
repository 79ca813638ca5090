"""Modules of awkward shapes at two sizes, to see that time grows no faster than the file, or that refusal is quick.

python -m benchmarks.shapes
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.processes import measure_python
from benchmarks.scoreboard import print_header, print_row

_ARRAY = "f32[32,32]{1,0}"
_ADD = "add {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT s = f32[] add(a, b)\n}\n"
_GEMM = (
    'custom_call_target="__cublas$lt$matmul", backend_config={"gemm_backend_config":{"beta":1,'
    '"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}}}'
)


def _computation(name: str, lines: Iterable[tuple[str, str]]) -> str:
    body = "".join(f" {result} = {_ARRAY} {work}\n" for result, work in (("v0", "parameter(0)"), *lines))
    return f"{name} {{\n{body}}}\n"


def _module(others: str, entry: Iterable[tuple[str, str]], devices: int = 8) -> str:
    return f"HloModule m, is_scheduled=true, replica_count={devices}\n{_ADD}{others}{_computation('ENTRY main', entry)}"


def _reduced(operand: str, groups: str = "{}") -> str:
    return f"all-reduce({operand}), replica_groups={groups}, to_apply=add"


def loops(count: int) -> str:
    """Each has an all-reduce to hide."""
    body = ("u", "negate(v0)"), ("s", _reduced("u")), ("c", "cosine(v0)"), ("n", "add(s, c)")
    condition = f" {{\n q = {_ARRAY} parameter(0)\n ROOT k = pred[] constant(true)\n}}\n"
    others = "".join(f"{_computation(f'b{i}', body)}c{i}{condition}" for i in range(count))
    trips = 'backend_config={"known_trip_count":{"n":"4"}}'
    return _module(others, ((f"v{i + 1}", f"while(v{i}), condition=c{i}, body=b{i}, {trips}") for i in range(count)))


def gemms_with_one_addend(count: int) -> str:
    gemms = ((f"v{i + 1}", f"custom-call(v{i}, v0, c), {_GEMM}") for i in range(count))
    return _module("", (("c", "negate(v0)"), ("s", _reduced("v0")), *gemms, ("n", f"add(s, v{count})")))


def calls_that_double(levels: int) -> str:
    others = _computation("l0", [("r", "tanh(v0)")]) + "".join(
        _computation(f"l{i + 1}", [("m", f"call(v0), to_apply=l{i}"), ("r", f"call(m), to_apply=l{i}")])
        for i in range(levels)
    )
    return _module(others, [("r", f"call(v0), to_apply=l{levels}")])


def groups_on_a_million_devices(count: int) -> str:
    """No two all-reduces have the same groups."""
    sizes = [(1 << rows, 1 << stride) for stride in range(1, 20) for rows in range(1, 20)][:count]
    groups = (f"[{rows},{(1 << 20) // rows}]<=[{stride},{(1 << 20) // stride}]T(1,0)" for rows, stride in sizes)
    return _module("", ((f"v{i + 1}", _reduced(f"v{i}", each)) for i, each in enumerate(groups)), 1 << 20)


SHAPES: dict[Callable[[int], str], tuple[int, int]] = {
    loops: (100, 1000),
    gemms_with_one_addend: (600, 6000),
    calls_that_double: (5, 50),
    groups_on_a_million_devices: (5, 50),
}


def main() -> None:
    print_header("Shape", "Size", "Outcome", "Wall", "CPU")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.hlo")
        for shape, size in ((shape, size) for shape, sizes in SHAPES.items() for size in sizes):
            path.write_text(shape(size))
            found = measure_python("-m", "autoreorder", "optimize", path, "--json")
            outcome = "optimized" if found.report else "refused"
            print_row(shape.__name__, size, outcome, f"{found.seconds:.1f} s", f"{found.cpu_seconds:.1f} s")


if __name__ == "__main__":
    main()
