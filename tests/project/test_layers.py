"""The direction of imports: each folder may use only the layers below it."""

import ast
from pathlib import Path

import pytest

import jax_topk
from benchmarks.pages import ROOT

PACKAGE = Path(jax_topk.__file__).parent
FAMILIES = [
    ".".join(it.parent.relative_to(ROOT).parts) for it in ROOT.glob("kernels/**/catalog.toml")
]
PLAIN = {"kernels.spec", "kernels.encoding"}
SCOPES = [f"kernels.primitives.{it}" for it in ("dsl", "warp", "block", "select")]
BELOW = {
    **{it: {*PLAIN, *SCOPES[:i]} for i, it in enumerate(SCOPES)},
    **{it: {*PLAIN, *SCOPES} for it in FAMILIES},
    "kernels.toolchain": {*PLAIN, SCOPES[0]},
    "jax_topk._runtime": set(),
    "jax_topk._reference": {"jax_topk._bits", "jax_topk._ranges"},
    "jax_topk._plans": {"jax_topk._runtime", "jax_topk._reference"},
    "jax_topk._ops": {
        f"jax_topk._{it}" for it in ("runtime", "reference", "plans", "bits", "ranges")
    },
}


def imported(path):
    """Our own modules that a file names, each shortened to its layer."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                parts = [it for it in parts if it]
                if parts[0] in ("kernels", "jax_topk", "tests", "benchmarks"):
                    is_nested = parts[:2] in (["kernels", "primitives"], ["kernels", "topk"])
                    yield ".".join(parts[: 2 + is_nested])


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    folder = (ROOT if layer.startswith("kernels") else PACKAGE.parent) / layer.replace(".", "/")
    used = {name for path in folder.rglob("*.py") for name in imported(path)}
    assert layer in used and used - {layer} <= BELOW[layer]
