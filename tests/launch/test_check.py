"""`launch.check`: it passes on a sound machine, and names each planted fault."""

import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gan_core import ops
from gan_core.checkpoint import orbax_io
from gan_core.ops import winograd
from giraffe_hd_jax.common import losses
from launch import check
from launch.cli import command, model_flags
from launch.self_check import environment, models, op_check
from launch.self_check.results import CheckResult
from tests.launch.linear_model import LinearModel, LinearTrainer
from tests.support.processes import create_host_flags, start_process, wait_for_output

FLAGS = ["--models=giraffe", "--out=check.json"]
NVIDIA_GPU = {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"}
GOOGLE_TPU = {"vendor": "0x1ae0", "device": "0x0063", "class": "0xff0000"}
GOOGLE_NETWORK_CONTROLLER = {"vendor": "0x1ae0", "device": "0x0042", "class": "0x020000"}
requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU backend")


@pytest.fixture(autouse=True)
def _isolate_from_hardware(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "PCI_DIRECTORY", tmp_path / "pci")
    monkeypatch.setattr(environment, "NVIDIA_DRIVER_PATHS", (tmp_path / "nvidiactl",))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", platforms)


@pytest.fixture
def linear_model(monkeypatch):
    monkeypatch.setitem(models.MODELS, "giraffe", LinearModel)
    monkeypatch.setattr(op_check, "OP_CASES", {})


def read_report():
    return json.loads(Path("check.json").read_text())


def run_failing_check():
    """Return the only failure, which both the exit message and the report must have."""
    with pytest.raises(SystemExit) as exit_info:
        command.run(lambda: check.main(FLAGS))
    report = read_report()
    (failure,) = report["failures"]
    assert not report["passed"] and failure.removeprefix("InputError: ") in exit_info.value.code
    return failure


def add_pci_device(attributes):
    directory = environment.PCI_DIRECTORY / "0000:00:04.0"
    directory.mkdir(parents=True)
    for name, value in attributes.items():
        (directory / name).write_text(value + "\n")


def test_main_passes_and_writes_report(linear_model, capsys):
    check.main(FLAGS)
    report = read_report()
    measurements = report["models"]["giraffe"]["measurements"]
    assert report["passed"] and report["versions"]["jax"] == jax.__version__
    assert measurements["images_per_second"] > 0 and measurements["resume_is_bit_identical"]
    assert report["memory"]["host_peak_bytes"] > 1e8
    assert "small models" in capsys.readouterr().out


@requires_cpu
def test_main_names_wrong_convolution(linear_model, monkeypatch):
    # No other test has this shape, so JAX's trace cache neither hides nor spreads the fault.
    case = op_check.OpCase(functools.partial(ops.conv, padding=1), (3, 8, 12, 17), (3, 3, 17, 19))
    monkeypatch.setattr(op_check, "OP_CASES", {"conv 3x3": case})
    kernel_gradient = winograd.compute_kernel_gradient
    monkeypatch.setattr(
        winograd, "compute_kernel_gradient", lambda *args: 1.001 * kernel_gradient(*args)
    )
    assert re.match(
        "conv 3x3: Mismatch with XLA's own ops in float32 kernel gradient: relative error 0.00099",
        run_failing_check(),
    )


@requires_cpu
def test_main_names_wrong_model_gradient(linear_model, monkeypatch):
    def compute_outputs(self, params, inputs, state):
        logits = inputs @ params["linear"]["kernel"]
        wrong_gradient = lambda x: 2 * x - jax.lax.stop_gradient(x)  # noqa: E731
        return {"logits": ops.dispatch(logits, cpu=wrong_gradient, default=lambda x: x)}

    monkeypatch.setattr(LinearModel, "compute_outputs", compute_outputs)
    assert "in float32 linear gradients: relative error 0.99 at kernel" in run_failing_check()


def test_main_names_nan_and_its_step(linear_model, monkeypatch):
    take_step = LinearTrainer.step

    def take_faulty_step(self, state, batch, key, step):
        return take_step(self, state, batch * jnp.where(step == 4, jnp.nan, 1), key, step)

    monkeypatch.setattr(LinearTrainer, "step", take_faulty_step)
    assert run_failing_check() == "giraffe: NaN or infinity in the losses of bfloat16 step 5: loss."


def test_main_names_step_that_changes_no_parameter(linear_model, monkeypatch):
    monkeypatch.setattr(LinearTrainer, "step", lambda self, state, *args: (state, {"loss": 1.0}))
    assert "No parameter changed" in run_failing_check()


def test_main_names_restored_array_that_differs_by_one_bit(linear_model, monkeypatch):
    restore = orbax_io.Checkpoint.to_tree

    def restore_inexactly(self, shapes):
        return jax.tree.map(lambda x: np.nextafter(x, np.float32(9)), restore(self, shapes))

    monkeypatch.setattr(orbax_io.Checkpoint, "to_tree", restore_inexactly)
    assert "not bit-identical to the saved state: model/params/kernel" in run_failing_check()


@pytest.mark.parametrize(
    ("message", "is_out_of_memory"),
    [("FAILED_PRECONDITION: DNN library initialization failed", False), ("Out of memory", True)],
)
def test_main_reports_compiler_error(message, is_out_of_memory, linear_model, monkeypatch):
    def raise_error(*args):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(LinearTrainer, "step", raise_error)
    with pytest.raises(SystemExit) as exit_info:
        command.run(lambda: check.main(FLAGS))
    assert (exit_info.value.code == command.OUT_OF_MEMORY) == is_out_of_memory
    assert message in read_report()["failures"][0]


def test_main_reports_backend_that_does_not_start(monkeypatch):
    def raise_error():
        raise RuntimeError("Unable to initialize backend 'tpu'")

    monkeypatch.setattr("gan_core.runtime.jax_setup.configure_process", raise_error)
    assert "JAX did not start: Unable to initialize backend 'tpu'" in run_failing_check()


@requires_cpu
@pytest.mark.parametrize(
    ("device", "has_driver", "package", "expected"),
    [
        (NVIDIA_GPU, False, "jax", "GPU is present.*Install the NVIDIA driver"),
        (NVIDIA_GPU, True, "jax", r"GPU is present.*\[cuda\].*\[cuda13\]"),
        ({}, True, "jax-cuda13-plugin", "GPU is present.*jax-cuda13-plugin did not start"),
        (GOOGLE_TPU, False, "jax", r"TPU is present.*\[tpu\]"),
        (GOOGLE_TPU, False, "libtpu", "TPU is present.*libtpu did not start"),
    ],
)
def test_main_names_accelerator_that_jax_cannot_see(
    device, has_driver, package, expected, monkeypatch
):
    add_pci_device(device)
    if has_driver:
        Path("nvidiactl").touch()
    monkeypatch.setattr(environment, "get_versions", lambda: {package: "1.0"})
    assert re.search(expected, run_failing_check())


@requires_cpu
@pytest.mark.parametrize(
    ("device", "platforms", "visible_devices"),
    [(NVIDIA_GPU, "cpu", "0"), (NVIDIA_GPU, None, ""), (GOOGLE_NETWORK_CONTROLLER, None, "0")],
)
def test_describe_unused_accelerator_accepts_intended_cpu(
    device, platforms, visible_devices, monkeypatch
):
    add_pci_device(device)
    jax.config.update("jax_platforms", platforms)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert environment.describe_unused_accelerator() is None


@requires_cpu
def test_main_adds_cpu_backend_and_still_requires_requested_platform():
    jax.config.update("jax_platforms", "cuda")
    assert "JAX_PLATFORMS requests cuda" in run_failing_check()
    assert jax.config.values["jax_platforms"] == "cuda,cpu"


@pytest.mark.parametrize("names", ["", "oasis,girafe"])
def test_main_rejects_unknown_model(names, capsys):
    with pytest.raises(SystemExit):
        check.main([f"--models={names}"])
    assert "must list some of giraffe_hd, giraffe" in capsys.readouterr().err


def test_compare_tolerates_noise_in_zero_gradient_but_not_nan():
    result, expected = CheckResult(), {"kernel": np.ones(4), "bias": np.full(4, 1e-8)}
    result.compare("gradients", expected | {"bias": np.full(4, -1e-7)}, expected, 1e-3, "the CPU")
    assert not result.failures
    result.compare("gradients", expected | {"bias": np.full(4, np.nan)}, expected, 1e-3, "the CPU")
    assert result.failures == ["NaN or infinity in gradients: bias."]


@pytest.mark.parametrize("name", model_flags.PACKAGES)
def test_compute_outputs_traces_for_every_trainable_model(name):
    model = models.MODELS[name]("float32")
    state = model.create_state()
    arguments = (model.get_params(state), model.create_inputs(), state, *model.trainer.frozen)
    image = jax.eval_shape(model.compute_outputs, *arguments)["image"]
    assert image.shape == (model.config.batch_size, *model.config.size, 3)


@pytest.mark.long
def test_main_passes_on_two_hosts_with_separate_temporary_directories(tmp_path):
    processes = []
    for index, flags in enumerate(create_host_flags()):
        (directory := tmp_path / f"host_{index}").mkdir()
        variables = {"TMPDIR": str(directory), "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
        processes.append(
            start_process("-m", "tests.launch.linear_model", *FLAGS, *flags, **variables)
        )
    outputs = [wait_for_output(process) for process in processes]
    assert "All checks passed" in outputs[0] and "All checks passed" not in outputs[1]
    devices = read_report()["devices"]
    assert (devices["device_count"], devices["host_count"]) == (4, 2)


@pytest.mark.long
def test_main_names_nan_in_real_model(monkeypatch):
    monkeypatch.setattr(op_check, "OP_CASES", {})
    monkeypatch.setattr(losses, "generator_loss", lambda logits: jnp.nan * logits.mean())
    assert re.match("giraffe: NaN .* bfloat16 step 1: generator", run_failing_check())


@pytest.mark.long
def test_main_passes_for_all_ops_and_models():
    check.main(["--out=check.json"])
    report = read_report()
    assert report["passed"] and list(report["models"]) == list(model_flags.PACKAGES)
    assert all(len(result["errors"]) >= 4 for result in report["ops"].values())
