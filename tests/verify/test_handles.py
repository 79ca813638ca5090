"""An array of bytes that a library's call makes or reads keeps its address."""

import pytest

import autoreorder
from autoreorder.rewrites.copies import Copy, add_copies, why_not_applied
from tests import tiny

COSTS = {"handle": 1, "a": 1000, "b": 1000, "c": 1000, "out": 1}


def step(element_type, maker):
    """`handle` lies idle while `a` and `b` are alive."""
    return tiny.module(f"""
        x = A parameter(0)
        handle = {element_type}[8000000]{{0}} {maker}
        a = f32[2000000]{{0}} work(x), after=handle
        b = f32[2000000]{{0}} work(a)
        c = A work(b)
        ROOT out = A custom-call(c, handle), custom_call_target="te_ep_dispatch_ffi\"""")


PREPARED = 'custom-call(x), custom_call_target="te_ep_prepare_ffi"'


@pytest.mark.parametrize(("element_type", "moves"), [("u8", False), ("f8e5m2", True)])
def test_the_search_moves_data_but_no_handle(element_type, moves):
    options = {"rewrite": "all", "minimize": "memory", "max_slowdown": 1.0}
    assert bool(tiny.optimize(step(element_type, PREPARED), COSTS, **options).rewrites) == moves


@pytest.mark.parametrize("maker", [PREPARED, "iota(), iota_dimension=0"])
def test_a_plan_and_the_verifier_refuse_its_copy(maker):
    source, copies = step("u8", maker), [Copy("offload", "main", "handle", (((), "out"),))]
    assert "knows by its address" in why_not_applied(source, copies)
    assert autoreorder.check(source, add_copies(source, copies)[0]) == [
        "out is given a copy of an array of bytes that it may know by its address"
    ]
