"""The rewrites of one round, as plain data. A rewritten module is its input after a list of these."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.hlo.module import Module
from autoreorder.rewrites.candidates import OFFLOAD, Candidate
from autoreorder.rewrites.copies import Copy, add_copies
from autoreorder.rewrites.splitting import split_collectives
from autoreorder.rewrites.stacks import offload_stacks


@dataclass(frozen=True)
class Stage:
    """Stacks and splits change what a copy would refer to, so a stage has either those or copies."""

    candidates: tuple[Candidate, ...] = ()
    copies: tuple[Copy, ...] = ()

    def applied_to(self, module: Module, jax_version: str) -> tuple[Module, list[list[str]]]:
        """Also returns the instructions of each copy."""
        if splits := [each for each in self.candidates if each.kind != OFFLOAD]:
            module = split_collectives(module, splits)
        if stacks := [each for each in self.candidates if each.kind == OFFLOAD]:
            module = offload_stacks(module, stacks, jax_version)
        return add_copies(module, self.copies) if self.copies else (module, [])
