"""The public function's arguments, results and errors."""

import doctest
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_topk
from jax_topk import _lax_top_k, _mask, _nearest, _route, _sampling, _topk
from jax_topk._reference import oracle, plain
from tests.support import inputs, processes, reference

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (37, 37), (300, 9)])
def test_matches_the_oracle(topk, dtype, mode, softmax, n, k):
    x = inputs.rows(48, n, dtype).reshape(2, 24, n)
    oracle.check_forward(x, k, topk(x, k, softmax, mode=mode), softmax, mode == "smallest")


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize("platform", ["cuda", pytest.param(None, marks=pytest.mark.versions)])
@pytest.mark.parametrize("n", [100, 1023, 40001])
def test_each_plain_path_matches_the_oracle(device, dtype, smallest, platform, n):
    if platform is None and device.platform == "gpu":
        platform = "rocm"
    x = inputs.rows(32, n, dtype)
    # This is a TPU's path. Before jax 0.12, the CPU's own top-k ties the NaNs of bfloat16.
    if platform is None and dtype == "bfloat16" and jax.__version_info__ < (0, 12):
        x = np.where(np.isnan(oracle.wide(x)), x.dtype.type(np.inf), x)
    result = jax.jit(lambda x: plain.topk(x, 9, smallest, platform))(x)
    oracle.check_forward(x, 9, result, smallest=smallest)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_axis(topk, axis):
    x = inputs.normal((5, 6, 7))
    reference.assert_trees_close(topk(x, 3, True, axis=axis), reference.topk(x, 3, True, axis=axis))


def test_unsorted_gives_the_same_set(topk):
    x = inputs.rows(16, 5000, "bfloat16")
    indices = np.sort(topk(x, 200, sorted=False)[1])
    np.testing.assert_array_equal(indices, np.sort(oracle.indices(x, 200)))


@pytest.mark.parametrize("dtype", [*inputs.DTYPES, "int32"])
@pytest.mark.parametrize("ranking_dtype", inputs.DTYPES)
def test_select_by_ranks_in_its_own_dtype(topk, dtype, ranking_dtype):
    x, ranking = 9 * inputs.normal((16, 50), dtype), inputs.rows(16, 50, ranking_dtype)
    values, indices = topk(x, 5, select_by=ranking, mode="smallest")
    np.testing.assert_array_equal(indices, oracle.indices(ranking, 5, smallest=True))
    np.testing.assert_array_equal(
        values, np.take_along_axis(x, np.asarray(indices), -1), strict=True
    )


OTHER_DTYPES = "bool int8 int16 int32 int64 uint8 uint32 uint64 float64 float8_e4m3fn float8_e5m2"


@pytest.mark.parametrize("dtype", OTHER_DTYPES.split())
@pytest.mark.filterwarnings("ignore:jax_topk uses plain JAX")
def test_other_dtypes_give_the_results_of_lax(implementation, dtype):
    topk = partial(jax_topk.topk, implementation=None if "64" in dtype else implementation)
    with jax.enable_x64(True):
        raw = np.random.default_rng(0).integers(-9, 9, (5, 40))
        x = jnp.asarray((raw > 0 if dtype == "bool" else raw).astype(jnp.dtype(dtype)))
        for actual, expected in zip(topk(x, 7), lax.top_k(x, 7), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        host = np.asarray(x)
        ascending = np.argsort(host.astype(float) if "float" in dtype else host, kind="stable")
        values, indices = topk(x, 7, mode="smallest")
        np.testing.assert_array_equal(indices, ascending[:, :7])
        np.testing.assert_array_equal(values, np.take_along_axis(host, ascending[:, :7], -1))


@pytest.mark.parametrize("dtype", ["int4", "int8", "uint8", "int16", "uint16", "int32", "uint32"])
@pytest.mark.parametrize("n", [300, 5000])
def test_integers_over_their_whole_range(topk, dtype, n):
    limits = jnp.iinfo(dtype)
    wide = np.random.default_rng(0).integers(limits.min, limits.max, (3, n), endpoint=True)
    wide[:, 5:9] = limits.min, limits.max, limits.min, limits.max
    for mode, sign in (("largest", -1), ("smallest", 1)):
        values, indices = topk(wide.astype(jnp.dtype(dtype)), 40, mode=mode)
        np.testing.assert_array_equal(indices, np.argsort(sign * wide, kind="stable")[:, :40])
        assert values.dtype == dtype
        assert values.tolist() == np.take_along_axis(wide, np.asarray(indices), -1).tolist()


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn"])
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_8_bit_floats_rank_by_their_bits_nans_included(topk, dtype, mode):
    x = np.random.default_rng(0).permutation(512).astype(np.uint8).view(jnp.dtype(dtype))
    oracle.check_forward(x, 512, topk(x, 512, mode=mode), smallest=mode == "smallest")


def test_the_gradient_of_an_8_bit_float(topk):
    x = jnp.array([1, 4, 2, 3], "float8_e5m2")
    _, pull_back = jax.vjp(lambda x: topk(x, 2)[0], x)
    assert pull_back(jnp.array([0.5, 2], x.dtype))[0].tolist() == [0, 0.5, 0, 2]


@pytest.mark.filterwarnings("ignore:jax_topk uses plain JAX")
def test_float64_softmax_and_gradient_stay_in_float64(device):
    with jax.enable_x64(True):
        x = np.random.default_rng(0).normal(size=(4, 30))
        ours, theirs = (
            jax.value_and_grad(lambda x, f=f: reference.loss(f(x, 5, True)[0]))(x)
            for f in (jax_topk.topk, reference.topk)
        )
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-11), ours, theirs)


def test_kernels_with_64_bit_mode_on(topk):
    with jax.enable_x64(True):
        x = inputs.normal((4, 30))
        oracle.check_forward(x, 5, topk(x, 5, True), with_softmax=True)
        assert jax.grad(lambda x: topk(x, 5)[0].sum())(x).dtype == "float32"


def test_without_jit(topk):
    with jax.disable_jit():
        assert topk(X, np.int64(1))[1].tolist() == [[3]] * 3


def test_an_axis_of_length_zero(topk):
    assert topk(jnp.ones((3, 0)), 0)[1].shape == (3, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": -1}, ValueError, "k must be from 0 to the axis's length, 4, but is -1"),
        ({"k": 4, "axis": 0}, ValueError, "length, 3, but is 4"),
        ({"k": 2.0}, TypeError, "k must be an integer, but got 2.0"),
        ({"k": True}, TypeError, "k must be an integer, but got True"),
        ({"x": 1.0}, ValueError, "x must have at least one axis"),
        ({"x": X + 0j}, TypeError, "x must be real.*complex64"),
        ({"x": [1.0, 2.0]}, TypeError, "x must be an array, but got list"),
        ({"axis": 2}, ValueError, r"axis must be from -2 to 1 for shape \(3, 4\), but is 2"),
        ({"axis": None}, TypeError, "axis must be an integer"),
        ({"mode": "max"}, ValueError, "mode must be one of 'largest', 'smallest', but got 'max'"),
        ({"implementation": "triton"}, ValueError, "implementation must be one of None, 'cuda'"),
        ({"softmax": -1}, TypeError, "softmax must be a static True or False, but got -1"),
        ({"sorted": "no"}, TypeError, "sorted must be a static True or False"),
        ({"x": X > 1, "softmax": True}, TypeError, "needs a floating-point x, but x is bool"),
        ({"select_by": X[0]}, ValueError, r"select_by must have x's shape, \(3, 4\), but has"),
        ({"select_by": X + 0j}, TypeError, "select_by must be real"),
        ({"axis_name": "model"}, ValueError, "enclosing shard_map or vmap, but is 'model'"),
        ({"axis_name": ["a"]}, TypeError, r"axis_name must be the name .* got \['a'\]"),
        ({"axis_name": {"a"}}, TypeError, "axis_name must be the name .* got {'a'}"),
        ({"axis_name": 0}, TypeError, "axis_name must be the name .* got 0.*pass axis"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.topk(**{"x": X, "k": 2, **arguments})


def test_a_traced_k():
    with pytest.raises(TypeError, match=r"k must be a static integer.*static_argnames"):
        jax.jit(jax_topk.topk)(X, 2)


def test_an_axis_too_long_for_int32():
    with pytest.raises(ValueError, match="int32 indices"):
        jax.eval_shape(partial(jax_topk.topk, k=1), jax.ShapeDtypeStruct((2**31 + 1,), "float16"))


def force_the_kernels():
    with pytest.raises(ValueError, match="implementation='cuda' needs an NVIDIA GPU"):
        jax_topk.topk(X, 2, implementation="cuda")
    forced = jax.jit(partial(jax_topk.topk, k=2, implementation="cuda"))
    with pytest.raises(ValueError, match=r"cannot run on every platform .*: cpu, cuda"):
        jax.export.export(forced, platforms=("cpu", "cuda"))(X)
    print("refused")


def test_forcing_the_kernels_on_a_cpu():
    """In a process without the emulator."""
    assert "refused" in processes.call(force_the_kernels, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("module", [_topk, _mask, _lax_top_k, _route, _sampling, _nearest])
def test_the_docstring_example(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
