"""The kinds of rewrite. The search, stages, plans and reports read this list, and name none of them.

Plain arrays are not here: the program that chooses makes up their offloads and clones itself, as `Copy`s.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from autoreorder.hlo.module import Module
from autoreorder.rewrites import branches, stacks
from autoreorder.rewrites.candidates import OFFLOAD, PIPELINE, SPLIT, SPLIT_SUMS, UNFILL, Edit, Offer
from autoreorder.rewrites.effects import Effect, OrderedStep
from autoreorder.rewrites.pipelining import find_pipelines, pipeline_collectives, pipeline_effect
from autoreorder.rewrites.splitting import find_splits, parts_of, split_collectives, split_effect
from autoreorder.rewrites.stacks.effect import stack_effect
from autoreorder.rewrites.stacks.unfilling import drop_fills, fill_effect, find_fills
from autoreorder.target import Target


class Kind(NamedTuple):
    option: str  # the word of `--rewrite` that allows it
    find: Callable[[Module, Target], Offer]
    effect: Callable[[Edit, OrderedStep, Sequence[Edit]], Effect]  # the last are all that are on offer
    # Candidates of several kinds are applied in the order of this list, so each must keep the others' names.
    apply: Callable[[Module, Sequence[Edit], Target], Module]
    added: Callable[[Module, Edit], list[str]]  # the starts that it added, in the module that `apply` gave
    summary: str  # completes "It is ..."
    is_for_time: bool = False  # it is tried by itself, and stays if the step is then faster
    is_last: bool = False  # it only takes work away, so it is applied to the result; the others for time come first
    warning: str = ""  # for a result that has it
    # Edits that are safe, but that `find` leaves out for better ones. A plan may name them.
    find_lesser: Callable[[Module], Iterable[Edit]] = lambda _: ()


def _splitting(option: str, warning: str = "") -> Kind:
    return Kind(
        option,
        lambda module, _: find_splits(module, (option,)),
        split_effect,
        lambda module, chosen, _: split_collectives(module, chosen),
        parts_of,
        "taken apart, so that no array waits",
        is_for_time=True,
        warning=warning,
    )


# By `Edit.kind`, which plans store.
KINDS = {
    PIPELINE: Kind(
        PIPELINE,
        find_pipelines,
        pipeline_effect,
        lambda module, chosen, _: pipeline_collectives(module, chosen),
        lambda _, moved: [moved.instruction],
        "run a trip ahead or a trip late, beside that trip's work",
        is_for_time=True,
    ),
    SPLIT: _splitting(SPLIT),
    SPLIT_SUMS: _splitting(
        SPLIT_SUMS, "reductions were split, so NCCL may add in another order, which can change the last bits"
    ),
    OFFLOAD: Kind(
        OFFLOAD,
        lambda module, _: stacks.find_stacks(module),
        stack_effect,
        lambda module, chosen, target: stacks.offload_stacks(module, chosen, target.jax_version),
        stacks.transfers_of,
        "kept on the host, and moved slice by slice",
        find_lesser=stacks.find_parkings,
    ),
    branches.INTO_BRANCH: Kind(
        OFFLOAD,
        lambda module, _: branches.find_operands(module),
        branches.operand_effect,
        lambda module, chosen, _: branches.offload_operands(module, chosen),
        branches.transfers_of,
        "kept on the host until the branch that reads it",
    ),
    UNFILL: Kind(
        UNFILL,
        lambda module, _: find_fills(module),
        fill_effect,
        lambda module, chosen, _: drop_fills(module, chosen),
        lambda *_: [],
        "not filled first, since its loop writes each slice",
        is_for_time=True,
        is_last=True,
    ),
}
