"""Compiles what changed, in parallel, and lays out a manifest with its cubins."""

import hashlib
import json
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from kernels.specs import Spec

MANIFEST_FORMAT = 1  # Raise it with `jax_topk._manifest.FORMAT` when a parameter changes meaning.
_SOURCES = Path(__file__).parent
CACHE = _SOURCES.parent / "build" / "cache"
_ALGORITHMS = {
    "short": "short_rows.py",
    "long": "long_rows.py",
    "maxima": "maxima.py",
    "backward": "backward.py",
}
_SHARED_SOURCES = ("base.py", "compiler.py", "encoding.py", "networks.py", "device/*.py")

Job = tuple[Spec, str]


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def write_whole(path: Path, data: bytes) -> None:
    """Writes so that an interruption leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(data)
    partial.replace(path)


@cache
def _fingerprint(family: str) -> str:
    patterns = (_ALGORITHMS[family], *_SHARED_SOURCES)
    sources = [path.read_bytes() for glob in patterns for path in sorted(_SOURCES.glob(glob))]
    return digest(metadata.version("nvidia-cutlass-dsl").encode(), *sources)


def _stem(directory: Path, spec: Spec, arch: str) -> Path:
    return directory / arch / spec.name


def _record(directory: Path, spec: Spec, arch: str) -> dict[str, Any] | None:
    """What is known of a cached cubin, if it is whole and made from today's sources."""
    stem = _stem(directory, spec, arch)
    try:
        record = json.loads(stem.with_suffix(".json").read_text())
        found = _fingerprint(spec.family), digest(stem.with_suffix(".cubin").read_bytes())
        return record if (record["fingerprint"], record["sha256"]) == found else None
    except (OSError, ValueError, KeyError):
        return None


def _compile(directory: Path, spec: Spec, arch: str, fingerprint: str) -> None:
    from kernels.compiler import compile_kernel  # Imports the DSL, which takes seconds.

    compiled, stem = compile_kernel(spec, arch), _stem(directory, spec, arch)
    record = {
        "fingerprint": fingerprint,
        "sha256": digest(compiled.cubin),
        "symbol": compiled.symbol,
        "registers": compiled.registers,
        "description": compiled.description,
    }
    write_whole(stem.with_suffix(".cubin"), compiled.cubin)
    write_whole(stem.with_suffix(".ptx"), compiled.ptx.encode())
    write_whole(stem.with_suffix(".json"), json.dumps(record).encode())


def _show_progress(done: int, total: int) -> None:
    """Redraws one line on a terminal, and prints every tenth to a log."""
    filled, live = 30 * done // total, sys.stderr.isatty()
    if live or 10 * done // total > 10 * (done - 1) // total:
        end = "\r" if live and done < total else "\n"
        print(f"kernels [{'#' * filled:<30}] {done}/{total}", end=end, file=sys.stderr, flush=True)


def compile_missing(
    jobs: Iterable[Job], directory: Path = CACHE
) -> dict[Job, BaseException | None]:
    """Compiles the jobs that the cache lacks, and returns each one's error or None."""
    missing = [job for job in dict.fromkeys(jobs) if _record(directory, *job) is None]
    outcomes: dict[Job, BaseException | None] = {}
    if not missing:
        return outcomes
    workers = min(len(os.sched_getaffinity(0)), len(missing), 32)
    pool = ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn"))
    try:
        futures = {
            pool.submit(_compile, directory, spec, arch, _fingerprint(spec.family)): (spec, arch)
            for spec, arch in missing
        }
        for future in as_completed(futures):
            outcomes[futures[future]] = error = future.exception()
            if isinstance(error, BrokenExecutor):
                left = [job for job in missing if _record(directory, *job) is None][: workers + 1]
                suspects = ", ".join(f"{spec.name} for {arch}" for spec, arch in left)
                raise RuntimeError(f"the compiler crashed or ran out of memory near {suspects}")
            _show_progress(len(outcomes), len(missing))
    finally:
        pool.shutdown(cancel_futures=True)
    return outcomes


def publish(
    specs: Sequence[Spec], archs: Sequence[str], output: Path, directory: Path = CACHE
) -> None:
    """Copies compiled kernels to `output`. The manifest goes first and comes back last."""
    (output / "manifest.json").unlink(missing_ok=True)
    for old in output.glob("sm_*"):
        shutil.rmtree(old)
    kernels: dict[str, Any] = {}
    for spec in specs:
        for arch in archs:
            record = _record(directory, spec, arch)
            if record is None:
                raise RuntimeError(f"{spec.name} for {arch} changed during the build; run it again")
            entry = kernels.setdefault(spec.name, {**record["description"], "cubins": {}})
            entry["cubins"][arch] = {key: record[key] for key in ("sha256", "symbol", "registers")}
            cubin = _stem(directory, spec, arch).with_suffix(".cubin").read_bytes()
            write_whole(_stem(output, spec, arch).with_suffix(".cubin"), cubin)
    manifest = {"format": MANIFEST_FORMAT, "architectures": list(archs), "kernels": kernels}
    write_whole(output / "manifest.json", json.dumps(manifest).encode())
