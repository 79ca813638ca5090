"""Plans: rewrites and an order that are solved once and saved, to be replayed on the same program in any compile."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from autoreorder import files
from autoreorder.errors import InputError
from autoreorder.figures import Figures
from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Module
from autoreorder.hlo.replica_groups import device_count
from autoreorder.hlo.structure import Structure, numbered, structures
from autoreorder.rewrites.stages import Stage
from autoreorder.search.plans.stages import PlannedStage, planned_stages
from autoreorder.target import Target

FORMAT, VERSION = "autoreorder-plan", 3
_READABLE_VERSIONS = (1, 2, VERSION)  # the first had no rewrites, and the second no parts, variants or twins
START_MARK, TWIN_MARK = "+", "~"
SOURCE_DIGITS, USE_DIGITS = 8, 6
_STEP = rf"[0-9a-f]{{{SOURCE_DIGITS}}}(\.[0-9a-f]{{{USE_DIGITS}}}({TWIN_MARK}\d+)?)?{re.escape(START_MARK)}?"
_Steps = Annotated[str, Field(pattern=rf"^\s*({_STEP}(\s+|$))*$")]
_Ratio = Annotated[float, Field(ge=0, le=1e12)]


@dataclass(frozen=True)
class Plan:
    """A step is an instruction's source digest; if needed, its use digest and twin number; a mark if it starts."""

    module: str
    devices: PositiveInt
    time_ratio: _Ratio  # predicted, against the order that the plan was made from
    memory_ratio: _Ratio
    sequences: dict[str, _Steps]  # by the key of its structure: the steps, with blanks between them
    stages: tuple[PlannedStage, ...] = ()  # the rewrites, round by round
    # With rewrites, `sequences` only says which program the plan is for, and these are the orders after them.
    rewritten_sequences: dict[str, _Steps] = field(default_factory=dict)
    source: str = field(default="", compare=False, repr=False)


def plan_of(
    given: Module, stages: Sequence[Stage], rewritten: Module, found: Module, target: Target, *figures: Figures
) -> Plan:
    """`rewritten` is `given` after the stages, and `found` is that in its new order. `figures` are before and after."""
    before, after = figures
    plan = replace(
        make_plan(found, rewritten),
        time_ratio=round(after.step_us / before.step_us if before.step_us else 1.0, 6),
        memory_ratio=round(after.temporary_bytes / max(before.temporary_bytes, 1), 6),
    )
    if not stages:
        return plan
    planned = tuple(planned_stages(given, stages, target))
    return replace(plan, sequences=make_plan(given).sequences, stages=planned, rewritten_sequences=plan.sequences)


def make_plan(module: Module, unordered: Module | None = None) -> Plan:
    """Of the order that the module has. Twins are numbered as they stood in `unordered`, as a replay will find them."""
    found = structures(unordered or module)
    steps = (" ".join(_steps(each, module.computations[each.computation.name])) for each in found)
    sequences = dict(zip(numbered((each.key for each in found), TWIN_MARK), steps, strict=True))
    return Plan(module.name, device_count(module), 1.0, 1.0, sequences)


def full_steps(structure: Structure) -> dict[str, str]:
    """By instruction: the step that tells it from all others."""
    steps = (f"{each[:SOURCE_DIGITS]}.{structure.uses[name][:USE_DIGITS]}" for name, each in structure.sources.items())
    return dict(zip(structure.sources, numbered(steps, TWIN_MARK), strict=True))


def _steps(structure: Structure, ordered: Computation) -> Iterator[str]:
    """A collective that the order has split has left its name to its done."""
    steps, dones = full_steps(structure), opcodes.dones_by_start(ordered)
    counts = Counter(step[:SOURCE_DIGITS] for step in steps.values())
    for start, done in dones.items():
        steps[start] = steps[done.name] = steps.get(start) or steps[done.name]
    for name in filter(steps.__contains__, ordered.names):
        source = steps[name][:SOURCE_DIGITS]
        yield (steps[name] if counts[source] > 1 else source) + START_MARK * (name in dones)


def format_plan(plan: Plan) -> str:
    fields = {key: value for key, value in asdict(plan).items() if key != "source"}
    return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=1) + "\n"


def read_plans(path: files.PathLike) -> list[Plan]:
    """From a file, or from every `*.json` of a folder."""
    paths = sorted(Path(path).glob("*.json")) if Path(path).is_dir() else [Path(path)]
    if not paths:
        raise InputError(f"{path}: the folder holds no plan (*.json)")
    return [parse_plan(files.read_text(each), files.display_name(each)) for each in paths]


def parse_plan(text: str, source: str) -> Plan:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno}: not a plan, or a truncated one: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{source}: not a plan: its numbers or its nesting are too large") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{source}: not a plan; `autoreorder optimize --plan FILE` writes one")
    if fields.get("version") not in _READABLE_VERSIONS:
        raise InputError(
            f"{source}: a plan of version {fields.get('version')!r:.40}, but this release reads 1 to {VERSION}; "
            "make it again"
        )
    try:
        return TypeAdapter(Plan).validate_python(fields | {"source": source})
    except ValidationError as error:
        fault = error.errors()[0]
        cause = "must be lists of steps" if fault["type"] == "string_pattern_mismatch" else fault["msg"].lower()
        raise InputError(f"{source}: the plan is damaged: `{fault['loc'][0]}`: {cause}") from None
