"""Exact, differentiable top-k for JAX, close to memory bandwidth on NVIDIA GPUs."""

from jax_topk import _requirements as _requirements  # First: it rejects a jax that is too old.
from jax_topk._api import topk as topk
from jax_topk._bridge import EXPORT_CHECKS as EXPORT_CHECKS

__all__ = ["EXPORT_CHECKS", "topk"]
__version__ = "0.1.0"
