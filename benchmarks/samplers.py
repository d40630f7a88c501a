"""Seconds for 1,000 effective samples against nutpie, each side with its defaults and in a new process.

    python -m benchmarks.samplers SIDE MODEL     runs one side, and prints its figures

PyMC has an environment of its own, so each side imports its library only when it runs.
"""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

TITLE = "Against nutpie: time for each effective sample"
ROWS, COLUMNS, SCHOOLS, DAYS = 5000, 25, 150, 365
WORK = {
    "regression": "linear regression, 5,000 rows by 25",
    "schools": "random intercepts, 5,000 rows in 150 groups",
    "passes": "logistic, with the same intercepts",
    "trend": "local level, 365 steps",
}

_rng = np.random.default_rng(1)
X = _rng.normal(size=(ROWS, COLUMNS)) + _rng.normal(size=(ROWS, 1))
SCHOOL = _rng.geometric(0.03, ROWS) % SCHOOLS
_scores = 0.4 * X[:, 0] + 0.8 * _rng.normal(size=SCHOOLS)[SCHOOL]
OUTCOMES = {
    "regression": _rng.normal(X @ np.linspace(-1, 1, COLUMNS)),
    "schools": _rng.normal(_scores, 0.7),
    "passes": _rng.logistic(_scores) > 0,
    "trend": _rng.normal(_rng.normal(0, 0.3, DAYS).cumsum()),
}


def _design(name):
    return np.c_[np.ones(ROWS), X[:, : COLUMNS if name == "regression" else 1]]


def with_ppl(name):
    import jax
    from jax import random

    import ppl.infer

    jax.config.update("jax_enable_x64", True)

    def model(key):
        keys, design = iter(random.split(key, 5)), _design(name)
        values = {}
        if name != "trend":
            values["slopes"] = 3 * random.normal(next(keys), design.shape[1:])
        mean = 0 if name == "trend" else design @ values["slopes"]
        if name != "regression":
            values["spread"] = abs(random.normal(next(keys)))
            effects = values["spread"] * random.normal(next(keys), (DAYS if name == "trend" else SCHOOLS,))
            mean += effects.cumsum() if name == "trend" else effects[SCHOOL]
        if name == "passes":
            return values | {"y": random.bernoulli(next(keys), jax.nn.sigmoid(mean))}
        values["noise"] = abs(random.normal(next(keys)))
        return values | {"y": mean + values["noise"] * random.normal(next(keys), mean.shape)}

    options = {"observed": {"y": OUTCOMES[name]}, "progress": False, "log_likelihood": False}
    return functools.partial(ppl.infer.nuts, model, random.key(0), **options)


def with_nutpie(name):
    import nutpie
    import pymc

    with pymc.Model() as model:
        design = _design(name)
        mean = 0 if name == "trend" else design @ pymc.Normal("slopes", sigma=3, size=design.shape[1])
        if name != "regression":
            unit = pymc.Normal("unit", size=DAYS if name == "trend" else SCHOOLS)
            effects = pymc.HalfNormal("spread") * unit
            mean += effects.cumsum() if name == "trend" else effects[SCHOOL]
        if name == "passes":
            pymc.Bernoulli("y", logit_p=mean, observed=OUTCOMES[name])
        else:
            pymc.Normal("y", mu=mean, sigma=pymc.HalfNormal("noise"), observed=OUTCOMES[name])
    return lambda: nutpie.sample(nutpie.compile_pymc_model(model), chains=4, seed=1, progress_bar=False)


def figures(side, name):
    import arviz

    run = {"ppl": with_ppl, "nutpie": with_nutpie}[side](name)
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    names = [own for own in ("slopes", "spread", "noise") if own in result.posterior]
    table = arviz.summary(result, var_names=names, round_to="none")
    return {"seconds": seconds} | {key: table[key].tolist() for key in ("mean", "mcse_mean", "ess_bulk")}


def one(name, pymc_python):
    from benchmarks.rows import Row

    command = lambda python, side: [python, "-m", "benchmarks.samplers", side, name]
    ours, theirs = (
        json.loads(subprocess.check_output(command(*pair), cwd=Path(__file__).parents[1]).splitlines()[-1])
        for pair in ((sys.executable, "ppl"), (pymc_python, "nutpie"))
    )
    errors = np.subtract(ours["mean"], theirs["mean"]) / np.hypot(ours["mcse_mean"], theirs["mcse_mean"])
    if not np.abs(errors).max() < 5:
        raise ValueError(f"two means lie {np.abs(errors).max():.1f} standard errors apart")
    return [
        Row(
            WORK[name], "nutpie", *(1000 * side["seconds"] / min(side["ess_bulk"]) for side in (ours, theirs))
        )
    ]


CASES = {name: functools.partial(one, name) for name in WORK}

if __name__ == "__main__":
    print(json.dumps(figures(*sys.argv[1:])))
