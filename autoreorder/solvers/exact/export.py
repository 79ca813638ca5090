"""Writes the exact program for an outside solver."""

from __future__ import annotations

from pathlib import Path

from autoreorder.errors import InputError
from autoreorder.model.bounds import lower_bound
from autoreorder.model.problem import UNLIMITED
from autoreorder.model.simulator import simulate
from autoreorder.model.step import StepSchedule
from autoreorder.model.step_bounds import rooms
from autoreorder.solvers.exact.search import CP_SAT, MILP, Backend, horizon_of, in_units, least_unit
from autoreorder.solvers.task import Task

_BACKENDS = {".pbtxt": CP_SAT, ".txt": CP_SAT, ".mps": MILP, ".lp": MILP}
_MOST_NODES = {CP_SAT.name: 10_000, MILP.name: 300}  # both grow with the square; the MILP's constant is far larger


def backend_for(path: Path) -> Backend:
    if path.suffix.lower() not in _BACKENDS:
        raise InputError(f"{path}: end the name in .pbtxt for the CP-SAT model, or in .mps or .lp for the MILP")
    return _BACKENDS[path.suffix.lower()]


def export_model(
    after: StepSchedule, before: StepSchedule, memory_limit: int, minimize_memory: bool, path: Path
) -> tuple[str, bytes]:
    """The name and the whole model of the problem that had most to gain, with all others as in `after`."""

    def shortfall(index: int) -> tuple[int, int]:
        schedule = before.schedules[index]
        return before.step[index].runs * (schedule.time - lower_bound(schedule.problem)), index

    backend, index = backend_for(path), max(range(len(after.step)), key=shortfall)
    schedule = after.schedules[index]
    name, problem = schedule.problem.name, schedule.problem
    if len(problem) > _MOST_NODES[backend.name]:
        most = _MOST_NODES[backend.name]
        raise InputError(
            f"{path}: {name} has {len(problem):,} nodes, and the {backend.name} model suits at most {most:,}"
        )
    deadline = max(before.schedules[index].time, schedule.time) if minimize_memory else UNLIMITED
    task = Task(problem, minimize_memory, rooms(after, memory_limit)[index], deadline)
    task = in_units(task, least_unit(problem, horizon_of(task, schedule)))
    formulation = backend.formulate(task, horizon_of(task, simulate(task.problem, schedule.order)))
    if len(problem) <= _MOST_NODES[MILP.name]:  # beyond that it is left to `settle`, as in our own solves
        formulation.add_running_alone()
    return name, formulation.export(path.suffix.lower())
