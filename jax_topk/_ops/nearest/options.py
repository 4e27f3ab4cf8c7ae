"""The options of a search, and the selections that every step of it makes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays
from jax_topk._ops.topk.select import Selection, select
from jax_topk._reference import plain
from jax_topk._runtime.custom_call import Column


class Search(NamedTuple):
    k: int
    metric: str
    dispatch: Dispatch

    def results(self, **_: Any) -> list[Column]:
        return [Column("scores", self.k, jnp.float32), Column("indices", self.k, jnp.int32)]

    def blank(self, queries: Array) -> Arrays:
        """Zeros with the types of the results."""
        shape = *queries.shape[:-1], self.k
        return [jnp.zeros_like(queries, it.dtype, shape) for it in self.results()]

    def least(self, costs: Array, sorted: bool = True) -> Arrays:
        """The k least and their places. Even unsorted, equal ones are in the order of those."""
        return select(Selection(self.k, False, True, sorted, self.dispatch), x=costs)

    def in_order(self, indices: Array) -> Array:
        return self.least(indices)[0]

    def winners(self, scores: Array, indices: Array, costs: Array) -> Arrays:
        """Among candidates whose equal costs are in index order."""
        _, places = self.least(costs)
        return [plain.gather(scores, places), plain.gather(indices, places)]
