"""Times one large matmul, as the machine's reference FLOP rate."""

import jax
import jax.numpy as jnp

from benchmarks.job import Job, Result, measure


def run(job: Job) -> Result:
    side = job.size * (1 if jax.default_backend() == "cpu" else 4)
    a, b = jax.random.uniform(jax.random.key(0), (2, side, side), job.precision)
    return measure(job, lambda _: jnp.matmul(a, b).block_until_ready())
