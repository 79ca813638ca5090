"""Reads HLO text. Each piece keeps its original spelling, so that writing it back gives the same bytes."""

from __future__ import annotations

import re
from functools import partial
from itertools import count, islice
from sys import intern

from autoreorder.errors import InputError
from autoreorder.hlo.limits import MAX_BRACKET_DEPTH, MAX_INSTRUCTIONS
from autoreorder.hlo.module import Computation, Deferred, Instruction, Module, collector_paused
from autoreorder.hlo.shapes import parse_shape
from autoreorder.hlo.syntax import ATTRIBUTE_LIST, BLANKS, BRACKETED, METADATA, NAME, STRING, Nested, parse_attributes
from autoreorder.hlo.validation import validate

_ARRAY = r"\w++\[[^\]\n]*+\](?:\{[\d,]*+(?::[^}\n]*+)?\})?+"
_SHAPE = rf"(?:{_ARRAY}|b?(?=\(){BRACKETED})"
_TRAILING_COMMENT = r"(?:[ \t]*+//[^\n]*+)?+"
_LINE_END = r"\n(?:  [%R]|\})"  # as XLA prints it
_HEADER = Nested(rf"HloModule\s++(\"[^\"\n]*+\"|[^\s,]++)({ATTRIBUTE_LIST})", r"\n\n[%\w]")
_HEADER_START = re.compile(r"HloModule[ \t]++[^\s,]{1,1000}+[ \t]*+(?:,|//|$)", re.MULTILINE)
_TABLES = re.compile(r"(?:\s*+(?:FileNames|FunctionNames|FileLocations|StackFrames)(?:\s++\d++ [^\n]*+)*+)*+")
_OPENING = Nested(
    rf"{BLANKS}(ENTRY(?=[\s/]){BLANKS})?%?({NAME}){BLANKS}(?:(?=\(){BRACKETED}{BLANKS}->{BLANKS}{_SHAPE}{BLANKS})?"
    rf"\{{{_TRAILING_COMMENT}"
)
_CLOSING = re.compile(rf"{BLANKS}\}}(?:{BLANKS},{BLANKS}{NAME}\s*+=\s*+{STRING})*+")  # such as execution_thread
_INSTRUCTION = Nested(
    rf"{BLANKS}(ROOT\s{BLANKS})?%?({NAME}){BLANKS}={BLANKS}({_SHAPE}){BLANKS}([\w\-]++)\s*+(?=\()({BRACKETED})"
    rf"({ATTRIBUTE_LIST}){_TRAILING_COMMENT}",
    _LINE_END,
)
# Most lines are as simple as this, and are read sooner: one callee at most, and no control edge.
_SIMPLE_LINE = re.compile(
    rf"(\n  (ROOT )?%({NAME}) = ({_ARRAY}) ([\w\-]++)\((?:%({NAME}(?:, %{NAME})*+)|([\w.+\-]++))\)("
    r"(?:, (?:dimensions|direction|slice|index|kind|iota_dimension)=(?:\w++|\{[\d,: \[\]]*+\}))*+"
    rf'(?:, (?:calls|to_apply)=%({NAME}))?+(?:, metadata=\{{(?:\w++=(?:"[^"]*+(?<!\\)"|\d++) ?+)*+\}})?+'
    rf"))(?={_LINE_END})"
)
_WITHOUT_SHAPE = re.compile(rf"{BLANKS}(?:ROOT\s++)?%?({NAME})\s*+=\s*+(?!b\()[a-z][\w\-]*+\(")
_NESTED_OPERAND = re.compile(r"[\w\-]\(")
_INLINE_CALLEE = re.compile(r"\{[^=]*+=")
_SHORTHAND_ADVICE = "This shorthand is not read: write it out, or have XLA print the module (hlo-opt FILE)"
_OPERAND_DECORATION = re.compile(r"/\*.*?(?:\*/|\Z)|//[^\n]*+|\b(?:b\()?\w++\[[^\[\]]*+\](?:\{[^{}]*+\})?", re.DOTALL)
_OPERAND_NUMBER = re.compile(r"/\*index=\d++\*/")
_REFERENCE = re.compile(r"[\w.\-#]+")
_METADATA = re.compile(METADATA)
_NAMED = re.compile(rf"%({NAME})")
_CALLEE = re.compile(rf"=%({NAME})")
_LONGEST_BODY = 1 << 18  # characters; a longer computation is a sequence, and has no equal
_SKIP_BLANKS = re.compile(BLANKS)
_LOOKS_LIKE_HLO = re.compile(r"^[ \t]*+(?:ROOT |ENTRY |%[\w.\-]++ [=(])", re.MULTILINE)

# In the order of `Instruction.called`.
CALLEE_ATTRIBUTES = (
    "condition", "body", "true_computation", "false_computation", "branch_computations", "calls", "to_apply",
    "called_computations", "select", "scatter",
)  # fmt: skip
_WITH_LITERAL = ("parameter", "constant")
CONTROL_ATTRIBUTE = "control-predecessors"
# It begins with a fixed character, which makes searching long attributes ten times as fast.
_NAMES_OTHERS = re.compile(r"=(?:(?<=calls=|apply=|ssors=|ation=|tions=|elect=)|(?<=body=)|(?<= =))")
_FIRST_CALLEE = re.compile(rf", (?:kind=\w++, )?+calls=%({NAME})(?=,|\Z)")


def parse_module(text: str, source: str = "<text>") -> Module:
    """Log lines before `HloModule` and after the last computation are dropped."""
    with collector_paused():
        return validate(_Reader(text, source).module())


def find_header(text: str) -> int:
    """Where the `HloModule` line begins, or -1. A log line may use the word too, but goes on after the next one."""
    header = _HEADER_START.search(text)
    return header.start() if header else -1


def _parse_body(text: str, source: str, line: int) -> tuple[Instruction, ...]:
    reader = _Reader(text + "\n}", source)
    reader.line = line
    return reader.instructions()[0]


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self.text, self.source = text, source
        self.at = 0
        self.counted_to, self.line = 0, 1
        self.instruction_count = 0
        self.computations: dict[str, Computation] = {}
        # By all but names and metadata: the first such body, and which of its `%` names define an instruction.
        self.prototypes: dict[object, tuple[Computation, list[int], int]] = {}
        self.is_as_printed = True  # whether the last computation ended as XLA prints one

    def module(self) -> Module:
        start = max(find_header(self.text), 0)
        header = _HEADER.match(self.text, start) or re.compile(_HEADER.pattern).search(self.text, start)
        if not header:
            raise InputError(f"{self.source}: not HLO text: there is no `HloModule` line")
        tables = _TABLES.match(self.text, header.end())
        assert tables
        self.at = tables.end()
        computations, entry_name = self.computations, ""
        while self.next_word_at() < len(self.text) and (opening := _OPENING.match(self.text, self.at)):
            if opening[2] in computations:
                raise self.error(f"computation {opening[2]} is defined twice")
            if opening[1] and entry_name:
                raise self.error(f"a second ENTRY computation, after {entry_name}")
            entry_name = opening[2] if opening[1] else entry_name
            computations[opening[2]] = self.computation_or_equal(opening)
        trailer = self.trailer(bool(computations))
        attributes = parse_attributes(header[2])
        if not entry_name and ("entry_computation_layout" in attributes or "is_scheduled" in attributes):
            raise self.error("there is no ENTRY computation: the file is truncated")
        entry_name = entry_name or next(reversed(computations))
        return Module(header[1], self.source, computations, entry_name, attributes, header[0], tables[0], trailer)

    def trailer(self, has_computations: bool) -> str:
        rest = self.text[self.at :]
        if has_computations and _SKIP_BLANKS.fullmatch(rest):
            return rest
        if (second := find_header(rest)) >= 0:
            self.at += second
            raise self.error("a second module; keep one module in a file")
        if not has_computations or _LOOKS_LIKE_HLO.search(rest):
            raise self.unexpected("a computation")
        return "\n"

    def computation_or_equal(self, opening: re.Match[str]) -> Computation:
        """A body whose text is that of an earlier one, but for names and metadata, is not parsed."""
        start = self.at = opening.end()
        end = self.text.find("\n}", start, start + _LONGEST_BODY) if self.is_as_printed else -1
        if end < 0 or opening[1]:
            return self.computation(opening)
        text = self.text[start:end]
        bare = _METADATA.sub("", text)
        pieces, called = _NAMED.split(bare), _CALLEE.findall(bare)
        names, first_use = pieces[1::2], dict[str, int]()
        callees = [self.computations[name].prototype if name in self.computations else None for name in called]
        key = "%".join(pieces[::2]), tuple(map(first_use.setdefault, names, count())), *callees
        if key in self.prototypes:
            prototype, defining, root = self.prototypes[key]
            parse = partial(_parse_body, text, self.source, self.line_at(start))
            self.at = end
            return Deferred.like(
                prototype, parse, name=opening[2], root_name=names[root], opening=opening[0], text=text, called=called,
                names=[names[at] for at in defining], closing=self.closing(opening[2], len(defining)),
            )  # fmt: skip
        found = self.computation(opening)
        # A `%` in a string or a comment is no name, and control edges may yet be dropped.
        expected = [name for each in found.instructions for name in (each.name, *each.operands, *each.called)]
        if (names, called, end) == (expected, found.called, self.at - len(found.closing)):
            self.prototypes[key] = found, [first_use[name] for name in found.names], first_use[found.root_name]
        return found

    def computation(self, opening: re.Match[str]) -> Computation:
        instructions, root_name = self.instructions()
        return Computation(opening[2], instructions, root_name, opening[0], self.closing(opening[2], len(instructions)))

    def closing(self, name: str, size: int) -> str:
        self.instruction_count += size
        if self.instruction_count > MAX_INSTRUCTIONS:
            raise self.error(f"more instructions than the limit of {MAX_INSTRUCTIONS:,}")
        closing = _CLOSING.match(self.text, self.at)
        if not closing or not size:
            raise self.unexpected(f"an instruction of {name}")
        self.at, self.is_as_printed = closing.end(), closing[0].startswith("\n}")
        return closing[0]

    def instructions(self) -> tuple[tuple[Instruction, ...], str]:
        """With the root's name."""
        found: dict[str, Instruction] = {}
        root_name = ""
        while True:
            root_name = self.simple_lines(found, root_name)
            if self.text.startswith("\n}", self.at) or not (match := _INSTRUCTION.match(self.text, self.at)):
                break
            instruction = self.instruction(match)
            if instruction.name in found:
                raise self.error(f"{instruction.name} is defined twice, first on line {found[instruction.name].line}")
            if match[1] and root_name:
                raise self.error(f"a second ROOT, after {root_name}")
            if "#" in match[5]:
                self.add_implicit_operands(instruction, found)
            found[instruction.name] = instruction
            root_name = instruction.name if match[1] else root_name
            if self.instruction_count + len(found) > MAX_INSTRUCTIONS:
                raise self.error(f"more instructions than the limit of {MAX_INSTRUCTIONS:,}")
            self.at = match.end()
        return tuple(found.values()), root_name or next(reversed(found), "")

    def simple_lines(self, found: dict[str, Instruction], root_name: str) -> str:
        """Returns the root's name. It stops before a line that has a fault, and leaves the message to the caller."""
        line, room = self.line_at(self.at), MAX_INSTRUCTIONS - self.instruction_count - len(found)
        at, lines = self.at, iter(_SIMPLE_LINE.scanner(self.text, self.at).match, None)  # type: ignore[attr-defined]
        try:
            for match in islice(lines, max(room, 0)):
                text, root, name, shape, opcode, listed, literal, attributes, callee = match.groups("")
                if name in found or (root and root_name) or (opcode in _WITH_LITERAL) is not (literal != ""):
                    break
                operands, called = tuple(listed.split(", %")) if listed else (), (callee,) if callee else ()
                found[name] = Instruction(
                    name, intern(opcode), parse_shape(shape), operands, attributes, (), called, literal, line + 1, text
                )
                at, line, root_name = at + len(text), line + 1, name if root else root_name
        except ValueError:
            pass
        self.at, self.counted_to, self.line = at, at, line
        return root_name

    def instruction(self, match: re.Match[str]) -> Instruction:
        _, name, shape_text, opcode, inside, attribute_text = match.groups()
        try:
            shape = parse_shape(shape_text)
        except ValueError as error:
            raise self.error(f"{name}: {error}") from None
        instruction = Instruction(name, intern(opcode), shape, (), attribute_text, line=self.line_at(match.start(2)))
        instruction.text = match[0]
        if opcode in _WITH_LITERAL:
            instruction.literal = inside[1:-1]
        else:
            bare = _OPERAND_NUMBER.sub("", inside)
            bare = _OPERAND_DECORATION.sub("", inside) if "/" in bare or "[" in bare else bare
            if "(" in bare[1:] and _NESTED_OPERAND.search(bare):
                raise self.error(f"{name}: an operand is itself an instruction. {_SHORTHAND_ADVICE}")
            instruction.operands = tuple(_REFERENCE.findall(bare))
        only = _FIRST_CALLEE.match(attribute_text)
        if only and not _NAMES_OTHERS.search(attribute_text, only.end()):
            instruction.called = (only[1],)
        elif _NAMES_OTHERS.search(attribute_text):
            attributes = instruction.attributes
            if any(_INLINE_CALLEE.match(attributes.get(key, "")) for key in CALLEE_ATTRIBUTES):
                raise self.error(f"{name}: its callee is written in its place. {_SHORTHAND_ADVICE}")
            callees = " ".join(attributes[key] for key in CALLEE_ATTRIBUTES if key in attributes)
            instruction.called = tuple(_REFERENCE.findall(callees))
            if CONTROL_ATTRIBUTE in attributes:
                listed = _OPERAND_DECORATION.sub("", attributes[CONTROL_ATTRIBUTE])
                instruction.control_predecessors = tuple(_REFERENCE.findall(listed))
        return instruction

    def add_implicit_operands(self, user: Instruction, found: dict[str, Instruction]) -> None:
        """A compact dump writes `t#0#2` for get-tuple-element instructions that it leaves out."""
        for operand in user.operands:
            whole, *steps = operand.split("#")
            for step in steps if whole in found else ():
                elements = found[whole].shape.elements
                if not re.fullmatch(r"[0-9]{1,9}", step) or int(step) >= len(elements):
                    raise self.error(f"{user.name}: {whole} has no element {step}")
                name = f"{whole}#{step}"
                if name not in found:
                    shape = elements[int(step)]
                    found[name] = Instruction(name, "get-tuple-element", shape, (whole,), f", index={step}")
                    found[name].line = user.line
                whole = name

    def line_at(self, offset: int) -> int:
        if offset < self.counted_to:
            return self.line - self.text.count("\n", offset, self.counted_to)
        self.line += self.text.count("\n", self.counted_to, offset)
        self.counted_to = offset
        return self.line

    def next_word_at(self) -> int:
        blanks = _SKIP_BLANKS.match(self.text, self.at)
        assert blanks
        return blanks.end()

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.source}:{self.line_at(min(self.next_word_at(), len(self.text) - 1))}: {cause}")

    def unexpected(self, wanted: str) -> InputError:
        start = self.next_word_at()
        if bare := _WITHOUT_SHAPE.match(self.text, start):
            return self.error(f"{bare[1]}: its shape is left to be inferred. {_SHORTHAND_ADVICE}")
        found, _, later = self.text[start:].rstrip().partition("\n")
        if (not later and not found.endswith("}")) or ("}" not in later and wanted != "a computation"):
            return self.error(f"the file ends where {wanted} should follow: it is truncated")
        if re.search(rf"(?:[({{\[][^(){{}}\[\]]*+){{{MAX_BRACKET_DEPTH}}}", found):
            return self.error(f"brackets nest deeper than the limit of {MAX_BRACKET_DEPTH}")
        return self.error(f"expected {wanted}, but the line is malformed or truncated at: {found[:80]}")
