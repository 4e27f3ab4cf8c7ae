"""The examples, run as a user runs them: on the GPU if there is one."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests import processes

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(device, name, *arguments, status=0):
    command = ["-W", "error:jax_topk", EXAMPLES / name, *arguments]  # A fallback would warn.
    return processes.finish(processes.start(command, **processes.on(device)), status)


def test_the_model_learns_and_follows_lax(device):
    output = run(device, "train_moe.py", "--steps", 60, "--tokens", 256)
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


def test_samples_come_from_the_best_fifty(device):
    ranks = [int(rank) for rank in re.findall(r"has rank (\d+)", run(device, "sample.py"))]
    assert len(ranks) == 8 and 1 < max(ranks) <= 50


def test_each_query_finds_its_source(device):
    assert len(re.findall(r"near (\d+): found \1 ", run(device, "nearest_neighbours.py"))) == 8
