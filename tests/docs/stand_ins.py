"""Write a tiny stub file or directory for each input that the documented commands name."""

import functools
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

import ctrl_sis_jax
import giraffe_hd_jax
from ctrl_sis_jax.data import synthetic
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from tests.ctrl_sis_jax.cases import save_case_checkpoint
from tests.ctrl_sis_jax.tiny import (
    MODELS,
    create_perturbed_variables,
    create_tiny_config,
    sample_label_maps,
)
from tests.support import torch_writer
from tests.support.images import FIXTURES, create_noise_images, write_image_directory
from tests.support.tiny import TINY_GIRAFFE, create_random_model

ADE_VALUES = (2, 3, 5)  # building, sky and tree


def create_copy_writer(source):
    return functools.partial(shutil.copy, source)


def write_images(path):
    directory = write_image_directory(path.with_suffix(""), create_noise_images(4))
    if path.suffix:
        shutil.make_archive(directory, "zip", directory)
        shutil.rmtree(directory)


def write_label_maps(path):
    write_image_directory(path, np.uint8(sample_label_maps(4, values=ADE_VALUES)))


def write_ade20k(path):
    for split, short_split in (("training", "train"), ("validation", "val")):
        pairs = zip(create_noise_images(4), sample_label_maps(4, values=ADE_VALUES), strict=True)
        for index, pair in enumerate(pairs):
            for directory, pixels in zip(("images", "annotations"), pair, strict=True):
                file = path / directory / split / f"ADE_{short_split}_{index:08d}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.uint8(pixels)).save(file)


def create_export_writer(create_model):
    return lambda path: create_model().export("stub.safetensors").rename(path)


def create_landscape_model(name):
    classes = {"names": tuple(synthetic.CLASSES), "void": -1}
    config = create_tiny_config(
        name, classes=classes, drawn_photos=8, data={"path": synthetic.FILE_PREFIX}
    )
    return ctrl_sis_jax.Model(config, create_perturbed_variables(config))


def create_upstream_checkpoint_writer(case, input_channels):
    return lambda path: save_case_checkpoint(path.parent, case, input_channels, path.name)


def write_ffhq_checkpoint(path):
    contents = torch_writer.read_fixture_contents("giraffe_hd")
    contents["args"]["dataset"] = "ffhq"
    torch_writer.save_as_float32(contents, path)


_IMAGE_PATHS = ("my_photos", "images1024x1024", "dogs", "afhq/train/cat", "photos", "pictures")
_IMAGE_PATHS += ("ffhq.zip", "afhq_cats_64.zip", "200_cats.zip", "other_cats.zip")
_IMAGE_PATHS += ("photos/train", "photos/val")
_LABEL_MAP_PATHS = ("my_maps", "annotations", "annotations/validation", "maps/train", "maps/val")
_OASIS_PATHS = ("best_EMA.pth", "oasis_ade20k_pretrained/models/best_EMA.pth")
_SIS_RUNS = ("runs/demo_sis", "runs/oasis_small", "runs/oasis_small_steerable")
WRITERS = {
    **dict.fromkeys(_IMAGE_PATHS, write_images),
    **dict.fromkeys(_LABEL_MAP_PATHS, write_label_maps),
    **dict.fromkeys(("cat.jpg", "face.jpg"), create_copy_writer(FIXTURES / "clean/colour.png")),
    **dict.fromkeys(("street.png", "map.png"), create_copy_writer(FIXTURES / "labels/grey8.png")),
    "classes.txt": create_copy_writer(FIXTURES / "labels/classes.txt"),
    "ADEChallengeData2016": write_ade20k,
    "camvid_128.zip": lambda path: shutil.copy(synthetic.get_synthetic_dataset(8, (64, 64)), path),
    "runs/demo": create_copy_writer(giraffe_hd_jax.DEMO),
    **dict.fromkeys(_SIS_RUNS, create_copy_writer(ctrl_sis_jax.DEMO)),
    **{
        f"runs/{name}": create_export_writer(functools.partial(create_landscape_model, name))
        for name in MODELS
    },
    "runs/ffhq": create_export_writer(lambda: create_random_model(GiraffeHdConfig(image_size=32))),
    "runs/giraffe_clevr2": create_export_writer(lambda: create_random_model(TINY_GIRAFFE)),
    **dict.fromkeys(("ffhq_256.pt", "cat_256.pt"), write_ffhq_checkpoint),
    "model_best.pt": create_copy_writer(FIXTURES / "torch/giraffe_zip.pt"),
    **dict.fromkeys(_OASIS_PATHS, create_upstream_checkpoint_writer("oasis_generator", 215)),
    "ade20k_pretrained/latest_net_G.pth": create_upstream_checkpoint_writer("spade_generator", 151),
}


def write_stub(name):
    """Write the stub for the documented path `name` under the working directory."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    WRITERS[name](Path(name))
