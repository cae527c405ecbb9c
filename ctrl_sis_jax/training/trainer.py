"""The trainer of OASIS, SPADE and SC-GAN."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PRNGKeyArray

from ctrl_sis_jax import sheets
from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks import channels, initializers, spectral_norm
from ctrl_sis_jax.networks.conditioning import Conditioning, create_conditioning
from ctrl_sis_jax.networks.discriminators import create_discriminator
from ctrl_sis_jax.networks.generator import GeneratorOutput, apply_in_training_mode
from ctrl_sis_jax.networks.indexing import look_up_classes
from ctrl_sis_jax.training import losses
from eval.networks import vgg_loss
from gan_core.ops.remat import map_microbatches
from gan_core.runtime import jax_setup
from gan_core.runtime.sharding import put_process_local_data, shard_batch
from gan_core.training import health_checks
from gan_core.training.trainer import Step, Trainable, compute_linear_schedule
from gan_core.types import FeatureMaps, Metrics, Scalar, Uint8Image, Variables

Batch = dict[str, Array]  # "image", "labels", and optionally "instances"
DECAY_STAGES = 100  # The papers lower their learning rates once per epoch, for 100 epochs.


class TrainState(NamedTuple):
    """The variables and the optimizer state of one network."""

    params: Variables
    optimiser: optax.OptState
    spectral: Variables  # The power iteration's vectors.
    stats: Variables | None = None  # The batch statistics. A discriminator has none.

    @property
    def buffers(self) -> Variables:
        return {"spectral": self.spectral, "stats": self.stats}


class TrainingBatch(NamedTuple):
    """A batch or a microbatch. The values that depend on the full batch are precomputed."""

    real: FeatureMaps
    conditioning: Conditioning
    class_weights: losses.PixelValues
    mix_mask: Bool[Array, "batch height width"]  # True where LabelMix takes the real image.


class GanState(NamedTuple):
    """The checkpointed state of a training run."""

    generator: TrainState
    discriminator: TrainState
    model: Variables  # The EMA weights, with the buffers that were last recalibrated for them.
    averaged_buffers: Variables  # The EMA of the generator's buffers.


def replace_networks(
    state: GanState, model: Variables, generator: Variables, discriminator: Variables | None
) -> GanState:
    """Return `state` with other variables and the same optimizer states.

    Every array is copied, because a step donates its state and cannot donate one buffer twice.

    Args:
        state: The state to update.
        model: The EMA generator's variables, as NumPy arrays.
        generator: The trained generator's variables.
        discriminator: The discriminator's variables, or None to keep those of `state`.
    """
    averaged_buffers = {name: model[name] for name in state.averaged_buffers}
    new_state = GanState(
        generator=state.generator._replace(**generator),
        discriminator=state.discriminator._replace(**(discriminator or {})),
        model=model,
        averaged_buffers=averaged_buffers,
    )
    return jax.tree.map(np.array, new_state)


def _create_batch_conditioning(
    config: GanConfig, batch: Batch, noise_key: PRNGKeyArray | None = None
) -> Conditioning:
    """Return the conditioning of `batch`, with one latent per example if there is a `noise_key`."""
    shape = (len(batch["labels"]), 1, config.generator.z_dim)
    noise = None if noise_key is None else shard_batch(jax.random.normal(noise_key, shape))
    return create_conditioning(batch, config.classes.channels, noise)


def _normalize_for_passes(
    params: Variables, vectors: Variables, pass_count: int
) -> tuple[list[Variables], Variables]:
    """Run one power iteration per pass. Return the variables of each pass, and the last vectors."""
    variables_by_pass = []
    for _ in range(pass_count):
        vectors = spectral_norm.run_power_iteration(params, vectors)
        variables_by_pass.append({"params": spectral_norm.normalize_kernels(params, vectors)})
    return variables_by_pass, vectors


def _create_discriminator_fn(
    config: GanConfig, variables: Variables, conditioning: Conditioning
) -> losses.DiscriminatorFn:
    return lambda image: create_discriminator(config).bind(variables)(image, conditioning)


def _generate_fake_images(
    config: GanConfig, params: Variables, buffers: Variables, conditioning: Conditioning
) -> tuple[FeatureMaps, Variables]:
    """Return the images of a pass in training mode, and the updated buffers."""

    def microbatch_fn(microbatch: Conditioning) -> tuple[FeatureMaps, Variables]:
        output, new_buffers = apply_in_training_mode(config, params, buffers, microbatch)
        return output.image, new_buffers

    return map_microbatches(microbatch_fn, config.accumulation, conditioning)


@functools.partial(jax.jit, static_argnums=0)
def _update_buffers(
    config: GanConfig, params: Variables, buffers: Variables, batch: Batch, key: PRNGKeyArray
) -> Variables:
    with jax_setup.set_matmul_precision(config.precision):
        conditioning = _create_batch_conditioning(config, batch, key)
        return _generate_fake_images(config, params, buffers, conditioning)[1]


@dataclasses.dataclass(frozen=True)
class Trainer(Trainable):
    """Trains a generator and a discriminator in alternation, and keeps an EMA of the generator.

    Attributes:
        settings: The config of the run.
        preview_records: The dataset records that a preview renders.
        vgg: The network of the perceptual loss, if `settings.needs_vgg`.
    """

    settings: GanConfig
    preview_records: tuple[dict[str, Any], ...] = ()
    vgg: vgg_loss.PerceptualNetwork | None = None

    @property
    def adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(*self.settings.training.betas)

    @property
    def frozen(self) -> tuple[Variables, ...]:
        return (jax.device_get(self.vgg.variables),) if self.vgg else ()

    @property
    def metric_checks(self) -> tuple[health_checks.HealthCheck, ...]:
        return (
            health_checks.create_discriminator_dominance_check(
                "fake", 0.02, "Add training images, or lower training.discriminator_rate."
            ),
            health_checks.create_mode_collapse_check(
                "Lower training.learning_rate, or raise loss.vgg or loss.pixels."
            ),
            health_checks.HealthCheck(
                "noise_effect",
                "The images ignore their latents, so a direction search will find nothing",
                "Lower loss.vgg, loss.pixels or loss.feature_matching.",
                minimum=0.004,
            ),
        )

    def init(self, key: PRNGKeyArray) -> GanState:
        """Return a state of zeros with the correct shapes. `init_on_host` samples the weights."""
        shapes = (
            initializers.get_generator_shapes(self.settings),
            initializers.get_discriminator_shapes(self.settings),
        )
        model, discriminator_variables = jax.tree.map(jnp.zeros_like, shapes)
        generator, discriminator = (
            TrainState(**variables, optimiser=self.adam.init(variables["params"]))
            for variables in (model, discriminator_variables)
        )
        return GanState(generator, discriminator, model, generator.buffers)

    def init_on_host(self, key: PRNGKeyArray) -> GanState:
        """Return the initial state, sampled in NumPy."""
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        model = initializers.initialize_generator(self.settings, rng)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(self.init, key))
        discriminator = initializers.initialize_discriminator(self.settings, rng)
        return replace_networks(zeros, model, model, discriminator)

    def step(
        self, state: GanState, batch: Batch, key: PRNGKeyArray, step: Step, *frozen: Variables
    ) -> tuple[GanState, Metrics]:
        """Update the generator, generate new images, and update the discriminator and the EMA.

        Args:
            state: The current state.
            batch: uint8 images, with their class indices and optional instance ids.
            key: The source of the latents and of the LabelMix mask.
            step: The step number, for the learning rate schedule.
            *frozen: The VGG variables, if the losses need them.
        """
        config = self.settings
        training = config.training
        discriminator = state.discriminator
        generator_key, discriminator_key, mix_key = jax.random.split(key, 3)
        is_real_class = jax.random.bernoulli(mix_key, shape=(config.classes.channels,))
        examples = TrainingBatch(
            real=batch["image"] / 127.5 - 1,
            conditioning=_create_batch_conditioning(config, batch),
            class_weights=losses.compute_class_weights(batch["labels"], config.classes),
            mix_mask=look_up_classes(is_real_class, batch["labels"]),
        )
        (discriminator_variables,), vectors = _normalize_for_passes(
            discriminator.params, discriminator.spectral, 1
        )

        def generator_loss_fn(params: Variables) -> tuple[Scalar, Any]:
            def microbatch_fn(
                microbatch: tuple[Conditioning, TrainingBatch],
            ) -> tuple[FeatureMaps, tuple[Metrics, Variables]]:
                conditioning, microbatch_examples = microbatch
                output, buffers = apply_in_training_mode(
                    config, params, state.generator.buffers, conditioning
                )
                terms = self._compute_generator_terms(
                    discriminator_variables, output, microbatch_examples, *frozen
                )
                return output.image, (terms, buffers)

            inputs = (_create_batch_conditioning(config, batch, generator_key), examples)
            fake, (terms, buffers) = map_microbatches(microbatch_fn, config.accumulation, inputs)
            return jnp.asarray(sum(terms.values())), (terms, fake, buffers)

        grad_fn = jax.grad(generator_loss_fn, has_aux=True)
        grads, (terms, fake, buffers) = grad_fn(state.generator.params)
        generator = self._apply_gradients(
            state.generator, training.learning_rate, grads, step, training.noise_rate
        )

        if training.shared_generator_pass:
            # The discriminator's first pass then equals the one above, which XLA computes once.
            vectors = discriminator.spectral
        else:
            conditioning = _create_batch_conditioning(config, batch, discriminator_key)
            fake, buffers = _generate_fake_images(config, generator.params, buffers, conditioning)
        grads, (metrics, vectors) = jax.grad(self._compute_discriminator_loss, has_aux=True)(
            discriminator.params, vectors, fake, examples
        )
        discriminator = self._apply_gradients(
            discriminator, training.discriminator_rate, grads, step
        )

        ema_params, ema_buffers = optax.incremental_update(
            (generator.params, buffers),
            (state.model["params"], state.averaged_buffers),
            1 - training.average_decay,
        )
        metrics |= terms | {"generator": sum(terms.values())}
        metrics["variety"] = health_checks.compute_diversity_ratio(fake, examples.real)
        new_state = GanState(
            generator=generator._replace(**buffers),
            discriminator=discriminator._replace(spectral=vectors),
            model=state.model | {"params": ema_params},
            averaged_buffers=ema_buffers,
        )
        return new_state, metrics

    def _compute_generator_terms(
        self,
        discriminator_variables: Variables,
        output: GeneratorOutput,
        examples: TrainingBatch,
        vgg_variables: Variables | None = None,
    ) -> Metrics:
        """Return the generator's weighted loss terms."""
        config = self.settings
        loss_config = config.loss
        real, conditioning, class_weights, _ = examples
        discriminator_fn = _create_discriminator_fn(config, discriminator_variables, conditioning)
        fake_output = discriminator_fn(output.image)
        if config.is_oasis:
            logits, labels = fake_output.scores[0], conditioning.labels
            terms = {"adversarial": losses.balanced_loss(logits, labels, class_weights)}
        else:
            real_output = discriminator_fn(real)
            matching = losses.feature_matching_loss(fake_output, real_output, config.model)
            terms = {
                "adversarial": losses.hinge_generator_loss(fake_output),
                "feature_matching": loss_config.feature_matching * matching,
            }

        def perceptual_loss(prediction: FeatureMaps, target: FeatureMaps) -> Scalar:
            assert self.vgg and vgg_variables
            dtype = config.precision
            return vgg_loss.perceptual_loss(
                self.vgg.module, vgg_variables, prediction.astype(dtype), target.astype(dtype)
            )

        if loss_config.vgg:
            terms["vgg"] = loss_config.vgg * perceptual_loss(output.image, real)
        if loss_config.pixels:
            terms["pixels"] = loss_config.pixels * losses.l1_loss(output.image, real)
        if output.aux is not None:
            aux_loss_fn = perceptual_loss if loss_config.aux_by_vgg else losses.l1_loss
            terms["aux"] = loss_config.aux * aux_loss_fn(output.aux, real)
        return terms

    def _compute_discriminator_loss(
        self, params: Variables, vectors: Variables, fake: FeatureMaps, examples: TrainingBatch
    ) -> tuple[Scalar, tuple[Metrics, Variables]]:
        """Return the total loss, its weighted terms and the updated spectral vectors."""
        config = self.settings
        pass_count = 3 if config.is_oasis else 1
        variables_by_pass, vectors = _normalize_for_passes(params, vectors, pass_count)

        def microbatch_fn(microbatch: tuple[FeatureMaps, TrainingBatch]) -> tuple[None, Metrics]:
            fake, (real, conditioning, class_weights, mix_mask) = microbatch
            passes = [
                _create_discriminator_fn(config, variables, conditioning)
                for variables in variables_by_pass
            ]
            if not config.is_oasis:
                return None, losses.compute_hinge_terms(passes[0](fake), passes[0](real))
            terms = losses.compute_segmentation_terms(
                passes, fake, real, conditioning.labels, class_weights, mix_mask
            )
            return None, terms | {"label_mix": config.loss.label_mix * terms["label_mix"]}

        _, terms = map_microbatches(microbatch_fn, config.accumulation, (fake, examples))
        total = jnp.asarray(sum(terms.values()))
        return total, (terms | {"discriminator": total}, vectors)

    def recalibrate_batch_stats(
        self, state: GanState, batches: Iterator[Batch], key: PRNGKeyArray
    ) -> GanState:
        """Recompute the buffers of `state.model`, since EMA statistics do not fit EMA weights."""
        config = self.settings
        params, buffers = state.model["params"], state.averaged_buffers
        batch_count = config.training.refresh_batches if config.training.average_decay else 0
        for index, batch in enumerate(itertools.islice(batches, batch_count)):
            batch_key = jax.random.fold_in(key, index)
            buffers = _update_buffers(config, params, buffers, batch, batch_key)
        # A step donates its state, which therefore must not contain the same array twice.
        copied_buffers = jax.tree.map(
            lambda new, old: put_process_local_data(np.array(new), old.sharding),
            buffers,
            state.averaged_buffers,
        )
        return state._replace(model={"params": params, **copied_buffers})

    def render_preview(self, model: Variables) -> Uint8Image:
        """Render a row of generated images for each of `preview_records`."""
        return sheets.render_preview_grid(Model(self.settings, model), self.preview_records)

    def compute_diagnostics(self, model: Variables) -> dict[str, float]:
        """Return "noise_effect": the mean standard deviation of a [0, 1] pixel across latents."""
        if not self.settings.generator.z_dim:
            return {}
        generator = Model(self.settings, model)
        record = self.preview_records[0]
        images = generator.generate(
            record["labels"], generator.sample(0, 4), instances=record.get("instances")
        )
        return {"noise_effect": float(images.std(axis=0).mean())}

    def _apply_gradients(
        self,
        train_state: TrainState,
        base_learning_rate: float,
        grads: Variables,
        step: Step,
        noise_rate: float = 1.0,
    ) -> TrainState:
        """Apply an Adam update. `noise_rate` scales the update of the noise input channels."""
        config = self.settings
        decay_range = config.training.decay_images
        image_count = step * float(config.batch_size)
        stage = (
            jnp.floor(DECAY_STAGES * compute_linear_schedule(image_count, *decay_range))
            if any(decay_range)
            else 0
        )
        learning_rate = base_learning_rate * jnp.maximum(DECAY_STAGES - stage, 1) / DECAY_STAGES
        updates, optimizer_state = self.adam.update(grads, train_state.optimiser)
        updates = channels.scale_noise_channels(
            updates, noise_rate, config.generator.z_dim, config.label_channels
        )
        params = optax.apply_updates(train_state.params, optax.tree.scale(-learning_rate, updates))
        return train_state._replace(params=params, optimiser=optimizer_state)
