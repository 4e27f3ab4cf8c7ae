"""Programs that outlive their process: `jax.export` and the persistent compilation cache."""

import hashlib
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk._reference import oracle
from jax_topk._runtime import manifest, program
from tests.support import inputs, processes, reference
from tests.support.reference import both_ways


def exported(function, shape, platforms):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    export = jax.export.export(
        jax.jit(function), platforms=platforms, disabled_checks=jax_topk.EXPORT_CHECKS
    )
    return export(spec)


def call_stored_program(path, n):
    stored = jax.export.deserialize(bytearray(Path(path).read_bytes()))
    manifest.BUILT = Path(path).parent  # No cubin is there: the program must carry its own.
    for rows in (1, 7, 300):
        x = inputs.normal((rows, int(n)))
        actual, expected = (
            both_ways(f)(x) for f in (stored.call, partial(reference.topk, k=5, softmax=True))
        )
        reference.assert_trees_close(actual, expected)
    print("round trip")


@pytest.mark.parametrize("n", [pytest.param(256, marks=pytest.mark.versions), 70001])
def test_a_symbolic_batch_and_its_gradient_in_a_fresh_process(device, n, tmp_path):
    """One export serves both platforms. A fallback on CUDA would warn, which is an error here."""
    stored = exported(partial(jax_topk.topk, k=5, softmax=True), f"b, {n}", ("cpu", "cuda"))
    assert stored.mlir_module().count("@jax_topk_launch_v2") == 1
    (tmp_path / "program").write_bytes(stored.serialize(vjp_order=1))
    assert "round trip" in processes.call(
        call_stored_program, tmp_path / "program", n, **processes.on(device)
    )


@pytest.mark.versions
def test_an_export_carries_every_built_architecture():
    text = exported(partial(jax_topk.topk, k=5), "b, 256", ("cuda",)).mlir_module()
    assert text.count(r"\7FELF") == len(manifest.installed().architectures)


@pytest.mark.versions
def test_a_symbolic_length_falls_back_with_a_warning(device):
    with pytest.warns(UserWarning, match="need a fixed length and k"):
        stored = exported(partial(jax_topk.topk, k=5), "b, n + 5", ("cpu", "cuda"))
    x = inputs.normal((3, 40))
    oracle.check_forward(x, 5, stored.call(x))


@pytest.mark.versions
def test_the_stored_encoding_has_not_changed(tmp_path):
    """Exports hold these bytes under this target. A new encoding needs a new target beside it."""
    (tmp_path / "sm_90").mkdir()
    (tmp_path / "sm_90" / "name.cubin").write_bytes(b"cubin")
    digest = hashlib.sha256(b"cubin").hexdigest()
    entry = {
        "threads": 64,
        "shared_bytes": ["+", 9, "c"],
        "parameters": [["a", 8], ["b", 8], ["c", 4], ["d", 4], ["e", 4]],
        "cubins": {"sm_90": {"sha256": digest, "symbol": "f"}},
    }
    arguments = {"c": 7, "a": program.Buffer("y"), "b": program.ROWS, "d": -2, "e": 1.5}
    launch = program.Launch(manifest.Kernel("name", entry, tmp_path), arguments, 5, 6, 3)
    plans = {program.ANY_ROWS: program.Plan([launch])}
    fields = [2, 12, 0, 4, 1, 1, 90, 1, 4, b"name", 64, digest.encode(), 1, b"f", 5, b"cubin"]
    fields += [1, 2**63 - 1, 1, 0, 64, 16, 5, 6, 3, 0, 5, 1, 1, 2, 0, 0, 7, 0, -2, 0, 0x3FC00000]
    body = b"".join(f if isinstance(f, bytes) else np.int64(f).tobytes() for f in fields)
    buffers = {"x": program.Layout(12), "y": program.Layout(4, shared=True)}
    assert program.encode(buffers, {"sm_90": plans})[8:] == hashlib.sha256(body).digest() + body


def count_cache_hits(directory):
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    implementation = "cuda" if jax.default_backend() == "gpu" else None
    x = inputs.normal((3, 70001))
    results = jax.jit(both_ways(partial(jax_topk.topk, k=5, implementation=implementation)))(x)
    oracle.check_forward(x, 5, results[:2])
    print(events.count("/jax/compilation_cache/cache_hits"))


@pytest.mark.versions
def test_a_second_process_hits_the_persistent_cache(device, tmp_path):
    hits = [
        int(processes.call(count_cache_hits, tmp_path, **processes.on(device))) for _ in range(2)
    ]
    assert hits == [0, 1]
