import jax
import jax.numpy as jnp
import pytest

from gan_core.runtime import jax_setup


@pytest.mark.parametrize(
    ("user_precision", "precision", "expected"),
    [(None, "float32", "HIGH"), (None, "bfloat16", "DEFAULT"), ("highest", "float32", "HIGHEST")],
)
def test_set_matmul_precision_defers_to_user_precision(user_precision, precision, expected):
    with jax.default_matmul_precision(user_precision), jax_setup.set_matmul_precision(precision):
        (equation,) = jax.make_jaxpr(jnp.dot)(jnp.eye(2), jnp.eye(2)).eqns
    assert equation.params["precision"] == (jax.lax.Precision[expected],) * 2
