"""Runs the CUDA lowering on CPU devices, in a process of its own, with a handler from here."""

import ctypes
from functools import partial
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_topk import _bridge, _lowering, _primitives
from kernels import bridge


def build(directory):
    for source, library in (("stand_in.cc", "stand_in.so"), ("fake_driver.cc", "libcuda.so.1")):
        bridge.compile_library(Path(__file__).with_name(source), directory / library)


def install(directory, handler):
    """`handler` is "compute" or "launch"; see stand_in.cc."""
    function = getattr(ctypes.CDLL(f"{directory}/stand_in.so"), handler)
    jax.ffi.register_ffi_target(_bridge.TARGET, jax.ffi.pycapsule(function), platform="cpu")
    rules = {_primitives.topk_p: _lowering.forward, _primitives.scatter_p: _lowering.backward}
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, partial(rule, "cuda"), platform="cpu")
