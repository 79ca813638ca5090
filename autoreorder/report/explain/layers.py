"""The parameter or the layer that an instruction works for, by the names that the user's model gave them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from autoreorder.hlo import opcodes
from autoreorder.hlo.module import Computation, Instruction, Module
from autoreorder.hlo.shapes import Index
from autoreorder.hlo.sources import Sources

# Each yields its first operand's values, or some of them.
_MOVING = opcodes.FORWARDERS | {"convert", "copy", "copy-start", "dynamic-slice", "reshape", "slice", "transpose"}
_MOST_MOVES = 100  # from an argument to its use; real ones take about 20
_CONTAINERS = frozenset({"model", "params", "state", "train_state"})  # that an argument's path begins with
_LEAVES = frozenset({"embedding", "kernel", "scale", "weight"})  # and ends with
_JAX_SCOPE = re.compile(
    r"while|body|cond|branch_\d+_fun|checkpoint|remat\w*|shard_map|closed_call|eval_jaxpr|custom_\w+_call|.*->.*"
)
_TRANSFORMED = re.compile(r"(?:(?:transpose|jvp|vmap)\()+([\w.]+)\)+")
_LEAST_SIBLINGS = 3  # names that differ only in a number, and so are taken for the layers of one stack


class LayerNames:
    def __init__(self, module: Module, sources: Sources) -> None:
        self._module, self._sources = module, sources

    def of(self, computation: Computation, instruction: Instruction, only: Index | None = None) -> dict[str, float]:
        """Each name with its share, as XLA combines the collectives of several layers. `only` picks one result.

        What only moves an argument is named after that. Anything else is named by its scope, or else by its function.
        """
        at, sizes = opcodes.result_index(instruction), Counter[str]()
        for index, leaf in opcodes.result_shape(instruction).leaves():
            if only in (None, index):
                sizes[self._argument(computation, instruction, (*at, *index))] += leaf.size_bytes
        unnamed, total = sizes.pop("", 0), sizes.total()
        shares = {name: size / (total + unnamed) for name, size in sizes.items() if size}
        scopes = self.scopes(instruction) if unnamed or not shares else []
        for scope in scopes:
            shares[scope] = shares.get(scope, 0.0) + (unnamed / (total + unnamed) if total else 1.0) / len(scopes)
        return shares

    def scopes(self, instruction: Instruction) -> list[str]:
        found = list(filter(None, map(_scope, _alternatives(self._sources.op_name(instruction)))))
        return found or list(filter(None, [self._sources.frame(instruction).function.removesuffix(".__call__")]))

    def _argument(self, computation: Computation, instruction: Instruction, index: Index) -> str:
        """The name of the step's argument that this array is a part or a copy of, if it is one."""
        entered: list[tuple[Computation, Instruction]] = []
        for _ in range(_MOST_MOVES):
            opcode, number = instruction.opcode, 0
            index = index[len(opcodes.result_index(instruction)) :]
            if opcode in ("async-start", "fusion"):
                entered.append((computation, instruction))
                computation = self._module.callees(instruction)[0]
                instruction = computation.root
                continue
            if opcode == "parameter" and computation is self._module.entry:
                return _argument_name(self._sources.op_name(instruction))
            if opcode == "parameter" and (entered or computation.name in self._loops):
                number = instruction.number
                computation, instruction = entered.pop() if entered else self._loops[computation.name]
            elif opcode == "get-tuple-element":
                index = (instruction.number, *index)
            elif opcodes.is_done(instruction):
                index = (*opcodes.result_index(computation.operands_of(instruction)[0]), *index)
            elif opcode in ("tuple", "all-gather", "all-gather-start"):
                number, index = index[0] if index else 0, index[1:]
            elif opcode not in _MOVING and opcode != "while":
                break
            if number >= len(instruction.operands):
                break
            instruction = computation.by_name[instruction.operands[number]]
        return ""

    @cached_property
    def _loops(self) -> dict[str, tuple[Computation, Instruction]]:
        """By the name of each one's body."""
        sequences = opcodes.sequences(self._module)
        return {each.called[1]: (c, each) for c in sequences for each in c.callers if each.opcode == "while"}


def joined(names: Iterable[str]) -> str:
    """`mlp/up` and `mlp/down` as `mlp/{up, down}`."""
    paths = [name.split("/") for name in names]
    if len(paths) < 2:
        return "".join("/".join(path) for path in paths)
    shared = 0
    while all(len(path) > shared + 1 and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    ends = ", ".join("/".join(path[shared:]) for path in paths)
    return f"{'/'.join(paths[0][:shared])}/{{{ends}}}" if shared else ends


def folded(totals: Mapping[str, float]) -> dict[str, float]:
    """With `layer_0/mlp`, `layer_1/mlp` and so on summed as `layer_*/mlp`."""
    patterns = {name: re.sub(r"\d+", "*", name, count=1) for name in totals}
    siblings, found = Counter(patterns.values()), dict[str, float]()
    for name, pattern in patterns.items():
        key = pattern if siblings[pattern] >= _LEAST_SIBLINGS else name
        found[key] = found.get(key, 0) + totals[name]
    return found


def _argument_name(op_name: str) -> str:
    """`state['params']['mlp']['up']['kernel']` as `mlp/up`. A name that XLA made up, as `param.17`, is none."""
    if re.fullmatch(r"[\w-]+\.\d+", op_name):
        return ""
    parts = re.findall(r"[\w-]+", op_name.removesuffix(".value"))
    last = max((at for at, part in enumerate(parts[:-1]) if part in _CONTAINERS), default=-1)
    # An optimizer's state has the paths of the parameters, under a name of its own such as `mu`.
    parts = [part for part in parts[: last + 1] if part not in _CONTAINERS and not part.isdigit()] + parts[last + 1 :]
    if len(parts) > 1 and parts[-1] in _LEAVES:
        parts.pop()
    return "/".join(parts)


def _alternatives(op_name: str) -> list[str]:
    """XLA names combined collectives `shared/(one:other)`."""
    shared, opening, rest = op_name.partition("/(")
    return [f"{shared}/{each}" for each in rest.removesuffix(")").split(":")] if opening else [op_name.split(";")[0]]


def _scope(op_name: str) -> str:
    """`jit(f)/jvp(Model)/while/body/mlp/up/dot_general` as `mlp/up`."""
    parts = [part for part in op_name.split("/")[:-1] if part and not _JAX_SCOPE.fullmatch(part)]
    plain = [part for part in parts if "(" not in part]
    return "/".join(plain or [found[1] for part in parts if (found := _TRANSFORMED.fullmatch(part))])
