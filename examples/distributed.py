"""A maximum-likelihood fit in which each process holds only its own rows of the data.

python examples/distributed.py
python examples/distributed.py --coordinator 127.0.0.1:8476 --processes 2 --rank 0 &
python examples/distributed.py --coordinator 127.0.0.1:8476 --processes 2 --rank 1
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np

import ppl

FILES, ROWS_A_FILE = 8, 2048
TRUTH = {"slopes": np.array([1.0, -0.5, 0.25]), "log_scale": np.log(0.4)}


def lifetimes(key, parameters, x):
    """A log-logistic regression. Its likelihood is derived."""
    noise = jax.random.logistic(key, x.shape[:1])
    return jnp.exp(x @ parameters["slopes"] + jnp.exp(parameters["log_scale"]) * noise)


def read(file):
    """Stands for reading one file of a data set."""
    first, second = jax.random.split(jax.random.key(file))
    x = jax.random.normal(first, (ROWS_A_FILE, 3))
    return x, lifetimes(second, TRUTH, x)


def sharded_data():
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    own = np.split(np.arange(FILES), jax.process_count())[jax.process_index()]
    columns = map(np.concatenate, zip(*map(read, own)))
    return [
        jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), c) for c in columns
    ]


@jax.jit
def fit(x, y):
    """Gradient ascent. Nothing here mentions devices: the arrays' sharding decides where it runs."""
    mean_log_likelihood = lambda parameters: ppl.log_prob(lifetimes)(y, parameters, x) / len(y)

    def step(_, parameters):
        return jax.tree.map(
            lambda p, slope: p + 0.3 * slope, parameters, jax.grad(mean_log_likelihood)(parameters)
        )

    best = jax.lax.fori_loop(0, 100, step, {"slopes": jnp.zeros(3), "log_scale": jnp.zeros(())})
    return best | {"mean_log_likelihood": mean_log_likelihood(best)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coordinator", help="host:port, on which the process of rank 0 listens")
    parser.add_argument("--processes", type=int, default=1, choices=[1, 2, 4, 8])
    parser.add_argument("--rank", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.processes > 1:
        if not arguments.coordinator:
            parser.error("several processes need a --coordinator")
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.rank,
            coordinator_bind_address=arguments.coordinator,  # by default it listens on every interface
            cluster_detection_method="deactivate",
        )
    x, y = sharded_data()
    result = {name: value.tolist() for name, value in jax.device_get(fit(x, y)).items()}
    print(json.dumps(result | {"rows_held": sum(shard.data.size for shard in y.addressable_shards)}))


if __name__ == "__main__":
    main()
