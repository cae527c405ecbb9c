"""The largest label map that a model generates an image for."""

import math

import jax

from gan_core.errors import require

MAX_PIXELS = 2**23  # The limit per label map, which is just over one frame of 4K video.
# A CPU process that exhausts its memory is killed without a message, so the limit there is lower.
MAX_CPU_PIXELS = 2**21  # 2048 x 1024, the size of Cityscapes


def check_image_size(size: tuple[int, ...]) -> None:
    """Raise `InputError` if images of this height and width are too large to generate."""
    is_cpu = jax.default_backend() == "cpu"
    limit, device = (MAX_CPU_PIXELS, "a CPU") if is_cpu else (MAX_PIXELS, "an accelerator")
    require(
        math.prod(size) <= limit,
        f"A size of {size[1]}x{size[0]} is too large. A map may have at most {limit:,} pixels on "
        f"{device}. Resize it, or give launch.edit a smaller --size.",
    )
