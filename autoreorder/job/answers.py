"""Gets the answer for a scheduled module that holds for all hosts, on a machine that suits them all."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from . import host_link
from .compile_facts import Facts
from .devices import node_mates
from .dispatch import Answer, Fields
from .machine import Machine
from .meeting import Meeting
from .program import Program

if TYPE_CHECKING:
    from .job import Job


def agreed_answer(program: Program, data: bytes, facts: Facts) -> Answer:
    """This host searches unless another already has a result, and offers its own unless another has one by then."""
    meeting = program.meeting
    meeting.introduce(program.machine)
    if (result := meeting.result()) is None:
        answer = _searched(program, data, facts)
        result = meeting.settle(answer)
    if result:
        machine = Machine.from_json(result["machine"]) or program.machine
        answer = solve(program, data, replace(facts, machine=machine), result)
    meeting.confirm(answer, result)
    return answer


def solve(program: Program, data: bytes, facts: Facts, agreed: Fields | None = None) -> Answer:
    request = {"name": program.name, "facts": asdict(facts), "changes": program.changes, "agreed": agreed}
    return Answer.from_json(*program.job.ask("solver", request | {"is_shared": program.meeting.is_shared}, data))


def _searched(program: Program, data: bytes, facts: Facts) -> Answer:
    """Again for as long as the machine turns out smaller or slower. That ends, as each host says so only once."""
    machine = program.meeting.smallest(program.machine)
    while True:
        answer = solve(program, data, replace(facts, machine=machine))
        if answer.machine is None or program.machine is None:
            return answer
        if answer.wants_link:
            program.machine = measure_link(
                program.job, program.meeting, program.machine, program.backend.local_devices()
            )
        machine = program.meeting.smallest(answer.machine.with_worst_of([vars(program.machine)]))
        if machine == answer.machine or program.meeting.result():
            return answer


def measure_link(job: Job, meeting: Meeting, machine: Machine, local: list[Any]) -> Machine:
    """A rate that only some of a node's GPUs saw may be too high, so it serves this job but is not kept."""
    meeting.introduce(machine, copies=True)
    try:
        job.link = host_link.measure(local)
    except RuntimeError as error:
        job.dispatcher.say_once(logging.WARNING, f"the host link could not be measured: {error}")
        return machine
    machine = machine.with_worst_of([job.link])
    meeting.introduce(machine, copies=True)
    mates = node_mates(local[0], machine.gpus_per_node)
    if len(mates) == 1 or mates <= meeting.copying():
        job.keep(machine.link_key, job.link)
    return machine
