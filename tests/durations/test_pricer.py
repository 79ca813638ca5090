import pytest

from autoreorder.durations.profile import Profile, read_profile
from autoreorder.durations.recording import Recording
from autoreorder.durations.table import Coverage
from autoreorder.errors import InputError
from tests.durations.samples import GPU, module_of, priced
from tests.durations.traces import metadata_plane, plane, xspace

ARRAY = "f32[250000]"  # 1 MB, so a negate takes 2 us
CALLEES = f"""
gather {{ p = {ARRAY} parameter(0)\n inner = f32[500000] all-gather(p), replica_groups={{{{0,1}}}} }}
fused {{ p = {ARRAY} parameter(0)\n library = {ARRAY} custom-call(p), custom_call_target="TopK" }}
body {{ p = {ARRAY} parameter(0)\n looped = {ARRAY} negate(p) }}
test {{ p = {ARRAY} parameter(0)\n yes = pred[] constant(true) }}
"""
BODY = f"""p = {ARRAY} parameter(0)
start = (({ARRAY}), f32[500000]) async-start(p), calls=gather
done = f32[500000] async-done(start)
work.1 = {ARRAY} negate(p)
wrapper = {ARRAY} fusion(p), kind=kCustom, calls=fused
side = (({ARRAY}), {ARRAY}) fusion-start(p), kind=kLoop, calls=body
side_done = {ARRAY} fusion-done(side)
loop = {ARRAY} while(p), condition=test, body=body, backend_config={{"known_trip_count":{{"n":"10"}}}}"""
MODULE = module_of(BODY, CALLEES, ', frontend_attributes={fingerprint_before_lhs="abc"}')
MODELLED = priced(MODULE)[1]


def profile_of(costs_us, **by_fingerprint):
    return Profile("p", tuple(Recording(*each) for each in ({"": costs_us} | by_fingerprint).items()))


def changes(profile, module=MODULE, **options):
    durations = priced(module, profile=profile, **options)[1]
    return {name: durations.get(name, 0) for name in MODELLED if durations.get(name, 0) != MODELLED[name]}


def test_a_start_is_found_by_its_own_name_then_the_wrapped_one_then_its_done():
    costs_us = {"done": 3, "inner": 2, "start": 1}
    assert [changes(profile_of(dict(list(costs_us.items())[:count]))) for count in (3, 2, 1)] == [
        {"start": us} for us in (1, 2, 3)
    ]


def test_an_earlier_name_finds_its_entry():
    module = module_of(BODY, CALLEES)
    module.entry.by_name["work.1"].aliases = ("before",)
    assert changes(profile_of({"before": 7}), module) == {"work.1": 7}


def test_only_a_profile_makes_a_kernel_free():
    assert changes(profile_of({"work.1": 0, "wrapper": 1e-9, "p": 5})) == {"work.1": 0, "wrapper": 0.001}


def test_a_partial_profile_says_so():
    pricer, _ = priced(MODULE, profile=profile_of({"start": 4, "looped": 2, "gone": 1}))
    assert pricer.coverage == Coverage(priced=5, profiled=2, unused_entries=1, profiled_time_share=24 / 30)
    (warning,) = pricer.warnings
    assert "covers 2 of 5 instructions (80% of the time)" in warning
    assert "may be stale" in warning
    complete, _ = priced(MODULE, profile=profile_of(MODELLED))
    assert (complete.coverage, complete.warnings) == (Coverage(5, 5, 0, 1), ())


def test_a_fingerprint_must_be_the_modules():
    assert changes(profile_of({"looped": 5}, abc={"work.1": 7}, xyz={"wrapper": 9})) == {"looped": 5, "work.1": 7}
    foreign = profile_of({}, xyz={"wrapper": 9})
    assert "for fingerprint xyz, and the module has abc" in priced(MODULE, profile=foreign)[0].warnings[0]
    assert changes(foreign, module_of(BODY, CALLEES)) == {"wrapper": 9}


def test_rematerialized_clones_are_averaged_into_their_original():
    assert changes(profile_of({"work.1": 3, "work.1.remat": 4, "work.1.remat2": 8})) == {"work.1": 5}


def test_a_trace_names_kernels_by_what_is_inside(tmp_path):
    events = [
        ("m", "library", "top_k", 1, 11),
        ("m", "hidden", "memcpy", 2, 12),
        ("m", "command_buffer_1", "work_1", 3, 13),
        ("helper", "looped", "k", 4, 14),
    ]
    (tmp_path / "t").write_bytes(xspace(metadata_plane("m", "side", "hidden"), plane("/device:GPU:0", events)))
    assert changes(read_profile(tmp_path / "t")) == {"wrapper": 11, "side": 12, "work.1": 13}


def test_a_sweep_reprices_collectives_and_rescales_kernels():
    profile, half_as_fast = profile_of({"start": 999, "work.1": 10}), GPU.with_values({"hbm_gb_per_s": 500})
    assert changes(profile, reprice_collectives=True) == {"work.1": 10}
    assert changes(profile, profile_cluster=half_as_fast) == {"start": 999, "work.1": 5}


def annotated(value):
    return module_of(
        BODY.replace("negate(p)", f'negate(p), frontend_attributes={{latency_metadata="{value}"}}'), CALLEES
    )


def test_latency_metadata_yields_only_to_a_profile():
    assert changes(None, annotated(30000)) == {"work.1": 30}
    assert changes(profile_of({"work.1": 4}), annotated(30000)) == {"work.1": 4}


@pytest.mark.parametrize("value", ["-5", "nan", "3 us", "9" * 30])
def test_bad_latency_metadata(value):
    with pytest.raises(InputError, match=r"m.hlo:\d+: work.1: latency_metadata must be a whole number"):
        priced(annotated(value))


@pytest.mark.parametrize(("step_us", "warns"), [(3000, True), (5000, False)])
def test_a_doubt_about_a_negligible_time_is_not_told(step_us, warns):
    """The unknown kernel is priced at 2 us, which is 0.05% of 4,000."""
    known = f'x = {ARRAY} negate(p), frontend_attributes={{latency_metadata="{step_us}000"}}'
    module = module_of(f"p = {ARRAY} parameter(0)\n {known}\n y = {ARRAY} frobnicate(x)")
    assert bool(priced(module)[0].warnings) is warns
