"""Times GPU work with CUPTI's activity records, whichever library launched it."""

import ctypes
import statistics
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

_MEMCPY, _MEMSET, _KERNEL = 1, 2, 10
_TIMES_AT, _NAME_AT = 16, 104  # Byte offsets in a record, the same in CUPTI 12 and 13.
_BUFFER_BYTES = 1 << 20
_SIZE_POINTER = ctypes.POINTER(ctypes.c_size_t)


class Time(NamedTuple):
    """Medians, in microseconds."""

    summed: float  # The kernels, copies and fills of one call, added up. An overlap counts once.
    span: float  # From the first start to the last end.
    parts: list[tuple[str, float]]


def _find_cupti() -> str:
    wheels = (path for root in sys.path for path in Path(root).glob("nvidia/*/lib/libcupti.so*"))
    return str(next(wheels, "libcupti.so"))


class _Recorder:
    def __init__(self) -> None:
        self.cupti, self.libc = ctypes.CDLL(_find_cupti()), ctypes.CDLL(None)
        self.libc.malloc.restype = ctypes.c_void_p
        self.records: list[tuple[int, int, str]] = []
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.callbacks = (
            ctypes.CFUNCTYPE(None, ctypes.POINTER(pointer), _SIZE_POINTER, _SIZE_POINTER)(
                self._lend
            ),
            ctypes.CFUNCTYPE(None, pointer, ctypes.c_uint32, pointer, size, size)(self._read),
        )
        self.call("cuptiActivityRegisterCallbacks", *self.callbacks)
        self.switch(on=True)

    def switch(self, on: bool) -> None:
        for kind in (_MEMCPY, _MEMSET, _KERNEL):
            self.call("cuptiActivityEnable" if on else "cuptiActivityDisable", kind)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.cupti, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}; is another profiler attached?")

    def _lend(self, buffer: Any, size: Any, most_records: Any) -> None:
        buffer[0], size[0], most_records[0] = self.libc.malloc(_BUFFER_BYTES), _BUFFER_BYTES, 0

    def _read(self, _context: int, _stream: int, buffer: int, _size: int, used: int) -> None:
        record = ctypes.c_void_p()
        arguments = ctypes.c_void_p(buffer), ctypes.c_size_t(used)
        while self.cupti.cuptiActivityGetNextRecord(*arguments, ctypes.byref(record)) == 0:
            at = record.value or 0
            kind = ctypes.c_uint32.from_address(at).value
            name = ctypes.c_char_p.from_address(at + _NAME_AT).value if kind == _KERNEL else None
            start, end = struct.unpack("<QQ", ctypes.string_at(at + _TIMES_AT, 16))
            self.records.append((start, end, (name or b"copy or fill").decode()))
        self.libc.free(ctypes.c_void_p(buffer))

    def drain(self) -> list[tuple[int, int, str]]:
        self.call("cuptiActivityFlushAll", 1)
        records = self.records
        self.records = []
        return sorted(records)


_recorder = cache(_Recorder)


@contextmanager
def paused() -> Iterator[None]:
    """For work on several threads, which can deadlock while CUPTI records.

    Its callbacks wait for the GIL inside the driver, which the GIL's holder may be waiting for.
    """
    _recorder().switch(on=False)
    try:
        yield
    finally:
        _recorder().switch(on=True)


def _record(call: Callable[[], Any], count: int) -> list[list[tuple[int, int, str]]]:
    _recorder().drain()
    for _ in range(count):
        jax.block_until_ready(call())
    records = _recorder().drain()
    each, extra = divmod(len(records), count)
    if extra or not each:
        raise RuntimeError(f"{count} calls left {len(records)} GPU records")
    return [records[i : i + each] for i in range(0, len(records), each)]


def _busy(records: list[tuple[int, int, str]]) -> int:
    """For how long any of them runs. A dependent launch can start before the last one ends."""
    total = latest = 0
    for start, end, _ in records:
        total += max(end - max(start, latest), 0)
        latest = max(latest, end)
    return total


def measure(call: Callable[[], Any], repeats: int = 21) -> Time:
    """`call` returns JAX arrays, or else waits for its own work. Slow calls repeat less often."""
    (warm_up,) = _record(call, 1)
    milliseconds = sum(end - start for start, end, _ in warm_up) / 1e6
    calls = _record(call, 1 if milliseconds > 50 else 3 if milliseconds > 2 else repeats)

    def median(length: Callable[[Any], int], items: Any = calls) -> float:
        return round(statistics.median(map(length, items)) / 1000, 2)

    return Time(
        median(_busy),
        median(lambda records: max(end for _, end, _ in records) - records[0][0]),
        [(same[0][2], median(lambda it: it[1] - it[0], same)) for same in zip(*calls, strict=True)],
    )


def under_jit(function: Callable[..., Any], *arrays: Any) -> Time:
    run = jax.jit(function).lower(*arrays).compile()  # Or XLA's trial runs would seem a slow call.
    return measure(partial(run, *arrays))


def of(function: Callable[..., Any], *arrays: Any) -> float:
    """The summed time of a function under `jit`."""
    return under_jit(function, *arrays).summed
