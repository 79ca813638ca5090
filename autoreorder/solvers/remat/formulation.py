"""The choice as one integer program, the same for CP-SAT and for PuLP.

Each part of a loop has a flag for each value on the GPU, each on the host, and each work that runs again. Where the
parts' lengths are variables too, a flag also has a count: the part's length if it is set, and else 0. Costs are linear
in the counts. The rules are stated for both, which makes the relaxation as tight as a fractional knapsack.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from autoreorder.solvers.choice.program import Coefficients, LinearProgram
from autoreorder.solvers.remat.question import Cut, LoopForm, Region, RematQuestion, RematSolution

_STEPS = 10_000  # units in the largest size and in the longest time
_HOST_WINDOWS = 3  # of a value on the host, the GPU holds the one in use and one on its way, and XLA may copy one
_HOST_SHARE = 1.02  # of the time to store on the GPU, so that a tie goes to the GPU
_BACKWARD_SHARE = 2  # of the forward pass's time


@dataclass(eq=False)
class _Part:
    region: Region
    count: Coefficients  # its iterations
    every: int
    gpu: dict[int, int] = field(default_factory=dict)  # the flags, by value or work
    host: dict[int, int] = field(default_factory=dict)
    works: dict[int, int] = field(default_factory=dict)
    counts: dict[int, Coefficients] = field(default_factory=dict)  # by flag


def _sum(*weighted: tuple[Coefficients, int]) -> Coefficients:
    total = Counter[int]()
    for terms, weight in weighted:
        total.update({variable: factor * weight for variable, factor in terms.items()})
    return dict(total)


class RematFormulation:
    def __init__(self, question: RematQuestion, form: LoopForm) -> None:
        self.question, self.form, self.program = question, form, LinearProgram(0, [])
        regions = question.regions
        sizes = [each.size for region in regions for each in region.values.values()]
        sizes += [each.size for region in regions for each in region.works]
        self._size_unit = max(sizes, default=0) // _STEPS + 1
        times = [(each.store_time or 0) * region.runs for region in regions for each in region.values.values()]
        times += [each.time * region.runs for region in regions for each in region.works]
        self._time_unit = max(times, default=0) // _STEPS + 1
        self._most = sum(map(self._size, sizes)) * (_HOST_WINDOWS + max(region.length for region in regions))
        self._most += sum(self._size(region.carried_size or 0) * region.length for region in regions)
        self._one, self._rounds = self.program.variable(1, 1), self.program.variable(0, 1)
        self.parts = [self._parts_of(region) for region in regions]
        every_part = [part for parts in self.parts for part in parts]
        for part in every_part:
            self.add_flags(part)
            self.add_needs(part)
        self.time = _sum(*((self.add_time(part), 1) for part in every_part))
        self.gpu_size = _sum(*((self.add_peak(parts), 1) for parts in self.parts))
        self.host_size = _sum(*((self._stored(part, part.host), 1) for part in every_part))
        self.add_goal()
        self.program.decisions = len(self.program.bounds)

    def _size(self, size: float) -> int:
        return math.ceil(size / self._size_unit)

    def _time(self, time: float) -> int:
        return math.ceil(time / self._time_unit)

    def _parts_of(self, region: Region) -> list[_Part]:
        length = region.length
        has_segments = self.form is LoopForm.SEGMENTS and region.carried_size is not None
        if self.form is LoopForm.UNIFORM or length < 4:
            return [_Part(region, {self._one: length}, 0)]
        stride = math.isqrt(length) if has_segments else 2  # XLA may run two iterations as one
        strides = self.program.variable(0, length // stride)
        early, late = {strides: stride}, {self._one: length, strides: -stride}
        return [_Part(region, early, stride * has_segments), _Part(region, late, 0)]

    def add_flags(self, part: _Part) -> None:
        """A count is the part's length where its flag is set."""
        program, region, is_uniform = self.program, part.region, part.count.keys() == {self._one}

        def flag() -> int:
            variable = program.variable(0, 1)
            part.counts[variable] = {variable: region.length}
            if not is_uniform:
                count = program.variable(0, region.length)
                part.counts[variable] = {count: 1}
                program.at_least({variable: region.length, count: -1}, 0)
                program.at_least(_sum((part.count, 1), ({count: 1}, -1)), 0)
                program.at_least(_sum(({count: 1, variable: -region.length}, 1), (part.count, -1)), -region.length)
            return variable

        part.works = {index: flag() for index, work in enumerate(region.works) if is_uniform or not work.is_fine}
        read = {*region.needs, *(n for index in part.works for n in region.works[index].inputs)}
        for number, value in region.values.items():
            if value.store_time is not None and number in read:
                part.gpu[number] = flag()
                if value.can_move and self.question.host_size and not part.every:
                    part.host[number] = flag()
        for number, variable in (*part.gpu.items(), *part.host.items()):
            if region.values[number].changes_rounding:
                program.at_least({self._rounds: 1, variable: -1}, 0)

    def add_needs(self, part: _Part) -> None:
        """What the gradient or a repeated work reads is stored or made again."""
        region = part.region
        demands = [(number, self._one, part.count) for number in region.needs]
        demands += [
            (n, flag, part.counts[flag]) for index, flag in part.works.items() for n in region.works[index].inputs
        ]
        for number, reader, count in demands:
            found = part.gpu.get(number), part.host.get(number), *map(part.works.get, region.values[number].makers)
            sources = [each for each in found if each is not None]
            self.program.at_least(dict.fromkeys(sources, 1) | {reader: -1}, 0)
            if part.count.keys() != {self._one}:
                self.program.at_least(_sum(*((part.counts[each], 1) for each in sources), (count, -1)), 0)

    def add_time(self, part: _Part) -> Coefficients:
        """What the host link cannot move during an iteration makes that iteration longer."""
        region, question = part.region, self.question
        times = [(part.counts[flag], float(region.works[index].time)) for index, flag in part.works.items()]
        for flags, share in (part.gpu, 1.0), (part.host, _HOST_SHARE):
            times += [(part.counts[flag], share * (region.values[n].store_time or 0)) for n, flag in flags.items()]
        times.append((part.count, region.forward_time * bool(part.every)))
        links = (question.to_host_bytes_per_ns, 1), (question.to_gpu_bytes_per_ns, _BACKWARD_SHARE)
        for rate, share in links if part.host else ():
            backlog = self.program.variable(0, self._most)
            times.append(({backlog: 1}, self._size_unit / rate))
            for left in sorted({region.values[n].time_to_leave for n in part.host}):
                waiting = {n: flag for n, flag in part.host.items() if region.values[n].time_to_leave <= left}
                moved = int(rate * share * left * region.forward_time / self._size_unit)
                self.program.at_least(
                    _sum(({backlog: 1}, 1), (part.count, moved), (self._stored(part, waiting), -1)), 0
                )
        return _sum(*((terms, self._time(time * region.runs)) for terms, time in times))

    def _stored(self, part: _Part, flags: dict[int, int]) -> Coefficients:
        return _sum(*((part.counts[flag], self._size(part.region.values[n].size)) for n, flag in flags.items()))

    def add_peak(self, parts: list[_Part]) -> Coefficients:
        """A segment runs again when the later part's stacks are gone."""
        region, peak = parts[0].region, self.program.variable(0, self._most)
        windows = _HOST_WINDOWS if region.length > 1 else 0
        stacks = [(self._stored(part, part.gpu), -1) for part in parts if not part.every]
        carries = {strides: self._size(region.carried_size or 0) for strides in parts[0].count if parts[0].every}
        for part in parts:
            held = {flag: self._size(region.works[index].size) for index, flag in part.works.items()}
            held |= {flag: windows * self._size(region.values[n].size) for n, flag in part.host.items()}
            held |= {flag: part.every * self._size(region.values[n].size) for n, flag in part.gpu.items()}
            self.program.at_least(_sum(({peak: 1}, 1), (held, -1), (carries, -1), *([] if part.every else stacks)), 0)
        return {peak: 1}

    def add_goal(self) -> None:
        question, program = self.question, self.program
        program.at_least(_sum((self.host_size, -1)), -min(question.host_size // self._size_unit, self._most))
        if question.gpu_size is None:
            program.costs = _sum(
                (self.time, 1), (self.gpu_size, _STEPS * max(each.length for each in question.regions))
            )
            return
        program.at_least(_sum((self.gpu_size, -1)), -min(question.gpu_size // self._size_unit, self._most))
        program.costs = _sum((self.time, 1), ({self._rounds: 1}, self._time(question.rounding_time)))

    def solution(self, found: list[float]) -> RematSolution:
        def total(terms: Coefficients) -> int:
            return sum(factor * round(found[variable]) for variable, factor in terms.items())

        def cut(part: _Part) -> Cut:
            taken = (
                [key for key, flag in flags.items() if found[flag] > 0.5] for flags in (part.gpu, part.host, part.works)
            )
            return Cut(total(part.count), part.every, *taken)

        cuts = [[each for each in map(cut, parts) if each.iterations] for parts in self.parts]
        sizes = (total(each) * self._size_unit for each in (self.gpu_size, self.host_size))
        return RematSolution(cuts, total(self.time) * self._time_unit, *sizes)
