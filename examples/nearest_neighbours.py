"""Exact nearest-neighbour search over a million vectors."""

import jax
import jax.numpy as jnp
from jax import Array

import jax_topk


@jax.jit
def search(queries: Array, vectors: Array) -> tuple[Array, Array]:
    """The squared distances to each query's ten nearest vectors, and their ids."""
    # Expanding the square into a matrix product is faster, but far from the origin its terms cancel
    # and leave only rounding. XLA fuses this sum, so the differences are never stored.
    distances = ((queries[:, None] - vectors[None]) ** 2).sum(axis=-1)
    return jax_topk.topk(distances, 10, mode="smallest")


def main() -> None:
    vector_key, noise_key = jax.random.split(jax.random.key(0))
    vectors = jax.random.normal(vector_key, (1_000_000, 32))
    sources = jnp.arange(0, len(vectors), 125_000)
    queries = vectors[sources] + 0.1 * jax.random.normal(noise_key, (len(sources), 32))
    for source, distances, ids in zip(sources, *search(queries, vectors), strict=True):
        print(f"near {source}: found {ids[0]} at {distances[0]:.2f}, next at {distances[1]:.2f}")


if __name__ == "__main__":
    main()
