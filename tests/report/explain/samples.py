"""Small modules, each built to wait for one reason, with their durations in microseconds."""

import json
from typing import NamedTuple

from autoreorder import cli
from tests import tiny
from tests.manual import REPOSITORY

REAL_DUMP = REPOSITORY / "benchmarks/modules/gpt_fsdp_tp_32.hlo.xz"
PERMUTE = "channel_id=2, source_target_pairs={{0,1},{1,0}}"


class Sample(NamedTuple):
    entry: str
    costs: dict[str, float]
    others: str = ""
    devices: int = 2

    def save(self, folder, name="step"):
        """Returns the arguments that name the module and its profile, on the machine where overlap is free."""
        module, profile = folder / f"{name}.hlo", folder / f"{name}.pbtxt"
        module.write_text(tiny.text(self.entry, self.others).replace("partitions=2", f"partitions={self.devices}"))
        profile.write_text(tiny.profile_text(self.costs))
        return [str(module), "--profile", str(profile), "--overlap", "free"]


def printed(capsys, *arguments):
    assert cli.run(list(map(str, arguments))) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def printed_json(capsys, *arguments):
    return json.loads(printed(capsys, *arguments, "--json"))


# `side` could hide all of `move`: 21 us as written, 11 at best.
POOR_ORDER = Sample(
    """
    p = A parameter(0)
    move = A gather(p), metadata={op_name="jit(step)/shuffle" source_file="lib/model.py" source_line=7}
    side = A work(p)
    ROOT join = A work(move, side)
    """,
    {"move": 10, "side": 10, "join": 1},
)

CHAIN = Sample(
    """
    p = A parameter(0)
    feed = A work(p)
    move = A gather(feed)
    ROOT join = A work(move)
    """,
    {"feed": 10, "move": 10, "join": 1},
)

# `side` hides `first`, and `move` queues behind that.
SATURATED = Sample(
    f"""
    p = A parameter(0)
    first = (A, A) collective-permute-start(p), {PERMUTE}
    move = (A, A) collective-permute-start(p), {PERMUTE}
    side = A work(p)
    first_done = A collective-permute-done(first)
    move_done = A collective-permute-done(move)
    ROOT join = A work(first_done, move_done, side)
    """,
    {"first": 10, "move": 10, "side": 10, "join": 1},
)

# `side` hides `first`. The network then stands idle until `late` has fed `move`.
SCARCE = Sample(
    """
    p = A parameter(0)
    first = (A, A) begin(p)
    side = A work(p)
    first_done = A finish(first)
    late = A work(first_done)
    move = A gather(late)
    ROOT join = A work(move, side)
    """,
    {"first": 10, "side": 10, "late": 5, "move": 10, "join": 1},
)

CONTROL_EDGE = POOR_ORDER._replace(entry=POOR_ORDER.entry.replace("work(p)", "work(p), control-predecessors={move}"))

# `side` overwrites the array that `move` sends.
HAZARD = Sample(
    """
    p = A parameter(0)
    feed = A work(p)
    move = A gather(feed)
    side = A work(feed), output_to_operand_aliasing={{}: (0, {})}
    ROOT join = A work(move, side)
    """,
    {"feed": 1, "move": 10, "side": 10, "join": 1},
)

GROUP = Sample(
    f"""
    p = A parameter(0)
    move = (A, A) collective-permute-start(p), {PERMUTE}, group=4
    member = A work(p), group=4
    move_done = A collective-permute-done(move), group=4
    side = A work(p)
    ROOT join = A work(move_done, member, side)
    """,
    {"move": 12, "member": 2, "side": 10, "join": 1},
)

# Each branch makes 1,000 bytes and shrinks them to 2. Hiding `move` needs both arrays at once.
MEMORY = Sample(
    """
    p = A parameter(0)
    side = A work(p)
    side_sum = u16[] work(side)
    move = A gather(p)
    move_sum = u16[] work(move)
    ROOT join = u16[] work(side_sum, move_sum)
    """,
    {"side": 10, "side_sum": 1, "move": 10, "move_sum": 1, "join": 1},
)

# Five trips wait 4 us each for `inner`, and then the step waits 10 us for `outer`.
LOOP = Sample(
    """
    p = A parameter(0)
    seed = A work(p)
    loop = A while(seed), condition=test, body=layer, backend_config={"known_trip_count":{"n":"5"}}
    outer = A gather(loop)
    ROOT last = A work(outer)
    """,
    {"seed": 1, "inner": 4, "side": 6, "join": 1, "outer": 10, "last": 1},
    """
    test {
      t = A parameter(0)
      ROOT go = pred[] constant(true)
    }
    layer {
      x = A parameter(0)
      inner = A gather(x)
      side = A work(x)
      ROOT join = A work(inner, side)
    }
    """,
)


_STACK = "u16[4,20,25]{2,1,0}"
_STATE = f"(A, u16[10,25]{{1,0}}, {_STACK})"
_FSDP = "channel_id=1, replica_groups={{0,2},{1,3}}, dimensions={0}"
_TP = "channel_id=2, replica_groups=mesh['fsdp'=2,'tp'=2] {'tp'}, dimensions={0}"


def _scan(name, transform):
    def at(scope, line):
        op_name = f"jit(step)/{transform}/while/body/{scope}"
        return f'metadata={{op_name="{op_name}" source_file="src/model.py" source_line={line}}}'

    return f"""
    {name}_body {{
      {name}_state = {_STATE} parameter(0)
      {name}_x = A get-tuple-element({name}_state), index=0
      {name}_w = u16[10,25]{{1,0}} get-tuple-element({name}_state), index=1
      {name}_stack = {_STACK} get-tuple-element({name}_state), index=2
      {name}_weight = A all-gather({name}_w), {_FSDP}
      {name}_dot = A work({name}_x, {name}_weight), {at("mlp/dot_general", 7)}
      {name}_sum = A all-to-all({name}_dot), {_TP}, {at("attention/dot_general", 70)}
      {name}_side = A work({name}_x), {at("norm/mul", 9)}
      {name} = A work({name}_sum, {name}_side), {at("add", 11)}
      ROOT {name}_next = {_STATE} tuple({name}, {name}_w, {name}_stack)
    }}
    {name}_test {{
      {name}_tested = {_STATE} parameter(0)
      ROOT {name}_go = pred[] constant(true)
    }}
    """


# A scanned model on a mesh of 2 by 2. After 10 us come four forward trips of 10 us: each waits 2 for its weight along
# `fsdp`, computes for 3, waits 1 along `tp`, and computes for 4. Four backward trips take twice as long, and then 10.
_TRIP = {"_weight": 2, "_dot": 3, "_sum": 1, "_side": 3, "": 1}
SCANNED = Sample(
    f"""
    x = A parameter(0)
    w = u16[10,25]{{1,0}} parameter(1), metadata={{op_name="state['params']['mlp']['up']['kernel']"}}
    seed = A work(x)
    saved = {_STACK} work(x)
    begun = {_STATE} tuple(seed, w, saved)
    while.1 = {_STATE} while(begun), condition=f_test, body=f_body, trips=4
    y = A get-tuple-element(while.1), index=0
    filled = {_STACK} get-tuple-element(while.1), index=2
    turned = {_STATE} tuple(y, w, filled)
    while.2 = {_STATE} while(turned), condition=b_test, body=b_body, trips=4
    z = A get-tuple-element(while.2), index=0
    ROOT update = A work(z), metadata={{op_name="jit(step)/sub"}}
    """,
    {"seed": 5, "saved": 5, "update": 10}
    | {name + part: factor * us for name, factor in (("f", 1), ("b", 2)) for part, us in _TRIP.items()},
    _scan("f", "jvp(Model)") + _scan("b", "transpose(jvp(Model))"),
    devices=4,
)
