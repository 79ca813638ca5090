"""Logs of nccl-tests as they are saved: with a launcher's prefixes, debug lines, several runs, or the table alone."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from cost_models._cluster import MAX_DEVICES, Cluster
from cost_models._collectives import bus_factor
from cost_models._measurement import MAX_SIZE_BYTES, Hardware, Measurement, check_shape, check_time, op_named
from cost_models._ops import PERMUTE
from cost_models.errors import CostModelError

_MAX_LINE = 2000  # characters; the rest of a longer line is no part of a table
_DEBUG = re.compile(r"(?:[a-z][\w.-]{0,80}:\d+:\d+ \[\d+\] (?:\S+:\d+ )?)?nccl (?:info|warn|version)\b.*")
_TYPE = r"(?:u?int\d*|half|float\d*|double|bfloat16|f8e\dm\d|fp8\w*|char)"
# nccl-tests prints a row in two goes, and other output can come between them.
_ROW_START = re.compile(
    rf"(?<![\w.,-])(\d{{1,19}})\s+\d{{1,19}}\s+{_TYPE}(?:\s+(sum|prod|min|max|avg|mulsum|none))?(?!\S)"
)
_ROW_TIMES = re.compile(r"(?:^|\s)(?:-?\d+\s+)?(-?(?:\d[\d.]*(?:e[+-]?\d+)?|nan|inf))\s+(\d+\.\d+)\s+(\d+\.\d+)\s+\S")
_RANK = re.compile(
    r"#\s*rank\s+(\d{1,9})\s+(?:group\s+(\d{1,9})\s+)?pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[\S*\]\s*(.*)"
)
_PROGRAM = re.compile(
    r"(?<![a-z_])(all_?reduce|all_?gather|reduce_?scatter|alltoall|sendrecv|broadcast|reduce|gather|scatter|hypercube)_perf"
)
_IN_FILE_NAME = re.compile(
    r"all[_-]?reduce|all[_-]?gather|reduce[_-]?scatter|all[_-]?to[_-]?all|send[_-]?recv|broadcast"
)
_NEW_RUN = re.compile(r"#\s*(?:nthread\s|using devices|size\s+count\s)")
_PRINTED_GB_PER_S = 0.00501  # half the last digit of a printed bandwidth


class _Row(NamedTuple):
    size_bytes: int
    time_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    reduces: bool


@dataclass
class _Run:
    program: str = ""
    gpu: str = ""
    hosts: dict[int, str] = field(default_factory=dict)  # of the first group, by rank
    rows: list[_Row] = field(default_factory=list)
    line: int = 0  # of the first row


def parse_log(
    text: str, source: str, cluster: Cluster, op: str | None = None, ranks: int | None = None, nodes: int | None = None
) -> list[Measurement]:
    """The out-of-place times. `op`, `ranks` and `nodes` are for a log that does not show them."""
    measurements = []
    for run in _runs(text, source):
        try:
            found_op = _op(run, op, os.path.basename(source))
            found_ranks = _ranks(run, found_op, ranks, cluster)
            found_nodes = _nodes(run, found_ranks, nodes, cluster)
            check_shape(found_nodes, found_ranks)
        except ValueError as error:
            raise CostModelError(f"{source}:{run.line}: {error}") from None
        measurements += [
            Measurement(found_op, found_nodes, found_ranks, row.size_bytes, row.time_us, hardware=Hardware(run.gpu))
            for row in run.rows
        ]
    if not measurements:
        raise CostModelError(
            f"{source}: neither an nccl-tests log (it has no row of size, count, type, time and bandwidths) "
            "nor a table with the columns `op` and `bytes`"
        )
    return measurements


def _runs(text: str, source: str) -> list[_Run]:
    runs = [_Run()]
    begun: re.Match[str] | None = None
    for number, whole in enumerate(text.lower().split("\n"), 1):
        line = whole[:_MAX_LINE]
        line = _DEBUG.sub("", line) if "nccl " in line else line
        start = _ROW_START.search(line)
        if start and begun:
            raise CostModelError(
                f"{source}:{number}: the row before this one, of {begun[1]} bytes, has no readable time"
            )
        begun = start or begun
        times = _ROW_TIMES.search(line[start.end() :] if start else line) if begun else None
        if begun and times:
            try:
                _add_row(runs[-1], begun, times, number)
            except ValueError as error:
                raise CostModelError(f"{source}:{number}: {error}") from None
            begun = None
        elif not start and _read_heading(runs, line):
            begun = None  # a run that was killed leaves half a row
    return [run for run in runs if run.rows]


def _add_row(run: _Run, start: re.Match[str], times: re.Match[str], line: int) -> None:
    size_bytes, time_us = int(start[1]), float(times[1])
    if size_bytes == 0:  # sizes below one element a rank
        return
    check_time(time_us)
    if size_bytes > MAX_SIZE_BYTES:
        raise ValueError(f"{size_bytes:,} bytes are more than the limit of 1 PiB")
    printed, computed = float(times[2]), size_bytes / time_us / 1e3
    if abs(printed - computed) > 0.011 + 0.03 * printed:
        raise ValueError(
            f"{size_bytes} bytes in {time_us:g} us are {computed:.2f} GB/s, but the row says {printed:.2f}"
        )
    run.line = run.line or line
    run.rows.append(_Row(size_bytes, time_us, printed, float(times[3]), start[2] not in (None, "none")))


def _read_heading(runs: list[_Run], line: str) -> bool:
    """Whether the line belongs above a table."""
    rank, program = _RANK.search(line), _PROGRAM.search(line)
    if "concluded" in line or not (rank or program or _NEW_RUN.search(line)):
        return False
    if runs[-1].rows:
        runs.append(_Run())
    if program:
        runs[-1].program = program[1]
    if rank and int(rank[2] or 0) == 0:
        runs[-1].hosts[int(rank[1])], runs[-1].gpu = rank[3], rank[4].strip()
    return True


def _op(run: _Run, given: str | None, file_name: str) -> str:
    low, high = _factor_range(run)
    if run.program or given:
        return op_named(run.program or given or "")
    if low > 1:
        return "all-reduce"
    if high < 1 and run.rows[0].reduces:
        return "reduce-scatter"
    if len(named := {op_named(each) for each in _IN_FILE_NAME.findall(file_name.lower())}) == 1:
        return named.pop()
    raise ValueError("the log does not show which collective it timed; say so with --op, or in the file's name")


def _factor_range(run: _Run) -> tuple[float, float]:
    """What bus bandwidth over algorithm bandwidth can be, given the printed digits. It depends on op and ranks."""
    best = max(run.rows, key=lambda row: row.algorithm_gb_per_s)
    low = (best.bus_gb_per_s - _PRINTED_GB_PER_S) / (best.algorithm_gb_per_s + _PRINTED_GB_PER_S)
    least = best.algorithm_gb_per_s - _PRINTED_GB_PER_S
    return low, (best.bus_gb_per_s + _PRINTED_GB_PER_S) / least if least > 0 else math.inf


def _ranks(run: _Run, op: str, given: int | None, cluster: Cluster) -> int:
    low, high = _factor_range(run)
    stated = [count for count in (len(run.hosts), given) if count]
    if fitting := [count for count in stated if low <= bus_factor(op, count) <= high]:
        return fitting[0]
    if given:
        raise ValueError(f"the bus bandwidths are not those of {op} on {given} ranks")
    if op not in (PERMUTE, "collective-broadcast"):  # the list of ranks is missing or cut
        whole = 2 if op == "all-reduce" else 1
        fewest, most = (1 / max(1 - factor / whole, 1 / MAX_DEVICES) for factor in (low, high))
        counts = range(math.ceil(fewest), math.floor(most) + 1)
        counts = counts if len(counts) < 2 else counts[-counts[0] % cluster.gpus_per_node :: cluster.gpus_per_node]
        if len(counts) == 1 and len(run.hosts) < counts[0] < MAX_DEVICES:
            run.hosts.clear()
            return counts[0]
    if run.hosts:
        raise ValueError(f"the bus bandwidths are not those of {op} on {len(run.hosts)} ranks; check --op and --ranks")
    raise ValueError("the log does not show how many GPUs took part; say so with --ranks")


def _nodes(run: _Run, ranks: int, given: int | None, cluster: Cluster) -> int:
    """Hosts that share an NVLink domain count as one node."""
    if len(run.hosts) == ranks and cluster.domain_gpus <= cluster.gpus_per_node and not given:
        return len(set(run.hosts.values()))
    return given or math.ceil(ranks / cluster.domain_gpus)
