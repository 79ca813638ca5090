"""Logs of nccl-tests as they are saved: with a launcher's prefixes, debug lines, several runs, or the table alone.

Its JSON output (`-J`) is read too.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cost_models.cluster import MAX_DEVICES, Cluster
from cost_models.collectives import bus_factor
from cost_models.errors import CostModelError
from cost_models.measurement import MAX_SIZE_BYTES, Hardware, Measurement, check_shape, check_time, op_named
from cost_models.ops import PERMUTE

_MAX_LINE = 2000  # characters; the rest of a longer line is no part of a table
_DEBUG = re.compile(r"(?:[a-z][\w.-]{0,80}:\d+:\d+ \[\d+\] (?:\S+:\d+ )?)?nccl (?:info|warn|version)\b.*")
_TYPE = r"(?:u?int\d*|half|float\d*|double|bfloat16|f8e\dm\d|fp8\w*|char)"
# nccl-tests prints a row in two goes, and other output can come between them.
_ROW_START = re.compile(
    rf"(?<![\w.,-])(\d{{1,19}})\s+\d{{1,19}}\s+{_TYPE}(?:\s+(sum|prod|min|max|avg|mulsum|none))?(?!\S)"
)
_RATE = r"(\d+\.\d+|\d{5,6})"  # six characters: the larger it is, the fewer decimals it has
_ROW_TIMES = re.compile(rf"(?:^|\s)(?:-?\d+\s+)?(-?(?:\d[\d.]*(?:e[+-]?\d+)?|nan|inf))\s+{_RATE}\s+{_RATE}\s+\S")
_RANK = re.compile(
    r"#\s*rank\s+(\d{1,9})\s+(?:group\s+(\d{1,9})\s+)?pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[\S*\]\s*(.*)"
)
_PROGRAM = re.compile(
    r"(?<![a-z_])(all_?reduce|all_?gather|reduce_?scatter|alltoall|sendrecv|broadcast|reduce|gather|scatter|hypercube)_perf"
)
_IN_FILE_NAME = re.compile(
    r"all[_-]?reduce|all[_-]?gather|reduce[_-]?scatter|all[_-]?to[_-]?all|send[_-]?recv|broadcast"
)
_JSON_START = re.compile(r'\s*\{\s*"')
_NEW_RUN = re.compile(r"#\s*(?:nthread\s|using devices|size\s+count\s)")
_NOT_MODELLED = ("reduce", "gather", "scatter", "hypercube")


class _Row(NamedTuple):
    size_bytes: int
    time_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    reduces: bool
    algorithm_rounding: float  # half the last printed digit of each bandwidth; large ones have fewer decimals
    bus_rounding: float


@dataclass
class _Run:
    program: str = ""
    gpu: str = ""
    hosts: dict[int, str] = field(default_factory=dict)  # of the first group, by rank
    rows: list[_Row] = field(default_factory=list)
    line: int = 0  # of the first row


def parse_log(
    text: str, source: str, cluster: Cluster, op: str | None = None, ranks: int | None = None, nodes: int | None = None
) -> tuple[list[Measurement], list[str]]:
    """The out-of-place times, and warnings. `op`, `ranks` and `nodes` are for a log that does not show them."""
    measurements, skipped = [], {}
    for run in _json_runs(text, source) if _JSON_START.match(text) else _runs(text, source):
        if run.program in _NOT_MODELLED:
            skipped[run.program] = f"{source}:{run.line}: {run.program}_perf is not modelled, and is skipped"
            continue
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
    if skipped and not measurements:
        raise CostModelError(f"{next(iter(skipped.values()))}; the log has no other")
    if not measurements:
        raise CostModelError(
            f"{source}: neither an nccl-tests log (it has no row of size, count, type, time and bandwidths) "
            "nor a table with the columns `op` and `bytes`"
        )
    return measurements, list(skipped.values())


def _json_runs(text: str, source: str) -> list[_Run]:
    place = source
    try:
        report = json.loads(text)
        program, config = _PROGRAM.search(report["args"][0]), report["config"]
        run = _Run(program[1] if program else "")
        for process in (each for each in config["devices"] if not int(each.get("group", 0))):  # one for each process
            count = min(int(config["nthreads"]) * int(config["ngpus"]), MAX_DEVICES + 1 - len(run.hosts))
            run.hosts |= dict.fromkeys(range(len(run.hosts), len(run.hosts) + count), str(process["hostname"]))
            run.gpu = process["device_info"].strip().lower()
        for number, result in enumerate(report["results"], 1):
            place = f"{source}: result {number}"
            timed = result["out_of_place"] or result["in_place"]
            figures = timed["time" if "time" in timed else "cpu_time"], timed["alg_bw"], timed["bus_bw"]
            _add_row(run, int(result["size"]), result["redop"], [f"{float(each):f}" for each in figures], 1)
    except json.JSONDecodeError as error:
        raise CostModelError(f"{source}:{error.lineno}: the JSON is damaged or truncated: {error.msg}") from None
    except (LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "a value is of the wrong kind"
        raise CostModelError(f"{place}: JSON, but not as nccl-tests writes it with -J: {cause}") from None
    except ValueError as error:
        raise CostModelError(f"{place}: {error}") from None
    return [run] if run.rows else []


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
                _add_row(runs[-1], int(begun[1]), begun[2], times.groups(), number)
            except ValueError as error:
                raise CostModelError(f"{source}:{number}: {error}") from None
            begun = None
        elif not start and _read_heading(runs, line):
            begun = None  # a run that was killed leaves half a row
    return [run for run in runs if run.rows]


def _add_row(run: _Run, size_bytes: int, reduction: str | None, figures: Sequence[str], line: int) -> None:
    """`figures` are the time and the two bandwidths, as printed."""
    time_us, printed, bus = map(float, figures)
    if size_bytes <= 0:  # sizes below one element a rank
        return
    check_time(time_us)
    if size_bytes > MAX_SIZE_BYTES:
        raise ValueError(f"{size_bytes:,} bytes are more than the limit of 1 PiB")
    computed = size_bytes / time_us / 1e3
    if not (abs(printed - computed) <= 0.011 + 0.03 * computed and 0 <= bus < math.inf):
        raise ValueError(
            f"{size_bytes} bytes in {time_us:g} us are {computed:.2f} GB/s, but the row says {printed:.2f}"
        )
    run.line = run.line or line
    roundings = (0.501 * 0.1 ** min(len(each.partition(".")[2]), 2) for each in figures[1:])
    run.rows.append(_Row(size_bytes, time_us, printed, bus, reduction not in (None, "", "none"), *roundings))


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
    low = (best.bus_gb_per_s - best.bus_rounding) / (best.algorithm_gb_per_s + best.algorithm_rounding)
    least = best.algorithm_gb_per_s - best.algorithm_rounding
    return low, (best.bus_gb_per_s + best.bus_rounding) / least if least > 0 else math.inf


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
