"""The rewrites of one round, as plain data. A rewritten module is its input after a list of these."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.hlo.module import Module
from autoreorder.rewrites.candidates import OFFLOAD, Candidate
from autoreorder.rewrites.copies import Copy, add_copies
from autoreorder.rewrites.splitting import parts_of, split_collectives
from autoreorder.rewrites.stacks import offload_stacks, transfers_of


@dataclass(frozen=True)
class Stage:
    """Stacks and splits change what a copy would refer to, so a stage has either those or copies."""

    candidates: tuple[Candidate, ...] = ()
    copies: tuple[Copy, ...] = ()

    def applied_to(self, module: Module, jax_version: str) -> tuple[Module, list[list[str]]]:
        """Also returns the instructions that each candidate and then each copy added."""
        if splits := [each for each in self.candidates if each.kind != OFFLOAD]:
            module = split_collectives(module, splits)
        if stacks := [each for each in self.candidates if each.kind == OFFLOAD]:
            module = offload_stacks(module, stacks, jax_version)
        added = [(transfers_of if each.kind == OFFLOAD else parts_of)(module, each) for each in self.candidates]
        module, copied = add_copies(module, self.copies) if self.copies else (module, [])
        return module, added + copied
