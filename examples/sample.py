"""Top-k sampling: draws each sequence's next token from its 50 likeliest of 151,936."""

import jax
import jax.numpy as jnp
from jax import Array

import jax_topk


@jax.jit
def sample(key: Array, logits: Array, temperature: float = 0.8) -> Array:
    best, tokens = jax_topk.topk(logits, 50)
    gaps = best.astype(jnp.float32) - best[..., :1]  # Dividing these cannot overflow upward.
    drawn = jax.random.categorical(key, gaps / temperature)
    choice = jnp.where(temperature > 1e-30, drawn, 0)  # At temperature 0, the best token.
    return jnp.take_along_axis(tokens, choice[..., None], axis=-1)[..., 0]


def main() -> None:
    model_key, sampling_key = jax.random.split(jax.random.key(0))
    logits = (3 * jax.random.normal(model_key, (8, 151_936))).astype(jnp.bfloat16)
    for row, token in zip(logits, sample(sampling_key, logits), strict=True):
        print(f"token {token:6} has rank {1 + jnp.sum(row > row[token])}")


if __name__ == "__main__":
    main()
