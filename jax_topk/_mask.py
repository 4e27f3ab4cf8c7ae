"""`jax_topk.topk_mask`."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_topk import _checks, _packing, _ranges
from jax_topk._ops import mask, sharding
from jax_topk._ops.fallback import Dispatch


def topk_mask(
    x: ArrayLike,
    k: ArrayLike,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    magnitude: bool = False,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    implementation: Literal["cuda", "xla"] | None = None,
) -> Array:
    """A bool array of the shape of `x` that is true exactly at the winners of `topk`.

    So each row has exactly k, with ties to the lowest index, or all that is in range if that is
    fewer. XLA fuses the mask into whatever uses it.

    Args:
      x: An array of any real dtype, with at least one axis.
      k: An integer, or an integer array that broadcasts to the shape of `x` without `axis`. It may
        be traced, and have any value: 0 or less keeps nothing.
      magnitude: Rank by the absolute value of `x`, which must be floating-point. The mask is
        that of `abs(x)`.
      axis, mode, lengths, starts, implementation: As for `topk`.

    Example:
      >>> import jax.numpy as jnp, jax_topk
      >>> jax_topk.topk_mask(jnp.array([0.0, 0.0, 0.0, 1.0]), 2).tolist()
      [True, False, False, True]
    """
    x = _checks.real_array("x", x)
    axis = _checks.axis_of(x, axis)
    n = _checks.length("x", x.shape[axis])
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    ranges = _ranges.checked(starts, lengths, rows, n)
    k = jnp.asarray(k) if jax.export.is_symbolic_dim(k) else k  # type: ignore[arg-type]
    ks = _checks.for_each_row("k", k, rows, integers=True)
    _checks.one_of("mode", mode, ("largest", "smallest"))
    _checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    magnitude = _checks.magnitude(magnitude, "x", x)
    options = mask.Masking(None, mode == "smallest", magnitude, Dispatch.here(implementation, x))
    if isinstance(ks, np.ndarray) and ks.ndim == 0 and not jax.export.is_symbolic_dim(n):
        options = options._replace(k=min(max(int(ks), 0), n))  # The plan can suit it.
        ks = None
    elif ks.dtype == object:
        ks = _checks.clipped_on_host(ks, 2**31, np.uint32)
    return _along_axis(options, axis, x, _packing.pack(x, (ks, ranges)))


@partial(jax.jit, static_argnums=(0, 1))
@sharding.under_own_mesh
def _along_axis(options: mask.Masking, axis: int, x: Array, packed: Any) -> Array:
    ks, ranges = _packing.unpack(packed)
    ranges = ranges.in_int32(x.shape[axis])
    ks = None if ks is None else _ranges.clipped(ks, x.shape[axis])
    result = mask.run(options, jnp.moveaxis(x, axis, -1), ks=ks, **ranges._asdict())
    return jnp.moveaxis(result, -1, axis)
