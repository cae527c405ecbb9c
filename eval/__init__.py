"""Pretrained networks and the metrics that use them, independent of any generator."""

from eval.metrics.distances import frechet_distance, kernel_distance
from eval.metrics.ms_ssim import ms_ssim
from eval.networks.deeplab import load_deeplabv2, load_deeplabv3
from eval.networks.dinov2 import load_dinov2
from eval.networks.drn import load_drn
from eval.networks.inception import load_inception
from eval.networks.lpips import load_lpips
from eval.networks.upernet import load_upernet

__all__ = [
    "frechet_distance",
    "kernel_distance",
    "load_deeplabv2",
    "load_deeplabv3",
    "load_dinov2",
    "load_drn",
    "load_inception",
    "load_lpips",
    "load_upernet",
    "ms_ssim",
]
