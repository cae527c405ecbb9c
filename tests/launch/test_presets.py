"""Tests of the preset files and of --config.NAME=VALUE overrides."""

from pathlib import Path

import jax
import numpy as np
import pytest

from ctrl_sis_jax.config.directions import DirectionConfig
from ctrl_sis_jax.config.gan import GanConfig
from gan_core.config.schema import flatten_config, override_config
from giraffe_hd_jax.hd import pytorch_import
from giraffe_hd_jax.hd.trainer import Trainer
from giraffe_hd_jax.loading.loader import FAMILIES
from tests.launch.runs import load_preset_config
from tests.support.reference import read_case

PRESETS = ["ffhq", "compcar", "afhq_cat", "lsun_church", "celeba_hq", "photos"]


@pytest.mark.parametrize(("name", "mask_from"), [("ffhq", "refine"), ("compcar", "foreground")])
def test_read_config_preset_matches_upstream_flags(name, mask_from):
    expected = pytorch_import.convert_args_to_config(read_case(f"giraffe_hd_{name}_64")[0]["args"])
    # The importer infers mask_from from the weights, not from the flags.
    expected = override_config(expected, {"generator": {"mask_from": mask_from}})
    actual = flatten_config(load_preset_config(f"configs/{name}.py"))
    for key, value in flatten_config(expected).items():
        if key != "data.download":
            assert actual[key] == value or np.allclose(actual[key], value, rtol=1e-3), key


@pytest.mark.parametrize("name", PRESETS)
def test_read_config_small_variant_keeps_prior_and_is_under_five_megabytes(name):
    full, small = (load_preset_config(f"configs/{name}.py{variant}") for variant in ("", ":small"))
    assert small.prior == full.prior and small.data.download == full.data.download != ""
    model = jax.eval_shape(Trainer(small).init, jax.random.key(0)).model
    assert 4 * sum(leaf.size for leaf in jax.tree.leaves(model)) < 5e6


def test_read_config_parses_override_formats():
    config = load_preset_config(
        "configs/ffhq.py",
        *["--config.total_images=1e6", "--config.loss.r1=2", "--config.data.flip=false"],
        *["--config.prior.rotation=-90,90", "--config.generator.object_field.skips=[1, 2]"],
        *["--config.data.skip_broken", "--config.data.path", "2024", "--config.seed", "3"],
    )
    assert (config.total_images, config.loss.r1, config.seed) == (1_000_000, 2, 3)
    assert (config.data.flip, config.data.skip_broken, config.data.path) == (
        False,
        True,
        "2024",
    )
    assert config.prior.rotation == (-90, 90)
    assert config.generator.object_field.skips == (1, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.bach_size = 8", "no setting bach_size. Did you mean batch_size"),
        ("config.loss.rl = 1.0", "no setting loss.rl"),
        ("config.seed = oops", "mine.py, line 4: NameError"),
    ],
)
def test_read_config_reports_error_in_user_file(tmp_path, line, message):
    (tmp_path / "mine.py").write_text(
        "from giraffe_hd_jax import presets\n"
        f"def get_config():\n  config = presets.base()\n  {line}\n  return config"
    )
    with pytest.raises(ValueError, match=message):
        load_preset_config(str(tmp_path / "mine.py"))


def test_docs_list_every_config_key():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    names = {
        name.rpartition(".")[2]
        for defaults in [
            *(family.defaults for family in FAMILIES.values()),
            GanConfig(),
            DirectionConfig(),
        ]
        for name in flatten_config(defaults)
    }
    assert {name for name in names if f"{name}`" not in page} == set()
