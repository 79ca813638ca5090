"""A tune's results as rows: the CSV file, and the table for people."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from autoreorder.report.text import Table, format_change, format_time
from autoreorder.sizes import format_size
from autoreorder.studies.sweep.outcome import Outcome
from autoreorder.studies.sweep.rows import Record, Row, figures_record, format_records, rate_columns, spelled
from autoreorder.studies.tune.flags import DEFAULTS, Flags, short_flags, spelled_flags
from autoreorder.studies.tune.program import knob_value
from autoreorder.studies.tune.trials import Order, Trial

CSV_VERSION = 1
OWN_COLUMNS = (
    "fits", "tokens_per_second", "mfu", "temporary_bytes", "confirmed_bytes", "room_bytes", "input_fits", "xla_flags",
    *figures_record(Row({}, Outcome())), "format_version",
)  # fmt: skip


def format_csv(trials: Sequence[Trial], base: Flags, flag_names: Iterable[str]) -> str:
    """`flag_names` get a column even where no point departs from the base."""
    names = dict.fromkeys((*flag_names, *(name for trial in trials for name in sorted(trial.flags))))
    return format_records([_record(trial, base, names) for trial in trials])


def _record(trial: Trial, base: Flags, flag_names: Iterable[str]) -> Record:
    flags, figures = {**base, **trial.flags}, figures_record(trial.row)
    return {
        **trial.setting.coordinates,
        **{name: knob_value(flags.get(name, DEFAULTS.get(name, ""))) for name in flag_names},
        "fits": trial.fits(Order.OURS),
        "tokens_per_second": figures.pop("output_tokens_per_second"),
        "mfu": figures.pop("output_mfu"),
        "temporary_bytes": figures.pop("output_temporary_bytes"),
        "confirmed_bytes": trial.confirmed_bytes,
        "room_bytes": trial.outcome.room_bytes,
        "input_fits": trial.fits(Order.XLA),
        "xla_flags": " " + spelled_flags(flags),  # the blank keeps a spreadsheet from reading a formula
        **figures,
        "format_version": CSV_VERSION,
    }


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    """Without those that failed, and those whose flags gave a module that an earlier one has."""
    found: dict[object, Trial] = {}
    for trial in trials:
        if trial.figures(Order.OURS):
            found.setdefault((trial.setting, trial.compiled.digest), trial)
    return list(found.values())


def setting_of(trial: Trial) -> str:
    return " ".join(f"{name}={spelled(value)}" for name, value in trial.setting.coordinates.items())


def label_of(trial: Trial) -> str:
    return f"{setting_of(trial)} {short_flags(trial.flags)}".strip()


def trials_table(trials: Sequence[Trial]) -> Table:
    """Of trials that did not fail."""
    keys, rates = list(trials[0].setting.coordinates) if trials else [], rate_columns([each.row for each in trials])
    rows = []
    for at, trial in enumerate(trials):
        before, after = trial.outcome.input, trial.outcome.output
        assert before
        assert after
        times = format_time(before.step_us), format_time(after.step_us), format_change(before.step_us, after.step_us)
        fits = "no" if not trial.fits(Order.OURS) else "yes" if trial.fits(Order.XLA) else "only ours"
        knobs, own_rates = map(spelled, trial.setting.coordinates.values()), (each[at] for each in rates.values())
        rows.append((*knobs, *times, *own_rates, format_size(after.temporary_bytes), fits, short_flags(trial.flags)))
    header = (*keys, "XLA's order", "Ours", "Change", *rates, "Temporaries", "Fits", "Flags")
    return Table(header, "<" * len(keys) + ">" * (4 + len(rates)) + "<<", rows)


def failures(trials: Iterable[Trial]) -> list[str]:
    """One line for each cause."""
    by_cause: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.outcome.error:
            by_cause.setdefault(trial.outcome.error, []).append(trial)
    others = {cause: f" and {len(each) - 1:,} more" if each[1:] else "" for cause, each in by_cause.items()}
    return [f"{label_of(each[0])}{others[cause]}: {cause}" for cause, each in by_cause.items()]
