"""Whatever the reader accepts, `check` gives a verdict on, and finds equal to itself.

python -m tests.verify.test_damaged 2000     # more seeds than the suite takes
"""

import random
import sys

import pytest

import autoreorder
from autoreorder import InputError
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from tests.hlo.mutation import mutate_text
from tests.hlo.samples import dump
from tests.rewrites.scans import scans
from tests.rewrites.test_same_bits import rewritten

PAIRS = {
    "streams": lambda: [autoreorder.load(dump("jax0.10_gpu_streams.txt"))] * 2,
    "stacks": lambda: (scans(), rewritten(scans(), "stacks")),
}


def count_faulty(name, seeds):
    before, after = PAIRS[name]()
    text, faulty = format_module(after), 0
    for seed in seeds:
        try:
            damaged = parse_module(mutate_text(text, random.Random(seed)))
            faulty += 1 if autoreorder.check(before, damaged) else 0
            assert autoreorder.check(damaged, parse_module(format_module(damaged))) == [], seed
        except InputError:
            continue
    return faulty


@pytest.mark.parametrize("name", PAIRS)
def test_mutations(name):
    assert count_faulty(name, range(40)) > 0


if __name__ == "__main__":
    for each in PAIRS:
        print(each, count_faulty(each, range(int(sys.argv[1]))), "with faults", flush=True)
