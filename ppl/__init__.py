"""Write the sampler, get the density: probabilistic programming for JAX by function inversion."""

# ruff: noqa: F403, F405
import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ppl import infer, random
    from ppl._api import *

__all__ = [
    "Cell",
    "DataWarning",
    "InverseAndILDJ",
    "NoDensityError",
    "NonInvertibleError",
    "as_bijector",
    "as_distribution",
    "bijector",
    "block",
    "call_and_reap",
    "conditional",
    "contractive",
    "cumprod",
    "custom_inverse",
    "explain",
    "factor",
    "flat",
    "forward_and_fldj",
    "graph",
    "graph_replace",
    "harvest",
    "ildj",
    "ildj_registry",
    "infer",
    "intervene",
    "inverse",
    "inverse_and_ildj",
    "invertible",
    "joint_log_prob",
    "joint_sample",
    "label_probabilities",
    "log_cdf",
    "log_prob",
    "log_survival",
    "make_effect_handler",
    "monotone",
    "nest",
    "noncentre",
    "plant",
    "plate",
    "promote_shapes",
    "propagate",
    "quantile",
    "random",
    "random_variable",
    "reap",
    "register_binary",
    "register_distribution",
    "register_elementwise",
    "rv",
    "sample_and_log_prob",
    "site",
    "sow",
    "sow_cond",
    "stage",
    "tie_in",
    "trace",
    "trace_log_prob",
    "truncate",
    "unzip",
    "variable",
]


def __getattr__(name: str) -> _typing.Any:
    """Loads the library on first use, which keeps `import ppl` and `import ppl.random` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'ppl' has no attribute {name!r}")
    if name in ("infer", "random"):
        return _importlib.import_module(f"ppl.{name}")
    globals()[name] = getattr(_importlib.import_module("ppl._api"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
