import gc
import os

import hypothesis
import jax
import pytest

from eval.networks.download import get_weights_directory
from gan_core import ops
from gan_core.runtime import jax_setup

# Compilation dominates the test time. This flag shortens it without changing XLA's rewrites.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(100_000)  # The same threshold as in the commands.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_cache(tmp_path_factory):
    """Replace the user's cache with a temporary one, in which all tests share compiled code."""
    root = tmp_path_factory.getbasetemp()
    cache_directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        # Pretrained weights are too large to download for each session.
        patch.setenv("GAN_CONTROLS_WEIGHTS", str(get_weights_directory()))
        patch.setenv("GAN_CONTROLS_CACHE", str(cache_directory))
        jax_setup.enable_compilation_cache()
        yield


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    """Run each test in its temporary directory, with small previews."""
    monkeypatch.chdir(tmp_path)
    # `configure_process` changes global state, which would leak into other tests.
    monkeypatch.setattr("gan_core.runtime.jax_setup.configure_process", lambda: None)
    monkeypatch.setattr("giraffe_hd_jax.training.job.TURNTABLE_FRAMES", 1)
    monkeypatch.setattr("giraffe_hd_jax.visualization.preview.PREVIEW_SCENE_COUNT", 4)


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def platform(request):
    """Run a test on this device with each platform's implementations of the ops."""
    with ops.force_platform(request.param):
        yield request.param


@pytest.fixture(
    params=[None, *(pytest.param(name, marks=pytest.mark.long) for name in ("cuda", "tpu"))]
)
def reference_platform(request):
    """Run a test with this device's implementations, and as a long test with the accelerators'."""
    with ops.force_platform(request.param):
        yield


@pytest.fixture
def full_precision():
    """Disable an accelerator's rounding of matmul operands, which exceeds the test tolerances."""
    with jax.default_matmul_precision("highest"):
        yield
