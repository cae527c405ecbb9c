"""The presets that configs/oasis.py, spade.py, scgan.py and ctrl_sis.py start from."""

from pathlib import Path

from ml_collections import ConfigDict

from ctrl_sis_jax.config.directions import DirectionConfig
from ctrl_sis_jax.config.gan import GanConfig
from gan_core.config.schema import check_variant, to_config_dict

# The generator of configs/demo_sis.py, with the directions of configs/ctrl_sis.py:demo.
DEMO = Path(__file__).with_name("demo_sis.safetensors")
TRAINING_PHOTOS = {"ade20k": 20_210, "coco": 118_287, "cityscapes": 2975}
_DOWNLOADS = {
    "": "photos with label maps and a class list, as docs/your-label-maps.md describes",
    "ade20k": "ADEChallengeData2016, from http://sceneparsing.csail.mit.edu",
    "coco": "COCO's 2017 photos and stuffthingmaps, from https://github.com/nightrome/cocostuff",
    "cityscapes": "leftImg8bit and gtFine, from https://www.cityscapes-dataset.com",
}
_STOCK = "_stock"
_STEERABLE = "small_steerable"


def preset(model: str, variant: str = "") -> ConfigDict:
    """Return the config of a GAN preset.

    Args:
        model: "oasis", "spade" or "scgan".
        variant: "" for a custom dataset, "ade20k", "coco" or "cityscapes" for a benchmark dataset,
            or "small" for a CPU. OASIS also has "small_steerable". For SPADE and SC-GAN, "stock"
            or the suffix "_stock" removes the noise input, as in the upstream models.

    Raises:
        InputError: `model` or `variant` is unknown.
    """
    variants = ["small", *TRAINING_PHOTOS]
    if model == "oasis":
        variants.append(_STEERABLE)
    else:
        variants += [_STOCK[1:], *(name + _STOCK for name in variants)]
    check_variant(variant, variants)
    name = f"_{variant}".removesuffix(_STOCK)[1:]
    dataset = name if name in TRAINING_PHOTOS else ""
    config = to_config_dict(GanConfig(model=model))
    epochs = 100 if dataset == "coco" and model != "scgan" else 200
    config.total_images = epochs * TRAINING_PHOTOS.get(dataset, TRAINING_PHOTOS["ade20k"])
    config.data.update(classes=dataset, download=_DOWNLOADS[dataset])
    config.every.preview_steps = 1000
    config.scores.every_steps = 5000
    if dataset == "cityscapes":
        config.image_width = 512
        config.data.enlarge = 1.0
    if model == "oasis":
        _configure_oasis(config, dataset)
    else:
        _configure_spade_or_scgan(config, dataset)
    if name in ("small", _STEERABLE):
        _configure_small(config)
    if name == _STEERABLE:
        _configure_steerable(config)
    if variant.endswith(_STOCK[1:]):
        config.generator.z_dim = 0
    return config


def _configure_oasis(config: ConfigDict, dataset: str) -> None:
    if dataset == "cityscapes":
        config.batch_size = 20
        config.loss.label_mix = 5.0
        config.scores.every_steps = 2500
        config.training.update(learning_rate=4e-4, average_decay=0.999)


def _configure_spade_or_scgan(config: ConfigDict, dataset: str) -> None:
    total_images = config.total_images
    is_spade = config.model == "spade"
    config.loss.vgg = 10.0
    config.training.average_decay = 0.0
    if not (is_spade and dataset == "coco"):
        config.training.decay_images = (total_images // 2, total_images)
    if dataset == "cityscapes":
        config.generator.upsampling = "more"
    if is_spade:
        config.training.betas = (0.0, 0.9)
        config.data.instance_edges = dataset in ("coco", "cityscapes")
        return
    config.batch_size = 16
    config.generator.width = 32
    if dataset == "coco":
        config.generator.update(stem_width=24, routing_width=24, temperature=0.5)
        config.generator.update(conv_experts=2, norm_experts=3)


def _configure_small(config: ConfigDict) -> None:
    """Reduce the model and the schedule for a CPU. docs/label-map-models.md gives the reasons."""
    total_images = {"oasis": 40_000, "spade": 12_000, "scgan": 8000}[config.model]
    config.update(image_size=64, image_width=96, batch_size=4, total_images=total_images)
    config.data.encoding = "png"
    config.every.update(save_minutes=5.0)
    config.generator.update(z_dim=16, width=16, max_channels=64, hidden=16)
    config.discriminator.update(width=16, multiples=(1, 2, 4, 6))
    config.training.update(
        learning_rate=1e-3,
        discriminator_rate=2e-3,
        betas=(0.0, 0.99),
        decay_images=(total_images // 2, total_images),
        average_decay=0.995,
        init_gain=1.0,
        shared_generator_pass=True,
    )
    if config.model == "oasis":
        config.discriminator.gain = 1.5
        config.loss.label_mix = 2.0
    else:
        config.loss.update(vgg_network="vgg16", vgg_layers=3)
    if config.model == "scgan":
        config.generator.update(stem_width=16, routing_width=16, max_channels=48)
        config.generator.update(conv_experts=2, temperature=2.0)
        config.loss.pixels = 5.0


def _configure_steerable(config: ConfigDict) -> None:
    """Trade image quality for more effective directions. docs/results.md gives the reasons."""
    config.total_images = 28_000
    config.generator.update(z_dim=128, upsampling="less")
    config.training.update(noise_gain=0.5, noise_rate=0.0, decay_images=(14_000, 28_000))


def directions(variant: str = "") -> ConfigDict:
    """Return the config of a direction search preset.

    Args:
        variant: "" for the paper's search, "small" for a short search on a small generator, or
            "demo" for a search on the demo's generator.

    Raises:
        InputError: `variant` is unknown.
    """
    check_variant(variant, ("small", "demo"))
    config = to_config_dict(DirectionConfig())
    if variant:
        # The entries are about 1, and Adam moves each by about the learning rate per step, so a
        # short run needs a high learning rate.
        config.update(total_images=12_000, batch_size=8)
        config.training.learning_rate = 0.07
        config.directions.layers = (4, 5)
        config.loss.update(logarithmic=True, consistency=0.2, disentanglement=0.5)
    if variant == "demo":
        config.total_images = 3000
        config.directions.layers = (5,)
        config.training.learning_rate = 0.15
        config.loss.disentanglement = 2.0
        config.generator = str(DEMO)
    return config
