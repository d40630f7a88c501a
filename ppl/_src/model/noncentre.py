"""`noncentre`: moves a site `x = loc + scale * z` to its standard noise `z`."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ppl._src.analysis.linearity import is_affine_at
from ppl._src.ir.primitives import IDENTITIES, is_float, is_key
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import require_callable
from ppl._src.model.control import rebind
from ppl._src.model.effects import handled
from ppl._src.model.flow import Sources, flow, is_draw, union
from ppl._src.model.harvest import Traced, defined_at
from ppl._src.model.location_scale import location_scale_p, redrawn
from ppl._src.model.names import as_names, error_at, paths_named, spelled
from ppl._src.model.nesting import Nesting, Path, Place, bodies_of
from ppl._src.model.origins import Origins, batching_of_source, origins_after
from ppl._src.model.tagging import SITE, TagInfo, nest, sow_p, tie_p

Function = Callable[..., Any]

SUFFIX = "_standard"

_SHIFTS_AND_SCALINGS = {"add", "sub", "mul", "div", "dot_general"}
_MOVES = {*IDENTITIES, "neg", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
_A_SITE = "site"  # the source of whatever a site has a say in


@dataclasses.dataclass(frozen=True)
class _Noise:
    """The source of a value that is an affine function of the output of one equation."""

    nesting: Nesting
    place: Place
    is_standard: bool  # no site moves it, except as a draw's shape parameter
    is_moved: bool  # a location or a scale has been applied since
    origins: Origins = dataclasses.field(compare=False)


Targets = dict[Path, tuple[JaxprEqn, _Noise]]  # sites, each with its tag and its noise


def _noise_behind(traced: Traced, wanted: set[Path]) -> dict[Nesting, Targets]:
    """For each equation that makes standard noise, the wanted sites that shift and scale it."""
    found: dict[tuple[Nesting, Path], Sources] = {}

    def follow(nesting: Nesting, place: Place, inputs: list[Sources]) -> Sources | None:
        equation, name = nesting[-1], nesting[-1].primitive.name
        if equation.primitive is sow_p and equation.params["label"].tag == SITE:
            if place.path_of(equation) in wanted:
                found[nesting, place.path_of(equation)] = set(inputs[0])
            return {_A_SITE}
        if equation.primitive in (sow_p, tie_p):
            return inputs[0]
        own = tuple(range(getattr(equation.outvars[0].aval, "ndim", 0))) if equation.outvars else ()
        if equation.primitive is location_scale_p or is_draw(equation):
            return {_Noise(nesting, place, True, equation.primitive is location_scale_p, own)}
        noisy = [number for number, sources in enumerate(inputs) if sources - {_A_SITE}]
        if not noisy or bodies_of(equation):
            return None
        sites = union(inputs) & {_A_SITE}
        moves = len(noisy) == 1 and name in _SHIFTS_AND_SCALINGS and is_affine_at(equation, noisy)
        if not moves and not (noisy == [0] and name in _MOVES):
            return sites | {_Noise(nesting, place, not sites, False, own)}
        after = functools.partial(origins_after, equation, noisy[0])
        return sites | {
            dataclasses.replace(x, is_moved=x.is_moved or moves, origins=after(x.origins))
            for x in union(inputs) - sites
        }

    flow(traced.jaxpr, [], follow)
    targets: dict[Nesting, Targets] = collections.defaultdict(dict)
    for (nesting, path), sources in found.items():
        noise = _the_only(nesting[-1], path, list(sources - {_A_SITE}))
        targets[noise.nesting][path] = nesting[-1], noise
    return targets


def _the_only(tag: JaxprEqn, path: Path, noises: Sequence[_Noise]) -> _Noise:
    if len(noises) == 1 and noises[0].is_standard and noises[0].is_moved:
        outputs = noises[0].nesting[-1].outvars
        is_real = not is_key(outputs[0].aval) and is_float(outputs[0].aval)
        if len(outputs) == 1 and is_real and tag.params["label"].tree.num_leaves == 1:
            return noises[0]
    raise error_at(
        f"The site {spelled(path)!r} is not a location-scale draw, so it cannot be non-centred.",
        location_of(tag),
        remedy="Write it as `loc + scale * noise`, or draw it from a Normal, StudentT, Cauchy, Laplace, "
        "Logistic or Gumbel object.",
    )


def _standard_site(name: str, tag: JaxprEqn, noise: _Noise, value: Any) -> Any:
    """Tags the standard noise as a site.

    The `vmap`s around the noise are long gone, so its tag takes their axes from the site's.
    """
    label = TagInfo(SITE, name + SUFFIX, tag.params["label"].mode, jax.tree.structure(value))
    depth = (
        0 if noise.nesting[-1].primitive is location_scale_p else noise.place.vmaps
    )  # `redrawn` maps again
    in_axes = batching_of_source(tag, noise.origins, noise.nesting[-1].outvars[0].aval.shape)
    return sow_p.bind(value, label=label, leaf=0, in_axes=in_axes[:depth], vmaps=tag.params["vmaps"][:depth])


def _named(sites: Targets, noise: Any) -> Any:
    for (*scopes, name), (tag, source) in sites.items():
        mark: Function = functools.partial(_standard_site, name, tag, source)
        place = source.place
        if tuple(scopes[: len(place.scopes)]) == place.scopes:  # the noise may be drawn outside a scope
            for scope in reversed(scopes[len(place.scopes) :]):
                mark = nest(mark, scope=scope)
        noise = mark(noise)
    return noise


def noncentre(f: Function, names: str | Iterable[str]) -> Function:
    """Returns `f` with each named site `x = loc + scale * z` deterministic, and `z` the site `x_standard`.

    The model's distribution is unchanged, but its joint density has no funnel between `x` and its scale.
    A site may be written that way, or drawn from a location-scale distribution object.
    """
    require_callable(f, "noncentre")
    listed = as_names(names)

    def noncentred(*args: Any, **kwargs: Any) -> Any:
        traced = Traced.of(lambda: f(*args, **kwargs))
        targets = _noise_behind(traced, set(paths_named(listed, traced.paths(SITE))))

        def handle(nesting: Nesting, state: None, *operands: Any, **_: Any) -> tuple[Any, None]:
            equation, mark = nesting[-1], functools.partial(_named, targets[nesting])
            if equation.primitive is location_scale_p:
                return redrawn(equation, list(operands), mark), state
            noise = mark(rebind(equation, operands)[0])
            return [noise] if equation.primitive.multiple_results else noise, state

        return handled(traced, None, lambda t: functools.partial(handle, t) if t in targets else None)[0]

    return defined_at(f, noncentred)
