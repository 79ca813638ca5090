"""From a program's regions and their prices to the solver's question, and from its solution back to a choice."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from autoreorder.job.remat.messages import ROW_PARTS, Fate, Part, Policy, RegionFacts, Residence, StepFacts, ValueFacts
from autoreorder.solvers.remat.question import Cut, Region, RematSolution, RematWork, Value

# Times that a value's bytes pass through the GPU's memory.
_STACK_PASSES = 3  # a copy in and a copy out, of which one end is often fused
_HELD_PASSES = 0.05  # between unrolled layers a GEMM's result just stays where it is
_UNFUSED_PASSES = 2  # more in either case, for what would have been fused and is now written and read
_JOIN_PASSES = 2  # to join two shares of rows
_WORTH_A_PRICE = 1  # a light step that takes less than this is done again in any case
_WORTH_A_COPY = 4 << 20  # bytes; a smaller copy to the host is mostly latency
_MOMENTS = 16  # in the forward pass of unrolled layers, at which the link's backlog is looked at
_LINK_SHARE = 0.9  # of the time between those, that the copies of whole arrays fill
_SMALLER = 0.75  # of what it is made from: only then can storing a light step's result save memory


class Prices(NamedTuple):
    """Nanoseconds in a whole step, by a step's mark."""

    made: dict[int, float]
    redone: dict[int, float]
    ns_per_byte: float  # of the GPU's memory
    kernel_ns: int  # what any kernel takes


class NamedValue(NamedTuple):
    """A value as the user is told of it. Its size and time are those of one iteration of the outermost region."""

    name: str
    source: str
    size: int
    time: int  # to compute it again


class RematMenu:
    def __init__(self, facts: list[RegionFacts], prices: Prices) -> None:
        self.facts, self._prices = facts, prices
        self.outermost = [index for index, each in enumerate(facts) if each["outer"] is None]
        self._numbers = itertools.count(-1, -1)  # for values that the job does not know
        self._shares: dict[int, tuple[int, int]] = {}  # each one's value, and its eighths
        self._inner: dict[tuple[int, int], int] = {}  # by region and work: the value of a nested scan that it stacks
        self._offers: dict[int, NamedValue] = {}
        self._makes: dict[tuple[int, int], list[int]] = defaultdict(list)
        self.regions = [self._region(index) for index in self.outermost]

    def _region(self, index: int) -> Region:
        facts = self.facts[index]
        iterations = facts["length"] * facts["runs"]
        forward = round(sum(self._prices.made.get(mark, 0) for mark in facts["forward"]) / iterations)
        region = Region({}, [], [], facts["length"], facts["runs"], forward, facts["carried_size"])
        self._add(region, index, index, 1)
        if facts["kind"] == "scan":
            self._add_shares(region, index)
        else:
            _add_times_to_leave(region)
        return region

    def _add(self, region: Region, top: int, index: int, repeats: int) -> dict[int, int]:
        """A region's values and works, and those of the scans in it. Returns the works by their marks.

        XLA fuses light steps into their readers, so most of them are left out, and their inputs stand for them.
        """
        facts, works, sources = self.facts[index], dict[int, int](), dict[int, frozenset[int]]()
        values = {each["number"]: each for each in facts["values"]}
        times, scans = self._times(facts), {each["scan"] for each in self.facts if each["outer"] == index}
        made = {n for step in facts["steps"] for n in step["outputs"]}
        for number in sorted(values.keys() - made):
            sources[number] = frozenset([number])
            self._add_value(region, facts, values[number], repeats, None, is_light=False)
        for step, time in zip(facts["steps"], times, strict=True):
            inputs = frozenset[int]().union(*(sources[n] for n in step["inputs"]))
            outputs = [n for n in step["outputs"] if n in values and n not in sources]
            size, mark = sum(values[n]["size"] for n in outputs), next(iter(step["outputs"]), None)
            is_smaller = size < _SMALLER * sum(values[n]["size"] for n in inputs)
            if not (step["is_heavy"] or is_smaller or mark in scans or time > self._time(size, _WORTH_A_PRICE)):
                sources |= dict.fromkeys(outputs, inputs)
                continue
            region.works.append(RematWork(round(time * repeats), tuple(sorted(inputs))))
            works[mark or 0] = len(region.works) - 1
            self._makes[top, len(region.works) - 1] = outputs
            for number in outputs:
                sources[number] = frozenset([number])
                self._add_value(region, facts, values[number], repeats, len(region.works) - 1, not step["is_heavy"])
        region.needs.extend(sorted(frozenset[int]().union(*(sources[n] for n in facts["needs"]))))
        for inner, nested in enumerate(self.facts):
            if nested["outer"] == index:
                self._add_nested(region, top, inner, repeats, works.get(nested["scan"] or -1))
        return works

    def _add_value(
        self, region: Region, owner: RegionFacts, facts: ValueFacts, repeats: int, work: int | None, is_light: bool
    ) -> None:
        """A value that two regions share, as one that no loop changes, may come from either."""
        is_stacked, number = owner["kind"] == "scan", facts["number"]
        passes = (_STACK_PASSES if is_stacked else _HELD_PASSES) + _UNFUSED_PASSES * is_light
        time = round(repeats * (self._time(facts["size"], passes) - self._prices.kernel_ns * (not is_stacked)))
        makers, rounds = () if work is None else (work,), is_light and facts["is_rounded"]
        can_move = facts["can_move"] and facts["size"] >= _WORTH_A_COPY
        region.values.setdefault(number, Value(facts["size"], time, makers, can_move, rounds))
        saved = 0 if work is None else region.works[work].time
        self._offers.setdefault(number, NamedValue(facts["name"], facts["source"], facts["size"] * repeats, saved))

    def _add_nested(self, region: Region, top: int, index: int, repeats: int, scan: int | None) -> None:
        """To store an inner value is a work of the outer region, which reads the value's stack."""
        facts, known = self.facts[index], set(region.values)
        self._add(region, top, index, repeats * facts["length"])
        for each in facts["values"]:
            number, size = each["number"], each["size"] * facts["length"]
            if number in known or (value := region.values.get(number)) is None:
                continue
            self._inner[top, len(region.works)] = number
            region.values[number] = value._replace(store_time=None, makers=(*value.makers, len(region.works)))
            region.works.append(RematWork(value.store_time or 0, (each["stack"],), size))
            stack = ValueFacts(**each) | {"number": each["stack"], "size": size, "name": f"stack of {each['name']}"}
            self._add_value(region, facts, stack, repeats, scan, is_light=False)

    def _add_shares(self, region: Region, index: int) -> None:
        """Of the largest GEMM's result. One such is enough to fill any gap."""
        gemms = [each["number"] for each in self.facts[index]["values"] if each["has_rows"]]
        if not (gemms := [n for n in gemms if n in region.values and region.values[n].makers]):
            return
        number = max(reversed(gemms), key=lambda n: region.values[n].size)
        value, first = region.values[number], len(region.works)
        gemm = region.works[value.makers[0]]
        for eighths in range(1, ROW_PARTS):
            share, size = next(self._numbers), value.size * eighths // ROW_PARTS
            self._shares[share], self._makes[index, len(region.works)] = (number, eighths), [number]
            region.values[share] = Value(size, round(self._time(size, _STACK_PASSES)), (), value.can_move)
            time = gemm.time * (1 - eighths / ROW_PARTS) + self._time(value.size, _JOIN_PASSES)
            region.works.append(RematWork(round(time), (*gemm.inputs, share), is_fine=True))
        region.values[number] = value._replace(makers=(*value.makers, *range(first, len(region.works))))

    def _time(self, size: int, passes: float) -> float:
        return size * passes * self._prices.ns_per_byte + self._prices.kernel_ns

    def _times(self, facts: RegionFacts) -> list[float]:
        """To run each step once more. One that the forward pass does not need runs once, wherever that is.

        XLA merges GEMMs that share an operand under the mark of one, so those share their time by their FLOPs.
        """
        steps, iterations = facts["steps"], facts["length"] * facts["runs"]
        times = [self._prices.redone.get(next(iter(step["outputs"]), -1), 0.0) / iterations for step in steps]
        for group in _sharing_an_operand(steps):
            if not all(times[place] for place in group):
                rate = sum(times[place] for place in group) / sum(steps[place]["flops"] for place in group)
                for place in group:
                    times[place] = rate * steps[place]["flops"]
        priced = [(time, step["flops"]) for time, step in zip(times, steps, strict=True) if time and step["flops"]]
        rate = sum(time for time, _ in priced) / sum(flops for _, flops in priced) if priced else 0.0
        return [(time or rate * step["flops"]) * step["is_primal"] for time, step in zip(times, steps, strict=True)]

    def choice(self, solution: RematSolution) -> Policy:
        choice: Policy = [[] for _ in self.facts]
        for index, cuts in zip(self.outermost, solution.cuts, strict=True):
            choice[index] = [self._part(index, cut) for cut in cuts]
        return choice

    def _part(self, index: int, cut: Cut) -> Part:
        gpu, host = ([self._shares[n][0] if n in self._shares else n for n in each] for each in (cut.gpu, cut.host))
        gpu += [self._inner[index, work] for work in cut.works if (index, work) in self._inner]
        rows = [[*self._shares[n]] for n in cut.gpu + cut.host if n in self._shares]
        return Part(count=cut.iterations, every=cut.every, gpu=sorted(gpu), host=sorted(host), rows=rows)

    def fates(self, solution: RematSolution) -> Iterator[Fate]:
        for index, region, cuts in zip(self.outermost, self.regions, solution.cuts, strict=True):
            for cut in cuts:
                yield from self._fates(index, region, cut)

    def _fates(self, index: int, region: Region, cut: Cut) -> Iterator[Fate]:
        def fate(place: Residence, offer: NamedValue, held: float, share: float = 1.0) -> Fate:
            us = share * offer.time * cut.iterations * region.runs / 1000
            return Fate(place=place, name=offer.name, source=offer.source, bytes=int(share * held * offer.size), us=us)

        for key in cut.gpu + cut.host:
            number, eighths = self._shares.get(key, (key, ROW_PARTS))
            held = cut.every or cut.iterations
            yield fate("gpu" if key in cut.gpu else "host", self._offers[number], held, eighths / ROW_PARTS)
        for work in cut.works:
            if region.works[work].time and (offers := [self._offers[n] for n in self._makes[index, work]]):
                size, time = sum(each.size for each in offers), region.works[work].time
                yield fate("again", offers[0]._replace(size=size, time=time), cut.iterations)
        if cut.every:
            whole = NamedValue(
                "forward pass", self.facts[index]["source"], region.carried_size or 0, region.forward_time
            )
            yield fate("gpu", whole._replace(name=f"one carry in {cut.every}", time=0), cut.iterations / cut.every)
            yield fate("again", whole, cut.iterations)


def _add_times_to_leave(region: Region) -> None:
    """What an unrolled layer makes has only the later layers' time to reach the host."""
    ends = [*itertools.accumulate(work.time for work in region.works)]
    for number, value in region.values.items():
        left = 1 - ends[value.makers[0]] / (ends[-1] or 1) if value.makers else 0
        region.values[number] = value._replace(time_to_leave=int(left * _MOMENTS * _LINK_SHARE) / _MOMENTS)


def _sharing_an_operand(steps: list[StepFacts]) -> list[list[int]]:
    groups = defaultdict(list)
    for place, step in enumerate(steps):
        if step["flops"]:
            groups[step["operands"][0]].append(place)
    return [*groups.values()]
