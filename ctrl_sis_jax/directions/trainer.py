"""The trainer of a direction search."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from ctrl_sis_jax import plans, sheets
from ctrl_sis_jax.config.directions import MODEL_NAME, DirectionConfig
from ctrl_sis_jax.direction_set import Directions, rescale_to_expected_norm
from ctrl_sis_jax.directions import losses
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks.conditioning import Conditioning, create_conditioning
from gan_core.ops.remat import map_microbatches
from gan_core.runtime.sharding import shard_batch
from gan_core.training.health_checks import HealthCheck
from gan_core.training.trainer import Step, Trainable
from gan_core.types import Metrics, Scalar, Uint8Image, Variables

PREVIEW_CLASS_COUNT = 8


class SearchState(NamedTuple):
    """The checkpointed state of a direction search."""

    model: Variables  # The directions, the sample count of each class, and the generator.
    optimiser: optax.OptState


@dataclasses.dataclass(frozen=True)
class Trainer(Trainable):
    """Optimizes the directions of a frozen generator.

    A baseline's directions are part of the initial state, and its single step is a no-op.

    Attributes:
        settings: The config of the search.
        generator: The frozen generator.
        preview_records: The dataset records from which a preview selects its label maps.
    """

    settings: DirectionConfig
    generator: Model
    preview_records: tuple[dict[str, Any], ...] = ()

    @property
    def adamw(self) -> optax.GradientTransformation:
        training = self.settings.training
        return optax.adamw(training.learning_rate, weight_decay=training.weight_decay)

    @property
    def frozen(self) -> tuple[Variables, ...]:
        return (jax.device_get(self.generator.weights),)

    @property
    def metric_checks(self) -> tuple[HealthCheck, ...]:
        hint = (
            "The generator may ignore its latents: check its mcsd. "
            "Otherwise raise training.learning_rate."
        )
        return (HealthCheck("diversity", "The directions all look the same", hint, maximum=-1e-4),)

    def init(self, key: PRNGKeyArray) -> SearchState:
        """Return a state with standard normal directions."""
        class_count = self.settings.classes.channels
        shape = (class_count, self.settings.directions.count, self.generator.z_dim)
        vectors = jax.random.normal(key, shape)
        directions = Directions(self.settings, vectors, jnp.zeros(class_count))  # type: ignore[arg-type]
        variables = directions.to_variables(self.generator.variables)
        return SearchState(variables, self.adamw.init(vectors))

    def init_on_host(self, key: PRNGKeyArray) -> SearchState:
        """Run `init` without `jit`, which would embed the generator's weights as constants."""
        return jax.tree.map(np.array, self.init(key))

    def step(
        self,
        state: SearchState,
        batch: dict[str, Array],
        key: PRNGKeyArray,
        step: Step,
        *frozen: Variables,
    ) -> tuple[SearchState, Metrics]:
        """Sample an edit for each label map in `batch`, and update the directions."""
        if self.settings.method != MODEL_NAME:
            return state, {}
        samples = shard_batch(losses.sample_edits(self.settings, batch["labels"], key))
        conditioning = create_conditioning(batch, self.settings.classes.channels)
        return self.update_directions(state, conditioning, samples, *frozen)

    def update_directions(
        self,
        state: SearchState,
        conditioning: Conditioning,
        samples: losses.EditSamples,
        generator_variables: Variables,
    ) -> tuple[SearchState, Metrics]:
        """Apply one AdamW update for `samples`, and return the new state and the losses."""
        config = self.settings

        def loss_fn(vectors: Array) -> tuple[Scalar, Metrics]:
            def microbatch_fn(
                microbatch: tuple[Conditioning, losses.EditSamples],
            ) -> tuple[None, Metrics]:
                conditioning, samples = microbatch
                distances = losses.compute_distances(
                    config, generator_variables, vectors, conditioning, samples
                )
                return None, losses.compute_loss_terms(config.loss, distances, samples.is_valid)

            _, terms = map_microbatches(microbatch_fn, config.accumulation, (conditioning, samples))
            total = jnp.asarray(sum(terms.values()))
            return total, terms | {"loss": total}

        vectors = state.model["params"]["directions"]
        if config.directions.unit_length:  # This projection is not differentiated.
            vectors = rescale_to_expected_norm(vectors)
        grads, metrics = jax.grad(loss_fn, has_aux=True)(vectors)
        updates, optimizer_state = self.adamw.update(grads, state.optimiser, vectors)
        sample_counts = state.model["draws"].at[samples.class_indices].add(samples.is_valid)
        model = state.model | {"params": {"directions": vectors + updates}, "draws": sample_counts}
        return SearchState(model, optimizer_state), metrics

    def render_preview(self, model: Variables) -> Uint8Image:
        """Render one row per class: the unedited image, followed by each direction.

        A row uses the record in which its class has the largest area.
        """
        generator = self.generator.with_directions(Directions.from_variables(self.settings, model))
        candidates = []
        for index in self.settings.target_classes:
            value = self.settings.classes.values[index]
            areas = [(record["labels"] == value).sum() for record in self.preview_records]
            candidates.append((max(areas), index, self.preview_records[int(np.argmax(areas))]))
        largest = sorted(candidates, key=lambda candidate: -candidate[0])[:PREVIEW_CLASS_COUNT]
        rows = [
            (plans.create_directions_row(generator, index), record) for _, index, record in largest
        ]
        return sheets.render_preview_rows(rows)
