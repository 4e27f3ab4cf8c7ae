"""FlashInfer's `cake_sampling`: top-k and then top-p, from float32 probabilities.

Its source has some 150 kernels in 50 MB. Only those that its own planner takes for the
benchmark's calls on an H100 or H200 are compiled.
"""

import ctypes
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.grid import Shape
from benchmarks.peers import DIRECTORY, flashinfer, native

_PLANS = DIRECTORY / "cake.json"  # By shape, in the order of cake.cu's `Plan`.
_SLAB = 1024  # Candidates of each row.
# The manifest's fields that tell a kernel's variants apart, and the planner's flag for each.
_VARIANTS = {
    "fused_block_tail": "FUSE_BLOCK_TAIL",
    **{
        name: name.upper()
        for name in (
            *("coarse_sample", "spec_sample", "slab_tail", "coarse_push", "leader_push"),
            *("local_select", "int_tail", "no_tail", "compact_list", "lean", "l2_prefetch"),
        )
    },
}


def _planner(manifest: dict[str, Any], jit: Any) -> Any:
    """Its module, with its GPU queries answered for Hopper."""
    planner = flashinfer.imported("cake_sampling", "api_logging", "sampling", "jit.cake_sampling")
    vars(jit).update(load_manifest=lambda: manifest)
    vars(planner).update(
        load_manifest=jit.load_manifest,
        stage23_flags_by_capability=jit.stage23_flags_by_capability,
        _device_capability=lambda _: (9, 0),
        _sm_count=lambda _: 132,
        _smem_optin=lambda _: 227 * 1024,
    )
    return planner


def _used(manifest: dict[str, Any], planner: Any, plans: Iterable[Any]) -> dict[str, Any]:
    """The manifest, with only the kernels that the plans launch."""

    def selects(kernel: dict[str, Any], plan: Any) -> bool:
        flags = {name: getattr(planner, f"_FLAG_{it}") for name, it in _VARIANTS.items()}
        return all(kernel[it] == getattr(plan, it) for it in ("cluster", "ept", "stream")) and all(
            kernel.get(name, False) == bool(plan.launch_flags & it) for name, it in flags.items()
        )

    def draws(kernel: dict[str, Any], plan: Any) -> bool:
        sizes = kernel["threads"], kernel["items"], kernel["variant_flags"]
        return sizes == (plan.threads, plan.items, plan.stage23_flags)

    return manifest | {
        stage: [it for it in manifest[stage] if any(launches(it, plan) for plan in plans)]
        for stage, launches in (("stage1", selects), ("stage23", draws))
    }


def _flags(shapes: Iterable[Shape], folder: Path) -> list[Any]:
    source = native.installed("flashinfer-python", "flashinfer/data/csrc/cake_sampling")
    manifest = json.loads((source / "generated" / "manifest.json").read_text())
    unused = "compilation_context", "jit.env", "jit.core", "jit.utils"
    jit = flashinfer.imported("jit.cake_sampling", *unused)
    planner = _planner(manifest, jit)
    plans = {str(shape): planner._launch_plan(0, *shape) for shape in shapes}
    _PLANS.write_text(json.dumps(plans))

    used = _used(manifest, planner, plans.values())
    symbols = [kernel["symbol"] for kernel in used["stage1"] + used["stage23"]]
    (folder / "generated").mkdir()  # It comes first on the include path.
    for name in manifest["source_files"]:
        text = re.sub(
            r'^extern "C" \{$.*?^\} // extern "C"$',
            lambda kernel: kernel[0] if any(f"{it}(" in kernel[0] for it in symbols) else "",
            (source / "generated" / name).read_text(),
            flags=re.DOTALL | re.MULTILINE,
        )
        (folder / "generated" / name).write_text(text)
    (folder / "cake_binding.h").write_text(jit._binding_source(used))
    header = "cake_sampling_binding.cuh"  # It looks for the kernels beside itself.
    (folder / header).write_text((source / header).read_text())
    return [f"-I{folder}", f"-I{source.parent}", *native.flashinfer_flags(), *native.tvm_flags()]


def build(shapes: Iterable[Shape]) -> None:
    """A shape's k is the largest of any row."""
    with tempfile.TemporaryDirectory() as folder:
        native.build("cake", "cake.cu", partial(_flags, shapes, Path(folder)))


def bind(
    shape: Shape, probabilities: Any, top_k: Any, top_p: Any, tokens: Any
) -> Callable[[], None]:
    """Each call has a new seed."""
    numbers = json.loads(_PLANS.read_text())[str(shape)]
    plan = (ctypes.c_int * len(numbers))(*numbers)
    slabs = probabilities.new_zeros(shape.rows, _SLAB), top_k.new_zeros(shape.rows, _SLAB)
    tensors = probabilities, top_k, top_p, tokens, *slabs, top_k.new_zeros(shape.rows)
    seeds = itertools.count(1)
    return lambda: native.bind("cake", "Sample", plan, *tensors, *shape[:2], next(seeds))()
