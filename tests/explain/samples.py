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

    def save(self, folder, name="step"):
        """Returns the arguments that name the module and its profile, on the machine where overlap is free."""
        module, profile = folder / f"{name}.hlo", folder / f"{name}.pbtxt"
        module.write_text(tiny.text(self.entry, self.others))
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
