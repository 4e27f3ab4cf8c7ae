"""What an NVIDIA GPU is asked to run. Lowering for CUDA needs no GPU."""

import linecache
import re
import warnings
from functools import partial

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk import topk
from tests.support.reference import cuda_text, launches, loss

pytestmark = pytest.mark.versions


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def scalar(x, **options):
    return loss(topk(x, 8, True, **options)[0])


@pytest.mark.parametrize("shape", [(256,), (3, 5, 255), (2, 50257)])
def test_one_custom_call_each_way(shape):
    assert launches(scalar, array(*shape)) == 1
    text = cuda_text(jax.grad(scalar), array(*shape))
    assert text.count("custom_call @jax_topk_launch_v2") == 2
    assert "top_k" not in text and "stablehlo.scatter" not in text


def test_nested_vmap_is_one_launch():
    mapped = jax.vmap(jax.vmap(jax.grad(scalar), 1), 2)
    assert launches(mapped, array(64, 3, 5)) == 2
    assert "stablehlo.while" not in cuda_text(mapped, array(64, 3, 5))


def test_smallest_makes_no_pass_over_the_input():
    text = cuda_text(partial(topk, k=8, mode="smallest"), array(4, 256))
    assert set(re.findall(r"stablehlo\.(\w+)", text)) == {"custom_call", "optimization_barrier"}


def test_select_by_has_the_backward_kernel():
    gradient = jax.grad(lambda x, ranking: scalar(x, select_by=ranking))
    assert launches(gradient, array(4, 256), array(4, 256, dtype="float32")) == 2


@pytest.mark.checkpoints
@pytest.mark.next_defaults
@pytest.mark.parametrize("options", [{}, {"forward_mode": True}])
def test_winners_saved_by_name_are_not_selected_again(options):
    def count(policy):
        saved = jax.checkpoint(partial(scalar, **options), policy=policy)
        jaxpr = jax.make_jaxpr(jax.value_and_grad(saved))(array(4, 256))
        return launches(jax.extend.core.jaxpr_as_fun(jaxpr), array(4, 256))

    assert count(jax.checkpoint_policies.save_only_these_names("jax_topk")) == count(None) - 1


@pytest.mark.parametrize("softmax", [False, True])
def test_forward_mode_has_the_backward_kernel(softmax):
    gradient = jax.grad(lambda x: loss(topk(x, 8, softmax, forward_mode=True)[0]))
    assert launches(gradient, array(4, 256)) == 2


def test_other_accelerators_get_one_top_k_of_the_floats():
    lowered = jax.jit(partial(topk, k=8)).trace(array(4, 4096)).lower(lowering_platforms=("tpu",))
    assert re.findall(r"top_k\(.*: (tensor<\w+>) ->", lowered.as_text()) == ["tensor<4x4096xbf16>"]


def test_xla_is_plain_jax_and_silent():
    assert launches(jax.grad(partial(scalar, implementation="xla")), array(4, 256)) == 0


@pytest.mark.parametrize(
    ("x", "k", "reason"),
    [
        (array(2, 2**31), 2**31, "take k up to 2147483647, but k is 2147483648"),
        (array(2, 64, dtype="float64"), 4, "the dtype is float64"),
    ],
)
@jax.enable_x64(True)
def test_no_kernel_gives_one_warning_or_an_error(x, k, reason):
    def gradient(implementation):
        return jax.grad(lambda x: topk(x, k, implementation=implementation)[0].astype(float).sum())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert launches(gradient(None), x) == 0
    (warning,) = caught
    assert reason in str(warning.message) and f"{x.dtype}{list(x.shape)}" in str(warning.message)
    assert "jax.grad(lambda x: topk" in linecache.getline(warning.filename, warning.lineno)
    with pytest.raises(ValueError, match=reason):
        launches(gradient("cuda"), x)


@jax.enable_x64(True)
def test_a_gradient_with_no_kernel_warns_though_the_ranking_has_one():
    gradient = jax.grad(lambda x, by: topk(x, 4, select_by=by)[0].astype(float).sum())
    with pytest.warns(UserWarning, match="the dtype is float64"):
        assert launches(gradient, array(2, 64, dtype="float64"), array(2, 64)) == 1


@jax.enable_x64(True)
def test_the_warning_follows_the_line_although_the_trace_is_shared():
    x = array(3, 64, dtype="float64")
    first = lambda x: topk(x, 4)  # noqa: E731
    second = lambda x: topk(x, 4)  # noqa: E731
    for function in (first, second):
        with pytest.warns(UserWarning, match="float64") as caught:
            launches(function, x)
        assert [it.lineno for it in caught] == [function.__code__.co_firstlineno]


EAGER_CALLS = [
    "jax_topk.topk(x, 3)",
    "jax_topk.lax_top_k(x, 4)",
    "jax_topk.topk_mask(x, 3)",
    "jax_topk.nearest(x, x, 2)",
    "jax_topk.route(x, 3)",
    "jax_topk.threshold(x, top_k=3)",
    "jax_topk.sample(key, x)",
    "jax.vmap(lambda row: jax_topk.topk(row, 5))(x)",
]


@pytest.mark.parametrize("call", EAGER_CALLS)
def test_the_same_eager_call_on_three_lines_compiles_once(call, caplog):
    names = {"jax": jax, "jax_topk": jax_topk, "x": jax.device_put(np.ones((3, 47), np.float32))}
    names["key"] = jax.random.key(0)
    with jax.log_compiles():
        exec("\n".join([call] * 3), names)
    assert sum(it.message.startswith("Compiling") for it in caplog.records) == 1
