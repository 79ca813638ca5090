"""An HLO module as plain data, the same whether it was read from text or from a proto.

Instructions and computations refer to each other by name and are never changed once built, so a rewritten module
shares all that the rewrite left alone.

Three quarters of a step's instructions are inside fusions, and most bodies repeat an earlier one. Those are `Deferred`:
asking for their instructions parses them, so code that looks at every computation asks their `prototype` instead.
"""

from __future__ import annotations

import gc
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from autoreorder.errors import InputError
from autoreorder.hlo.shapes import Index, Shape
from autoreorder.hlo.syntax import format_attributes, integers, parse_attributes, unquote

Further = ParamSpec("Further")
Found = TypeVar("Found")

_BODY_NUMBERS = count()
_FIRST_ATTRIBUTE = re.compile(r', (\w++)=(?:(\w++)|"([^"\\]++)")(?=,|\Z)')

NO_SUCH_FLAG = "none"  # the value of a flag that a release of XLA does not have


@dataclass(eq=False, slots=True)
class Instruction:
    """`called` is (condition, body) for a `while`, and the branches in operand order for a `conditional`."""

    name: str
    opcode: str
    shape: Shape
    operands: tuple[str, ...] = ()
    attribute_text: str = ""  # `, key=value` for each attribute, in HLO text's spelling
    control_predecessors: tuple[str, ...] = ()
    called: tuple[str, ...] = ()
    literal: str = ""  # a parameter's number or a constant's value
    line: int = 0  # in the text; 0 for a proto
    text: str | None = None  # the original lines, for as long as they describe the instruction
    origin: tuple[int, int] | None = None  # its computation's place in the proto, and its own; rewrites hand it on
    aliases: tuple[str, ...] = ()  # earlier names, under which a profile may list it
    whole: Computation | None = None  # of a part of a split collective: that one alone, which a profile may list
    _attributes: dict[str, str] | None = field(default=None, init=False, repr=False)

    @property
    def attributes(self) -> dict[str, str]:
        """Values are spelled as in HLO text. For callees and control edges, trust the fields instead."""
        if self._attributes is None:
            self._attributes = parse_attributes(self.attribute_text)
        return self._attributes

    def attribute(self, key: str) -> str:
        """The value without quotes, or the empty string."""
        if key not in self.attribute_text:
            return ""
        if self._attributes is None and (first := _FIRST_ATTRIBUTE.match(self.attribute_text)) and first[1] == key:
            return first[2] or first[3]  # `index`, `kind` and `custom_call_target` spare parsing all the others
        return unquote(self.attributes.get(key, ""))

    @property
    def frontend_attributes(self) -> dict[str, str]:
        listed = self.attribute("frontend_attributes")
        return {key: unquote(value) for key, value in parse_attributes(listed[1:-1]).items()} if listed else {}

    @property
    def backend_config(self) -> dict[str, Any]:
        """Empty unless it is a JSON object."""
        try:
            config = json.loads(self.attribute("backend_config") or "{}")
        except (ValueError, RecursionError):
            return {}
        return config if isinstance(config, dict) else {}

    @property
    def scheduling_name(self) -> str:
        """Its name when XLA's scheduler ran, which is the name that XLA looks up in a profile."""
        found = re.search(r'\bscheduling_name="([^"\\]+)"', self.attribute_text)
        return found[1] if found else self.name

    @property
    def is_implicit(self) -> bool:
        """Whether it is a get-tuple-element that a compact dump spells as the operand `tuple#1`."""
        return "#" in self.name

    @property
    def number(self) -> int:
        """Of a parameter, or of the element that a get-tuple-element takes."""
        return int(self.literal if self.opcode == "parameter" else self.attribute("index"))

    def edited(self, *, attributes: dict[str, str] | None = None, **changes: Any) -> Instruction:
        """A changed copy, which is printed from its fields."""
        if attributes is not None:
            changes["attribute_text"] = format_attributes(attributes)
        return replace(self, text=None, **changes)


@dataclass(frozen=True, eq=False)
class Computation:
    """`instructions` is the schedule if the module has one, and always lists operands before their users."""

    name: str
    instructions: tuple[Instruction, ...]
    root_name: str
    opening: str | None = None  # the original text up to and including `{`
    closing: str = "\n}"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "analyses"}

    @cached_property
    def analyses(self) -> dict[object, Any]:
        """The results of `once_per_body`, and its `Flow`."""
        return {}

    @property
    def prototype(self) -> Computation:
        """The first one read that is equal to it but for names and metadata, or else itself.

        Their callees were equal too, but a rewrite may have changed one since: `Module.body_keys` covers those.
        """
        return self

    @cached_property
    def names(self) -> Sequence[str]:
        return [each.name for each in self.instructions]

    @cached_property
    def called(self) -> Sequence[str]:
        """The callees of all its instructions, in order."""
        return [name for each in self.callers for name in each.called]

    @cached_property
    def by_name(self) -> dict[str, Instruction]:
        return {instruction.name: instruction for instruction in self.instructions}

    @property
    def root(self) -> Instruction:
        last = self.instructions[-1]  # it nearly always is, which spares most fusions their `by_name`
        return last if last.name == self.root_name else self.by_name[self.root_name]

    @cached_property
    def parameters(self) -> list[Instruction]:
        return sorted((each for each in self.instructions if each.opcode == "parameter"), key=lambda each: each.number)

    @cached_property
    def callers(self) -> list[Instruction]:
        return [each for each in self.instructions if each.called]

    @cached_property
    def callers_but_fusions(self) -> list[Instruction]:
        return [each for each in self.callers if each.opcode != "fusion"]

    @cached_property
    def dones(self) -> list[Instruction]:
        return [each for each in self.instructions if each.opcode.endswith("-done")]

    @cached_property
    def opcodes(self) -> frozenset[str]:
        """So that a pass can skip the thousands of fusions that hold nothing for it."""
        return frozenset([each.opcode for each in self.instructions])

    def operands_of(self, instruction: Instruction) -> list[Instruction]:
        return [self.by_name[name] for name in instruction.operands]


class Deferred(Computation):
    """One whose prototype has been parsed and validated, so that parsing it later cannot fail.

    `dataclasses.replace` makes an ordinary computation of it.
    """

    text: str | None = None  # the original lines of all its instructions

    @classmethod
    def like(cls, prototype: Computation, parse: Callable[[], tuple[Instruction, ...]], **known: object) -> Deferred:
        """`known` has its `name`, `root_name`, `names` and `called`, and may have its spelling."""
        made = cls.__new__(cls)
        vars(made).update(known, _prototype=prototype, _parse=parse, opcodes=prototype.opcodes)
        return made

    @property
    def prototype(self) -> Computation:
        found: Computation = vars(self).get("_prototype", self)
        return found

    @cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        parsed: tuple[Instruction, ...] = vars(self)["_parse"]()
        return parsed

    @cached_property
    def callers(self) -> list[Instruction]:
        return [each for each in self.instructions if each.called] if self.prototype is self or self.called else []

    @cached_property
    def called(self) -> Sequence[str]:
        return [name for each in self.instructions for name in each.called]


def once_per_body(
    analysis: Callable[Concatenate[Computation, Further], Found],
) -> Callable[Concatenate[Computation, Further], Found]:
    """Runs it on the prototype, and keeps the result there, through every round of rewrites.

    So it may use no name, no metadata and no callee. Further arguments are positional, and part of the key.
    """

    @wraps(analysis)
    def cached(body: Computation, /, *further: Further.args, **named: Further.kwargs) -> Found:
        known, key = body.prototype.analyses, (analysis, *further)
        if key not in known:
            known[key] = analysis(body.prototype, *further, **named)
        found: Found = known[key]
        return found

    return cached


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """An HLO module. Get one from `autoreorder.load`; only `name` is public."""

    name: str
    source: str  # what messages call it: the file's name
    computations: dict[str, Computation]  # callees before their callers
    entry_name: str
    attributes: dict[str, str]  # of the `HloModule` line, in HLO text's spelling
    header: str | None = None  # the original `HloModule` line
    tables: str = ""  # FileNames, FunctionNames, FileLocations and StackFrames, in HLO text's spelling
    trailer: str = "\n"
    origin: Any = None  # a `ProtoOrigin`, if it was read from a proto
    warnings: tuple[str, ...] = ()
    stated_temporary_bytes: int | None = None  # what XLA allocated for this very order, if its dump says so
    trip_counts: dict[str, int] = field(default_factory=dict)  # the user's, from `loops.with_trip_counts`
    multi_streaming: bool = False  # whether the dump that it is from says that XLA had this flag
    temp_buffer_mode: str = ""  # what that dump says of `xla_gpu_experimental_temp_buffer_mode`
    analyses: dict[object, Any] = field(default_factory=dict)  # those that hold for its rewrites too, which share them

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "body_keys"} | {"analyses": {}}

    def __repr__(self) -> str:
        return f"<Module {self.name} from {self.source}>"

    @property
    def entry(self) -> Computation:
        return self.computations[self.entry_name]

    @property
    def is_scheduled(self) -> bool:
        return self.attributes.get("is_scheduled") == "true"

    @property
    def donated(self) -> dict[Index, tuple[int, Index]]:
        """For each result array that is stored in an argument: the parameter's number and the index in it."""
        return parse_aliasing(self.attributes.get("input_output_alias", ""))

    def callees(self, instruction: Instruction) -> list[Computation]:
        return [self.computations[name] for name in instruction.called]

    @cached_property
    def body_keys(self) -> dict[str, int]:
        """By name: equal for computations that are equal, callees included, but for names and metadata.

        The numbers hold across the rewrites of a module. The entry has none.
        """
        numbers, found = self.analyses.setdefault(Computation, {}), dict[str, int]()
        for name, each in self.computations.items():
            if each is not self.entry:  # so that those of past rounds are not kept alive
                key = each.prototype, *map(found.get, each.called)
                found[name] = numbers.setdefault(key, next(_BODY_NUMBERS))
        return found

    def place(self, instruction: Instruction) -> str:
        return f"{self.source}:{instruction.line}" if instruction.line else self.source

    def error(self, instruction: Instruction, cause: str) -> InputError:
        return InputError(f"{self.place(instruction)}: {instruction.name}: {cause}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """While a module is built. All its objects stay alive, and looking for dead ones takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_aliasing(value: str) -> dict[Index, tuple[int, Index]]:
    """`{ {0}: (2, {1}) }` as `{(0,): (2, (1,))}`."""
    entries = re.findall(r"\{([\d,\s]*)\}\s*:\s*(?:\(\s*)?(\d{1,9})(?:\s*,\s*\{([\d,\s]*)\})?", value)
    return {integers(result): (int(number), integers(index)) for result, number, index in entries}
