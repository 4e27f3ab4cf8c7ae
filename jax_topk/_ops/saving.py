"""Operations whose results a `jax.checkpoint` policy can save, by the name "jax_topk".

`jax_remat3` sees no name inside a derivative rule. So there the results are computed and named
first, and then join the operands. A call that is given its results only recalls them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_topk._ops.operation import Arrays, Operation

Operands = dict[str, Array | None]


class SavedOperation(Operation):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._recall = Operation(
            f"{self.name}_recall", self.results, self._given, None, self.shared
        )

    def __call__(self, options: Any, **operands: Array | None) -> Arrays:
        is_recalled = self._names(options)[0] in operands
        return (self._recall if is_recalled else super().__call__)(options, **operands)

    def named(self, options: Any, **operands: Array | None) -> list[Array]:
        return [checkpoint_name(result, "jax_topk") for result in self(options, **operands)]

    def ahead(self, options: Any, **operands: Array | None) -> Operands:
        """The operands after the first, with any results. Use it outside every derivative rule."""
        _, *rest = operands.items()
        if jax.config.values.get("jax_remat3"):
            fixed = {name: lax.stop_gradient(it) for name, it in operands.items()}
            rest += zip(self._names(options), self.named(options, **fixed), strict=True)
        return dict(rest)

    def define_jvp(self, rule: Callable[..., tuple[Arrays, Sequence[Any]]]) -> None:
        super().define_jvp(rule)
        self._recall.define_jvp(rule)

    def _names(self, options: Any) -> list[str]:
        return [column.name for column in self.results(options)]

    def _given(self, options: Any, _: str | None, **operands: Array) -> Arrays:
        return [operands[name] for name in self._names(options)]
