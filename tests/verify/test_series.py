"""What is proven of all trips from a few is held against running every trip."""

import math
import random

from autoreorder.hlo.scalars import Affine, evaluated
from autoreorder.hlo.text_reader import parse_module
from autoreorder.verify import integers
from autoreorder.verify.series import Member, Walk, Write, last_written, read_along
from autoreorder.verify.values import numbered


def random_walk(rng, rows):
    return Walk(rows, rng.randint(-5, rows + 5), rng.choice([-3, -2, -1, -1, 0, 1, 1, 2, 3]))


def random_writes(rng, rows, trips, name):
    writes = [Write(random_walk(rng, rows), numbered((name, n), trips)) for n in range(rng.randint(0, 2))]
    return [each._replace(values=each.values.delayed(Member(name))) if rng.random() < 0.3 else each for each in writes]


def test_a_series_of_reads_is_right_and_regular_between_its_breaks():
    rng = random.Random(0)
    for _ in range(1500):
        rows, trips = rng.randint(2, 80), rng.randint(1, 90)
        loops = [random_writes(rng, rows, rng.randint(1, 90), name) for name in ("newer", "older")]
        own = [Write(random_walk(rng, rows), numbered(("own", n), trips)) for n in range(rng.choice([0, 0, 1, 2]))]
        walk, stack = random_walk(rng, rows), [Member("fill", row) for row in range(rows)]
        for writes in loops[::-1]:
            for trip in range(writes[0].values.length if writes else 0):
                for each in writes:
                    stack[each.walk.at(trip)] = each.values.at(trip)
        found = (
            last_written(loops[0], row) or last_written(loops[1], row) or Member("fill", row) for row in range(rows)
        )
        assert list(found) == stack
        series, read = read_along(walk, trips, loops, own, stack.copy().__getitem__), []
        for trip in range(trips):
            read.append(stack[walk.at(trip)])
            for each in own:
                stack[each.walk.at(trip)] = each.values.at(trip)
        assert [series.at(trip) for trip in range(trips)] == read
        period = series.period
        for trip in range(trips - 2 * period):
            if series.breaks.isdisjoint(range(trip + 1, trip + 2 * period + 1)):
                first, second, third = read[trip : trip + 2 * period + 1 : period]
                assert first.origin == second.origin == third.origin
                assert first.place is None or first.place + third.place == 2 * second.place


FUNCTIONS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "maximum": max,
    "minimum": min,
    "divide": lambda a, b: math.trunc(a / b) if b else None,
    "remainder": lambda a, b: int(math.fmod(a, b)) if b else None,
    **{
        f"compare {name}": lambda a, b, signs=signs: int((a > b) - (a < b) in signs)
        for name, signs in {"LT": [-1], "LE": [-1, 0], "EQ": [0], "NE": [-1, 1], "GE": [0, 1], "GT": [1]}.items()
    },
}


def test_both_arithmetics_are_right_and_the_verifier_knows_all_that_the_rewrite_does():
    rng, stepping = random.Random(0), 0
    for _ in range(400):
        trips, first, step = rng.randint(2, 12), rng.randint(-6, 6), rng.choice([-4, -1, 1, 2, 6])
        values = {"i": [first + step * k for k in range(trips)]}
        lines = ["i = s8[] parameter(0)"]
        for name in "abc":
            values[name] = [rng.randint(-4, 9)] * trips
            lines.append(f"{name} = s8[] constant({values[name][0]})")
        for number in range(8):
            operation, left, right = rng.choice([*FUNCTIONS, *list(FUNCTIONS)[:5]]), *rng.choices(list(values), k=2)
            results = list(map(FUNCTIONS[operation], values[left], values[right]))
            if None not in results:
                opcode, _, direction = operation.partition(" ")
                values[f"v{number}"] = [(each + 128) % 256 - 128 for each in results]
                lines.append(
                    f"v{number} = s8[] {opcode}({left}, {right})" + f", direction={direction}" * bool(direction)
                )
        module = parse_module("HloModule m\nENTRY main {\n" + "\n".join(lines) + "\n}")
        ours = evaluated(module, module.entry, [Affine(first, step, min(values["i"]), max(values["i"]))])
        theirs = {"i": integers.stepping(first, step, 1, trips)}
        for each in module.entry.instructions[1:]:
            theirs[each.name] = integers.evaluate(each, [theirs[name] for name in each.operands])
        for name, expected in values.items():
            if affine := ours[name]:
                assert [
                    min(max(affine.first + affine.stride * k, affine.low), affine.high) for k in range(trips)
                ] == expected
                assert theirs[name], lines
                stepping += name != "i" and bool(affine.stride)
            if line := theirs[name]:
                low, high = sorted((line.start, line.end))
                assert [min(max(line.first + line.step * k, low), high) for k in range(trips)] == expected, lines
    assert stepping > 200
