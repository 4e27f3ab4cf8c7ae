"""The kernels that ship. Every folder with a catalog.toml is a family."""

import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any

from kernels.spec import FLOATS, Spec


def declared() -> list[Spec]:
    """A kind's table is a list of configurations, or has one list for each width."""
    specs = []
    root = Path(__file__).parents[2]
    for path in sorted(root.glob("kernels/**/catalog.toml")):
        members = vars(import_module(".".join(path.parent.relative_to(root).parts))).values()
        classes: dict[str, Any] = {
            vars(it)["kind"]: it for it in members if isinstance(it, type) and "kind" in vars(it)
        }
        for kind, table in tomllib.loads(path.read_text()).items():
            for bits in dict.fromkeys(FLOATS.values()):
                for row in table if isinstance(table, list) else table[f"bits{bits}"]:
                    fields = {
                        name: tuple(v) if isinstance(v, list) else v for name, v in row.items()
                    }
                    specs += classes[kind].listed(bits, **fields)
    return specs
