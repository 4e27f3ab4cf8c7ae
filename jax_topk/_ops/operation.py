"""A primitive over rows. Every function shares its rules for batching, sharding and lowering."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_topk._ops.launch import Launch as Launch
from jax_topk._ops.launch import architectures
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.manifest import NoKernel

Arrays = Sequence[Array]
ALL: list["Operation"] = []


@dataclass(eq=False)
class Operation:
    """Call it as `operation(options, name=array, ...)`. An operand that is None is left out.

    `options` is a hashable record with a `dispatch`. The operands have the same leading axes, and
    so do the results. Those named in `shared` are vectors that every row reads.
    """

    name: str
    results: Callable[..., Sequence[Column]]  # (options, **operand types)
    plain: Callable[..., Arrays]  # (options, platform, **operands)
    kernels: Callable[..., Arrays] | None = None  # (options, launch, **operands), or NoKernel
    shared: Sequence[str] = ()
    composed: bool = False  # Whether `kernels` is mostly plain JAX, which must stay on each shard.
    primitive: Primitive = field(init=False)

    def __post_init__(self) -> None:
        self.primitive = Primitive(self.name)
        self.primitive.multiple_results = True
        self.primitive.def_impl(self._run_eagerly)
        self.primitive.def_abstract_eval(self._result_types)
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        for platform in (None, "cpu", "cuda", "rocm"):
            mlir.register_lowering(self.primitive, partial(self.lower, platform), platform=platform)
        ALL.append(self)

    def __call__(self, options: Any, **operands: Array | None) -> Arrays:
        given = {name: array for name, array in operands.items() if array is not None}
        return self.primitive.bind(*given.values(), names=tuple(given), options=options)

    def define_jvp(self, rule: Callable[..., tuple[Arrays, Sequence[Any]]]) -> None:
        """`rule(options, primals, tangents)` takes two dicts, and gives results and tangents."""

        def by_position(primals: Arrays, tangents: Arrays, *, names: Any, options: Any) -> Any:
            return rule(options, _named(names, primals), _named(names, tangents))

        ad.primitive_jvps[self.primitive] = by_position

    def define_transpose(self, rule: Callable[..., Array]) -> None:
        """For one result that is linear in the first operand: `rule(options, its cotangent,
        **operands)` gives the first operand's. That operand comes as its type.
        """

        def by_position(cotangents: Any, first: Any, *rest: Array, names: Any, options: Any) -> Any:
            operands = _named(names, [first.aval, *rest])
            pulled = rule(options, ad.instantiate_zeros(*cotangents), **operands)
            return [pulled, *[None] * len(rest)]

        ad.primitive_transposes[self.primitive] = by_position

    def define_pruning(self, rule: Callable[[Any, Sequence[bool]], Any]) -> None:
        """`rule(options, whether each result is used)` gives the options that suffice.

        A pruned call may yet be differentiated, so the JVP rule must ask for its results again.
        """

        def prune(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
            equation = rest[-1]  # What comes before it differs between versions of jax.
            params = {**equation.params, "options": rule(equation.params["options"], used)}
            kept = equation.replace(params=params) if any(used) else None
            return [any(used)] * len(equation.invars), kept

        with suppress(ImportError, AttributeError):  # JAX may drop it. Calls then write it all.
            import_module("jax.interpreters.partial_eval").dce_rules[self.primitive] = prune

    def _run_eagerly(self, *operands: Array, **params: Any) -> Arrays:
        with jax.disable_jit(False):
            return _jitted(self.primitive, **params)(*operands)

    def _result_types(self, *operands: Any, names: Sequence[str], options: Any) -> list[Any]:
        columns = self.results(options, **_named(names, operands))
        return [column.beside(operands[0]) for column in columns]

    def _batch(self, axis: Any, operands: Arrays, dims: Sequence[Any], **params: Any) -> Any:
        """A mapped axis is one more leading axis, so any nesting of vmap stays one call.

        Mapping over a shared operand is the exception, and becomes a loop.
        """
        names, options = params["names"], params["options"]
        if all(dim is None for dim in dims):
            results = self.primitive.bind(*operands, **params)
            return results, [None] * len(results)
        mapped = {
            name: batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
            for name, operand, dim in zip(names, operands, dims, strict=True)
            if dim is not None or name not in self.shared
        }

        def call(part: Mapping[str, Array]) -> Arrays:
            return self(options, **{**_named(names, operands), **part})

        results = lax.map(call, mapped) if mapped.keys() & self.shared else call(mapped)
        return results, [0] * len(results)

    def lower(
        self,
        platform: str | None,
        ctx: Any,
        *operands: Any,
        names: Sequence[str],
        options: Any,
    ) -> Any:
        """The kernels on NVIDIA GPUs, and plain JAX everywhere else."""

        def lowered(function: Callable[..., Arrays]) -> Any:
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

        def on_kernels(*arrays: Array) -> Arrays:
            assert self.kernels
            return self.kernels(options, Launch(ctx, self.shared), **_named(names, arrays))

        def in_plain_jax(*arrays: Array) -> Arrays:
            return list(self.plain(options, platform, **_named(names, arrays)))

        wanted = self.kernels and _wants_kernels(options.dispatch.implementation, platform, ctx)
        if all(0 in aval.shape for aval in ctx.avals_out):
            return lowered(lambda *_: [jnp.zeros(it.shape, it.dtype) for it in ctx.avals_out])
        if wanted and not any(0 in aval.shape for aval in ctx.avals_in):
            try:
                if not self.composed:
                    return lowered(on_kernels)
                architectures(ctx, ctx.avals_in[0])  # Its steps must not fall back one by one.
                return lowered(_on_each_shard(on_kernels, ctx))
            except NoKernel as reason:
                options.dispatch.fall_back(reason)
        return lowered(_on_each_shard(in_plain_jax, ctx))


def zero_tangent(array: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _named(names: Sequence[str], items: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, items, strict=True))


@lru_cache(maxsize=256)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., Any]:
    return jax.jit(partial(primitive.bind, **params))


def _wants_kernels(implementation: str | None, platform: str | None, ctx: Any) -> bool:
    if implementation == "cuda" and platform != "cuda":
        platforms = ctx.module_context.platforms
        if "cuda" in platforms:
            raise ValueError(
                "implementation='cuda' cannot run on every platform that this program is lowered "
                f"for: {', '.join(platforms)}. Pass implementation=None, which uses the kernels on "
                "CUDA and plain JAX on the others, or export for platforms=('cuda',)."
            )
        raise ValueError(
            "implementation='cuda' needs an NVIDIA GPU, but this call is compiled for another "
            "platform. Install jax[cuda12] or jax[cuda13], or pass implementation=None."
        )
    return platform == "cuda" and implementation != "xla"


def _on_each_shard(function: Callable[..., Arrays], ctx: Any) -> Callable[..., Arrays]:
    """Keeps explicitly sharded rows local, where XLA's own top-k would gather them."""
    sharding = ctx.avals_in[0].sharding
    axes = frozenset(jax.tree.leaves(tuple(sharding.spec)))
    if not axes:
        return function
    return jax.shard_map(
        function,
        mesh=sharding.mesh,
        in_specs=tuple(aval.sharding.spec for aval in ctx.avals_in),
        out_specs=[aval.sharding.spec for aval in ctx.avals_out],
        axis_names=axes,
    )
