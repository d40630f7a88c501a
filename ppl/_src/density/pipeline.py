"""From a program to its density.

    normalise -> lift draws -> invert                       if that explains the whole sample, and otherwise
              -> push forward and collapse -> lift draws -> invert -> eliminate

Inversion tells the other passes whether they are needed, so a program that loses no information pays for
none of them. No pass is undone. `log_prob` hands the derived code to the simplifier.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.density import phases
from ppl._src.density.integrate.discrete.hidden import hidden_labels, label_draws
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.integrate.discrete.running import opened_as_loops
from ppl._src.density.integrate.gaussian.integral import integrated
from ppl._src.density.inverted import Density
from ppl._src.density.lifting import branches, loops
from ppl._src.density.model import Model
from ppl._src.density.stopping.loops import stopped
from ppl._src.density.transforms.gates import hides_an_atom
from ppl._src.errors import Cause, Refusal
from ppl._src.inversion.terms import flushed
from ppl._src.ir.editor import Replacement
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program, trace
from ppl._src.ir.rewriting import Change, History, Offer, Phase, Rewrite, exhaust, sweep
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.law import Law
from ppl._src.normalise.idioms import COPIES, IDIOMS
from ppl._src.normalise.passes import LOOPS, normalise

LIFT_LOOPS, LIFT_BRANCHES = "lift draws: loops", "lift draws: branches"


def derive(
    program: Program, sample: Sequence[jax.Array], history: History, integrates: bool = True
) -> Density | Marginal:
    """The density of a program of one key, which may have a `refusal`.

    Without `integrates`, a hidden Gaussian that several elements share is refused.
    """
    sample = [flushed(y) if is_float(y) else y for y in sample]
    program, lifting = normalise(program, history), history.aside()
    model = in_logs(lift(Model.of_sampler(program), lifting))
    density = Density(model, sample)  # its lineage checks the keys, which the other passes count on
    if not (density.refusal or hides_an_atom(model, density)):
        history.changes += lifting.changes
        return density
    model = in_logs(push_forward(Model.of_sampler(program), history))
    return eliminate(Density(model, sample), sample, history, integrates)


def density_of(
    program: Program, sample: Sequence[jax.Array], integrates: bool = True, history: History | None = None
) -> Density | Marginal:
    """`derive`, which raises its refusal."""
    history = history or History()
    density = derive(program, sample, history, integrates)
    if density.refusal:
        raise likeliest(density.refusal, history)
    return density


def likeliest(refusal: Refusal, history: History) -> Refusal:
    """A rewrite that declined knows best why, unless it was looking at the inside of a sampler."""
    return (
        history.declines[-1] if history.declines and refusal.cause is not Cause.UNKNOWN_SAMPLER else refusal
    )


def lift(model: Model, history: History, folds: bool = True) -> Model:
    """Takes every draw out of its loops and branches. With `folds`, both preimages of `abs` are summed."""
    _end_loops(model, history)
    if folds:
        keep_probabilities(model)
    sweep(model, _lifting("cond", functools.partial(_as_one_draw, history)), history)
    sweep(
        model,
        _lifting("scan", functools.partial(_out_of_loop, functools.partial(lift, folds=folds), history)),
        history,
    )
    if folds:
        sweep(model, phases.EARLY_LINKS, History())
        sweep(model, phases.BRANCHING, history)
    return model


def _end_loops(model: Model, history: History) -> None:
    """A loop that stops on its own draws becomes some draws, or a `scan`."""
    offer = functools.partial(stopped, _of_rows, lambda body: lift(body, history.aside(), folds=False))
    edits = model.edits
    history.declines += sweep(
        model, Phase("lift draws: loops that stop", [Rewrite(["while"], offer)]), history
    )
    if model.edits > edits:
        exhaust(model, LOOPS, history)


def _of_rows(program: Program, sample: Sequence[jax.Array]) -> Density | Marginal:
    return density_of(program, sample, integrates=False)


def keep_probabilities(model: Model) -> None:
    """What must be done for `in_logs` before the steps behind a probability are hidden."""
    for phase in (phases.MARGINS, phases.INTO_BRANCHES):
        sweep(model, phase, History())


def in_logs(model: Model) -> Model:
    """Keeps probabilities in log space. It comes last, since the other rewrites know only the plain laws."""
    for phase in (phases.LINKS, phases.FEW_TRIALS, phases.EXACT_LOGS):
        sweep(model, phase, History())
    return model


def require_independent_keys(program: Program) -> None:
    """Refuses a key that is used twice, in a normalised program."""
    lift(Model.of_sampler(program), History(), folds=False).lineage  # noqa: B018


def push_forward(model: Model, history: History) -> Model:
    """Lifts the draws, once each step that loses information has become a draw from a derived law."""
    first: list[Phase[Model]] = [
        COPIES,
        phases.CLOSED_SUMS,
        phases.CONJUGATE,
        phases.NORMAL_SUMS,
        IDIOMS,
        phases.SPELLINGS,
        phases.COINS,
        phases.MOVES,
        phases.PADDING,
        phases.SATURATION,
        phases.ACCUMULATORS,
        phases.UNLIKE_SUMS,
        phases.DEPENDENT,
        *phases.tables(_of_rows),
    ]
    opening = _lifting("cond", functools.partial(_opened, history))
    _end_loops(model, history)
    keep_probabilities(model)
    exhaust(
        model,
        [
            *first,
            phases.INTO_LOOPS,
            phases.EARLY_LINKS,
            phases.LOGITS,
            phases.LOSSY_STEPS,
            opening,
        ],
        history,
    )
    lifting = _lifting("scan", functools.partial(_out_of_loop, push_forward, history))
    edits = model.edits
    sweep(model, lifting, history)
    if model.edits > edits:
        count, later = len(history.changes), [*first, phases.EARLY_LINKS, phases.LOSSY_STEPS]
        exhaust(model, later, history)
        if any(change.equation.primitive.name == "cumsum" for change in history.changes[count:]):
            sweep(model, phases.INTO_LOOPS, history)  # arrival times have become a loop again
            sweep(model, lifting, history)
            exhaust(model, later, history)
    exhaust(model, [phases.LAST_MAPS], history)
    return model


def eliminate(
    density: Density, sample: Sequence[jax.Array], history: History, integrates: bool = True
) -> Density | Marginal:
    """Integrates hidden Gaussians out of a stalled density, and then sums its hidden labels out."""
    while integrates and density.refusal and (model := integrated(density.derivation)):
        new = [draw for draw in model.draws() if draw not in density.draws]
        history.changes += [Change("eliminate: Gaussian draws", draw, [draw]) for draw in new]
        density = Density(model, sample)
    if not density.refusal or not (labels := [label.equation.outvars[0] for label in label_draws(density)]):
        return density
    model, chained = Model.of_sampler(density.program), density
    if opened := opened_as_loops(model, labels):
        chained = Density(model, sample)
    hidden = chained.refusal and hidden_labels(chained)
    found = Marginal(chained, hidden, sample) if hidden else chained
    # Loops that make no one chain may be short enough for all their labels to be tried together.
    plain = hidden and hidden.chains and found.refusal and hidden_labels(density, finds_chains=False)
    if plain and not (tried := Marginal(density, plain, sample)).refusal:
        return tried
    history.changes += [Change("eliminate: a reduction is a chain", step, []) for step in opened]
    return found


def separate(model: Model) -> Program:
    """Makes each draw either a parameter or noise as a whole, for inference. Loops keep their draws."""
    opening = _lifting("cond", _as_one_draw_unless_lossy)
    _end_loops(model, History())
    for phase in (opening, phases.SLICES, phases.HALVES, phases.COINS):
        sweep(model, phase, History())
    return model.program


# The bodies of loops and branches go through the same passes.


def _lifting(primitive: str, offer: Callable[[Model, JaxprEqn], Offer]) -> Phase[Model]:
    """A lifted loop leaves one behind that makes the keys, and an opened branch may hold another."""
    rewrite = Rewrite[Model]([primitive], lambda model, e: offer(model, e) if model.takes_keys(e) else None)
    return (
        Phase(LIFT_LOOPS, [rewrite], revisits=False)
        if primitive == "scan"
        else Phase(LIFT_BRANCHES, [rewrite])
    )


def _out_of_loop(
    prepare: Callable[[Model, History], Model], history: History, model: Model, scan: JaxprEqn
) -> Offer:
    loop = model.loop(scan)
    return loops.lifted(model, scan, prepare(Model(loop.body), history)) if loop.length else None


def _once(history: History, model: Model, cond: JaxprEqn, question: Any, answer: Callable[[], Any]) -> Any:
    """A nested `cond` is met again in each attempt on those around it, which would take exponential time."""
    repeats, used = tuple(map(cond.invars.index, cond.invars)), model.used(cond)
    key = question, cond.params["branches"], repeats, tuple(var in used for var in cond.outvars)
    if key not in history.known:
        history.known[key] = answer()
    return history.known[key]


def _as_one_draw(
    history: History, model: Model, cond: JaxprEqn, loses_information: bool = False
) -> Replacement:
    found = branches.Branches(model, cond)
    law = functools.partial(_law_of, history, found, loses_information)
    return found.replacement(_once(history, model, cond, loses_information, law))


def _law_of(history: History, found: branches.Branches, loses_information: bool) -> Law | None:
    if not found.samplers:
        return None
    models = [lift(Model(sampler), history.aside()) for sampler in found.samplers]
    for model in models:
        model.lineage  # noqa: B018  (refuses a key that a branch uses twice)
    histories = [history.aside() for _ in models]
    if loses_information:
        models = list(map(push_forward, map(Model, found.samplers), histories))

    def log_density(index: int, y: Any, *parameters: Any) -> Any:
        given = dict(zip(found.samplers[index].inputs[1:], parameters))
        density: Any = Density(in_logs(Model(models[index].circuit.given(given))), [y])
        if loses_information:
            density = eliminate(density, [y], History())
        if density.refusal:
            raise likeliest(density.refusal, histories[index])
        return density.total().astype(jnp.result_type(y.dtype, jnp.float32) if is_float(y) else float)

    types = [var.aval for var in (*found.samplers[0].outputs, *found.samplers[0].inputs[1:])]
    try:
        with numpy_promotion():
            jaxprs = [trace(functools.partial(log_density, i), *types)[0] for i in range(len(models))]
    except Refusal as refusal:
        return found.law(models, refusal)
    return found.law(models, jaxprs)


def _opened(history: History, model: Model, cond: JaxprEqn) -> Replacement:
    """Branches that are elementwise become a `select`, and any others one draw."""
    programs = branches.used_branches(model, cond)
    is_elementwise = lambda program: branches.is_elementwise(push_forward(Model(program), history.aside()))
    if _once(history, model, cond, "elementwise", lambda: all(map(is_elementwise, programs))):
        return branches.as_select(model, cond, programs)
    return _as_one_draw(history, model, cond, loses_information=True)


def _as_one_draw_unless_lossy(model: Model, cond: JaxprEqn) -> Offer:
    found, history = branches.Branches(model, cond), History()
    if (law := _law_of(history.aside(), found, False)) is None:
        return None
    for program in branches.used_branches(model, cond):
        push_forward(Model(program), history)
    is_lossy = any(change.phase not in ("", LIFT_LOOPS) for change in history.changes)
    return (
        _opened(history.aside(), model, cond)
        if is_lossy or law.refusal or law.support.manifold
        else found.replacement(law)
    )
