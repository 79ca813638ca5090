"""Damaged input is refused with our own error, or can be analyzed, written and read again."""

import random
import sys

import pytest

from autoreorder import AutoreorderError, analyze
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.hlo.proto_writer import format_proto
from autoreorder.hlo.reader import read_module
from autoreorder.hlo.text_reader import parse_module
from autoreorder.hlo.text_writer import format_module
from tests.hlo.mutation import mutate_proto, mutate_text
from tests.hlo.samples import PROTO_DUMPS, TEXT_DUMPS, dump, outline


def count_refusals(path, seeds):
    original = read_module(path)
    if original.origin:
        data, mutate, parse, write = original.origin.data, mutate_proto, parse_proto, format_proto
    else:
        data, mutate, parse, write = format_module(original), mutate_text, parse_module, format_module
    refusals = 0
    for seed in seeds:
        try:
            module = parse(mutate(data, random.Random(seed)))
            analyze(module)
        except AutoreorderError:
            refusals += 1
        else:
            assert outline(parse(write(module))) == outline(module), seed
    return refusals


@pytest.mark.parametrize("name", ["jax0.4.13_cpu_control", "jax0.11.2_gpu_fsdp"])
@pytest.mark.parametrize("form", ["txt", "hlo.pb"])
def test_mutations(name, form):
    assert 0 < count_refusals(dump(f"{name}.{form}"), range(60)) < 60


if __name__ == "__main__":
    for path in TEXT_DUMPS + PROTO_DUMPS:
        print(path.name, count_refusals(path, range(int(sys.argv[1]))), "refused", flush=True)
