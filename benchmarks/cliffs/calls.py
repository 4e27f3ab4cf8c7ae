"""The calls of the hunt: those that a seed draws, and those that are easy to get wrong."""

import math
import random
from typing import Any, NamedTuple

from benchmarks.grid import DTYPES, ELEMENTS, INTEGERS
from benchmarks.workloads import DATA_KINDS


class Call(NamedTuple):
    function: str
    rows: int
    n: int
    k: int  # For the sampler it is `top_k`, and 0 is none.
    options: dict[str, Any]  # `lengths`, `starts` and `bias` stand for arrays, as does `traced`.
    data: str = "normal"
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, int]:
        """Of the array that has the kind of data. A search's rows are its queries."""
        return (
            (self.n, self.options["width"]) if self.function == "nearest" else (self.rows, self.n)
        )

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        shape = f"{self.dtype} {self.rows} × {self.n}, k={self.k}"
        return f"{self.function}: {shape}{options}; {self.data}"


def _size(rng: random.Random, least: int, most: int) -> int:
    """Log-uniform. Plans change at round sizes, so half of them are at one or just past it."""
    size = 2 ** rng.uniform(math.log2(least), math.log2(most))
    if rng.random() < 0.5:
        size = 2 ** math.floor(math.log2(size)) * rng.choice((1, 1, 1.5)) + rng.choice((0, 1))
    return min(max(round(size), least), most)


def _some(rng: random.Random, **choices: tuple[float, Any]) -> dict[str, Any]:
    """Each option has its odds, and its value."""
    return {name: value for name, (odds, value) in choices.items() if rng.random() < odds}


def _router(rng: random.Random, n: int, k: int) -> dict[str, Any]:
    score = rng.choice(("softmax", "sigmoid", "sqrt_softplus"))
    options = {"score": score, **_some(rng, bias=(0.5, True), normalize=(0.3, False))}
    groups = rng.choice((1, 1, 4, 8))
    if groups > 1 and n % groups == 0 and 2 * k <= n:
        options |= {"groups": groups, "kept_groups": groups // 2}
    return options


def _search(rng: random.Random) -> tuple[int, int, int, dict[str, Any]]:
    """Plain JAX must be able to hold the scores."""
    width = _size(rng, 1, rng.choice((8, 256, 4096)))
    n = _size(rng, 2, ELEMENTS // width)
    rows = _size(rng, 1, min(4 * ELEMENTS // n, ELEMENTS // width))
    k = _size(rng, 1, min(n, rng.choice((32, 4096))))
    return rows, n, k, {"width": width, **_some(rng, metric=(0.5, "dot"))}


def _draw(rng: random.Random) -> Call:
    function = rng.choice((*["topk"] * 3, "topk_mask", "threshold", "sample", "route", "nearest"))
    n = _size(rng, 2, 1024 if function == "route" else rng.choice((4096, 2**18, ELEMENTS)))
    rows = rng.choice((_size(rng, 1, ELEMENTS // n), ELEMENTS // n))
    k = _size(rng, 1, min(n, 32) if function == "route" else n)
    selection = {"mode": (0.2, "smallest"), "lengths": (0.3, "random"), "starts": (0.1, True)}
    selection["magnitude"] = 0.2, True
    if function == "topk":
        options = _some(rng, sorted=(0.4, False), softmax=(0.3, True), **selection)
    elif function == "topk_mask":
        options = _some(rng, traced=(0.5, True), **selection)
    elif function == "route":
        options = _router(rng, n, k)
    elif function == "nearest":
        rows, n, k, options = _search(rng)
    else:
        temperature = 0.4, rng.choice((0.0, 0.7, 0.7, 2.0))
        options = _some(rng, temperature=temperature, top_p=(0.5, 0.9), min_p=(0.2, 0.05))
        k *= rng.random() < 0.6 or (function == "threshold" and not options)
    data = rng.choice(("normal", rng.choice(list(DATA_KINDS))))
    dtype = rng.choice((*DTYPES, *DTYPES, "float16"))
    needs_floats = not function.startswith("topk") or {"softmax", "magnitude"} & options.keys()
    if not needs_floats and rng.random() < 0.25:
        dtype = rng.choice(INTEGERS)
    return Call(function, rows, n, k, options, data, dtype)


def drawn(seed: int, count: int) -> list[Call]:
    rng = random.Random(seed)
    return [_draw(rng) for _ in range(count)]


_UNSORTED = {"sorted": False}
_LENGTHS = {"lengths": "random"}
_TOP_P = {"top_p": 0.9}
KNOWN = [
    *(Call("topk", 1, 2**26, k, _UNSORTED) for k in (4096, 2**20)),
    Call("threshold", 1, 2**26, 2**25, {}),
    Call("topk_mask", 8192, 8192, 2048, {"lengths": "causal"}),
    Call("topk_mask", 2**22, 4, 2, {}),
    Call("threshold", 524288, 128, 8, {}),
    Call("threshold", 1048576, 49, 25, {}),
    Call("threshold", 2**22, 4, 2, {}),
    *(Call("sample", rows, n, 0, {}) for rows, n in ((262144, 8), (65536, 256), (1, 2**24))),
    Call("topk", 262144, 257, 17, _LENGTHS),
    Call("topk", 1048576, 17, 9, _LENGTHS),
    Call("topk", 65536, 1025, 8, _LENGTHS),
    Call("route", 1048576, 2, 1, {}),
    Call("route", 16384, 520, 8, {}),
    Call("route", 16384, 256, 9, {}),
    Call("route", 65536, 896, 16, {"score": "sigmoid", "bias": True}),
    Call("topk", 2048, 32768, 4097, {}),
    Call("topk", 16384, 4096, 513, {}, dtype="bfloat16"),
    Call("topk", 1024, 8192, 8192, {}),
    Call("topk", 1, 2**26, 2**25, {}, dtype="bfloat16"),
    *(Call("sample", 64, 151936, 50, _TOP_P, data) for data in ("0.1 k live", "0.5 k positive")),
    Call("sample", 64, 151936, 0, _TOP_P, "rectified"),
    Call("sample", 64, 151936, 50, {"temperature": 0.0}, "0.1 k live"),
    *(Call("topk", 8, 2**22, 32768, _UNSORTED, it) for it in ("rounded", "ascending", "fading")),
    Call("topk", 12, 2**22, 16384, _UNSORTED, "fading"),
    Call("topk", 1, 131072, 50, _UNSORTED),
    Call("nearest", 4, 5556614, 12, {"width": 3, "metric": "dot"}),
    Call("nearest", 4736, 31, 7, {"width": 513}, "0.9 k live"),
    Call("threshold", ELEMENTS // 3, 3, 0, {"min_p": 0.05}, "0.9 k live"),
    Call("route", 1048577, 46, 1, {"score": "softmax", "bias": True}, "period 1000", "bfloat16"),
]
