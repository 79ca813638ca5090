"""The switches that change which modules are legal."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields

from autoreorder.target import Target


@dataclass(frozen=True)
class Rules:
    """Each has the name and the meaning of a field of `Target`."""

    ignore_groups: bool = False
    keep_collective_order: bool = False
    max_in_flight: int | None = None
    force_sync: Collection[str] = ()
    multi_streaming: bool = False
    collective_call: Collection[str] = ()
    pure_call: Collection[str] = ()
    keeps_forms: bool = False  # then `is_sync` is the user's own request
    split_sums: bool = False  # NCCL may add in another order once a combined reduction is split

    @classmethod
    def of(cls, target: Target, rewrite: Collection[str] = ()) -> Rules:
        named = {each.name: getattr(target, each.name) for each in fields(cls) if each.name != "split_sums"}
        return cls(**named, split_sums="split-sums" in rewrite)
