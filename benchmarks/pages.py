"""The Python in the manual's pages, so that what is tested and timed is what users copy."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jax_topk

ROOT = Path(__file__).parents[1]


def _blocks(page: Path) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def python_of(page: Path) -> str:
    return "\n".join(_blocks(page))


@cache
def recipes(with_flax: bool = False) -> dict[str, Any]:
    """All that docs/recipes.md defines, by name."""
    return recipes_on(jax_topk, with_flax)


def recipes_on(library: Any, with_flax: bool = False) -> dict[str, Any]:
    """The same, calling another library in place of jax_topk."""
    names: dict[str, Any] = {"__name__": "recipes"}
    for block in _blocks(ROOT / "docs" / "recipes.md"):
        if with_flax or "from flax" not in block:
            exec(block, names)
    names["jax_topk"] = library
    return names
