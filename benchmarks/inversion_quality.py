"""Measure how well default inversion recovers a known rotation, or reconstructs real images.

python -m benchmarks.inversion_quality MODEL
python -m benchmarks.inversion_quality MODEL --photos=unseen_cats --out=fits.png
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import giraffe_hd_jax
from eval import load_lpips
from eval.networks.lpips import Lpips, LpipsEmbedding
from eval.preprocessing import as_images
from gan_core import media, read_photos
from gan_core.runtime import jax_setup
from giraffe_hd_jax import invert

TARGET_COUNT = 20
SAMPLE_COUNT = 1000
SAMPLE_SEED = 1  # differs from the seed of inversion's starting points


def report_rotation_errors(model: giraffe_hd_jax.Model, lpips: Lpips) -> None:
    """Invert generated images, and print the errors of the recovered rotations."""
    scenes = model.sample(SAMPLE_SEED, TARGET_COUNT)
    recovered = [
        invert(model, image, lpips=lpips).scene.rotation.item()
        for image in model.render(scenes, outputs=["image"]).image
    ]
    errors = np.abs((np.array(recovered) - scenes.rotation.ravel() + 180) % 360 - 180)
    print(f"Errors in degrees: {np.sort(errors).round(1)}; median {np.median(errors):.1f}")


def report_reconstruction_errors(
    model: giraffe_hd_jax.Model, lpips: Lpips, path: str, output_path: Path | None
) -> None:
    """Invert the real images at `path`, and compare their LPIPS with the nearest sample's."""
    real = read_photos(path, model.settings.image_size)
    samples = model.render(model.sample(SAMPLE_SEED, SAMPLE_COUNT), outputs=["image"]).image
    embed = jax.jit(LpipsEmbedding().apply)

    def compute_vectors(images: np.ndarray) -> np.ndarray:
        """Return vectors whose squared distances are LPIPS, so each image is embedded once."""
        feature_maps = embed(lpips.variables, as_images(images))
        return np.hstack([x.reshape(len(x), -1) / x.shape[1] for x in feature_maps])

    targets = compute_vectors(real)
    blocks = map(compute_vectors, np.split(samples, SAMPLE_COUNT // 20))
    distances = np.vstack([[((targets - x) ** 2).sum(axis=1) for x in block] for block in blocks])
    nearest = samples[distances.argmin(axis=0)]
    fits = [invert(model, target_image, lpips=lpips) for target_image in real]
    fit_distances = np.array([fit.errors["lpips"] for fit in fits])
    sample_distances = lpips(nearest, real)
    print(
        f"Mean LPIPS: fitted {fit_distances.mean():.3f}, "
        f"nearest sample {sample_distances.mean():.3f}"
    )
    nearer_count = (fit_distances < sample_distances).sum()
    print(f"The fit is nearer for {nearer_count} of {len(real)} images.")
    if output_path:
        rotated = [
            model.render(x.scene.replace(rotation=25), outputs=["image"]).image[0] for x in fits
        ]
        rows = np.concatenate([real / 255, nearest, [x.image for x in fits], rotated])
        media.write_image(output_path, media.grid(media.to_uint8(rows), len(real)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--photos")
    parser.add_argument("--out", type=Path, help="rows: target, nearest sample, fit, rotated fit")
    flags, start = parser.parse_args(), time.monotonic()
    jax_setup.configure_process()
    loaded_model, network = giraffe_hd_jax.load(flags.model), load_lpips()
    if flags.photos:
        report_reconstruction_errors(loaded_model, network, flags.photos, flags.out)
    else:
        report_rotation_errors(loaded_model, network)
    print(f"{time.monotonic() - start:.0f} s")
