"""Trains a small mixture-of-experts byte-level language model, with a softmax or a DeepSeek router.

It trains twice from the same start, with jax_topk and with `lax.top_k`, and prints both.
"""

import argparse
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_topk

CONTEXT, EMBEDDING, WIDTH = 8, 16, 128  # The model sees the last CONTEXT bytes.
EXPERTS, ACTIVE, EXPERT_WIDTH = 128, 8, 8
LEARNING_RATE = 3e-3
GROUPS, KEPT_GROUPS, BIAS_RATE = 8, 4, 1e-3  # For the DeepSeek router.

Parameters = dict[str, Array]
Router = Callable[[Array, Array], tuple[Array, Array]]  # Takes the logits and the bias.


def routers(kind: str, implementation: Literal["cuda"] | None) -> tuple[Router, Router]:
    """With jax_topk, and with `lax.top_k`."""
    route = partial(jax_topk.route, k=ACTIVE, implementation=implementation)
    if kind == "softmax":
        return lambda logits, _: route(logits), softmax_with_lax
    grouped = partial(route, score="sigmoid", groups=GROUPS, kept_groups=KEPT_GROUPS)
    return lambda logits, bias: grouped(logits, bias=bias), deepseek_with_lax


def softmax_with_lax(logits: Array, _: Array) -> tuple[Array, Array]:
    values, experts = lax.top_k(logits, ACTIVE)
    return jax.nn.softmax(values), experts


def deepseek_with_lax(logits: Array, bias: Array) -> tuple[Array, Array]:
    ranking = (jax.nn.sigmoid(logits) + bias).reshape(len(logits), GROUPS, -1)
    _, best_groups = lax.top_k(lax.top_k(ranking, 2)[0].sum(axis=-1), KEPT_GROUPS)
    kept = (best_groups[..., None] == jnp.arange(GROUPS)).any(axis=1)
    _, experts = lax.top_k(
        jnp.where(kept[..., None], ranking, -jnp.inf).reshape(logits.shape), ACTIVE
    )
    return jax.nn.softmax(jax.nn.log_sigmoid(jnp.take_along_axis(logits, experts, -1))), experts


def initialize() -> Parameters:
    shapes = {  # Each with its fan-in.
        "embed": ((256, EMBEDDING), 1),
        "mix": ((CONTEXT * EMBEDDING, WIDTH), CONTEXT * EMBEDDING),
        "router": ((WIDTH, EXPERTS), WIDTH),
        "up": ((WIDTH, EXPERTS, EXPERT_WIDTH), WIDTH),
        "down": ((EXPERTS, EXPERT_WIDTH, WIDTH), EXPERT_WIDTH),
        "unembed": ((WIDTH, 256), 16 * WIDTH),
    }
    rng = np.random.default_rng(0)
    return {
        name: jnp.asarray(rng.normal(0, fan_in**-0.5, shape), jnp.float32)
        for name, (shape, fan_in) in shapes.items()
    }


def loss(parameters: Parameters, bias: Array, windows: Array, route: Router) -> tuple[Array, Array]:
    """The cross-entropy of each window's last byte, in nats; and each expert's token count."""
    context, target = windows[:, :-1], windows[:, -1]
    embedded = jax.nn.one_hot(context, 256) @ parameters["embed"]
    hidden = jax.nn.gelu(embedded.reshape(len(windows), -1) @ parameters["mix"])

    weights, experts = route(hidden @ parameters["router"], bias)  # (tokens, ACTIVE) each
    # These experts are so small that running them all beats dispatching tokens to them.
    gates = jnp.sum(jax.nn.one_hot(experts, EXPERTS) * weights[..., None], axis=1)
    inner = jax.nn.gelu(jnp.einsum("tw,weh->teh", hidden, parameters["up"]))
    hidden += jnp.einsum("teh,ehw->tw", inner * gates[..., None], parameters["down"])

    log_probabilities = jax.nn.log_softmax(hidden @ parameters["unembed"])
    likelihoods = jnp.sum(log_probabilities * jax.nn.one_hot(target, 256), axis=-1)
    return -likelihoods.mean(), jax.nn.one_hot(experts, EXPERTS).sum(axis=(0, 1))


@partial(jax.jit, static_argnames="route")
def adam_step(
    state: tuple[Any, ...], windows: Array, step: int, route: Router
) -> tuple[tuple[Any, ...], Array]:
    parameters, mean, square, bias = state
    (value, loads), gradient = jax.value_and_grad(loss, has_aux=True)(
        parameters, bias, windows, route
    )
    bias += BIAS_RATE * jnp.sign(loads.mean() - loads)  # It has no gradient, and evens the load.
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, gradient)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    parameters = jax.tree.map(
        lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-8), parameters, mean, square
    )
    return (parameters, mean, square, bias), value


def train(text: bytes, route: Router, steps: int, tokens: int) -> tuple[list[float], float]:
    """Returns each step's loss, and the median seconds per step."""
    data, rng = np.frombuffer(text, np.uint8), np.random.default_rng(1)
    zeros = jax.tree.map(jnp.zeros_like, initialize())
    state, losses, seconds = (initialize(), zeros, zeros, jnp.zeros(EXPERTS)), [], []
    for step in range(1, steps + 1):
        starts = rng.integers(0, len(data) - CONTEXT, (tokens, 1))
        windows = jax.block_until_ready(jnp.asarray(data[starts + np.arange(CONTEXT + 1)], int))
        start = time.perf_counter()
        state, value = jax.block_until_ready(adam_step(state, windows, step, route))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    return losses, statistics.median(seconds)


def main() -> None:
    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--router", choices=("softmax", "deepseek"), default="softmax")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tokens", type=int, default=16384 if on_gpu else 512, help="per step")
    options = parser.parse_args()
    try:
        # Every Python carries its language reference, for help().
        reference = "".join(pydoc_data.topics.topics.values()).encode()
        text = options.text.read_bytes() if options.text else reference
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(text) <= CONTEXT or min(options.steps, options.tokens) < 1:
        parser.error(f"the text needs over {CONTEXT} bytes, and --steps and --tokens at least 1")

    # "cuda" makes a missing kernel an error. None, the default, would warn and use plain JAX.
    route, route_with_lax = routers(options.router, "cuda" if on_gpu else None)
    how = "the CUDA kernels" if on_gpu else "plain JAX, as there is no NVIDIA GPU"
    print(f"Training on {device.device_kind} with {how}: {len(text)} bytes of text", flush=True)
    ours, our_time = train(text, route, options.steps, options.tokens)
    theirs, their_time = train(text, route_with_lax, options.steps, options.tokens)

    print(f"{'step':>6} {'jax_topk':>10} {'lax.top_k':>10}")
    for i in np.unique(np.linspace(0, options.steps - 1, 11).astype(int)):
        print(f"{i + 1:6} {ours[i]:10.4f} {theirs[i]:10.4f}")
    print(f"{'ms':>6} {our_time * 1e3:10.3f} {their_time * 1e3:10.3f}")


if __name__ == "__main__":
    main()
