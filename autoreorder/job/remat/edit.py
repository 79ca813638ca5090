"""Makes the jaxpr that stores what a choice says, and computes again whatever else the gradient reads."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax._src import core

from .layers import Layers
from .messages import MADE, REDONE, ROW_PARTS, Part, Policy, by_number
from .numbering import NumberedJaxpr
from .regions import Block, ScanPair, regions_of
from .steps import REMAT_SCOPE, Body, Equation, Tracers, reads, redoable
from .sweeps import Sweep, to_gpu, to_host, trace, whole_scan


class _Form(NamedTuple):
    """The bodies of one part of a pair."""

    forward: list[Equation]
    backward: list[Equation]
    gpu: list[int]
    host: list[int]


def edited(
    program: NumberedJaxpr, block: Block, choice: Policy, row_axes: dict[int, int], is_survey: bool = False
) -> Any:
    """In the survey each step has a mark in its scope, by which its time and its sharding are found."""
    return _Editor(program, block, choice, row_axes, is_survey).jaxpr_of(block)


def least_choice(block: Block) -> Policy:
    """It stores only what cannot be computed again."""
    return [[Part()] for _ in regions_of(block)]


class _Editor:
    def __init__(
        self, program: NumberedJaxpr, block: Block, choice: Policy, row_axes: dict[int, int], marks: bool
    ) -> None:
        self.program, self.row_axes, self.marks = program, row_axes, marks
        self.parts = {region: parts for (region, _, _), parts in zip(regions_of(block), choice, strict=True)}

    def jaxpr_of(self, block: Block) -> Any:
        steps, body = self.steps_of(block), block.body
        assert isinstance(body, Body)

        def run(*arguments: Any) -> list[Any]:
            values = trace(self.program, steps, dict(zip(body.inputs, arguments, strict=True)), body.results)
            return [values[n] for n in body.results]

        return jax.make_jaxpr(run)(*body.jaxpr.in_avals).replace(debug_info=body.jaxpr.debug_info)

    def steps_of(self, block: Block) -> list[Equation]:
        changed = {step: self._around(step, inner) for step, inner in block.inside.items()}
        for pair in block.pairs:
            changed |= self._scans(pair)
        if block.layers:
            return self._layers(block.layers, changed)
        return [changed.get(step, step) for step in block.steps]

    def _around(self, step: Equation, blocks: list[Block]) -> Equation:
        """A step that holds regions."""
        if not step.body:
            return replace(step, run=partial(self._with_new_bodies, step, blocks))
        loop = replace(step.body, steps=self.steps_of(blocks[0]))
        return replace(step, run=partial(whole_scan, self.program, step, loop))

    def _with_new_bodies(self, step: Equation, blocks: list[Block], values: Tracers, _used: Collection[int]) -> Tracers:
        """Runs a `while_loop` or a `cond`."""
        new = {each.body.jaxpr: self.jaxpr_of(each) for each in blocks if isinstance(each.body, Body)}
        key = "branches" if step.name == "cond" else "body_jaxpr"
        params = step.eqn.params | {key: jax.tree.map(lambda each: new.get(each, each), step.eqn.params[key])}
        results = step.eqn.primitive.bind(*(values[n] for n in step.inputs), **params)
        return dict(zip(step.outputs, results, strict=True))

    def _made(self, steps: Sequence[Equation]) -> list[Equation]:
        return [_marked(step, MADE) if self.marks else step for step in steps]

    def _redone(self, steps: Sequence[Equation]) -> list[Equation]:
        return [(_marked(step, REDONE) if self.marks else step).within(REMAT_SCOPE) for step in steps]

    def _form(self, pair: ScanPair, part: Part, chosen: Collection[int]) -> _Form:
        changed: dict[Equation, Equation] = {}
        for each in pair.inner:
            changed |= self._nested(each, part, chosen)
        pool, rest = ([changed.get(step, step) for step in each.loop.steps] for each in (pair.forward, pair.backward))
        backward, kept, on_host = pair.backward.loop, {*chosen}, {*part.get("host", ())}
        cuts, completions, rows = [], [], by_number(part.get("rows", []))
        for step in pool:
            if eighths := rows.get(step.outputs[0] if step.outputs else -1):
                cut, completion = self._rows(step, eighths)
                cuts.append(cut)
                completions.append(completion)
                kept = kept - {*step.outputs} | {*cut.outputs}
                on_host.update(cut.outputs if step.outputs[0] in on_host else ())
        own = {*backward.inputs, *self.program.constants}
        again = redoable(completions + pool, reads(rest, backward.results), own | kept)
        stored = [n for n in reads(again + rest, backward.results) if n not in own]
        gpu, host = [n for n in stored if n not in on_host], [n for n in stored if n in on_host]
        return _Form(self._made(pool) + cuts, self._redone(again) + rest, gpu, host)

    def _rows(self, gemm: Equation, eighths: int) -> tuple[Equation, Equation]:
        """A step that cuts off the first rows of the result, and one that makes the whole from those."""
        (left, right), (result,), share = gemm.inputs, gemm.outputs, self.program.fresh()
        (contracted, _), (batch, _) = gemm.eqn.params["dimension_numbers"]
        axis, aval = self.row_axes[result], self.program.avals[result]
        free = [each for each in range(self.program.avals[left].ndim) if each not in (*contracted, *batch)]
        count = aval.shape[axis] * eighths // ROW_PARTS
        self.program.avals[share] = aval.update(shape=(*aval.shape[:axis], count, *aval.shape[axis + 1 :]))

        def cut(values: Tracers, _used: Collection[int]) -> Tracers:
            return {share: lax.slice_in_dim(values[result], 0, count, axis=axis)}

        def complete(values: Tracers, _used: Collection[int]) -> Tracers:
            others = lax.slice_in_dim(values[left], count, None, axis=free[axis - len(batch)])
            product = gemm.eqn.primitive.bind(others, values[right], **gemm.eqn.params)
            return {result: lax.concatenate([values[share], product], axis)}

        cutting = replace(gemm, inputs=(result,), outputs=(share,), run=cut)
        return cutting, replace(gemm, inputs=(share, left, right), run=complete)

    def _nested(self, pair: ScanPair, part: Part, chosen: Collection[int]) -> dict[Equation, Equation]:
        """Its stacks are values of the outer pair, which stores them or runs the inner scan again."""
        form, forward, backward = self._form(pair, Part(), chosen), pair.forward.loop, pair.backward.loop
        stacks = {self.program.stack(forward, n): n for n in form.gpu}
        for stack, value in stacks.items():
            self.program.avals.setdefault(stack, core.unmapped_leading_aval(forward.length, self.program.avals[value]))
        forward = replace(forward, steps=form.forward, stacks=forward.stacks | stacks)
        backward = replace(backward, steps=form.backward, slices=backward.slices | {n: s for s, n in stacks.items()})
        return {
            step: replace(step, inputs=loop.operands, outputs=loop.outputs, body=loop, is_joined=True)
            for step, loop in ((pair.forward, forward), (pair.backward, backward))
        }

    def _scans(self, pair: ScanPair) -> dict[Equation, Equation]:
        parts, first, second, saved = self.parts[pair], pair.forward, pair.backward, self.program.fresh()
        forms = [self._form(pair, part, {*part.get("gpu", ()), *part.get("host", ())}) for part in parts]
        counts = [part.get("count", first.loop.length) for part in parts]
        is_whole = len(parts) == 1 and not parts[0].get("every")

        def sweep(step: Equation, values: Tracers, **changes: Any) -> Sweep:
            return Sweep(self.program, replace(step.loop, **changes), values, step.eqn.params["unroll"])

        def forward(values: Tracers, _used: Collection[int]) -> Tracers:
            state, kept = sweep(first, values).start(is_whole), list[Any]()
            for part, count, form in zip(parts, counts, forms, strict=True):
                own = sweep(first, values, steps=form.forward)
                every = part.get("every")
                state, left = (
                    own.run_segments(state, count, every) if every else own.run(state, count, form.gpu, form.host)
                )
                kept.append(left)
            return own.outputs(state) | {saved: kept}

        def backward(values: Tracers, _used: Collection[int]) -> Tracers:
            state = sweep(second, values).start(is_whole)
            for part, count, form, kept in reversed([*zip(parts, counts, forms, values[saved], strict=True)]):
                own = sweep(second, values, steps=form.backward)
                if every := part.get("every"):
                    again = sweep(first, values, steps=self._redone(form.forward), stacks={})
                    state = own.reverse_segments(state, again, kept, every, form.gpu)
                else:
                    state, _ = own.run(state, count, saved=kept)
            return own.outputs(state)

        return {
            first: replace(first, outputs=(*first.outputs, saved), run=forward),
            second: replace(second, inputs=(*second.inputs, *first.loop.slices.values(), saved), run=backward),
        }

    def _layers(self, layers: Layers, changed: dict[Equation, Equation]) -> list[Equation]:
        (part,) = self.parts[layers]
        on_host = {*part.get("host", ())}
        kept = layers.free.union(part.get("gpu", ()), on_host)
        pool, (first, *later) = layers.pool, ([changed.get(step, step) for step in each] for each in layers.segments)
        kept.update(n for step in pool if step in changed for n in changed[step].outputs)
        steps = [*self._made([changed.get(step, step) for step in pool]), *first]
        for segment in later:
            wanted = [n for n in reads(segment) if n not in layers.late]
            steps.append(self._segment(self._redone(redoable(pool, wanted, kept)), segment, on_host))
        return steps

    def _segment(self, again: list[Equation], segment: list[Equation], on_host: set[int]) -> Equation:
        """One barrier ties all that a layer's gradient reads to its cotangent. Else XLA would merge what is computed
        again with the forward pass, and the gathers of the weights too. The order decides when a copy runs."""
        steps, avals = again + segment, self.program.avals
        inputs = [n for n in reads(steps) if n not in self.program.constants]
        gradient = again + [step for step in segment if step.is_backward and (step.is_edge or not step.run)]
        tied = {n for step in gradient for n in step.inputs if isinstance(avals[n], core.ShapedArray)}
        context = segment[0].manual[0].context if segment[0].manual else segment[0].eqn.ctx
        outputs = tuple(n for step in segment for n in step.outputs)

        def run(values: Tracers, used: Collection[int]) -> Tracers:
            with context.manager:  # XLA would cancel two copies with no barrier between them
                values |= {n: to_gpu(lax.optimization_barrier(to_host(values[n]))) for n in inputs if n in on_host}
                values |= lax.optimization_barrier({n: values[n] for n in inputs if n in tied})
            return trace(self.program, steps, values, [n for n in outputs if n in used])

        is_pinned = any(step.is_pinned for step in segment)
        return Equation(None, tuple(inputs), outputs, None, is_pinned=is_pinned, run=run)


def _marked(step: Equation, mark: str) -> Equation:
    return step.within(f"{mark}{step.outputs[0]}_") if step.outputs else step
