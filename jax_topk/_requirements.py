"""Rejects a jax that is too old, which would otherwise fail deep inside XLA."""

import jax

if jax.__version_info__ < (0, 9, 2):
    raise ImportError(
        f"jax_topk needs jax 0.9.2 or later, but found {jax.__version__}. "
        "Upgrade it with: pip install -U jax"
    )
