"""Exact nearest-neighbour search over a million vectors, without storing a billion distances."""

import argparse

import jax
import jax.numpy as jnp
from jax import Array

import jax_topk

WIDTH, SHOWN = 128, 8


@jax.jit
def search(queries: Array, vectors: Array) -> tuple[Array, Array]:
    """The squared distances to each query's ten nearest vectors, and their ids."""
    return jax_topk.nearest(queries, vectors, 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=1024)
    options = parser.parse_args()
    if options.vectors < 10 or options.queries < 1:
        parser.error("the search needs at least ten vectors and one query")

    vector_key, source_key, noise_key = jax.random.split(jax.random.key(0), 3)
    vectors = jax.random.normal(vector_key, (options.vectors, WIDTH), jnp.bfloat16)
    sources = jax.random.randint(source_key, (options.queries,), 0, options.vectors)
    noise = jax.random.normal(noise_key, (options.queries, WIDTH), jnp.bfloat16)
    distances, ids = search(vectors[sources] + 0.1 * noise, vectors)
    for source, near, found in zip(sources[:SHOWN], distances, ids, strict=False):
        print(f"near {source}: found {found[0]} at {near[0]:.2f}, next at {near[1]:.2f}")
    print(f"{(ids[:, 0] == sources).sum()} of {options.queries} queries found their source")


if __name__ == "__main__":
    main()
