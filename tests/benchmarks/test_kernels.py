"""The roofline model's arithmetic, on programs whose bytes and FLOPs are counted by hand."""

import importlib.util
import re
import subprocess
import sys

import jax
import pytest

from benchmarks.roofline import bounds, hlo, report
from gan_core import ops
from tests.support.plain_ops import sample_normal
from tests.support.processes import ROOT

# In the form that XLA's GPU compiler prints, without layouts and metadata.
PROGRAM = r"""
%scatter_body (a: f32[152,8], b: s32[900,1], c: f32[900,8]) -> f32[152,8] {
  %a = f32[152,8]{1,0} parameter(0)
  %b = s32[900,1]{1,0} parameter(1)
  %c = f32[900,8]{1,0} parameter(2)
  ROOT %d = f32[152,8]{1,0} scatter(%a, %b, %c), update_window_dims={1}, to_apply=%add
}

%identity (e: f32[750000000]) -> f32[750000000] {
  ROOT %e = f32[750000000]{0} parameter(0)
}

%copying (f: f32[750000000]) -> f32[750000000] {
  %f = f32[750000000]{0} parameter(0)
  ROOT %copy = f32[750000000]{0} copy(%f)
}

%loop (g: bf16[5000,10000], h: bf16[10000,7500]) -> bf16[5000,7500] {
  %g = bf16[5000,10000]{1,0} parameter(0)
  %h = bf16[10000,7500]{1,0} parameter(1)
  ROOT %matmul = (bf16[5000,7500]{1,0}, s8[4194304]{0}) custom-call(%g, %h), custom_call_target="__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}
}

ENTRY %main (x: f32[2,9,9,4]) -> f32[] {
  %x = f32[2,9,9,4]{3,2,1,0} parameter(0)
  %dy = f32[2,4,4,6]{3,2,1,0} parameter(1)
  %table = f32[152,8]{1,0} parameter(2)
  %wgrad = (f32[6,3,3,4]{3,2,1,0}, u8[0]{0}) custom-call(%x, %dy), window={size=3x3 stride=2x2}, dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convBackwardFilter"
  %scatter = f32[152,8]{1,0} fusion(%table), kind=kInput, calls=%scatter_body
  %cond = f32[] conditional(%x), true_computation=%copying, false_computation=%identity
  ROOT %while = f32[] while(%x), condition=%test, body=%loop, backend_config={"known_trip_count":{"n":"3"}}
}
"""  # noqa: E501


@pytest.fixture
def kernels():
    return {x.instruction.name: x for x in bounds.list_kernels(hlo.parse_module(PROGRAM), 1 / 16)}


def test_list_kernels_bounds_each_by_its_bytes_flops_or_launch(kernels):
    actual = {name: kernel.bound_seconds for name, kernel in kernels.items()}
    # The copy moves 6 GB once in 16 steps. The matmul has 0.75 TFLOP, and runs three times.
    expected = {"wgrad": 2e-6, "scatter": 2e-6, "copy": 2e-3 / 16, "matmul": 3e-3}
    assert actual == pytest.approx(expected)
    assert kernels["matmul"].byte_count == 2 * (50_000_000 + 75_000_000 + 37_500_000)
    assert kernels["wgrad"].flops == 2 * (2 * 4 * 4) * (3 * 3 * 4 * 6)
    assert kernels["scatter"].scatter_update_count == 7200


def test_format_kind_table_sums_bounds_and_measured_times_by_kind(kernels):
    table = report.format_kind_table(list(kernels.values()), {"matmul": 0.004, "wgrad": 0.001})
    assert "| Convolutions and matmuls | 4 | 0.98 | 2.25 | 3.00 | 5.00 |" in table
    assert "| Gathers and scatters | 1 |" in table
    assert "| Total | 5 | 1.35 | 2.25 | 3.13 | 5.00 |" in table


@pytest.mark.parametrize("stride", [1, 2])
def test_count_flops_gives_a_convolution_and_each_gradient_the_same_count(stride):
    def apply_with_gradients(x, kernel, dy):
        y, vjp_fn = jax.vjp(lambda *inputs: ops.conv(*inputs, stride=stride, padding=1), x, kernel)
        return y, vjp_fn(dy)

    inputs = (
        sample_normal(2, 8, 8, 4),
        sample_normal(3, 3, 4, 6),
        sample_normal(2, 8 // stride, 8 // stride, 6),
    )
    with ops.force_platform("cuda"):
        lowered = jax.jit(apply_with_gradients).lower(*inputs)
    text = lowered.compiler_ir("hlo").get_hlo_module().to_string()
    instructions = [x for group in hlo.parse_module(text).computations.values() for x in group]
    actual = [bounds.count_flops(x) for x in instructions if x.opcode == "convolution"]
    assert actual == [2 * inputs[2].size * 3 * 3 * 4] * 3


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
def test_kernels_command_compiles_a_preset_for_an_h100():
    command = [sys.executable, "-m", "benchmarks.kernels", "demo.py", "--slowest=3"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    kernel_count = re.search(r"\| Total \| ([\d,]+) \|", output)[1]
    assert "H100" in output and int(kernel_count.replace(",", "")) > 100
    assert "Scattered values: 0\n" in output
