"""Check that fd_dinov2 is small between halves of a dataset, and rises with blur and noise.

example:
  python -m benchmarks.distance_checks afhq_cats_64.zip
"""

import sys

import numpy as np
from PIL import Image, ImageFilter

from eval import frechet_distance, load_dinov2
from gan_core import read_photos

IMAGE_SIZE = 64
SUBSET_SIZE = 500


def main(path: str) -> None:
    dinov2, rng = load_dinov2(), np.random.default_rng(0)
    first_half, second_half = np.array_split(rng.permutation(read_photos(path, IMAGE_SIZE)), 2)
    first_features, second_features = dinov2(first_half), dinov2(second_half)
    print(f"Halves of {len(first_half):,}: {frechet_distance(first_features, second_features):.0f}")
    first_features, subset = first_features[:SUBSET_SIZE], second_half[:SUBSET_SIZE]
    distance = frechet_distance(first_features, second_features[:SUBSET_SIZE])
    print(f"{len(subset)} against {len(first_features)}: {distance:.0f}")
    for radius in (0.5, 1, 2, 4):
        blurred = [
            Image.fromarray(image).filter(ImageFilter.GaussianBlur(radius)) for image in subset
        ]
        distance = frechet_distance(first_features, dinov2(blurred))
        print(f"  blur {radius}: {distance:.0f}", flush=True)
    for stddev in (0.025, 0.05, 0.1, 0.2):
        noisy = rng.normal(subset / 255, stddev).clip(0, 1)
        distance = frechet_distance(first_features, dinov2(noisy))
        print(f"  noise {stddev}: {distance:.0f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
