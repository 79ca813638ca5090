"""The yes-or-no decisions that the program makes, and what each does to memory, time and the host link."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from autoreorder.model.problem import NONE
from autoreorder.solvers.choice.checkpoints import Checkpoints
from autoreorder.solvers.choice.timeline import LinkLoad, Question

# What is counted at each checkpoint, in bytes. The last two have a track for each direction of the host link.
MEMORY = 0
QUEUED = (1, 2)  # stores that may begin in its stage; loads that must end in the next stage
IN_TRANSIT = (3, 4)  # arrays that would be on their way even if the link were theirs alone
TRACKS = 5


class Change(NamedTuple):
    track: int
    first: int
    stop: int  # the first checkpoint that it leaves alone
    size: int


class Decision(NamedTuple):
    changes: tuple[Change, ...] = ()
    time: int = 0  # added to the step
    host_size: int = 0
    traffic: tuple[LinkLoad, ...] = ()
    stall: tuple[int, int] = (NONE, 0)  # a stage, and how long the main stream must wait for the link there
    most: int = 1  # it may be taken so many times


class Bottleneck(NamedTuple):
    """What switches copy in a stretch of a run. The run gets longer if the link's free time is too short."""

    timeline: int
    free_time: int
    times: dict[int, float]  # on the link, by decision


class Literal(NamedTuple):
    decision: int
    is_taken: bool = True

    def negated(self) -> Literal:
        return Literal(self.decision, not self.is_taken)


class Absence(NamedTuple):
    """An array may be off the device up to a stage in which something may read it. It can be back there in two ways."""

    stage: int
    is_absent: Literal
    load: int  # a decision, or NONE
    clone: int


@dataclass(eq=False)
class Gap:
    """A stretch in which nothing reads an array, or all the time after its last read."""

    timeline: int
    array: int
    begin: int  # the position after the read before it
    end: int  # the position of the next read, or NONE
    first: int  # the first checkpoint in it
    stop: int  # the stage of the next read
    needs: dict[int, int] = field(default_factory=dict)  # by stage: the first position at which it may be read
    absences: list[Absence] = field(default_factory=list)


@dataclass(eq=False)
class Menu:
    """The first decisions are the question's switches. Of each clause, one literal must hold."""

    question: Question
    checkpoints: list[Checkpoints]  # by timeline
    decisions: list[Decision] = field(default_factory=list)
    clauses: list[tuple[Literal, ...]] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    counts: dict[int, int] = field(default_factory=dict)  # by switch that has parts: the decision that counts them

    @property
    def checkpoint_count(self) -> int:
        return self.checkpoints[-1].stop

    @cached_property
    def bottlenecks(self) -> list[Bottleneck]:
        """One for each direction and each stretch from a release to a deadline, with all that lies within it."""
        question, found = self.question, []
        copies = defaultdict[int, list[tuple[int, LinkLoad]]](list)
        for number, decision in enumerate(self.decisions):
            for each in decision.traffic:
                end = len(question.timelines[each.timeline].memory)
                copies[each.timeline].append((number, each._replace(due=end if each.due is None else each.due)))
        for index, own in sorted(copies.items()):
            releases, dues = {(e.direction, e.release) for _, e in own}, {(e.direction, e.due or 0) for _, e in own}
            stretches = ((way, release, due) for way, release in releases for other, due in dues if other == way)
            for direction, release, due in sorted(stretches):
                times = defaultdict[int, float](float)
                for number, each in own:
                    if each.release >= release and (each.due or 0) <= due:
                        # While both directions copy, each takes longer by this share of the other's time.
                        weight = 1 if each.direction == direction else min(1 / question.duplex_efficiency - 1, 1)
                        times[number] += weight * each.size / question.links[each.direction].bytes_per_ns
                idle = question.timelines[index].idle[direction]
                found.append(Bottleneck(index, max(int(idle[due] - idle[release]), 0), times))
        return found

    def add(self, decision: Decision) -> int:
        self.decisions.append(decision)
        return len(self.decisions) - 1
