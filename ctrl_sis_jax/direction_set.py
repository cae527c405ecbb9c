"""Per-class latent directions, and the latent shifts that edits produce with them."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ctrl_sis_jax.config.directions import METHODS, MODEL_NAME, DirectionConfig
from gan_core.errors import require
from gan_core.types import Variables

Vectors = Float[np.ndarray, "classes directions z"]
Shifts = Float[np.ndarray, "*edits classes z"]
# Maps a class name or value to a direction index, or to a direction index and a strength.
Edits = Mapping[Any, int | tuple[int, float]]


def compute_expected_norm(z_dim: int) -> float:
    """Return the expected norm of a standard normal latent, which is the length of a unit edit."""
    return math.sqrt(2) * math.exp(math.lgamma((z_dim + 1) / 2) - math.lgamma(z_dim / 2))


def rescale_to_expected_norm[A: Any](vectors: A) -> A:
    """Rescale a NumPy or JAX array [..., z_dim] so that each vector has the expected norm."""
    norms = (vectors**2).sum(axis=-1, keepdims=True) ** 0.5
    return vectors / norms.clip(1e-12) * compute_expected_norm(vectors.shape[-1])


def check_strength(strength: object) -> None:
    """Raise `InputError` unless `strength` is a finite real number."""
    is_finite = isinstance(strength, numbers.Real) and math.isfinite(strength)
    require(is_finite, f"A strength must be a finite number, not {strength!r}.")


@dataclasses.dataclass(frozen=True)
class Directions:
    """The latent directions of each class of one generator.

    Attributes:
        settings: The config of the search that produced them.
        vectors: The directions, float32 [classes, directions, z_dim]. Edits rescale them.
        draws: The number of times that training sampled each class.
    """

    settings: DirectionConfig
    vectors: Vectors
    draws: Float[np.ndarray, " classes"]

    @classmethod
    def from_variables(cls, config: DirectionConfig, variables: Variables) -> "Directions":
        """Return the directions in a tree that `to_variables` produced."""
        vectors = np.asarray(variables["params"]["directions"])
        return cls(config, vectors, np.asarray(variables["draws"]))

    def to_variables(self, generator: Variables) -> Variables:
        """Return the tree that a checkpoint stores: the directions and their generator."""
        return {"params": {"directions": self.vectors}, "draws": self.draws, "generator": generator}

    @property
    def title(self) -> str:
        """The display name of the search method."""
        return METHODS[self.settings.method]

    @property
    def count(self) -> int:
        """The number of directions per class."""
        return self.vectors.shape[1]

    @property
    def class_indices(self) -> list[int]:
        """The classes that have directions. The others still have their random initial vectors."""
        has_sample_counts = self.settings.method == MODEL_NAME and self.draws.any()
        targets = self.settings.target_classes
        return [index for index in targets if self.draws[index] or not has_sample_counts]

    def get_class_index(self, name: str | int) -> int:
        """Return the index of the class with this name or value.

        Raises:
            InputError: The class is unknown, or has no directions.
        """
        classes = self.settings.classes
        index = classes.index_of(name)
        require(
            index in self.class_indices,
            f"No directions were found for {classes.get_name(index)}, only for "
            f"{', '.join(map(classes.get_name, self.class_indices))}.",
        )
        return index

    def compute_shifts(self, edits: Edits) -> Shifts:
        """Return the shift of each class's latent under `edits`, [classes, z_dim].

        Raises:
            InputError: A class, direction index or strength is invalid, or a class is repeated.
        """
        require(isinstance(edits, Mapping), 'edits must be a mapping, as in {"sky": 2}.')
        shifts = np.zeros_like(self.vectors[:, 0])
        edited_indices = set()
        for name, edit in edits.items():
            index = self.get_class_index(name)
            require(index not in edited_indices, f"{name} is edited twice.")
            edited_indices.add(index)
            pair: Any = edit if isinstance(edit, tuple | list) and len(edit) == 2 else (edit, 1.0)
            direction, strength = pair
            require(
                isinstance(direction, numbers.Integral) and 0 <= int(direction) < self.count,
                f"{name} has the directions 0 to {self.count - 1}, and not {direction!r}.",
            )
            check_strength(strength)
            shifts[index] = strength * rescale_to_expected_norm(self.vectors[index, direction])
        return shifts

    def compute_local_shifts(self, class_index: int) -> Shifts:
        """Return one edit of this class per direction, [directions, classes, z_dim]."""
        is_edited = np.arange(len(self.vectors)) == class_index
        return rescale_to_expected_norm(self.vectors).swapaxes(0, 1) * is_edited[:, None]

    def compute_global_shifts(self, direction_indices: Int[np.ndarray, "*edits classes"]) -> Shifts:
        """Return the shifts that move every class, including void, along its indexed direction."""
        class_indices = np.arange(len(self.vectors))
        return rescale_to_expected_norm(self.vectors)[class_indices, direction_indices]
