"""AlphaFold's row attention with pair bias, in JAX. Every row of an alignment shares one bias, which is learned.

The bias is never repeated for each row, and its gradient comes back in its own shape.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attnhub import Spec, attention, masks


def row_attention(q: Array, k: Array, v: Array, bias: Array, present: Array) -> Array:
    """q, k and v are `[b, rows, residues, h, d]`, bias `[b, h, residues, residues]`, present `[b, rows, residues]`."""
    return attention(Spec(bias=bias[:, None], mask=masks.key_padding(present)), q, k, v)


def dense(q: Array, k: Array, v: Array, bias: Array, present: Array) -> Array:
    s = jnp.einsum("brihd,brjhd->brhij", q, k) / q.shape[-1] ** 0.5 + bias[:, None]
    return jnp.einsum("brhij,brjhd->brihd", jax.nn.softmax(s, where=present[:, :, None, None]), v)


def main() -> None:
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in [(2, 6, 50, 4, 32)] * 3 + [(2, 4, 50, 50)]]
    present = jnp.asarray(random.random((2, 6, 50)) < 0.8)

    def with_gradients(attend: Callable[..., Array]) -> list[Array]:
        out, pull_back = jax.vjp(jax.jit(lambda *x: attend(*x, present)), *inputs)
        return [out, *pull_back(out)]

    with jax.default_matmul_precision("float32"):
        for found, wanted in zip(with_gradients(row_attention), with_gradients(dense), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, equal_nan=False)
    print("The output and the gradients of q, k, v and the bias match the dense computation.")


if __name__ == "__main__":
    main()
