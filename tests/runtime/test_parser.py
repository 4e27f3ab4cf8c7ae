"""Fuzzes the bridge's parser under AddressSanitizer and UBSan. `--fuzz-inputs` sets how long."""

import re
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest

from jax_topk import _plans
from jax_topk._plans.target import by_row_count
from jax_topk._runtime import manifest, program
from kernels.toolchain.bridge import compiled
from tests.runtime.test_first_format import stored
from tests.support import coverage

FLAGS = [
    "-O1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",
]


def without_cubins(data):
    """Shortens each cubin, so that mutations fall on the structure."""
    while found := re.search(rb"\x7fELF", data):
        start = found.start()
        (size,) = struct.unpack_from("<q", data, start - 8)
        data = data[: start - 8] + struct.pack("<q", 8) + b"a cubin." + data[start + size :]
    return data


def second_format(n, k):
    planner = partial(_plans.select, _plans.Problem("float32", n, k))
    archs = list(manifest.installed().architectures)[:2]
    variants = {arch: by_row_count(planner, coverage.target(arch), 50, 140) for arch in archs}
    names = ("x", "values", "indices", "scratch", "bias")
    return program.encode({it: program.Layout(4 * k, it == "bias") for it in names}, variants)


@pytest.mark.parametrize("version", [1, 2])
def test_no_program_with_a_valid_checksum_is_unsafe(version, tmp_path, request):
    seeds = [stored(f"{name}.program") for name in ("short", "long", "backward")]
    if version == 2:
        seeds = [second_format(256, 8), second_format(151936, 50)]
    for i, seed in enumerate(seeds):
        (tmp_path / str(i)).write_bytes(without_cubins(seed))
    fuzzer = compiled(Path(__file__).with_name("parser_fuzzer.cc"), "parser_fuzzer", FLAGS)
    count = request.config.getoption("--fuzz-inputs")
    command = [fuzzer, str(count), str(version), *sorted(tmp_path.iterdir())]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = {name: int(times) for name, times in map(str.split, result.stdout.splitlines())}
    print(outcomes)
    assert outcomes.keys() == {"accepted", "refused"} and min(outcomes.values()) > count / 20
