"""Runs a test module's function in a fresh Python process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax_topk

# The package first, so that an installed one is not hidden by the checkout's.
_PATH = [str(Path(jax_topk.__file__).parents[1]), str(Path(__file__).parents[2])]


def on(device):
    """The environment that makes a process use this device's platform."""
    return {"JAX_PLATFORMS": "cpu"} if device.platform == "cpu" else {}


def start(arguments, **environment):
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, _PATH + inherited)), **environment}
    return subprocess.Popen(
        [sys.executable, "-P", *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def streams(process, status=0):
    """What the process printed to each. It must end with `status`, and so not by a signal."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output, errors


def finish(process, status=0):
    """Its output, and its errors too if it should fail."""
    output, errors = streams(process, status)
    return output + (errors if status else "")


def finish_quietly(process):
    """Its output. Nothing may have warned it of our calls, as XLA does from C++."""
    output, errors = streams(process)
    assert not re.search("(?i)jax_topk|custom.?call|fusion|barrier", errors), errors
    return output


def calling(function, *arguments):
    """The command line that calls `function`, with arguments as strings."""
    name = function.__name__
    return [
        "-c",
        f"import sys; from {function.__module__} import {name}; {name}(*sys.argv[1:])",
        *arguments,
    ]


def call(function, *arguments, **environment):
    return finish(start(calling(function, *arguments), **environment))
