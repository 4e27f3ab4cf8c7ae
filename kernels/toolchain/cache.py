"""Compiles what changed, in parallel, and lays out a manifest with its cubins."""

import gc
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
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from kernels.spec import Spec
from kernels.toolchain.architectures import ARCHITECTURES
from kernels.toolchain.cubin import assembler_release

MANIFEST_FORMAT = 3  # Raise it with the run time's `manifest.FORMAT` when a field changes meaning.
ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("JAX_TOPK_CACHE") or ROOT / "build" / "cache")
_OBJECTS_PER_COLLECTION = 200_000  # Tracing makes millions, and Python's default is 700.

Job = tuple[Spec, str]


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def write_whole(path: Path, data: bytes) -> None:
    """Writes so that an interruption leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def sources(module: str, root: Path = ROOT) -> list[Path]:
    """The files under `root` that a kernel's module and the compiler import, however indirectly."""
    finder = ModuleFinder([str(root)])
    for name in (module, "kernels.toolchain.compiler"):
        finder.import_hook(name)
    files = (vars(found)["__file__"] for found in finder.modules.values())
    return sorted(Path(file) for file in files if file)


def compiler_identity() -> str:
    """The DSL's packages. Each CUDA flavour is one, and decides which driver its cubins need."""
    found = {(it.name, it.version) for it in metadata.distributions()}
    return repr(
        sorted(it for it in found if it[0].replace("_", "-").startswith("nvidia-cutlass-dsl"))
    )


@cache
def _fingerprint(source: str) -> str:
    files = sources(source.partition(":")[0])
    return digest(compiler_identity().encode(), *map(Path.read_bytes, files))


def _stem(directory: Path, spec: Spec, arch: str) -> Path:
    return directory / arch / spec.name


def _record(directory: Path, spec: Spec, arch: str) -> dict[str, Any] | None:
    """What is known of a cached cubin, if it is whole and made from today's sources."""
    stem = _stem(directory, spec, arch)
    try:
        record = json.loads(stem.with_suffix(".json").read_text())
        found = _fingerprint(spec.source), digest(stem.with_suffix(".cubin").read_bytes())
        return record if (record["fingerprint"], record["sha256"]) == found else None
    except (OSError, ValueError, KeyError):
        return None


def _compile(directory: Path, spec: Spec, arch: str, fingerprint: str) -> None:
    from kernels.toolchain.compiler import compile_kernel  # Imports the DSL, which takes seconds.

    compiled = compile_kernel(spec, arch)
    stem = _stem(directory, spec, arch)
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
    filled = 30 * done // total
    live = sys.stderr.isatty()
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
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, gc.set_threshold, (_OBJECTS_PER_COLLECTION,))
    try:
        futures = {
            pool.submit(_compile, directory, spec, arch, _fingerprint(spec.source)): (spec, arch)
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
    limits = {arch: ARCHITECTURES[arch]._asdict() for arch in archs}
    for spec in specs:
        for arch in spec.among(archs):
            record = _record(directory, spec, arch)
            if record is None:
                raise RuntimeError(f"{spec.name} for {arch} changed during the build; run it again")
            entry = kernels.setdefault(spec.name, {**record["description"], "cubins": {}})
            entry["cubins"][arch] = {key: record[key] for key in ("sha256", "symbol", "registers")}
            cubin = _stem(directory, spec, arch).with_suffix(".cubin").read_bytes()
            write_whole(_stem(output, spec, arch).with_suffix(".cubin"), cubin)
            limits[arch]["cuda"] = assembler_release(cubin)[0]  # The driver must support it.
    manifest = {"format": MANIFEST_FORMAT, "architectures": limits, "kernels": kernels}
    write_whole(output / "manifest.json", json.dumps(manifest).encode())
