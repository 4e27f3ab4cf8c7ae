"""The launch settings that won on Hopper, by region of (rows, N, k). The data is tuning.toml."""

import math
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LongSettings:
    threads: int
    split: bool  # Whether a first launch spreads each row over many blocks.
    balance: float  # Groups hold about sqrt(balance * N / k): fewer maxima, more to read again.
    headroom: float  # Lists hold this many times k: less saves shared memory, but overflows sooner.


@dataclass(frozen=True)
class BackwardSettings:
    threads: int
    items: int
    tile_bytes: int  # A larger tile reads a long row's winners fewer times, in fewer blocks.


@cache
def _rules() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("tuning.toml").read_text())


def _first_match(section: str, rows: int, row_bytes: int, k: int) -> dict[str, Any]:
    shape = {"rows": rows, "row_bytes": row_bytes, "k": k, "bytes": rows * row_bytes}
    return next(
        {name: value for name, value in rule.items() if name != "up_to"}
        for rule in _rules()[section]
        if all(size <= rule.get("up_to", {}).get(name, math.inf) for name, size in shape.items())
    )


def long_settings(rows: int, row_bytes: int, k: int) -> LongSettings:
    return LongSettings(**_first_match("long", rows, row_bytes, k))


def backward_settings(rows: int, row_bytes: int, k: int) -> BackwardSettings:
    return BackwardSettings(**_first_match("backward", rows, row_bytes, k))
