"""The rewrites that are applied together, as plain data. A rewritten module is its input after a list of these."""

from __future__ import annotations

from dataclasses import dataclass

from autoreorder.hlo.module import Module
from autoreorder.rewrites.candidates import Edit
from autoreorder.rewrites.copies import Copy, add_copies
from autoreorder.rewrites.kinds import KINDS
from autoreorder.target import Target


@dataclass(frozen=True)
class Stage:
    """Candidates change what a copy would refer to, so a stage has either those or copies."""

    candidates: tuple[Edit, ...] = ()
    copies: tuple[Copy, ...] = ()

    def applied_to(self, module: Module, target: Target) -> tuple[Module, list[list[str]]]:
        """Also returns the instructions that each candidate or copy added."""
        if self.copies:
            return add_copies(module, self.copies)
        for name, kind in KINDS.items():
            if chosen := [each for each in self.candidates if each.kind == name]:
                module = kind.apply(module, chosen, target)
        return module, [KINDS[each.kind].added(module, each) for each in self.candidates]
