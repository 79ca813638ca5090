"""The search for a choice. The integer program proposes one within a budget, XLA compiles it as far as the hook, and
our search orders it. What such a probe leaves free, or lacks, goes into the next budget. The step as written has to be
beaten in the end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypedDict

from autoreorder.compiler.remat import wording
from autoreorder.compiler.remat.measure import Measured, quick
from autoreorder.compiler.remat.menu import Prices, RematMenu
from autoreorder.compiler.situation import ASSUMED, Situation
from autoreorder.errors import InputError, NoLegalOrderError
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.job.remat.messages import Cost, Fate, Policy, PolicyDecision, RegionFacts, as_written
from autoreorder.solvers.remat.choose import choose
from autoreorder.solvers.remat.question import LoopForm, RematQuestion, RematSolution

_MOST_PROBES = {"low": 3, "normal": 4, "high": 7}
# Shares of the step's time.
_WORTH_A_PROBE = 0.003
_WORTH_OTHER_BITS = 0.005  # for less, the step stays as written, and so does a value's rounding
# Shares of the memory limit.
_MARGIN = 0.02  # of the first budget; later ones, which know more, have half
_OUT_OF_REACH = 0.15  # so far over it in XLA's order, a module is not searched: a search that fails is the slowest
_CAUTIOUS_LINK = 0.85  # of its rate
_UNLIMITED = 1 << 60


class Probe(TypedDict, total=False):
    choice: Policy
    fates: list[Fate]
    model_us: float  # what the model adds to the survey's time
    stored_bytes: int  # on the GPU, by the model
    is_smallest: bool
    cost: Cost  # in our order, if it was searched
    idle_us: float  # what that takes beyond its kernels' own time
    least_bytes: int  # in that order or in XLA's


class ProbeState(TypedDict, total=False):
    name: str
    regions: list[RegionFacts]
    # What the job is to send next: the step as written, the survey, the probe of that place, or the link's rates.
    wanted: Literal["written", "survey", "probe", "rival", "finalist", "link"]
    place: int
    has_asked_for_link: bool
    written: Cost  # in XLA's order
    written_busy_us: float
    kernels_us: dict[str, float]  # from a profile of the step as written
    limit_bytes: int
    host_bytes: int  # that may be stored there
    prices: list[Any]
    survey_bytes: int
    survey_bound_us: float
    survey_idle_us: float
    probes: list[Probe]
    rival: Cost  # the step as written, after the search that the job would give it
    decision: PolicyDecision


@dataclass(frozen=True, eq=False)
class Probes:
    state: ProbeState
    situation: Situation

    def advance(self, data: bytes | None) -> ProbeState:
        state = self.state
        if self.situation.goal.minimize == "memory":
            return self._leave("--remat auto looks for the fastest step, and memory is to be minimized")
        if not self.situation.has_figures:
            return self._leave("the speeds of this GPU are not known; describe it with --cluster")
        if state["wanted"] == "link":
            return self._propose()
        takers = {
            "written": self._take_written,
            "survey": self._take_survey,
            "probe": self._take_probe,
            "rival": self._take_rival,
            "finalist": self._take_finalist,
        }
        try:
            module = parse_proto(data or b"", state["name"])
            measured = Measured(module, self.situation.target, state.get("kernels_us", {}))
            return takers[state["wanted"]](measured)
        except (InputError, NoLegalOrderError) as error:
            return self._leave(f"a probe could not be priced: {error}")

    def _take_written(self, measured: Measured) -> ProbeState:
        if profile := self.situation.profile:
            measured = replace(measured, kernels_us=measured.measured_kernels(profile))
        limit = measured.limit_bytes(self.situation.goal)
        return self.state | ProbeState(
            wanted="survey",
            written=measured.in_xlas_order,
            written_busy_us=measured.busy_us,
            kernels_us=measured.kernels_us,
            limit_bytes=_UNLIMITED if limit is None else limit,
            probes=[],
        )

    def _take_survey(self, measured: Measured) -> ProbeState:
        state, steps = self.state, (step for region in self.state["regions"] for step in region["steps"])
        prices = measured.prices({step["outputs"][0] for step in steps if step["primitive"].startswith("all_gather")})
        state["prices"] = [[*prices.made.items()], [*prices.redone.items()], *prices[2:]]  # JSON's keys are text
        state["survey_bytes"], state["survey_bound_us"] = measured.footprint.temporary_bytes, measured.bound_us
        state["survey_idle_us"] = measured.bound_us - measured.busy_us
        state["host_bytes"] = measured.spare_host_bytes(self.situation.goal, _UNLIMITED)
        return self._propose()

    def _take_probe(self, measured: Measured) -> ProbeState:
        """Rewrites are slow to search, and are tried only where nothing smaller is left. Without loops, XLA's order
        says little of the memory that ours needs."""
        probe, limit, xlas = self.state["probes"][-1], self.state["limit_bytes"], measured.footprint.temporary_bytes
        is_last_resort = probe["is_smallest"] or (self._is_spent() and not self._best())
        if is_last_resort or xlas <= limit * (1 + _OUT_OF_REACH) or not self._is_all_loops():
            probe["cost"] = measured.in_our_order(quick(self.situation.goal, limit, may_rewrite=is_last_resort))
        else:
            probe["cost"] = measured.in_xlas_order
        probe["idle_us"] = probe["cost"]["step_us"] - measured.busy_us
        probe["least_bytes"] = min(probe["cost"]["temporary_bytes"], xlas)
        return self._propose()

    def _take_rival(self, measured: Measured) -> ProbeState:
        """If it wins with the help of rewrites, the best probe gets that search too."""
        state, goal = self.state, self.situation.goal
        state["rival"] = measured.in_our_order(replace(goal, memory_limit=state["limit_bytes"]))
        place = min(range(len(state["probes"])), key=lambda each: self._rank(state["probes"][each]["cost"]))
        if self._wins(state["probes"][place]):
            return self._decide(state["probes"][place], state["rival"])
        return state | ProbeState(wanted="finalist", place=place)

    def _take_finalist(self, measured: Measured) -> ProbeState:
        probe = self.state["probes"][self.state["place"]]
        probe["cost"] = measured.in_our_order(replace(self.situation.goal, memory_limit=self.state["limit_bytes"]))
        if self._wins(probe):
            return self._decide(probe, self.state["rival"])
        return self._leave("no other choice was found to be faster")

    @cached_property
    def _menu(self) -> RematMenu:
        made, redone, *rates = self.state["prices"]
        return RematMenu(self.state["regions"], Prices(dict(made), dict(redone), *rates))

    @cached_property
    def _least(self) -> RematSolution:
        """About what the survey stores."""
        return self._solve(None, [LoopForm.UNIFORM])

    def _solve(self, gpu_size: int | None, forms: list[LoopForm], link_share: float = 1.0) -> RematSolution:
        cluster, host_size = self.situation.target.cluster, 0 if gpu_size is None else self.state["host_bytes"]
        to_host, to_gpu = (link_share * cluster.host_copy_gb_per_s(to_host=way, all_gpus=True) for way in (True, False))
        rounding_time = round(_WORTH_OTHER_BITS * 1000 * self.state["survey_bound_us"])
        question = RematQuestion(self._menu.regions, gpu_size, host_size, to_host, to_gpu, rounding_time)
        return choose(question, self.situation.goal.solver == "milp", forms)

    def _propose(self) -> ProbeState:
        state, budget = self.state, self._budget()
        for forms, link_share, spared_us in [] if self._is_spent() else self._attempts():
            solution = self._solve(budget, forms, link_share)
            choice, model_us = self._menu.choice(solution), (solution.time - self._least.time) / 1000
            if any(choice == each["choice"] for each in state["probes"]) or not self._may_gain(model_us - spared_us):
                continue
            if solution.host_size and self._lacks_link():
                return state | ProbeState(wanted="link", has_asked_for_link=True)
            probe = Probe(
                choice=choice,
                fates=wording.summed(self._menu.fates(solution)),
                model_us=model_us,
                stored_bytes=solution.gpu_size,
                is_smallest=solution.gpu_size > budget,
            )
            return state | ProbeState(wanted="probe", place=len(state["probes"]), probes=[*state["probes"], probe])
        return self._conclude()

    def _budget(self) -> int:
        """The latest probe tells what the step needs beside what it stores. A budget stays under any that failed."""
        probes, limit = self.state["probes"], self.state["limit_bytes"]
        if not probes:
            return max(round(limit * (1 - _MARGIN)) - self.state["survey_bytes"] + self._least.gpu_size, 0)
        budget = probes[-1]["stored_bytes"] + round(limit * (1 - _MARGIN / 2)) - probes[-1]["least_bytes"]
        failed = [each["stored_bytes"] - round(limit * _MARGIN / 2) for each in probes if each["least_bytes"] > limit]
        return max(min([budget, *failed]), 0)

    def _attempts(self) -> list[tuple[list[LoopForm], float, float]]:
        """The forms, the share of the link, and the waiting that each may be rid of. A probe can wait more than the
        survey does: XLA may tie the copies of two loops with control edges, and collectives may slow the link."""
        usual, best = ([*LoopForm], 1.0, 0.0), self._best()
        if (
            not best
            or (waits_us := best["idle_us"] - self.state["survey_idle_us"]) < _WORTH_A_PROBE * best["cost"]["step_us"]
        ):
            return [usual]
        is_uniform = all(len(parts) < 2 for parts in best["choice"])
        return [([LoopForm.UNIFORM, LoopForm.SEGMENTS], _CAUTIOUS_LINK if is_uniform else 1.0, waits_us), usual]

    def _may_gain(self, model_us: float) -> bool:
        best = self._best()
        return not best or best["model_us"] - model_us > _WORTH_A_PROBE * best["cost"]["step_us"]

    def _lacks_link(self) -> bool:
        machine, sources = self.situation.machine, self.situation.sources or {}
        is_assumed = bool(machine and machine.is_present) and sources["host_gb_per_s"] == ASSUMED
        return is_assumed and not self.state.get("has_asked_for_link")

    def _is_spent(self) -> bool:
        return len(self.state["probes"]) >= _MOST_PROBES[self.situation.goal.effort]

    def _is_all_loops(self) -> bool:
        return all(region["kind"] == "scan" for region in self.state["regions"])

    def _rank(self, cost: Cost, share: float = 1.0) -> tuple[int, float]:
        return max(cost["temporary_bytes"] - self.state["limit_bytes"], 0), share * cost["step_us"]

    def _wins(self, probe: Probe) -> bool:
        return self._rank(probe["cost"]) < self._rank(self.state["rival"], 1 - _WORTH_OTHER_BITS)

    def _best(self) -> Probe | None:
        fitting = (each for each in self.state["probes"] if "cost" in each and not self._rank(each["cost"])[0])
        return min(fitting, key=lambda each: each["cost"]["step_us"], default=None)

    def _conclude(self) -> ProbeState:
        """The step as written is searched unless its kernels alone take longer than the best probe, or the copies of
        its excess do: our rewrites can move a loop's stacks, but cannot compute them again."""
        state, best = self.state, self._best()
        rate = self.situation.target.cluster.host_copy_gb_per_s(to_host=True, all_gpus=True)
        copies_us = self._rank(state["written"])[0] / rate / 1000 * self._is_all_loops()
        if best and best["cost"]["step_us"] < (1 - _WORTH_OTHER_BITS) * max(state["written_busy_us"], copies_us):
            return self._decide(best, state["written"])
        return state | ProbeState(wanted="rival")

    def _leave(self, reason: str) -> ProbeState:
        return ProbeState(decision=as_written(reason, self.state.get("written")))

    def _decide(self, probe: Probe, rival: Cost) -> ProbeState:
        """With a profile, the final search has other prices, so its time cannot be held against the rival's."""
        decision = wording.decision(probe["choice"], probe["fates"], self.state["written"], probe["cost"])
        if not self._rank(rival)[0] and self.situation.profile is None:
            decision["rival_us"] = rival["step_us"]
        decision["drops_profile"] = bool(self.state["kernels_us"])
        return ProbeState(decision=decision)
