"""Finds good flags in a few rounds, for our order and for XLA's, without walking their grid.

A round tries each alternative by itself from the best point so far, and then piles up those that gained. What it tries
depends on no timing and on no number of workers.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from autoreorder.studies.tune.flags import FlagGroup, XlaFlags, choices, for_each_setting
from autoreorder.studies.tune.points import TunePoint, WhoseOrder, most_promising
from autoreorder.studies.tune.tuner import Tuner, Wish
from autoreorder.studies.tune.worker import Setting

_LEAST_GAIN = 0.002  # of the step time. Less is the search's own scatter, and not worth a flag.
_LEAST_WAITING = 0.01  # of the step time. These flags hide transfers, so less is not worth a second round of compiles.


def search_flags(tuner: Tuner, settings: Sequence[Setting]) -> None:
    """Flags are searched on the best setting. Those of the first round go to all settings, as another may then lead."""
    plain = tuner.evaluate((setting, {}) for setting in settings)
    tuner.evaluate(_moved(point, flags) for point in plain for flags in for_each_setting(point.compiled.step.opcodes))
    starts = [_leaders([each for each in tuner.points if each.setting is setting]) for setting in settings]
    _round(tuner, is_fine=False)
    leaders = _leaders(tuner.points)
    tuner.evaluate(_moved(start, leaders[order].flags) for each in starts for order, start in each.items())
    _round(tuner, is_fine=True)


def _leaders(points: Sequence[TunePoint]) -> dict[WhoseOrder, TunePoint]:
    """Of the points that are all but as good as the best, the one with the fewest flags."""
    leaders = {}
    for order in WhoseOrder:
        best = most_promising(points, order)
        if best.figures(order):
            leaders[order] = min((t for t in points if not _beats(best, t, order)), key=lambda t: len(t.flags))
    return leaders


def _round(tuner: Tuner, is_fine: bool) -> None:
    leaders = {order: each for order, each in _leaders(tuner.points).items() if not (is_fine and _is_done(each, order))}
    offered = {order: _choices(leader, order, is_fine) for order, leader in leaders.items()}
    tuner.evaluate(
        _moved(leaders[order], each) for order in leaders for choice in offered[order] for each in choice.alternatives
    )
    piles: list[Wish] = []
    for order, leader in leaders.items():
        piled: XlaFlags = {}
        for flags in _gains(tuner, leader, offered[order], order):
            piled = {**piled, **flags}
            piles.append(_moved(leader, piled))
    tuner.evaluate(piles)


def _is_done(leader: TunePoint, order: WhoseOrder) -> bool:
    figures = leader.figures(order)
    return bool(figures and leader.fits(order) and figures.exposed_us < _LEAST_WAITING * figures.step_us)


def _gains(tuner: Tuner, leader: TunePoint, offered: Sequence[FlagGroup], order: WhoseOrder) -> list[XlaFlags]:
    """The best alternative of each choice, if it beats the leader, the largest gain first."""
    winners: dict[TunePoint, XlaFlags] = {}
    for choice in offered:
        points = tuner.evaluate(_moved(leader, each) for each in choice.alternatives)
        best = most_promising(points, order)
        if _beats(best, leader, order):
            winners[best] = choice.alternatives[points.index(best)]
    return [winners[each] for each in sorted(winners, key=lambda each: (each.excess_bytes(order), -each.merit(order)))]


def _choices(leader: TunePoint, order: WhoseOrder, is_fine: bool) -> list[FlagGroup]:
    cluster = leader.setting.cluster
    spans_domains = leader.setting.nodes * cluster.gpus_per_node > cluster.domain_gpus
    version = tuple(map(int, re.findall(r"\d+", leader.compiled.step.jax_version)[:2]))
    found = choices(leader.compiled.step.opcodes, spans_domains, version, is_fine)
    return [each for each in found if order is WhoseOrder.XLA or not each.changes_only_order]


def _moved(leader: TunePoint, flags: XlaFlags) -> Wish:
    return leader.setting, {**leader.flags, **flags}


def _beats(point: TunePoint, other: TunePoint, order: WhoseOrder) -> bool:
    if point.excess_bytes(order) != other.excess_bytes(order):
        return point.excess_bytes(order) < other.excess_bytes(order)
    return (1 - _LEAST_GAIN) * point.merit(order) > other.merit(order)
