"""Exact, differentiable top-k for JAX, close to memory bandwidth on NVIDIA GPUs."""

from jax_topk import _requirements as _requirements  # First: it rejects a jax that is too old.
from jax_topk._lax_top_k import lax_top_k as lax_top_k
from jax_topk._mask import topk_mask as topk_mask
from jax_topk._nearest import nearest as nearest
from jax_topk._route import route as route
from jax_topk._runtime.bridge import EXPORT_CHECKS as EXPORT_CHECKS
from jax_topk._sampling import sample as sample
from jax_topk._sampling import threshold as threshold
from jax_topk._topk import topk as topk

__all__ = [
    "EXPORT_CHECKS",
    "lax_top_k",
    "nearest",
    "route",
    "sample",
    "threshold",
    "topk",
    "topk_mask",
]
__version__ = "0.4.0"
