"""Seeded damage for fuzzing readers. For a long run: `python -m tests.hlo.test_fuzz SEEDS`."""

import re

from autoreorder.hlo.proto_schema import MESSAGES

_NUMBERS = ["0", "1", "-1", "7", "99999999999", "9" * 30, "1e400", "nan", "null", "[]", "{}", '"x"', ""]
_MARKS = [
    "(",
    ")",
    "{",
    "}",
    "[",
    "]",
    '"',
    ",",
    "=",
    "#",
    "#0",
    "%",
    "/*",
    "\\",
    "\n",
    "ROOT ",
    "-start",
    "-done",
    "²",
]


def mutate_text(text, random):
    lines = text.split("\n")
    for _ in range(random.randint(1, 2)):
        at, other = random.randrange(len(lines)), random.choice(lines)
        line = lines[at]
        cut = random.randint(0, len(line))
        lines[at] = random.choice(
            [
                "",
                other,
                f"{line}\n{other}",
                line[:cut] + random.choice(_MARKS) + line[cut:],
                line[:cut] + line[cut + random.randint(1, 20) :],
                _replaced(r"\b\d+\b", line, _NUMBERS, random),
                *(
                    _replaced(pattern, line, re.findall(pattern, text), random)
                    for pattern in (r"%[\w.#-]+", r"(?<= )[a-z-]+(?=\()", r"\w+\[[\d,]*\]", r"(?<== )\(.*?\)(?= )")
                ),
            ]
        )
    return "\n".join(lines)


def _replaced(pattern, line, choices, random):
    matches = list(re.finditer(pattern, line))
    if not matches or not choices:
        return line
    match = random.choice(matches)
    return line[: match.start()] + random.choice(choices) + line[match.end() :]


def mutate_proto(data, random):
    """Flips bytes, or changes a field, which gets past the wire format."""
    if random.random() < 0.4:
        damaged = bytearray(data)
        for _ in range(random.randint(1, 3)):
            damaged[random.randrange(len(damaged))] = random.choice([0, 1, 127, 255, random.randrange(256)])
        return bytes(damaged)
    module = MESSAGES["Module"].FromString(data)
    everything = [each for computation in module.computations for each in computation.instructions]
    target, donor = random.choice(everything), random.choice(everything)
    field, _ = random.choice([*target.ListFields(), *donor.ListFields()])
    value = next((value for other, value in donor.ListFields() if other is field), None)
    target.ClearField(field.name)
    if value is not None and donor is not target:
        target.MergeFrom(MESSAGES["Instruction"](**{field.name: value}))
    return module.SerializeToString()
