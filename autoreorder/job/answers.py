"""Gets the answer for a scheduled module that holds for all hosts, on a machine that suits them all."""

from __future__ import annotations

import logging
import math
from dataclasses import asdict, replace
from typing import Any

from . import host_link
from .compile_facts import Facts
from .devices import arguments_of, node_mates
from .dispatch import REPLAYED, STEP_ARGUMENT_BYTES, Answer, Fields
from .machine import Machine
from .meeting import Meeting
from .process import Process
from .program import Program


def introduce_early(program: Program) -> None:
    """Before XLA starts on what may be a step, so that the others hear of this host before they have a result."""
    if program.backend.platform == "gpu" and program.job.store_for(program.devices):
        given = sum(math.prod(shape) * size for shape, size in arguments_of(program.module))
        if given > STEP_ARGUMENT_BYTES:
            program.meeting.introduce(program.machine)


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
    is_for_another = answer.machine and program.machine and answer.machine.free_bytes < program.machine.free_bytes
    if is_for_another and answer.limit == "device" and meeting.is_complete():
        program.job.keep(meeting.key, answer.to_json()["machine"])
    return answer


def solve(program: Program, data: bytes, facts: Facts, agreed: Fields | None = None) -> Answer:
    request = {"name": program.name, "facts": asdict(facts), "changes": program.changes, "agreed": agreed}
    return Answer.from_json(*program.job.ask("answer", request | {"is_shared": program.meeting.is_shared}, data))


def _searched(program: Program, data: bytes, facts: Facts) -> Answer:
    """Again for as long as the machine turns out smaller or slower. That ends, as each host says so only once.

    A result from the cache may be there before other hosts have spoken. They are then taken to be as they last were.
    """
    job, meeting, machine = program.job, program.meeting, program.meeting.smallest(program.machine)
    while True:
        answer = solve(program, data, replace(facts, machine=machine))
        if answer.machine is None or program.machine is None:
            return answer
        if answer.wants_link:
            program.machine = measure_link(job, meeting, program.machine, program.backend.local_devices())
        is_hasty = answer.outcome == REPLAYED and answer.limit == "device" and not meeting.is_complete()
        readings = [vars(program.machine), (job.recall(meeting.key) if is_hasty else None) or {}]
        machine = meeting.smallest(answer.machine.with_worst_of(readings))
        if machine == answer.machine or meeting.result():
            return answer


def measure_link(job: Process, meeting: Meeting, machine: Machine, local: list[Any]) -> Machine:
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
