"""The examples, run as a user runs them: on the GPU if there is one."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support import processes

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(device, name, *arguments, status=0):
    command = ["-W", "error:jax_topk", EXAMPLES / name, *arguments]  # A fallback would warn.
    process = processes.start(command, **processes.on(device))
    return processes.finish(process, status) if status else processes.finish_quietly(process)


@pytest.mark.parametrize("router", ["softmax", "deepseek"])
def test_the_model_learns_and_follows_lax(device, router):
    output = run(device, "train_moe.py", "--steps", 60, "--tokens", 256, "--router", router)
    assert ("CUDA kernels" in output) == (device.platform == "gpu")
    ours, theirs = np.array(re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE), float).T
    assert ours[-1] < 0.65 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.02)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_text_that_is_missing_or_too_short(device, tmp_path):
    text = tmp_path / "text"
    assert "cannot read --text" in run(device, "train_moe.py", "--text", text, status=2)
    text.write_text("short")
    assert "needs over 8 bytes" in run(device, "train_moe.py", "--text", text, status=2)


def test_each_request_samples_by_its_own_settings(device):
    found = re.findall(r"has rank (\d+) of (\d+) kept", run(device, "sample.py"))
    ranks, kept = np.array(found, int).T
    assert (ranks <= kept).all() and ranks.max() > 1
    assert kept[[0, 1, 5]].tolist() == [1, 50, 151936] and kept[2] <= 20 and kept[3] > 4096


def test_each_query_finds_its_source(device):
    smaller = ["--vectors", 50_000] * (device.platform == "cpu")
    output = run(device, "nearest_neighbours.py", *smaller)
    assert len(re.findall(r"near (\d+): found \1 ", output)) == 8
    assert "1024 of 1024 queries found their source" in output


def test_neighbours_far_from_the_origin_faiss_5285(device):
    search = runpy.run_path(EXAMPLES / "nearest_neighbours.py")["search"]
    points = np.float32([[1e4 + i, 1e4] for i in range(16)])
    distances, ids = search(points[-1:], points)
    assert ids[0].tolist() == [*range(15, 5, -1)]
    assert distances[0].tolist() == [i * i for i in range(10)]
