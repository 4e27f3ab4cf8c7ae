"""Every real dtype as the bits of a 16-, 32- or 64-bit float that ranks the same way.

The bits stay in signed integers, so that no back end can quiet a NaN or flush a denormal.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def limits(dtype: Any) -> Any:
    return jnp.finfo(dtype) if is_floating(dtype) else jnp.iinfo(dtype)


def _whole_bytes(dtype: Any) -> Any:
    """`dtype`, or if it has under 8 bits, a wider one that holds all its values."""
    if dtype != jnp.bool and limits(dtype).bits >= 8:
        return dtype
    return jnp.dtype(jnp.bfloat16 if is_floating(dtype) else jnp.int8)


def _has_sign(dtype: Any) -> bool:
    return float(limits(dtype).min) < 0


def flip_sign(bits: Array) -> Array:
    """Reverses the order."""
    return bits ^ bits.dtype.type(jnp.iinfo(bits.dtype).min)


def ordered(bits: Array) -> Array:
    """Maps IEEE total order to signed integer order. It is its own inverse."""
    info = jnp.iinfo(bits.dtype)
    return bits ^ ((bits >> (info.bits - 1)) & info.max)


def encode(x: Array) -> Array:
    dtype = _whole_bytes(x.dtype)
    bits = lax.bitcast_convert_type(x.astype(dtype), f"int{8 * dtype.itemsize}")
    if not _has_sign(dtype):
        bits = ordered(flip_sign(bits))
    elif not is_floating(dtype):
        bits = ordered(bits)
    return bits.astype(jnp.int16) << 8 if dtype.itemsize == 1 else bits


def encode_magnitude(x: Array) -> Array:
    """`encode(abs(x))` for a floating-point x. Only the sign bit changes, also in a NaN."""
    bits = encode(x)
    if not _has_sign(x.dtype):
        return bits
    info = jnp.iinfo(bits.dtype)
    if np.signbit(np.array(-0.0, x.dtype)):
        return bits & info.max
    return jnp.where(bits == info.min, bits, bits & info.max)  # The bits of -0 are its NaN.


def decode(bits: Array, original: Any) -> Array:
    dtype = _whole_bytes(original)
    if dtype.itemsize == 1:
        bits = (bits >> 8).astype(jnp.int8)
    if not _has_sign(dtype):
        bits = flip_sign(ordered(bits))
    elif not is_floating(dtype):
        bits = ordered(bits)
    return lax.bitcast_convert_type(bits, dtype).astype(original)
