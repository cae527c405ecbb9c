"""Semantic image synthesis with OASIS, SPADE and SC-GAN, and class editing with Ctrl-SIS."""

from ctrl_sis_jax.loading import load
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.presets import DEMO

__all__ = ["DEMO", "Model", "load"]
