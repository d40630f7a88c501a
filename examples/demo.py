"""Derives the likelihood of a simulator written in plain JAX, maximises it, and samples the posterior."""

import pathlib

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import ppl

jax.config.update("jax_enable_x64", True)


def claims(key, params, age):
    """Each customer's risk, their number of claims, and the size of a claim."""
    keys = jax.random.split(key, 3)
    shape, spread = jnp.exp(params["log_shape"]), jnp.exp(params["log_spread"])
    risk = jax.random.gamma(keys[0], shape, age.shape) / shape
    count = jax.random.poisson(keys[1], risk * jnp.exp(params["intercept"] + params["slope"] * age))
    size = jnp.sqrt(risk) * jnp.exp(spread * jax.random.normal(keys[2], age.shape))
    return {"risk": risk, "count": count, "size": size}


def with_priors(key, names, age):
    first, second = jax.random.split(key)
    params = dict(zip(names, 2 * jax.random.normal(first, (len(names),))))
    return params | claims(second, params, age)


def show_posterior(truth, age, data):
    print("\nThe posterior, from the same simulator with normal priors:", flush=True)
    result = ppl.infer.nuts(
        with_priors, jax.random.key(1), list(truth), age, observed=data, log_likelihood=False
    )
    print(az.summary(result, var_names=list(truth)))

    figure, panels = plt.subplots(1, len(truth), figsize=(11, 2.8), layout="constrained")
    for panel, (name, value) in zip(panels, truth.items()):
        panel.hist(result.posterior[name].values.T, 30, histtype="step")
        panel.axvline(value, color="black", linestyle="--")
        panel.set(xlabel=name, yticks=[])
    figure.suptitle("Posterior draws of each chain, and the true values (dashed)")
    path = pathlib.Path("build/demo.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved a plot to {path}")


def main():
    truth = {"log_shape": 1.0, "intercept": 0.5, "slope": -0.8, "log_spread": -1.2}
    age = jnp.linspace(-1, 1, 1000)
    data = claims(jax.random.key(0), truth, age)
    print(ppl.explain(claims, truth, age))

    print(f"\nThe truth is {truth}. Nobody sees the risks, so the fit integrates them out:", flush=True)
    seen, start = {name: data[name] for name in ("count", "size")}, dict.fromkeys(truth, 0.0)
    print(ppl.infer.fit(claims, jax.random.key(0), age, observed=seen, params=start))
    show_posterior(truth, age, data)


if __name__ == "__main__":
    main()
