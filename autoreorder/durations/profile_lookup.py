"""Finds the entry of a profile that belongs to an instruction."""

from __future__ import annotations

import re
from collections import defaultdict
from statistics import fmean

from autoreorder.durations.profile import Profile
from autoreorder.durations.recording import Recording
from autoreorder.durations.wrappers import launched_inside
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.syntax import parse_attributes, unquote

_REMATERIALIZED = re.compile(r"(.+)\.remat\d*")


class ProfileLookup:
    """The part of a profile that is about one module."""

    def __init__(self, module: Module, profile: Profile) -> None:
        self._module, self._is_trace = module, profile.is_trace
        self.warnings = list(profile.warnings)
        self._used: set[str] = set()
        self._found_by_name: list[Instruction] = []
        self._dones: dict[Computation, dict[str, Instruction]] = {}
        self.recording = self._of_trace(profile) if profile.is_trace else self._of_fingerprint(profile)
        self._inner_names = {start: inner for inner, start in self.recording.starts.items()}
        self._costs_us = self.recording.costs_us

    @property
    def unused_entries(self) -> int:
        unused = self._costs_us.keys() - self._used
        # Our own export lists an instruction under both of its names.
        return len(unused.difference(each.scheduling_name for each in self._found_by_name)) if unused else 0

    def names(self, computation: Computation, instruction: Instruction) -> list[str]:
        """Of the entries that add up to its time."""
        if instruction.name in self._costs_us:
            names = [instruction.name]
            self._found_by_name.append(instruction)
        else:
            names = self._other_name(computation, instruction) or self._kernels_inside(instruction)
        self._used.update(names)
        return names

    def _other_name(self, computation: Computation, instruction: Instruction) -> list[str]:
        twins = [instruction]
        if opcodes.is_start(instruction):
            if computation not in self._dones:
                self._dones[computation] = opcodes.dones_by_start(computation)
            twins.append(opcodes.wrapped(self._module, instruction))
            twins += filter(None, [self._dones[computation].get(instruction.name)])
        names = [each.name for each in twins] + [alias for each in twins for alias in each.aliases]
        names += [] if self._is_trace else [each.scheduling_name for each in twins]
        if self._is_trace:  # a kernel in a CUDA graph has its instruction's name, spelled as a symbol
            names += [self._inner_names.get(instruction.name, ""), *(re.sub(r"\W", "_", name) for name in names)]
        return [name for name in names if name in self._costs_us][:1]

    def _kernels_inside(self, instruction: Instruction) -> list[str]:
        """A trace names a fusion around a library call, or an async group, after what is inside it."""
        if not self._is_trace or opcodes.kind(self._module, instruction) in opcodes.CONTROL_FLOW:
            return []
        return [name for _, each in launched_inside(self._module, instruction) for name in self._own_or_inside(each)]

    def _own_or_inside(self, instruction: Instruction) -> list[str]:
        return [instruction.name] if instruction.name in self._costs_us else self._kernels_inside(instruction)

    def _names(self) -> set[str]:
        return {name for computation in self._module.computations.values() for name in computation.names}

    def _of_trace(self, profile: Profile) -> Recording:
        """Several programs may share the module's name, and a module may have been renamed."""
        candidates = [each for each in profile.recordings if each.owner == self._module.name] or profile.recordings
        names = self._names() if len(candidates) > 1 else set()
        chosen = max(candidates, key=lambda each: len(names.intersection(each.costs_us)), default=Recording("", {}))
        if chosen.owner != self._module.name:
            self.warnings.append(
                f"{profile.source}: the trace has no module named {self._module.name}; the times of "
                f"{chosen.owner or 'an unnamed one'} are used where instructions have the same names"
            )
        return chosen

    def _of_fingerprint(self, profile: Profile) -> Recording:
        """As in XLA, plain names always count, and `FINGERPRINT::name` only for the module with that fingerprint."""
        stated = parse_attributes(self._module.attributes.get("frontend_attributes", "{}")[1:-1])
        fingerprint = unquote(stated.get("fingerprint_before_lhs", ""))
        by_owner = {each.owner: each.costs_us for each in profile.recordings}
        plain = by_owner.pop("", {})
        if not fingerprint and len(by_owner) == 1:
            fingerprint = next(iter(by_owner))
        if by_owner and fingerprint not in by_owner:
            self.warnings.append(
                f"{profile.source}: {sum(map(len, by_owner.values()))} entries are ignored: they are for fingerprint "
                f"{next(iter(by_owner))}, and the module has {fingerprint or 'none'}; remove the prefix to use them"
            )
        costs_us = self._with_clones_merged({**plain, **by_owner.get(fingerprint, {})})
        is_in_place = any(each.is_in_place for each in profile.recordings if each.owner in ("", fingerprint))
        return Recording(fingerprint, costs_us, is_in_place=is_in_place)

    def _with_clones_merged(self, costs_us: dict[str, float]) -> dict[str, float]:
        """A module from before rematerialization has one instruction where the profile has it and its clones."""
        clones = [match for name in costs_us if ".remat" in name and (match := _REMATERIALIZED.fullmatch(name))]
        names = self._names() if clones else set()
        merged = defaultdict(list)
        for clone in clones:
            if clone[0] not in names:
                merged[clone[1]].append(clone[0])
        for original, copies in merged.items():
            times = [costs_us.pop(name) for name in (original, *copies) if name in costs_us]
            if times:
                costs_us[original] = fmean(times)
        return costs_us
