"""`Fit`: an optimum, and what a paper says about it."""

from __future__ import annotations

import dataclasses
import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.effects import Effects
from ppl._src.inference.estimates import Estimates, flat_floats, labels_of, normal_quantile
from ppl._src.inference.extra import optional
from ppl._src.inference.optimum import Objective, Optimum
from ppl._src.inference.profiles import profile_interval
from ppl._src.inference.residuals import residual_plot, residual_table
from ppl._src.inference.running import as_key, require_count, seeded, warn

Function = Callable[..., Any]

_METHODS = {"exact": "exact", "quadrature": "by quadrature", "laplace": "by Laplace's method"}


@dataclasses.dataclass(frozen=True)
class Report:
    """What is known of a fit without its model, so it can be pickled.

    Attributes:
      rows: those of the estimates that are parameters, and not further functions of them.
      notes: what the fit warned of, the gravest first.
      size: the number of parameters that the data identify.
      restricted: how many of them were integrated out under a flat prior, as in REML.
      layouts: the columns and categories of the tables among the arguments.
    """

    estimates: Estimates
    rows: np.ndarray
    converged: bool | None
    method: str
    notes: Sequence[str]
    is_likelihood: bool
    has_params: bool
    size: int
    restricted: int
    observed: Mapping[str, np.ndarray]
    layouts: Mapping[str, str]

    @property
    def count(self) -> int:
        return sum(int((value == value).sum()) for value in self.observed.values())


@dataclasses.dataclass(frozen=True)
class Study:
    """A fit's model. `named` maps a position to the values, and `simulate(fit, key, count)` draws data."""

    objective: Objective
    optimum: Optimum
    named: Function
    effects: Callable[[], Effects]
    simulate: Function
    as_posterior: Callable[[], Any] | None = None


class _Fields(NamedTuple):
    values: Any
    standard_errors: Any
    log_density: float
    losses: np.ndarray


class Fit(_Fields):
    """An optimum, which unpacks into its four fields and prints as its summary.

    Attributes:
      values: the estimates, by name or in the structure of `params`.
      standard_errors: likewise. NaN for a value on a boundary or unidentified; None with minibatches, or over
        2000 parameters.
      log_density: the objective at the optimum; with minibatches, its mean for a row of late batches.
      losses: the negative objective at each step.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Study)}

    @property
    def converged(self) -> bool | None:
        """Whether the fit ended within 0.05 standard errors of an optimum; None if it has no errors."""
        return report_of(self).converged

    @property
    def method(self) -> str:
        """How the hidden draws were integrated out: "exact", "quadrature" or "laplace"."""
        return report_of(self).method

    @property
    def covariance(self) -> Any:
        """The parameters' covariance matrix, as a DataFrame: the inverse of the observed information."""
        return report_of(self).estimates.covariance(report_of(self).rows)

    def summary(self, level: float = 0.95) -> Any:
        """A DataFrame of each parameter's estimate, standard error, Wald test of zero and Wald interval."""
        return report_of(self).estimates.table(level, report_of(self).rows)

    def estimate(self, function: Function, level: float = 0.95) -> Any:
        """The summary of `function(values)`, a JAX function that returns a pytree, by the delta method."""
        return report_of(self).estimates.of(function).table(level)

    def intervals(self, level: float = 0.95, method: str = "wald", of: Function | None = None) -> Any:
        """A DataFrame of confidence intervals for the parameters, or for a function `of` the values.

        The method "profile" follows the likelihood until it has dropped far enough. It is slower than "wald",
        but is right for a skewed likelihood and at a boundary. An end that the data do not set is that of the
        value's range. What depends on REML's coefficients has no profile, and keeps Wald's interval.
        """
        if method not in ("wald", "profile"):
            raise ValueError(f'Expected the method "wald" or "profile", but got {method!r}.')
        table = self.estimate(of, level) if of else self.summary(level)
        if method == "profile":
            table[["lower", "upper"]] = np.array(_profiles(self, of, table, normal_quantile(level)), float)
        return table[["estimate", "lower", "upper"]]

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return 2 * _likelihood_report(self).size - 2 * self.log_density

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with the number of observed elements as the sample's size."""
        return math.log(report_of(self).count) * _likelihood_report(self).size - 2 * self.log_density

    def likelihood_ratio_test(self, other: Fit) -> Any:
        """Compares two fits to the same data, one model being a special case of the other.

        The result is a Series of the `statistic`, its `df` and its chi-square `p_value`. That is too large,
        by about half, if the smaller model sets a spread to zero.
        """
        if not isinstance(other, Fit):
            raise TypeError(f"Expected another Fit, but got {type(other).__name__}.")
        small, large = sorted([self, other], key=lambda fit: _likelihood_report(fit).size)
        one, two = report_of(small), report_of(large)
        data = [
            [np.asarray(own.observed[name], float) for name in sorted(own.observed)] for own in (one, two)
        ]
        if len(data[0]) != len(data[1]) or not all(
            np.array_equal(a, b, equal_nan=True) for a, b in zip(*data)
        ):
            raise ValueError("The two fits are to different data, so their likelihoods cannot be compared.")
        if one.restricted != two.restricted:
            raise ValueError(
                "Restricted likelihoods with different coefficients cannot be compared. Fit without REML."
            )
        if one.size == two.size:
            raise ValueError(
                f"Both fits have {one.size} parameters, so neither is nested in the other. Compare `aic`."
            )
        statistic, df = 2 * (large.log_density - small.log_density), two.size - one.size
        doubts = {
            "A fit did not converge, so the test is not valid.": not (one.converged and two.converged),
            "The larger model fits worse: it is at a poor optimum, or the two are not nested.": statistic
            < -0.02,
        }
        warn([message for message, holds in doubts.items() if holds])
        p_value = optional("scipy.special").chdtrc(df, max(statistic, 0))
        return optional("pandas").Series({"statistic": statistic, "df": df, "p_value": p_value})

    def effects(self) -> Any:
        """A DataFrame of each hidden effect's `mode` and `spread`, given the data and the fitted parameters.

        The effects are the names in which the hidden draws first show; with no such name, the normal draws.
        """
        effects = study_of(self).effects()
        if not (wanted := effects.by_default()):
            raise ValueError("The fit has no effects. Name a hidden value with `ppl.site` to see it here.")
        found, labels = effects.moments(wanted), effects.conditioning.simulator.labels
        names = (each if isinstance(each, str) else labels[each] for each in wanted)
        index = [label for name, x in zip(names, found.cut(found.modes)) for label in labels_of(x, name)]
        return optional("pandas").DataFrame({"mode": found.modes, "spread": found.spreads}, index)

    def laplace_error(self, key: Any, num_samples: int = 2000) -> Any:
        """Checks Laplace's method at the fitted values, by importance sampling.

        The result is a Series: the `correction` to add to its log likelihood, the `std_error` of that, and
        the fewest `effective_samples` of any independent block. With under a hundred or so, the check is
        rough.
        """
        require_count("num_samples", num_samples)
        return optional("pandas").Series(
            study_of(self).effects().laplace_error(as_key(key, "Fit.laplace_error"), num_samples)
        )

    def residuals(self, key: Any, num_samples: int = 500) -> Any:
        """A DataFrame of each `observed` element, its `fitted` mean, and its quantile `residual`.

        That is its rank among the data that the fitted model simulates, with new effects each time. If the
        model is right, each is uniform on (0, 1), for counts too.
        """
        simulating, tying = jax.random.split(as_key(key, "Fit.residuals"))
        draws = study_of(self).simulate(self, simulating, num_samples)
        return residual_table(seeded(tying), report_of(self).observed, draws)

    def plot_residuals(self, key: Any, num_samples: int = 500) -> Any:
        """Plots `residuals` against the uniform and the fitted values, and returns Matplotlib's figure."""
        return residual_plot(self.residuals(key, num_samples))

    def __repr__(self) -> str:
        if "_report" not in vars(self):
            return f"Fit{_Fields.__repr__(self).removeprefix(type(self).__name__)}"
        return "\n".join(
            [*_heading(self), self.summary().to_string(float_format="{:.4g}".format, max_rows=60)]
        )

    def _repr_html_(self) -> str | None:
        if "_report" not in vars(self):
            return None
        lines = "".join(f"<p>{html.escape(line)}</p>" for line in _heading(self))
        return lines + self.summary().to_html(float_format="{:.4g}".format, max_rows=60)


def fit_of(fields: Sequence[Any], report: Report, study: Study | None) -> Fit:
    fit = Fit(*fields)
    vars(fit).update({"_report": report} | ({"_study": study} if study else {}))
    return fit


def report_of(fit: Fit) -> Report:
    if "_report" not in vars(fit):
        raise ValueError(
            "This Fit was built from its fields, so it has nothing else. Use that of ppl.infer.fit."
        )
    return vars(fit)["_report"]


def study_of(fit: Fit) -> Study:
    if "_study" not in vars(fit):
        raise ValueError(
            "This needs the fit's model and Hessian, which a copy or a fit by minibatches lacks."
        )
    return vars(fit)["_study"]


def _likelihood_report(fit: Fit) -> Report:
    if not report_of(fit).is_likelihood:
        raise ValueError(
            "This needs a maximised likelihood of all the data: fit `params`, or pass prior=False."
        )
    return report_of(fit)


def _heading(fit: Fit) -> list[str]:
    report = report_of(fit)
    kind = "Maximum likelihood" if report.is_likelihood or report.has_params else "Posterior mode"
    kind = "Restricted maximum likelihood" if report.restricted and report.is_likelihood else kind
    first = f"{kind}, {_METHODS[report.method]}: {report.count:,} observations, {report.size:,} parameters"
    figures = f"log density {fit.log_density:.3f}"
    if report.is_likelihood:
        figures = f"log likelihood {fit.log_density:.3f}, AIC {fit.aic:.2f}, BIC {fit.bic:.2f}"
    return [*report.notes, first, figures]


def _profiles(fit: Fit, function: Function | None, table: Any, z: float) -> list[list[float]]:
    study, report = study_of(fit), report_of(fit)
    if study.optimum.factor is None or not report.converged:
        raise ValueError("A profile needs a fit that has converged, with its standard errors.")
    at = study.optimum.position.astype(study.objective.loss.dtype)
    fixed = (
        {} if report.has_params else dict(fit.values)
    )  # REML's coefficients are no function of the position
    values = lambda x: study.named(x) if report.has_params else fixed | study.named(x)
    numbers = lambda x: flat_floats(function(values(x))) if function else flat_floats(values(x))[report.rows]
    one = compiled_quickly(jax.value_and_grad(lambda x, row: jnp.asarray(numbers(x))[row]), at, np.int32(0))
    estimates = report.estimates.of(function) if function else report.estimates
    beyond = estimates.spread[slice(None) if function else report.rows, study.optimum.factor.shape[1] :]
    found = []
    for row, (error, *wald) in enumerate(table[["std_error", "lower", "upper"]].to_numpy()):
        evaluate = lambda x, row=row: tuple(
            np.asarray(a, float) for a in one(x.astype(at.dtype), np.int32(row))
        )
        moves = (np.any(evaluate(at)[1]) or np.isnan(error)) and not beyond[row].any()
        found.append(profile_interval(study.objective, study.optimum, evaluate, error, z) if moves else wald)  # type: ignore[arg-type]
    return found
