"""The GIRAFFE HD trainer: initialization, the training step and previews."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from gan_core.ops.remat import map_microbatches
from gan_core.runtime.sharding import shard_batch
from gan_core.training import health_checks
from gan_core.training.trainer import Step, Trainable, compute_linear_schedule
from gan_core.types import FeatureMaps, Metrics, Scalar, Uint8Image, Variables
from giraffe_hd_jax.common import losses, optimizer
from giraffe_hd_jax.common.optimizer import TrainState
from giraffe_hd_jax.hd import augmentation
from giraffe_hd_jax.hd.discriminator import Discriminator
from giraffe_hd_jax.hd.generator import Generator, init_generator
from giraffe_hd_jax.hd.model import Model
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from giraffe_hd_jax.scene.scene import Scene, sample_scenes
from giraffe_hd_jax.visualization.preview import render_preview_grid

ImageAndMask = tuple[FeatureMaps, FeatureMaps]


class State(NamedTuple):
    """The training state. Its field names are checkpoint keys."""

    generator: TrainState
    discriminator: TrainState
    model: Variables  # The EMA generator's variables, including the fixed noise maps.
    r1: Scalar  # The most recently computed R1 penalty.
    augmentation: Scalar | None = None  # The ADA probability, or None if ADA is disabled.


@dataclasses.dataclass(frozen=True)
class Trainer(Trainable):
    """Trains GIRAFFE HD with the non-saturating loss, lazy R1, mask losses and optional ADA."""

    settings: GiraffeHdConfig

    @property
    def adam(self) -> optax.GradientTransformation:
        """The Adam transformation of both networks, without the learning rate."""
        return optax.scale_by_adam(*self.settings.training.betas, eps=1e-8)

    @property
    def metric_checks(self) -> tuple[health_checks.HealthCheck, ...]:
        """Health checks for a degenerate mask, a dominant discriminator and mode collapse."""
        augmentation_hint = ""
        if not self.settings.augmentation.enabled:
            augmentation_hint = "set augmentation.enabled=True, "
        return (
            health_checks.HealthCheck(
                "mask_mean",
                "The mask is empty, so the background renders the object",
                "Raise loss.coverage or loss.min_coverage, or raise prior.scale_min and "
                "prior.scale_max.",
                minimum=0.03,
            ),
            health_checks.HealthCheck(
                "mask_mean",
                "The mask is full, so the foreground renders the background",
                "Raise loss.box, lower loss.min_coverage, or lower prior.scale_min and "
                "prior.scale_max.",
                maximum=0.95,
            ),
            health_checks.HealthCheck(
                "mask_crossings",
                "The mask is speckled, and segments no object",
                "Set generator.noise=False, or start loss.binarisation_ramp later.",
                maximum=self.settings.image_size**0.5,
            ),
            health_checks.create_discriminator_dominance_check(
                "discriminator", 0.15, f"Add training images, {augmentation_hint}or raise loss.r1."
            ),
            health_checks.create_mode_collapse_check(
                "Lower training.learning_rate, or raise loss.r1 or batch_size."
            ),
        )

    def init(self, key: PRNGKeyArray) -> State:
        """Initialize both networks and their optimizer states. The EMA starts as a copy."""
        generator_key, discriminator_key = jax.random.split(key)
        size = self.settings.image_size
        generator_variables = init_generator(self.settings, generator_key)
        discriminator_variables = Discriminator(self.settings).init(
            discriminator_key, jnp.zeros((1, size, size, 3))
        )
        generator, discriminator = (
            TrainState(variables["params"], self.adam.init(variables["params"]))
            for variables in (generator_variables, discriminator_variables)
        )
        strength = jnp.zeros(()) if self.settings.augmentation.enabled else None
        return State(generator, discriminator, generator_variables, jnp.zeros(()), strength)

    def step(
        self, state: State, batch: UInt8[Array, "batch size size 3"], key: PRNGKeyArray, step: Step
    ) -> tuple[State, Metrics]:
        """Update the discriminator, then the generator, its EMA and the ADA probability.

        Every `loss.r1_interval` steps, the discriminator takes a second update for the R1 penalty.

        Args:
            state: The state before this step.
            batch: The global batch of real images.
            key: The random key of this step.
            step: The step index, which drives the schedules.

        Returns:
            The updated state and the scalar metrics.
        """
        config = self.settings
        real = batch.astype(jnp.float32) / 127.5 - 1
        first_key, second_key = jax.random.split(key)

        def augment(images: FeatureMaps, stream: int) -> FeatureMaps:
            stream_key = jax.random.fold_in(key, stream)
            return augmentation.augment_images(images, stream_key, state.augmentation)

        def update_discriminator(fake: FeatureMaps) -> tuple[TrainState, Metrics]:
            return self._update_discriminator(state, augment(real, 2), augment(fake, 3), step)

        def loss_fn(generated: ImageAndMask) -> tuple[Scalar, Metrics]:
            image, mask = generated
            return self.compute_generator_objective(
                (augment(image, 4), mask), discriminator.params, scene, step
            )

        def generate_with_vjp(key: PRNGKeyArray) -> tuple[ImageAndMask, Callable[..., Any], Scene]:
            params = state.generator.params
            return jax.vjp(lambda params: self._generate(params, key), params, has_aux=True)

        if config.training.shared_generator_pass:
            generated, vjp_fn, scene = generate_with_vjp(second_key)
            discriminator, metrics = update_discriminator(generated[0])
        else:
            (fake, _), _ = self._generate(state.generator.params, first_key)
            discriminator, metrics = update_discriminator(fake)
            # Without a barrier, XLA may schedule the second generator pass early and keep its
            # activations live during the discriminator update. The barrier is on the key, so that
            # both passes still share the computations that depend only on the weights.
            second_key, discriminator = jax.lax.optimization_barrier((second_key, discriminator))
            generated, vjp_fn, scene = generate_with_vjp(second_key)
        cotangents, generator_metrics = jax.grad(loss_fn, has_aux=True)(generated)
        (grads,) = vjp_fn(cotangents)
        generator = self.apply_gradients(state.generator, grads, step)
        ema_variables = optimizer.update_ema(config, state.model, generator.params, step)
        metrics |= generator_metrics
        metrics["variety"] = health_checks.compute_diversity_ratio(generated[0], real)
        strength = state.augmentation
        if strength is not None:
            strength = augmentation.update_strength(
                config.augmentation, strength, metrics["real_sign"], config.batch_size
            )
            metrics["augmentation"] = strength
        return State(generator, discriminator, ema_variables, metrics["r1"], strength), metrics

    def render_preview(self, model: Variables) -> Uint8Image:
        """Render the preview grid from the EMA variables `model`."""
        return render_preview_grid(Model(self.settings, model))

    def estimate_minimum_bytes(self) -> int:
        """Return a lower bound on the memory of a step over all devices, without compiling.

        It counts the full-resolution feature maps that the backward pass must store.
        """
        config = self.settings
        channels = config.renderer_channels[-1] + config.discriminator_channels[-1]
        microbatch_size = config.batch_size // config.accumulation
        element_count = microbatch_size * config.image_size**2 * channels
        return element_count * jnp.dtype(config.precision).itemsize

    def compute_generator_objective(
        self, generated: ImageAndMask, discriminator_params: Variables, scene: Scene, step: Step
    ) -> tuple[Scalar, Metrics]:
        """Compute the adversarial loss plus the weighted box, coverage and binarization losses.

        Args:
            generated: The images in [-1, 1], after any augmentation, and the masks in [0, 1].
            discriminator_params: The "params" collection of the discriminator.
            scene: The scenes from which `generated` was rendered.
            step: The step index, which drives the box padding and binarization schedules.

        Returns:
            The total loss, and metrics with the unweighted terms and the mask statistics.
        """
        image, mask = generated
        loss_config, generator_config = self.settings.loss, self.settings.generator
        rays = camera.generate_feature_rays(scene, generator_config)
        padding_schedule = compute_linear_schedule(step, 0, loss_config.box_padding_steps)
        padding = loss_config.box_padding * padding_schedule
        box_mask = volume.render_box_mask(
            camera.transform_rays_to_object(rays, scene),
            generator_config.object_field,
            padding,
            self.settings.image_size,
        )
        mask_losses = losses.compute_mask_losses(mask, box_mask, loss_config.min_coverage)
        adversarial_loss = losses.generator_loss(self._compute_logits(discriminator_params, image))
        images_seen = step * float(self.settings.batch_size)
        binarization_weight = loss_config.binarisation * compute_linear_schedule(
            images_seen, *loss_config.binarisation_ramp
        )
        total_loss = (
            adversarial_loss
            + loss_config.box * mask_losses["box"]
            + loss_config.coverage * mask_losses["coverage"]
            + binarization_weight * mask_losses["binarisation"]
        )
        mask_stats = {"mask_mean": mask.mean(), "mask_crossings": losses.count_mask_crossings(mask)}
        return total_loss, {"generator": adversarial_loss, **mask_losses, **mask_stats}

    def _generate(self, params: Variables, key: PRNGKeyArray) -> tuple[ImageAndMask, Scene]:
        """Sample a batch of scenes, and render it with training noise and style mixing."""
        config = self.settings
        scene_key, mixing_key, noise_key = jax.random.split(key, 3)
        scene = sample_scenes(config, scene_key, config.batch_size, training=True)
        scene, inject_indices = shard_batch((scene, sample_inject_indices(config, mixing_key)))

        def render_microbatch(
            microbatch: tuple[Scene, Array], key: PRNGKeyArray
        ) -> tuple[ImageAndMask, None]:
            output = Generator(config).bind({"params": params})(*microbatch, key=key)
            return (output.image, output.mask), None

        generated, _ = map_microbatches(
            render_microbatch, config.accumulation, (scene, inject_indices), noise_key
        )
        return generated, scene

    def _compute_logits(self, params: Variables, images: FeatureMaps) -> losses.Logits:
        return losses.compute_logits(Discriminator(self.settings), params, images)

    def _update_discriminator(
        self, state: State, real: FeatureMaps, fake: FeatureMaps, step: Step
    ) -> tuple[TrainState, Metrics]:
        loss_config = self.settings.loss

        def adversarial_loss_fn(params: Variables) -> tuple[Scalar, Metrics]:
            logits_fn = functools.partial(self._compute_logits, params)
            return losses.compute_discriminator_objective(logits_fn, real, fake)

        def r1_loss_fn(params: Variables) -> tuple[Scalar, Scalar]:
            r1 = losses.r1_penalty(functools.partial(self._compute_logits, params), real)
            # Lazy regularization scales the penalty by its interval.
            return loss_config.r1 / 2 * loss_config.r1_interval * r1, r1

        def run_update(
            loss_fn: Callable[[Variables], Any], discriminator: TrainState
        ) -> tuple[TrainState, Any]:
            grads, aux = jax.grad(loss_fn, has_aux=True)(discriminator.params)
            return self.apply_gradients(discriminator, grads, step), aux

        discriminator, metrics = run_update(adversarial_loss_fn, state.discriminator)
        discriminator, r1 = jax.lax.cond(
            step % loss_config.r1_interval == 0,
            functools.partial(run_update, r1_loss_fn),
            lambda discriminator: (discriminator, state.r1),
            discriminator,
        )
        return discriminator, metrics | {"r1": r1}

    def apply_gradients(self, train_state: TrainState, grads: Variables, step: Step) -> TrainState:
        """Apply one Adam update to either network, at the scheduled learning rate of `step`."""
        learning_rate = self.settings.training.learning_rate
        return optimizer.apply_gradients(
            self.settings, self.adam, learning_rate, train_state, grads, step
        )


def sample_inject_indices(config: GiraffeHdConfig, key: PRNGKeyArray) -> Int[Array, " batch"]:
    """Sample the style mixing index of each example.

    With probability `training.mixing` the index is uniform in [0, `style_count`). Otherwise it is
    `style_count`, so that every layer takes the shape style.
    """
    index_key, mixing_key = jax.random.split(key)
    shape, style_count = (config.batch_size,), config.style_count
    is_mixed = jax.random.bernoulli(mixing_key, config.training.mixing, shape)
    return jnp.where(is_mixed, jax.random.randint(index_key, shape, 0, style_count), style_count)
