"""The search for a choice. The integer program proposes one within a budget, XLA compiles it, and our search orders it.
What the compile leaves free, or lacks, goes into the next budget. The step as written has to be beaten in the end."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypedDict

from autoreorder.compiler.remat import wording
from autoreorder.compiler.remat.measure import Measured, quick
from autoreorder.compiler.remat.menu import Menu, Prices
from autoreorder.compiler.situation import ASSUMED, Situation
from autoreorder.errors import InputError
from autoreorder.goal import Goal
from autoreorder.hlo.proto_reader import parse_proto
from autoreorder.job.remat.messages import Choice, Cost, Decision, Fate, RegionFacts, as_written
from autoreorder.solvers.remat.choose import choose
from autoreorder.solvers.remat.question import Form, Question, Solution
from autoreorder.target import Target

_MOST_TRIALS = {"low": 3, "normal": 4, "high": 7}
# Shares of the step's time.
_WORTH_A_TRIAL = 0.003
_WORTH_OTHER_BITS = 0.005  # for less, the step stays as written, and so does a value's rounding
_MODEL_ERROR = 0.01  # a trial that is so much slower than its model suggests a simpler form
# Shares of the memory limit.
_MARGIN = 0.01
_OUT_OF_REACH = 0.15  # so far over it in XLA's order, a module is not searched: a search that fails is the slowest
_UNLIMITED = 1 << 60


class Trial(TypedDict, total=False):
    choice: Choice
    fates: list[Fate]
    model_us: float  # what the model adds to the survey's time
    stored_bytes: int  # on the GPU, by the model
    is_smallest: bool
    cost: Cost  # in our order, if it was searched
    least_bytes: int  # in that order or in XLA's


class State(TypedDict, total=False):
    name: str
    wanted: Literal["written", "survey", "trial", "rival", "link"]  # the module that the job is to send next
    has_asked_for_link: bool
    regions: list[RegionFacts]
    written: Cost  # in XLA's order
    written_bound_us: float
    limit_bytes: int
    prices: list[Any]
    survey: Cost
    host_bytes: int  # that may be stored there
    survey_bound_us: float
    trials: list[Trial]
    decision: Decision


@dataclass(frozen=True, eq=False)
class Trials:
    state: State
    situation: Situation

    @property
    def goal(self) -> Goal:
        return self.situation.goal

    @property
    def target(self) -> Target:
        return self.situation.target

    def advance(self, data: bytes | None) -> State:
        state = self.state
        if self.goal.minimize == "memory":
            return self._decide(None, "--remat auto looks for the fastest step, and memory is to be minimized")
        if not self.situation.has_figures:
            return self._decide(None, "the speeds of this GPU are not known; describe it with --cluster")
        try:
            if state["wanted"] == "link":
                return self._propose()
            measured = Measured(parse_proto(data or b"", state["name"]), self.target)
            steps = {"written": self._written, "survey": self._survey, "trial": self._trial, "rival": self._rival}
            return steps[state["wanted"]](measured)
        except InputError as error:
            return self._decide(None, f"a trial compile could not be priced: {error}")

    def _written(self, measured: Measured) -> State:
        limit = measured.limit_bytes(self.goal)
        found = State(written=measured.in_xlas_order, written_bound_us=measured.bound_us, wanted="survey")
        return self.state | found | State(limit_bytes=_UNLIMITED if limit is None else limit, trials=[])

    def _survey(self, measured: Measured) -> State:
        steps = (step for region in self.state["regions"] for step in region["steps"])
        prices = measured.prices({step["outputs"][0] for step in steps if step["primitive"].startswith("all_gather")})
        self.state["prices"] = [[*prices.made.items()], [*prices.redone.items()], *prices[2:]]  # JSON's keys are text
        self.state["survey"], self.state["survey_bound_us"] = measured.in_xlas_order, measured.bound_us
        self.state["host_bytes"] = measured.spare_host_bytes(self.goal, _UNLIMITED)
        return self._propose()

    def _trial(self, measured: Measured) -> State:
        """Rewrites are slow to search, and are tried only where nothing smaller is left."""
        trial, limit, xlas = self.state["trials"][-1], self.state["limit_bytes"], measured.in_xlas_order
        is_last_resort = trial["is_smallest"] or (self._is_spent() and not self._best())
        is_in_reach = xlas["temporary_bytes"] <= limit * (1 + _OUT_OF_REACH) or not self._has_loops
        trial["cost"] = xlas
        if is_in_reach or is_last_resort:
            trial["cost"] = measured.in_our_order(quick(self.goal, limit, may_rewrite=is_last_resort))
        trial["least_bytes"] = min(trial["cost"]["temporary_bytes"], xlas["temporary_bytes"])
        return self._propose()

    def _rival(self, measured: Measured) -> State:
        rival, best = (
            measured.in_our_order(self.goal),
            min(self.state["trials"], key=lambda each: self._rank(each["cost"])),
        )
        if self._rank(best["cost"]) < self._rank(rival, 1 - _WORTH_OTHER_BITS):
            return self._decide(best, "", rival)
        return self._decide(None, "no other choice was found to be faster")

    @cached_property
    def _menu(self) -> Menu:
        made, redone, *rates = self.state["prices"]
        return Menu(self.state["regions"], Prices(dict(made), dict(redone), *rates))

    @property
    def _has_loops(self) -> bool:
        """Without any, XLA's order says little of the memory that ours needs."""
        return any(region.length > 1 for region in self._menu.regions)

    @cached_property
    def _least(self) -> Solution:
        """About what the survey stores."""
        return self._solve(None, [Form.UNIFORM])

    def _solve(self, gpu_size: int | None, forms: list[Form]) -> Solution:
        state, cluster = self.state, self.target.cluster
        rates = (cluster.host_copy_gb_per_s(to_host=to_host, all_gpus=True) for to_host in (True, False))
        host_size = 0 if gpu_size is None else state["host_bytes"]
        rounding_time = round(_WORTH_OTHER_BITS * 1000 * state["survey_bound_us"])
        question = Question(self._menu.regions, gpu_size, host_size, next(rates), next(rates), rounding_time)
        return choose(question, self.goal.solver == "milp", forms)

    def _propose(self) -> State:
        state, best = self.state, self._best()
        if self._is_spent():
            return self._conclude()
        budget = self._budget()
        for forms in [[Form.UNIFORM, Form.SEGMENTS]] * self._is_model_off() + [[*Form]]:
            solution = self._solve(budget, forms)
            choice, model_us = self._menu.choice(solution), (solution.time - self._least.time) / 1000
            hope_us = self._expected_us(model_us, best if len(forms) == len(Form) else None)
            is_promising = not best or hope_us < (1 - _WORTH_A_TRIAL) * best["cost"]["step_us"]
            if not is_promising or any(choice == each["choice"] for each in state["trials"]):
                continue
            if solution.host_size and self._lacks_link():
                return state | State(wanted="link", has_asked_for_link=True)
            fates = wording.fates(self._menu.fates(solution))
            trial = Trial(choice=choice, fates=fates, model_us=model_us, stored_bytes=solution.gpu_size)
            return state | State(
                wanted="trial", trials=[*state["trials"], trial | Trial(is_smallest=solution.gpu_size > budget)]
            )
        return self._conclude()

    def _budget(self) -> int:
        """The latest trial tells what the step needs beside what it stores. A budget stays under any that failed."""
        trials, limit = self.state["trials"], self.state["limit_bytes"]
        if not trials:
            return max(round(limit * (1 - _MARGIN)) - self.state["survey"]["temporary_bytes"] + self._least.gpu_size, 0)
        budget = trials[-1]["stored_bytes"] + round(limit * (1 - _MARGIN / 2)) - trials[-1]["least_bytes"]
        failed = [each["stored_bytes"] - round(limit * _MARGIN) for each in trials if each["least_bytes"] > limit]
        return max(min([budget, *failed]), 0)

    def _expected_us(self, model_us: float, known: Trial | None) -> float:
        return model_us + (known["cost"]["step_us"] - known["model_us"] if known else self.state["survey_bound_us"])

    def _is_model_off(self) -> bool:
        """For a choice with two parts: XLA may treat two loops worse than one."""
        best = self._best()
        if not best or all(len(parts) < 2 for parts in best["choice"]):
            return False
        return best["cost"]["step_us"] > (1 + _MODEL_ERROR) * self._expected_us(best["model_us"], None)

    def _lacks_link(self) -> bool:
        machine, sources = self.situation.machine, self.situation.sources or {}
        is_assumed = bool(machine and machine.is_present) and sources["host_gb_per_s"] == ASSUMED
        return is_assumed and not self.state.get("has_asked_for_link")

    def _is_spent(self) -> bool:
        return len(self.state["trials"]) >= _MOST_TRIALS[self.goal.effort]

    def _rank(self, cost: Cost, share: float = 1.0) -> tuple[int, float]:
        return max(cost["temporary_bytes"] - self.state["limit_bytes"], 0), share * cost["step_us"]

    def _best(self) -> Trial | None:
        fitting = (each for each in self.state["trials"] if "cost" in each and not self._rank(each["cost"])[0])
        return min(fitting, key=lambda each: each["cost"]["step_us"], default=None)

    def _conclude(self) -> State:
        """The step as written is searched unless its bound, or the time to offload its excess, rules it out."""
        state, best = self.state, self._best()
        rate = self.target.cluster.host_copy_gb_per_s(to_host=True, all_gpus=True)
        bound_us = max(state["written_bound_us"], self._rank(state["written"])[0] / rate / 1000)
        if best and best["cost"]["step_us"] < (1 - _WORTH_OTHER_BITS) * bound_us:
            return self._decide(best, "", state["written"])
        return state | State(wanted="rival")

    def _decide(self, trial: Trial | None, reason: str, rival: Cost | None = None) -> State:
        written, rival_us = self.state.get("written"), None
        if trial is None:
            return State(decision=as_written(reason, written))
        if rival and not self._rank(rival)[0] and self.situation.profile is None:
            rival_us = rival["step_us"]
        assert written
        return State(decision=wording.decision(trial["choice"], trial["fates"], written, trial["cost"], rival_us))
