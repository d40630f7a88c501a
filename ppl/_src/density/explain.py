"""`explain`: a derivation, step by step."""

from __future__ import annotations

import dataclasses
import functools
import html
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.density.integrate.discrete.hidden import HOLDER, Hidden
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.integrate.numerical.integral import (
    EXACT,
    LAPLACE,
    QUADRATURE,
    Integral,
    Method,
    advised,
    integral_of,
)
from ppl._src.density.label import Label
from ppl._src.density.log_prob import staged_sampler
from ppl._src.density.pipeline import derive, likeliest
from ppl._src.errors import NoDensityError, NonInvertibleError, Refusal
from ppl._src.inversion import invert
from ppl._src.inversion.api import staged_for_inversion, types_of
from ppl._src.inversion.derivation import Derivation, Step
from ppl._src.inversion.diagnosis import name_of
from ppl._src.inversion.embeddings import varying_outputs
from ppl._src.inversion.rules import moves
from ppl._src.ir.arguments import as_arguments, parameter_names
from ppl._src.ir.markers import draw_p
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.program import Program, trace
from ppl._src.ir.rewriting import History
from ppl._src.ir.source import location_of, location_of_definition
from ppl._src.ir.stage import numpy_promotion, require_callable
from ppl._src.laws.law import law_of
from ppl._src.normalise.passes import normalise


class Row(NamedTuple):
    line: str
    code: str
    operation: str
    inverse: str
    term: str


_HEADINGS = Row("line", "code", "operation", "inverse", "log term")
_LEGEND = "x is a step's unknown operand, y its result, and c what is already known."
_REFUSAL_STYLE = "font-family: monospace; white-space: pre-wrap; border-left: 3px solid #c33; padding: 0 1em"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`rows` are the steps from the output backwards; `refusal` is the error that stopped them, if any."""

    title: str
    rows: Sequence[Row]
    refusal: ValueError | None

    def __repr__(self) -> str:
        lines = [self.title]
        steps = [row[2:] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(_HEADINGS[2:], *steps)]
        aligned = lambda cells: "    " + "  ".join(c.ljust(width) for c, width in zip(cells, widths)).rstrip()
        lines += [aligned(_HEADINGS[2:])] if steps else []
        for row in self._without_repeats():
            lines += [f"  {row.line}  {row.code}".rstrip()] if row.line else []
            lines.append(aligned(row[2:]))
        return "\n".join(
            [*lines, *([_LEGEND] if steps else []), *([str(self.refusal)] if self.refusal else [])]
        )

    def _repr_html_(self) -> str:
        cell = lambda tag, text: f'<{tag} style="text-align: left">{text}</{tag}>'
        code = lambda text: f"<code>{html.escape(text)}</code>" if text else ""
        head = "".join(cell("th", heading) for heading in _HEADINGS)
        rows = (
            (html.escape(r.line), code(r.code), *map(html.escape, r[2:])) for r in self._without_repeats()
        )
        body = "".join(f"<tr>{''.join(cell('td', text) for text in row)}</tr>" for row in rows)
        table = f"<table><thead><tr>{head}</tr></thead>{body}</table><p><small>{_LEGEND}</small></p>"
        refusal = f'<pre style="{_REFUSAL_STYLE}">{html.escape(str(self.refusal))}</pre>'
        return f"<p><b>{html.escape(self.title)}</b></p>{table * bool(body)}{refusal * bool(self.refusal)}"

    def _without_repeats(self) -> list[Row]:
        earlier = [None, *(row.line for row in self.rows)]
        return [
            row._replace(line="", code="") if row.line == last else row
            for row, last in zip(self.rows, earlier)
        ]


def _row(equation: JaxprEqn, operation: str, inverse: str, term: str) -> Row:
    place = location_of(equation)
    return Row(place.label if place else "?", place.text if place else "", operation, inverse, term)


def _rows_of(steps: Sequence[Step], indent: str = "") -> list[Row]:
    rows = []
    for equation, _, wording in steps:
        if wording != moves.WORDING or equation.primitive.name not in ("copy", "squeeze"):
            rows.append(_row(equation, indent + name_of(equation), wording.inverse, wording.ildj))
            rows += _rows_of(wording.inner, indent + "> ")
    return [row for row, before in zip(rows, [None, *rows]) if row != before]


def _draw_rows(derivation: Derivation, draws: Sequence[JaxprEqn]) -> list[Row]:
    def row(draw: JaxprEqn) -> Row:
        law, (var,) = law_of(draw), draw.outvars
        term = "log mass, and no Jacobian" if law.discrete else "log density"
        found = f"{derivation.given_count([var])} of {var.aval.size} recovered"
        return _row(draw, f"draw{list(var.aval.shape) or ''}", found, f"{law.name} {term}")

    return [row(draw) for draw in draws if law_of(draw) is not HOLDER]


def _label_rows(hidden: Hidden) -> list[Row]:
    def row(label: Label, kind: str, term: str) -> Row:
        return _row(
            label.equation,
            f"{kind}{list(label.var.aval.shape) or ''}",
            f"{label.count} values summed out",
            term,
        )

    states = (state.before for chain in hidden.chains for state in chain.states)
    rows = [row(label, "hidden", f"{law_of(label.equation).name} log mass") for label in hidden.drawn]
    return rows + [row(state, "state", "by the forward algorithm") for state in states]


def _change_rows(history: History) -> list[Row]:
    """The passes that changed something, each with the laws that it made."""

    def row(phase: str, equation: JaxprEqn, added: Sequence[JaxprEqn]) -> Row:
        laws = ", ".join(dict.fromkeys(law_of(e).name for e in added if e.primitive is draw_p))
        return _row(equation, name_of(equation), "rewritten", f"{phase}; draws {laws}" if laws else phase)

    return list(dict.fromkeys(row(*change) for change in history.changes if change.phase))


def _integral_rows(integral: Integral) -> list[Row]:
    how = f"by quadrature, to {integral.tolerance:g}"
    rows = [_row(draw, "hidden", how, f"{law_of(draw).name} log mass") for draw in integral.laws]
    how = "by Laplace's method, approximately" if integral.method == LAPLACE else how
    how = "by Laplace's method, exactly" if integral.method == EXACT else how
    for kind, _, name, place in integral.integrand.unknowns if integral.integrand else ():
        line = (place.label, place.text) if place else ("?", "")
        rows.append(Row(*line, f"hidden{list(kind.shape) or ''}", how, f"{name} integrated out"))
    return rows


def _explain_density(method: Method, program: Program, rows: list[Row], *sample: Any) -> None:
    history = History()
    found = derive(program, sample, history)
    if found.refusal and method.name:
        integral = integral_of(method, program, sample, likeliest(found.refusal, history))
        found, history = integral.integrand.at_stand_ins() if integral.integrand else integral.plan, History()
        rows += _integral_rows(integral)
    rows += _change_rows(history)
    if isinstance(found, Marginal):
        rows += _label_rows(found.hidden)
    density = found.at_first_labels() if isinstance(found, Marginal) else found
    rows += _rows_of(density.derivation.steps) + _draw_rows(density.derivation, density.draws)
    if found.refusal:
        raise advised(likeliest(found.refusal, history), program, sample)


def _explain_inverse(program: Program, rows: list[Row], *outputs: Any) -> None:
    history = History()
    varying = varying_outputs(program)
    derivation = invert.started(normalise(program, history), outputs, varying).derivation
    rows += _change_rows(history) + _rows_of(derivation.steps)
    invert.require_complete(derivation, varying)


_KEY_STEPS = {f"random_{name}" for name in ("split", "fold_in", "wrap", "unwrap", "seed", "clone")}


def _as_sampler(f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Program | TypeError:
    try:
        program, _ = staged_sampler(f, args, kwargs)
    except TypeError as error:
        return error
    draws = any(name.startswith(("draw", "random_")) for name in vocabulary(program.equations) - _KEY_STEPS)
    return program if draws or not args else TypeError("The function draws nothing.")


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Shows how the density or the inverse of `f` is derived, or where the derivation stalls.

    If `f(key, *args, **kwargs)` is a sampler, this explains `log_prob(f)`. Otherwise it explains the inverse
    of `f`, with `args` as example inputs. The result prints as text, and renders as a table in a notebook.
    Its `rows` are the steps, and its `refusal` is the error that the derivation would raise, or None.
    The keywords `integrate` and `tolerance` are those of `log_prob`, unless `f` has parameters so named.
    """
    require_callable(f, "explain")
    own = parameter_names(f)
    asked = "integrate" in kwargs and "integrate" not in own and kwargs["integrate"] in (QUADRATURE, LAPLACE)
    method = (
        Method(kwargs.pop("integrate"), None if "tolerance" in own else kwargs.pop("tolerance", None))
        if asked
        else Method()
    )
    as_array = lambda leaf: (
        jnp.asarray(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf
    )
    args, kwargs = jax.tree.map(as_array, as_arguments((args, kwargs)))
    kind: type[ValueError] = NoDensityError
    rows: list[Row] = []
    refusal = None
    try:
        describe: Callable[..., None]
        program, describe = _as_sampler(f, args, kwargs), functools.partial(_explain_density, method)
        if isinstance(program, TypeError):
            kind, describe = NonInvertibleError, _explain_inverse
            try:
                program = staged_for_inversion(f, types_of(args), kwargs, ())[0]
            except TypeError as error:
                raise error from program  # type: ignore[misc]
        types = [jax.core.ShapedArray(var.aval.shape, var.aval.dtype) for var in program.outputs]
        with numpy_promotion():
            trace(lambda *outputs: describe(program, rows, *outputs), *types)  # type: ignore[arg-type]
    except Refusal as stall:
        refusal = stall.as_error(kind, location_of_definition(f))
    subject = "Density" if kind is NoDensityError else "Inverse"
    return Explanation(f"{subject} of {getattr(f, '__name__', type(f).__name__)}", rows, refusal)
