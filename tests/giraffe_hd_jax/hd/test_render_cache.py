import collections

import jax
import numpy as np
import pytest

from gan_core.runtime import batched_apply
from giraffe_hd_jax import Model
from giraffe_hd_jax.evaluation import compute_mbs
from giraffe_hd_jax.hd.generator import Generator
from giraffe_hd_jax.visualization import grids
from tests.support.tiny import create_random_variables, create_tiny_config

# The seed makes this config unique, so no other test shares the instrumented compiled program.
CONFIG = create_tiny_config(seed=4711, generator={"position_sharing": True})


@pytest.fixture(scope="module")
def instrumented_model():
    """A model, and a counter of the examples that each of its cached methods has rendered."""
    counts = collections.Counter()

    def wrap_with_counter(name, method):
        def count_and_call(self, scene, *args):
            batch_size = len(scene)
            jax.debug.callback(lambda: counts.update({name: batch_size}))
            return method(self, scene, *args)

        return count_and_call

    model = Model(CONFIG, create_random_variables(CONFIG))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("render_initial_foreground", "render_background"):
            patch.setattr(Generator, name, wrap_with_counter(name, getattr(Generator, name)))
        model.render(model.sample(99))
    return model, counts


@pytest.fixture
def model(instrumented_model):
    """The model with an unrelated scene in its cache, and with its counter reset."""
    model, counts = instrumented_model
    model.render(model.sample(99))
    counts.clear()
    return model


@pytest.fixture
def counts(instrumented_model):
    _, counts = instrumented_model
    return counts


@pytest.mark.parametrize("output_name", ["a.png", "a.gif", "folder"])
@pytest.mark.parametrize(
    ("control", "foreground_count", "background_count"),
    [("rotation", 40, 8), ("background", 8, 40), ("vertical", 40, 40)],
)
def test_write_control_renders_unchanged_entries_once(
    model, counts, tmp_path, output_name, control, foreground_count, background_count
):
    grids.write_control(model, control, tmp_path / output_name, model.sample(0, 8), steps=5, zoom=1)
    assert counts == {
        "render_initial_foreground": foreground_count,
        "render_background": background_count,
    }


def test_render_reuses_background_between_calls(model, counts):
    scene = model.sample(0, model.group)
    for rotation in (0, 10, 20):
        model.render(scene.replace(rotation=rotation))
    assert counts == {
        "render_initial_foreground": 3 * model.group,
        "render_background": model.group,
    }


def test_compute_mbs_renders_each_background_once(model, counts):
    compute_mbs(model, 8, 0)
    assert counts == {"render_initial_foreground": 16, "render_background": 8}


def test_render_never_returns_stale_entry(model):
    scene, other = model.sample(), model.sample(1)
    requests = [(scene, 1)]
    for name, values in scene.arrays().items():
        for column in range(min(values.size, 3)):
            one_hot = (np.arange(values.size) == column).reshape(values.shape)
            modified = values - 0.01 * one_hot
            requests.append((scene.replace(**{name: modified}), 2))
    for modified, index in requests:
        renderings = []
        for cached_scene in (scene, other):
            model.render(cached_scene, inject_index=2)
            renderings.append(vars(model.render(modified, inject_index=index)))
        jax.tree.map(np.testing.assert_array_equal, *renderings)


def test_render_does_not_recompile_for_other_batch_sizes(model, caplog):
    model.render(model.sample(0, 2))
    with jax.log_compiles():
        for count in (1, 3, batched_apply.get_stream_batch_size() + 1):
            model.render(model.sample(count, count))
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0)
        assert caplog.records
