import pytest

from autoreorder.hlo import opcodes
from autoreorder.rewrites.async_pairs import split, with_sync
from tests import tiny

SUM = "sum {\n left = u16[] parameter(0)\n right = u16[] parameter(1)\n ROOT total = u16[] add(left, right)\n}"
SYNC = 'backend_config={"collective_backend_config":{"is_sync":true}}'
GROUPS = "channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true"
COLLECTIVES = {
    "all-gather": f"u16[40,25] all-gather(x), {GROUPS}, dimensions={{0}}",
    "all-reduce": f"(A, A) all-reduce(x, y), {GROUPS}, to_apply=sum",
    "all-to-all": "A gather(x)",
    "collective-broadcast": "A collective-broadcast(x), channel_id=1, replica_groups={{0,1}}",
    "collective-permute": "A collective-permute(x), channel_id=1, source_target_pairs={{0,1}}",
    "reduce-scatter": f"u16[10,25] reduce-scatter(x), {GROUPS}, dimensions={{0}}, to_apply=sum",
}


def beside_work(collective):
    entry = (
        f"\n x = A parameter(0)\n y = A parameter(1)\n z = A parameter(2)\n ROOT sent = {collective}\n busy = A work(z)"
    )
    return tiny.module(entry, SUM)


@pytest.mark.parametrize("kind", COLLECTIVES)
@pytest.mark.parametrize("flag", ["", f", {SYNC}"], ids=["bare", "is_sync"])
def test_every_kind_of_collective_is_split(kind, flag):
    result = tiny.optimize(beside_work(COLLECTIVES[kind] + flag), {"sent": 10, "busy": 10})
    start = result.module.entry.by_name["sent.start"]
    assert (result.output.step_us, opcodes.kind(result.module, start)) == (10, kind)
    assert result.module.entry.root_name == "sent"
    assert 'is_sync":true' not in tiny.format_module(result.module)


@pytest.mark.parametrize(
    ("made", "later", "aliasing"),
    [("work(z)", "z", "{{1,0}: (0, {}), {1,1}: (1, {})}"), ("work(z)", "y", ""), ("bitcast(z)", "w", "")],
    ids=["temporaries", "read later", "an argument"],
)
def test_an_all_reduce_that_xla_made_synchronous_is_in_place_if_nothing_needs_its_operands(made, later, aliasing):
    entry = f"""
      z = A parameter(0)
      w = A parameter(1)
      x = A work(w)
      y = A {made}
      ROOT sent = {COLLECTIVES["all-reduce"]}, {SYNC}
      busy = A work(w)
      late = A negate({later})"""
    result = tiny.optimize(tiny.module(entry, SUM), {"sent": 10, "busy": 10})
    assert result.module.entry.by_name["sent.start"].attribute("output_to_operand_aliasing") == aliasing


def test_new_names_avoid_old_ones():
    source = tiny.module("\n sent.start = A parameter(0)\n ROOT sent = A gather(sent.start)")
    assert tiny.names(split(source, lambda _, each: each.name == "sent")) == ["sent.start.1", "sent"]


@pytest.mark.parametrize(
    "config", ["", f", {SYNC}", r', backend_config="{\"is_sync\":false}"', ', backend_config={"other":1}']
)
def test_is_sync_is_set_and_cleared_in_each_spelling(config):
    source = tiny.module(f"\n x = A parameter(0)\n start = (A, A) begin(x){config}\n ROOT done = A finish(start)")
    marked = with_sync(source.entry.by_name["start"], True)
    assert opcodes.is_marked_sync(marked)
    assert not opcodes.is_marked_sync(with_sync(marked, False))
    assert ("other" in marked.backend_config) == ("other" in config)
