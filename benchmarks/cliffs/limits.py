"""How long a call may take, beside each of its rivals and neighbours."""

from benchmarks.summary import OURS

_LIMITS = {  # A factor, and µs to add.
    "plain JAX": (1.1, 5),
    "our plain path": (1.1, 5),
    "no ranges": (1.6, 0),
    "bare topk": (4, 0),
    "1% fewer rows": (2.2, 0),
    "1% less N": (2.2, 0),
    "1% less k": (2.2, 0),
    "normal rows": (3, 0),
}


def worst(times: dict[str, float]) -> tuple[float, str]:
    """The largest share that our time is of any limit, and whose limit that is."""
    return max(
        (times[OURS] / (factor * times[name] + more), name)
        for name, (factor, more) in _LIMITS.items()
        if name in times
    )
