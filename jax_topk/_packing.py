"""Sends the host arrays of an eager call to the device together.

Each NumPy argument of a jitted function is a transfer of its own, which takes longer than a small
kernel does. A call may have four settings, so they travel as one array of words.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_WORDS = 1 << 12  # Of a packed array. A larger one would cost more to copy than to send.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Packed:
    words: Any
    others: list[Any]  # The leaves that are not in `words`.
    structure: Any = field(metadata={"static": True})
    types: tuple[Any, ...] = field(metadata={"static": True})  # (shape, dtype), or None if other.


def _fits(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.itemsize == 4 and leaf.size <= _MOST_WORDS


def pack(x: Array, tree: Any) -> Any:
    """The settings of a call on x, as an argument for a jitted function that will `unpack` it."""
    leaves, structure = jax.tree.flatten(tree)
    types = tuple((it.shape, it.dtype) if _fits(it) else None for it in leaves)
    hosted = [it.tobytes() for it, kind in zip(leaves, types, strict=True) if kind]
    if len(hosted) < 2 or isinstance(x, jax.core.Tracer):  # A traced call sends nothing.
        return tree
    others = [it for it, kind in zip(leaves, types, strict=True) if not kind]
    return _Packed(np.frombuffer(b"".join(hosted), np.uint32), others, structure, types)


def unpack(packed: Any) -> Any:
    """The tree that was packed. Its leaves are JAX arrays, also under `jax.disable_jit`."""
    if not isinstance(packed, _Packed):
        return jax.tree.map(jnp.asarray, packed)
    leaves, others, start = [], iter(packed.others), 0
    for kind in packed.types:
        if kind is None:
            leaves.append(jnp.asarray(next(others)))
        else:
            shape, dtype = kind
            words = packed.words[start : start + math.prod(shape)]
            leaves.append(lax.bitcast_convert_type(words, dtype).reshape(shape))
            start += words.size
    return jax.tree.unflatten(packed.structure, leaves)
