"""What only the second format can say, proved on two small kernels that are written in PTX."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Operation
from jax_topk._runtime import manifest
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.program import SCRATCH, Buffer, Launch, Plan
from tests.support import inputs, planning
from tests.support.reference import COLLECTIVE, mesh_of

PARAMETERS = {"source": 8, "bias": 8, "target": 8, "scale": 4, "offset": 4}
# Each row has two blocks of 32 threads: target = source * scale + bias + offset + rank in cluster.
PTX = """.version 7.8
.target sm_90
.address_size 64
.visible .entry jax_topk_probe_0(
  .param .u64 probe_param_0,
  .param .u64 probe_param_1,
  .param .u64 probe_param_2,
  .param .f32 probe_param_3,
  .param .u32 probe_param_4
)
.reqntid 32, 1, 1
{
  .reg .b32 %r<9>; .reg .b64 %rd<5>;
  griddepcontrol.wait;
  mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; mad.lo.s32 %r2, %r1, 32, %r0; and.b32 %r3, %r2, 63;
  ld.param.b64 %rd0, [probe_param_0]; mad.wide.u32 %rd0, %r2, 4, %rd0; ld.global.b32 %r4, [%rd0];
  ld.param.b64 %rd1, [probe_param_1]; mad.wide.u32 %rd1, %r3, 4, %rd1; ld.global.b32 %r5, [%rd1];
  ld.param.b32 %r6, [probe_param_3]; fma.rn.f32 %r4, %r4, %r6, %r5;
  ld.param.b32 %r7, [probe_param_4]; mov.u32 %r8, %cluster_ctarank; add.s32 %r7, %r7, %r8;
  cvt.rn.f32.s32 %r7, %r7; add.f32 %r4, %r4, %r7;
  ld.param.b64 %rd2, [probe_param_2]; mad.wide.u32 %rd2, %r2, 4, %rd2; st.global.b32 [%rd2], %r4;
  ret;
}
"""


class Probe(NamedTuple):
    kernel: manifest.Kernel
    dispatch: Dispatch = Dispatch("cuda")

    def plan(self, target, rows):
        def arguments(*values):
            return dict(zip(PARAMETERS, values, strict=True))

        bias, few = Buffer("bias"), rows <= 2
        first = Launch(
            self.kernel, arguments(Buffer("x"), bias, SCRATCH, -0.5, -3), 1, 2, cluster=2
        )
        second = arguments(SCRATCH, bias, Buffer("y"), 2.0, 100 * few)
        return Plan([first, Launch(self.kernel, second, 1, 2)], scratch_bytes=256)


def expected(x, bias, few=False):
    return 2 * (-0.5 * x + bias - 3 + np.arange(64) // 32) + bias + 100 * few


COLUMNS = [Column("y", 64)]
operation = Operation(
    "probe",
    results=lambda *_, **__: COLUMNS,
    plain=None,
    kernels=lambda probe, launch, **operands: launch(probe.plan, COLUMNS, **operands),
    shared=["bias"],
)


@pytest.fixture
def probe(kernels, tmp_path, monkeypatch):
    if kernels == "emulator":
        planning.skip_without_clusters()
    image = PTX.encode() if kernels == "gpu" else b"\x7fELF"
    facts = {"sha256": hashlib.sha256(image).hexdigest(), "symbol": "jax_topk_probe_0"}
    cubins = dict.fromkeys(manifest.installed().architectures, facts)
    for arch in cubins:
        (tmp_path / arch).mkdir()
        (tmp_path / arch / "probe.cubin").write_bytes(image)
        (tmp_path / arch / "probe.ptx").write_text(PTX)
    monkeypatch.setenv("FAKE_PTX", str(tmp_path))
    entry = {"threads": 32, "shared_bytes": 0, "parameters": PARAMETERS.items(), "cubins": cubins}
    options = Probe(manifest.Kernel("probe", {**entry, "waits": True}, tmp_path))
    return lambda x, bias: operation(options, x=x, bias=bias)[0]


@pytest.mark.parametrize("batch", [(), (5,), (3, 4)])
def test_a_bias_constants_a_cluster_and_a_dependent_launch(probe, batch):
    x, bias = inputs.tied((*batch, 64)), inputs.tied(64, seed=1)
    np.testing.assert_array_equal(jax.jit(probe)(x, bias), expected(x, bias, few=not batch))


def test_vmap_over_the_rows_or_over_the_bias(probe):
    x, biases = inputs.tied((3, 5, 64)), inputs.tied((3, 64), seed=1)
    np.testing.assert_array_equal(jax.vmap(probe, (0, None))(x, biases[0]), expected(x, biases[0]))
    np.testing.assert_array_equal(jax.vmap(probe)(x, biases), expected(x, biases[:, None]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kernels", ["emulator"], indirect=True)
def test_the_bias_is_replicated_and_each_device_picks_the_plan_for_its_own_rows(probe, kind):
    x, bias = inputs.tied((16, 64)), inputs.tied(64, seed=1)
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put(x, P(("data", "model"))), jax.device_put(bias, P())
        compiled = jax.jit(probe).lower(*placed).compile()
        np.testing.assert_array_equal(compiled(*placed), expected(x, bias, few=True))
    assert not COLLECTIVE.findall(compiled.as_text())
