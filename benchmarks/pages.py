"""The Python in the manual's pages, so that what is tested and timed is what users copy."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jax_topk

ROOT = Path(__file__).parents[1]


def python_of(page: Path) -> str:
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join(blocks)


@cache
def recipes(with_flax: bool = False) -> dict[str, Any]:
    """All that docs/recipes.md defines, by name."""
    return recipes_on(jax_topk, with_flax)


def recipes_on(library: Any, with_flax: bool = False) -> dict[str, Any]:
    """The same, calling another library in place of jax_topk."""
    names: dict[str, Any] = {"__name__": "recipes"}
    code = python_of(ROOT / "docs" / "recipes.md")
    exec(code if with_flax else code.partition("from flax")[0], names)
    names["jax_topk"] = library
    return names
