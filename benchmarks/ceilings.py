"""The card's two limits, measured: how fast it copies, and how fast it multiplies."""

from benchmarks.harness import Case, Row, Side, relative_error

_COPY_WORDS = 2**28
_MATMUL_SIZE = 8192


def _copy() -> Case:
    import jax

    words = jax.random.bits(jax.random.key(0), (_COPY_WORDS,))
    invert = jax.jit(lambda x: ~x)
    return Case(lambda: invert(words), lambda out: float((out + words + 1).any()))


def _matmul() -> Case:
    import jax
    import jax.numpy as jnp

    a, b = jax.random.normal(jax.random.key(0), (2, _MATMUL_SIZE, _MATMUL_SIZE), jnp.bfloat16)
    multiply = jax.jit(jnp.matmul)

    def error(out: jax.Array) -> float:
        got, left, right = (x.astype("float32") for x in jax.device_get((out[:16], a[:16], b)))
        return relative_error(got, left @ right)

    return Case(lambda: multiply(a, b), error)


ROWS = {
    "copy": Row("1 GiB read and written", Side(_copy), tolerance=0, bytes_moved=2 * 4 * _COPY_WORDS),
    "matmul": Row("8192³ product in bf16", Side(_matmul), flops=2 * _MATMUL_SIZE**3),
}
