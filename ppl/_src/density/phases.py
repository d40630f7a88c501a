"""Every rewrite of a model, by phase. Within a phase their order does not matter.

Each rewrite lowers the first of these that it changes, so rewriting ends: the number of random elements; the
number of steps that lose information about a draw; the number of spellings that `IDIOMS` and `SPELLINGS`
list; and the distance from each draw to the step that loses its information.
"""

from __future__ import annotations

import functools

from ppl._src.density.integrate.conjugate import polar
from ppl._src.density.integrate.conjugate.beta_binomial import beta_binomial
from ppl._src.density.integrate.conjugate.dirichlet_multinomial import dirichlet_multinomial
from ppl._src.density.integrate.conjugate.gamma_poisson import gamma_poisson
from ppl._src.density.integrate.conjugate.gumbel import arg_max
from ppl._src.density.integrate.conjugate.ratios import gamma_ratio
from ppl._src.density.integrate.conjugate.shares import gamma_shares
from ppl._src.density.integrate.conjugate.student import student
from ppl._src.density.integrate.gaussian import conditioning
from ppl._src.density.integrate.gaussian.merging import MERGING, merged
from ppl._src.density.integrate.sums import (
    closed,
    compounds,
    first_success,
    head_counts,
    pairs,
    samples,
    spellings,
    stages,
    tabling,
    tallies,
    thinning,
)
from ppl._src.density.integrate.sums.summation import SUMMING
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive
from ppl._src.density.stopping.absorbing import read_as_padded
from ppl._src.density.transforms import (
    arrivals,
    atoms,
    contests,
    exact_logs,
    extrema,
    folds,
    gates,
    idioms,
    limits,
    links,
    logits,
    margins,
    mixtures,
    moves,
    order,
    races,
    rounding,
    saturation,
    selection,
    selects,
    separating,
    thresholds,
    wrappings,
)
from ppl._src.ir.primitives import COMPARISONS, CUSTOM_CALLS, ELEMENTWISE, READING, REARRANGING
from ppl._src.ir.rewriting import Phase, Rewrite
from ppl._src.normalise import extremes
from ppl._src.normalise.accumulators import without_loop
from ppl._src.normalise.idioms import settled_choice

# These lose nothing that inversion could have recovered, so every model gets them.
BRANCHING = Phase(
    "push forward: folds and choices",
    [
        Rewrite(folds.FOLDS, functools.partial(folds.folded, with_atoms=False)),
        Rewrite(["select_n"], functools.partial(selects.selected, only_draws=True)),
    ],
)

_CONJUGATE = gamma_poisson, beta_binomial, dirichlet_multinomial, student, gamma_shares, gamma_ratio, arg_max
CONJUGATE = Phase("collapse: conjugate pairs", [Rewrite(["draw"], offer) for offer in _CONJUGATE])
CLOSED_SUMS = Phase(
    "collapse: closed sums",
    [
        Rewrite(["draw"], closed.summed),
        Rewrite(["add", "sub"], closed.added),
        Rewrite(["draw"], thinning.thinned),
        Rewrite(["draw"], compounds.compounded),
        Rewrite(["draw"], samples.without_replacement),
        Rewrite(["sub"], samples.about_the_mean),
        Rewrite(["dot_general"], spellings.product_with_weights),
        Rewrite(["reduce_sum"], spellings.sum_of_parts),
        Rewrite(spellings.REDUCTIONS, spellings.last_total),
        Rewrite(["hypot"], spellings.length),
        Rewrite(["reduce_prod"], spellings.product_of_terms),
    ],
)
UNLIKE_SUMS = Phase(
    "collapse: sums of unlike draws",
    [
        Rewrite(["add", "sub"], pairs.paired),
        Rewrite(["add"], stages.in_turn),
        Rewrite(["reduce_sum"], stages.along_axes),
        Rewrite(["draw"], tallies.some_cells),
    ],
)
NORMAL_SUMS = Phase("collapse: sums of normals", [Rewrite(MERGING, merged)], backwards=True)

SPELLINGS = Phase[Model](
    "push forward: spellings of a law",
    [
        Rewrite(CUSTOM_CALLS, idioms.opened),
        Rewrite(["cond"], idioms.as_select),
        Rewrite(["select_n"], settled_choice),
        Rewrite(["mul", "div"], idioms.product_of_exponentials),
        Rewrite(["log", "log1p"], idioms.exponential),
        Rewrite(["eq", "ne"], idioms.equal_to),
        Rewrite([*COMPARISONS, "eq", "ne"], idioms.difference),
        Rewrite(["pow"], idioms.scaled_power),
        Rewrite(["mul", "div"], idioms.moved_exponent),
        Rewrite(COMPARISONS, contests.of_logs),
        Rewrite(COMPARISONS, contests.contest),
        Rewrite(["argmax", "argmin"], contests.stacked_field),
        Rewrite(["max", "min"], idioms.flag_of_clip),
        Rewrite(["select_n"], idioms.guarded_case),
        Rewrite(["mul"], polar.along_each_axis),
        Rewrite(["hypot"], polar.radius),
        Rewrite(["reduce_min"], order.both_ends),
        Rewrite(["sub"], order.spacing),
        Rewrite(["draw"], polar.box_muller),
        Rewrite(["draw"], polar.scaled_after),
        Rewrite(["argmax", "argmin"], contests.duel),
        Rewrite(["lookup"], arrivals.searched),
        Rewrite(READING, extremes.winning_value),
        Rewrite(["max", "min"], extremes.shared_bound),
        Rewrite(["sub"], extremes.layer),
        Rewrite(["draw"], limits.moved_to_limit),
    ],
)
COINS = Phase("push forward: coins", [Rewrite(COMPARISONS, idioms.coin)])
MOVES = Phase(
    "push forward: moves",
    [
        Rewrite(REARRANGING, moves.into_draw),
        Rewrite(READING, moves.picked),
        Rewrite(["scatter", "dynamic_update_slice"], moves.overwritten),
        Rewrite(["select_n"], moves.for_each_case),
        Rewrite(ELEMENTWISE, moves.ahead_of_layout),
    ],
)
ACCUMULATORS = Phase("normalise: a loop that only accumulates", [Rewrite(["scan"], without_loop)])
DEPENDENT = Phase(
    "push forward: values that are seen together",
    [
        Rewrite(["max", "min", "reduce_max", "reduce_min", "select_n"], races.raced),
        Rewrite(["min"], functools.partial(extrema.of_operands, only_frail=True)),
        Rewrite(["cumsum"], arrivals.until_closing),
        Rewrite(conditioning.LOSSY, conditioning.conditioned),
    ],
)
SATURATION = Phase("push forward: counts past a limit", [Rewrite(["draw"], saturation.saturated)])
PADDING = Phase("push forward: padding after the end", [Rewrite(["scan"], read_as_padded)])
INTO_LOOPS = Phase("push forward: noise into loops", [Rewrite(["scan"], moves.into_loop)])
LOSSY_STEPS = Phase(
    "push forward",
    [
        Rewrite(["mul"], gates.gate),
        Rewrite(["sin", "cos", "tan"], wrappings.wave),
        Rewrite(["mod", "rem"], wrappings.wrapped),
        Rewrite(folds.FOLDS, folds.folded),
        Rewrite(["max", "min"], extrema.of_operands),
        Rewrite(["reduce_max", "reduce_min"], extrema.along_axes),
        Rewrite(["sort"], order.in_order),
        Rewrite(["floor", "ceil", "round", "trunc", "sign", "convert_element_type"], rounding.rounded),
        Rewrite(["floor_divide"], rounding.floored_quotient),
        Rewrite([*COMPARISONS, "lookup"], thresholds.thresholded),
        Rewrite(["select_n"], selects.chosen),
    ],
)
EARLY_LINKS = Phase("simplify: links", [Rewrite(["draw"], links.linked_if_transformed)])
INTO_BRANCHES = Phase("simplify: links", [Rewrite(["cond"], links.into_branches)], revisits=False)
LOGITS = Phase("simplify: links", [Rewrite(["draw"], logits.compared_as_logits)])
LINKS = Phase("simplify: links", [Rewrite(["draw"], links.linked)], revisits=False)
FEW_TRIALS = Phase("simplify: few trials", [Rewrite(["draw"], links.few_trials)], revisits=False)
EXACT_LOGS = Phase(
    "simplify: logs of probabilities",
    [Rewrite(["log", "log1p"], exact_logs.exact_log), Rewrite(["sub"], exact_logs.exact_complement)],
    revisits=False,
    everywhere=True,
)
MARGINS = Phase(
    "simplify: margins", [Rewrite(margins.QUANTILES, margins.through_logit)], backwards=True, revisits=False
)
LAST_MAPS = Phase("push forward: maps of atoms", [Rewrite(["draw"], atoms.mapped)])

# These make each draw either a parameter or noise as a whole, as inference needs.
SLICES = Phase("separate: slices", [Rewrite(["draw"], separating.slices_apart)], revisits=False)
HALVES = Phase("separate: half laws", [Rewrite(["draw"], separating.halved)])


def tables(derive: Derive) -> list[Phase[Model]]:
    """These ask the pipeline for the law of one element."""
    asking = lambda names, offer: Rewrite[Model](names, functools.partial(offer, derive))
    counts = [asking(["scatter-add"], tallies.scattered), asking(["reduce_sum"], head_counts.counted)]
    totals = [
        asking(SUMMING, tabling.tabled_terms),
        asking(["add", "sub"], tabling.tabled_addends),
        asking(["and", "or", "xor", "select_n"], tabling.tabled_state),
        asking(first_success.SEEKING, first_success.first_success),
    ]
    chosen = [
        asking(["select_n", "mul"], selection.selected_on),
        asking(["select_n", "mul"], mixtures.mixed),
        Rewrite(["max", "min"], selection.best_of_two),
    ]
    return [
        Phase("collapse: tallies", counts),
        Phase("collapse: reductions", totals),
        Phase("push forward: selection", chosen),
    ]
