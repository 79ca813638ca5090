import pytest

import autoreorder
from autoreorder import InputError
from tests import tiny

UNSCHEDULED = ""


def trio(first="1", second="1", product="gemm(x)", header=", is_scheduled=true", others=""):
    """As a group, `sent` hides only `product`, and the step takes 10 + 8. Free, it hides `stranger` too."""
    entry = f"""
      x = A parameter(0)
      sent = A gather(x), group={first}
      stranger = A work(x)
      product = A {product}{f", group={second}" if second else ""}
      ROOT out = (A, A, A) tuple(sent, stranger, product)"""
    return tiny.module(entry, others, header)


COSTS = {"sent": 10, "stranger": 8, "product": 2}


@tiny.EACH_SOLVER
def test_a_group_is_one_block_of_starts_compute_and_dones(solver):
    result = tiny.optimize(trio(), COSTS, solver=solver)
    assert result.output.step_us == 18
    assert "sent.start product sent" in " ".join(tiny.names(result.module))
    for half in ("sent.start", "sent"):
        assert result.module.entry.by_name[half].frontend_attributes == {"_scheduling_group_id": "1"}


@tiny.EACH_SOLVER
def test_ignore_groups_shows_what_they_cost_and_check_names_the_group(solver):
    free = tiny.optimize(trio(), COSTS, solver=solver, ignore_groups=True)
    assert free.output.step_us == 10
    assert autoreorder.check(trio(), free.module) == ["scheduling group 1 is not one block: sent, product"]


@pytest.mark.parametrize(
    ("first", "second", "best_us"),
    [
        ("0", "0", 18),
        ("7:1", "7:1", 18),
        ("7:-1", "7", 18),
        (":1", ":1", 10),
        ("noop", "noop", 10),
        ("1", "2", 10),
    ],
)
def test_every_syntax(first, second, best_us):
    assert tiny.best_us(trio(first, second), COSTS) == best_us


@pytest.mark.parametrize("value", ["-1", "one", "1.5", "1:2:3", "1:", ":", "1:x"])
def test_a_malformed_id_is_an_error(value):
    with pytest.raises(InputError, match=r"tiny.hlo:\d+: sent: _scheduling_group_id must be"):
        autoreorder.analyze(trio(value))


TRITON = 'fusion(x), kind=kCustom, calls=inside, backend_config={"fusion_backend_config":{"kind":"__triton_gemm"}}'


def inside(first, second):
    return f"inside {{\n p = A parameter(0)\n m = A negate(p), group={first}\n ROOT n = A negate(m), group={second}\n}}"


def test_a_triton_gemm_inherits_the_id_of_its_inside():
    assert tiny.best_us(trio(second=None, product=TRITON, others=inside(1, 1)), COSTS) == 18
    with pytest.raises(InputError, match="product: its instructions are in two scheduling groups, 1 and 2"):
        autoreorder.analyze(trio(second=None, product=TRITON, others=inside(1, 2)))


@tiny.EACH_SOLVER
@pytest.mark.parametrize("product", ['custom-call(x), custom_call_target="__cublas$lt$matmul"', "negate(x)"])
def test_a_collective_whose_company_loses_the_id_is_free_with_a_warning(product, solver):
    result = tiny.optimize(trio(product=product), COSTS, solver=solver)
    assert result.output.step_us == 10
    assert any("sent is alone in scheduling group 1" in warning for warning in result.warnings)


def test_a_group_that_is_one_block_in_the_input_keeps_every_member():
    source = tiny.permuted(trio(product="negate(x)"), "sent product stranger")
    assert tiny.best_us(source, COSTS) == 18


def test_before_fusion_a_dot_keeps_the_id():
    product = "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    assert tiny.best_us(trio(product=product, header=UNSCHEDULED), COSTS) == 18


def test_a_group_with_no_async_work_is_dissolved():
    """`a`, the collective, `between` and `b` take 1 + 10. With `a` and `b` together, it would be 1 + 5 + 10."""
    source = tiny.module("""
        x = A parameter(0)
        a = A gemm(x), group=1
        sent = A gather(a)
        between = A work(x)
        b = A gemm(x), group=1
        ROOT out = (A, A, A) tuple(sent, between, b)""")
    assert tiny.best_us(source, {"a": 1, "sent": 10, "between": 5, "b": 5}) == 11


def test_a_start_may_be_in_a_group_without_its_done():
    source = tiny.module("""
        x = A parameter(0)
        start = (A, A) begin(x), group=1
        done = A finish(start)
        stranger = A work(x)
        product = A gemm(x), group=1
        ROOT out = (A, A, A) tuple(done, stranger, product)""")
    result = tiny.optimize(source, COSTS | {"start": 10})
    assert tiny.names(result.module) == ["start", "product", "stranger", "done"]


def linked(link):
    return tiny.module(f"""
        x = A parameter(0)
        first = A gemm(x), group=1
        link = A {link}
        stranger = A work(x)
        sent = A gather(link), group=1
        ROOT out = (A, A) tuple(sent, stranger)""")


@tiny.EACH_SOLVER
def test_a_chain_between_two_members_joins_them(solver):
    result = tiny.optimize(linked("negate(first)"), COSTS | {"first": 1, "link": 1}, solver=solver)
    assert result.output.step_us == 20
    assert "first link sent" in " ".join(tiny.names(result.module))


@pytest.mark.parametrize("link", ["add(first, x)", "add(x, x), after=first"])
def test_any_other_path_between_members_is_a_gap(link):
    source = linked(link)
    with pytest.raises(InputError, match="scheduling group 1 has a gap: the path first -> link -> sent leaves"):
        autoreorder.optimize(source)
    assert tiny.best_us(source, COSTS | {"first": 1, "link": 1}, ignore_groups=True) == 12


def test_a_cycle_between_groups_is_an_error():
    source = tiny.module("""
        x = A parameter(0)
        a = A gather(x), group=1
        b = A gather(x), group=2
        needs.b = A gemm(b), group=1
        needs.a = A gemm(a), group=2
        ROOT out = (A, A) tuple(needs.a, needs.b)""")
    with pytest.raises(InputError, match="scheduling groups 1 and 2 form a cycle") as caught:
        autoreorder.analyze(source)
    assert "a -> needs.a" in str(caught.value)
    assert "b -> needs.b" in str(caught.value)


@pytest.mark.parametrize(("annotation", "where"), [(", group=1", "group 1"), ("", "no group")])
def test_a_done_in_another_group_than_its_start_is_an_error(annotation, where):
    entry = f"\n x = A parameter(0)\n start = (A, A) begin(x){annotation}\n ROOT done = A finish(start), group=2"
    with pytest.raises(InputError, match=f"done: it is in scheduling group 2, but its start start is in {where}"):
        autoreorder.analyze(tiny.module(entry))


@tiny.EACH_SOLVER
def test_one_id_in_two_computations_is_two_groups(solver):
    callee = """
      callee {
        y = A parameter(0)
        inner.sent = A gather(y), group=1
        inner.stranger = A work(y)
        inner.product = A gemm(y), group=1
        ROOT inner.out = (A, A, A) tuple(inner.sent, inner.stranger, inner.product)
      }"""
    entry = """
      x = A parameter(0)
      sent = A gather(x), group=1
      stranger = A work(x)
      product = A gemm(x), group=1
      ROOT kept = (A, A, A) call(sent), to_apply=callee, frontend_attributes={inlineable="false"}"""
    costs = COSTS | {f"inner.{name}": us for name, us in COSTS.items()}
    assert tiny.best_us(tiny.module(entry, callee), costs, solver=solver) == 2 * 18


@tiny.EACH_SOLVER
def test_members_may_ask_to_keep_their_order(solver):
    asked = 'frontend_attributes={_scheduling_group_id="1",keep_original_sequence_order_in_group="true"}'
    source = tiny.module(f"""
        x = A parameter(0)
        product = A gemm(x), {asked}
        sent = A gather(x), {asked}
        ROOT out = (A, A) tuple(sent, product)""")
    assert tiny.best_us(source, COSTS, solver=solver) == 12
    assert tiny.faults(source, "sent product") == ["product must precede sent: the kept order in a scheduling group"]


@tiny.EACH_SOLVER
def test_at_one_in_flight_only_one_collective_of_a_group_overlaps(solver):
    source = tiny.module("""
        x = A parameter(0)
        a = A gather(x), group=1
        b = A gather(x), group=1
        product = A gemm(x), group=1
        ROOT out = (A, A, A) tuple(a, b, product)""")
    costs = {"a": 10, "b": 10, "product": 20}
    assert tiny.best_us(source, costs, solver=solver) == 20
    assert tiny.best_us(source, costs, solver=solver, max_in_flight=1) == 30


def test_a_collective_that_joins_a_group_brings_its_done():
    """The kept order leads from `link`'s start to `sent`, but not from its done."""
    source = tiny.module("""
        x = A parameter(0)
        first = A gemm(x), group=1
        link = A gather(first)
        sent = A gather(x), group=1
        ROOT out = (A, A) tuple(link, sent)""")
    assert tiny.best_us(source, {"first": 1, "link": 10, "sent": 10}, keep_collective_order=True) == 21
