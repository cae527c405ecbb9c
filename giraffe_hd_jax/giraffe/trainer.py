"""The GIRAFFE trainer: initialization, the training step and previews."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, UInt8

from gan_core.ops.remat import map_microbatches
from gan_core.runtime.sharding import shard_batch
from gan_core.training import health_checks
from gan_core.training.trainer import Step, Trainable
from gan_core.types import FeatureMaps, Metrics, Scalar, Uint8Image, Variables
from giraffe_hd_jax.common import losses, optimizer
from giraffe_hd_jax.common.base_model import SAMPLE_BLOCK_SIZE
from giraffe_hd_jax.common.optimizer import TrainState
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.giraffe.generator import Generator, init_generator
from giraffe_hd_jax.giraffe.model import Model
from giraffe_hd_jax.giraffe.networks import Discriminator
from giraffe_hd_jax.giraffe.prior import (
    check_collision_free,
    read_positions,
    sample_object_scenes,
    with_position_count,
)
from giraffe_hd_jax.scene.scene import Scene
from giraffe_hd_jax.visualization.preview import render_preview_grid


class State(NamedTuple):
    """The training state. Its field names are checkpoint keys."""

    generator: TrainState
    discriminator: TrainState
    model: Variables  # The EMA generator's parameters, and the prior's positions, if any.


@dataclasses.dataclass(frozen=True)
class Trainer(Trainable):
    """Trains GIRAFFE with the non-saturating loss, R1 at every step, and RMSprop."""

    settings: GiraffeConfig

    @classmethod
    def from_config(cls, config: GiraffeConfig) -> "Trainer":
        """Create a trainer, and validate the object positions before any expensive computation.

        Raises:
            InputError: The `objects.positions` file is invalid or, without such a file,
                `objects.avoid_collisions` finds no collision-free positions.
        """
        if config.objects.avoid_collisions and not config.objects.positions:
            check_collision_free(sample_object_scenes(config, jax.random.key(0), SAMPLE_BLOCK_SIZE))
        return cls(with_position_count(config))

    @property
    def rmsprop(self) -> optax.GradientTransformation:
        """The RMSprop transformation of both networks, without the learning rate."""
        bias_correction = self.settings.training.bias_correction
        return optax.scale_by_rms(0.99, 1e-8, eps_in_sqrt=False, bias_correction=bias_correction)

    @property
    def metric_checks(self) -> tuple[health_checks.HealthCheck, ...]:
        """Health checks for a dominant discriminator and mode collapse."""
        return (
            health_checks.create_discriminator_dominance_check(
                "discriminator", 0.15, "Raise loss.r1, or lower training.discriminator_rate."
            ),
            health_checks.create_mode_collapse_check(
                "Lower training.learning_rate, or raise batch_size."
            ),
        )

    def init(self, key: PRNGKeyArray) -> State:
        """Initialize both networks and their optimizer states. The EMA starts as a copy."""
        generator_key, discriminator_key = jax.random.split(key)
        size = self.settings.image_size
        generator_variables = init_generator(self.settings, generator_key)
        if "prior" in generator_variables:
            generator_variables["prior"] = {"positions": read_positions(self.settings.objects)}
        discriminator_variables = Discriminator(self.settings).init(
            discriminator_key, jnp.zeros((1, size, size, 3))
        )
        generator, discriminator = (
            TrainState(variables["params"], self.rmsprop.init(variables["params"]))
            for variables in (generator_variables, discriminator_variables)
        )
        return State(generator, discriminator, generator_variables)

    def step(
        self, state: State, batch: UInt8[Array, "batch size size 3"], key: PRNGKeyArray, step: Step
    ) -> tuple[State, Metrics]:
        """Update the generator, its EMA, and then the discriminator.

        Args:
            state: The state before this step.
            batch: The global batch of real images.
            key: The random key of this step.
            step: The step index, which drives the schedules.

        Returns:
            The updated state and the scalar metrics.
        """
        config = self.settings
        real = batch.astype(jnp.float32) / 255
        first_key, second_key = jax.random.split(key)

        def generator_loss_fn(params: Variables) -> tuple[Scalar, FeatureMaps]:
            fake = self._generate(params, state.model, first_key)
            fake_logits = self._compute_logits(state.discriminator.params, fake)
            return losses.generator_loss(fake_logits), fake

        generator_grad_fn = jax.value_and_grad(generator_loss_fn, has_aux=True)
        (loss, fake), grads = generator_grad_fn(state.generator.params)
        apply_gradients = functools.partial(optimizer.apply_gradients, config, self.rmsprop)
        generator = apply_gradients(config.training.learning_rate, state.generator, grads, step)
        ema_variables = optimizer.update_ema(config, state.model, generator.params, step)

        if not config.training.shared_generator_pass:
            fake = self._generate(generator.params, state.model, second_key)
        discriminator_grad_fn = jax.grad(self.compute_discriminator_objective, has_aux=True)
        grads, metrics = discriminator_grad_fn(state.discriminator.params, real, fake)
        discriminator = apply_gradients(
            config.training.discriminator_rate, state.discriminator, grads, step
        )
        metrics |= {"generator": loss, "variety": health_checks.compute_diversity_ratio(fake, real)}
        return State(generator, discriminator, ema_variables), metrics

    def render_preview(self, model: Variables) -> Uint8Image:
        """Render the preview grid from the EMA variables `model`."""
        return render_preview_grid(Model(self.settings, model))

    def estimate_minimum_bytes(self) -> int:
        """Return a lower bound on the memory of a step over all devices, without compiling.

        It counts the full-resolution feature maps that the backward pass must store.
        """
        config = self.settings
        microbatch_size = config.batch_size // config.accumulation
        element_count = microbatch_size * config.image_size**2 * config.renderer_channels[-1]
        return element_count * jnp.dtype(config.precision).itemsize

    def compute_discriminator_objective(
        self, params: Variables, real: FeatureMaps, fake: FeatureMaps
    ) -> tuple[Scalar, Metrics]:
        """Return the logistic loss plus the weighted R1 penalty, for images in [0, 1]."""
        logits_fn = functools.partial(self._compute_logits, params)
        loss, metrics = losses.compute_discriminator_objective(logits_fn, real, fake)
        r1 = losses.r1_penalty(logits_fn, real)
        return loss + self.settings.loss.r1 * r1, metrics | {"r1": r1}

    def _generate(self, params: Variables, model: Variables, key: PRNGKeyArray) -> FeatureMaps:
        """Sample a batch of scenes with the positions in `model`, and render it with noise."""
        config = self.settings
        scene_key, noise_key = jax.random.split(key)
        positions = model.get("prior", {}).get("positions")
        scene = sample_object_scenes(config, scene_key, config.batch_size, positions, training=True)

        def render_microbatch(microbatch: Scene, key: PRNGKeyArray) -> tuple[FeatureMaps, None]:
            return Generator(config).bind({"params": params})(microbatch, key=key), None

        images, _ = map_microbatches(
            render_microbatch, config.accumulation, shard_batch(scene), noise_key
        )
        return images

    def _compute_logits(self, params: Variables, images: FeatureMaps) -> losses.Logits:
        return losses.compute_logits(Discriminator(self.settings), params, images)
