"""Report the resources that a run needs, by compiling its train step without running it."""

import jax
from jax.sharding import Mesh

from gan_core.errors import translate_out_of_memory
from gan_core.training import memory, train_step
from gan_core.training.trainer import Trainable


@translate_out_of_memory(memory.OUT_OF_MEMORY_HINT)
def print_report(trainable: Trainable, mesh: Mesh) -> None:
    """Print the parameter counts of the model and the memory that its train step needs.

    Raises:
        OutOfMemoryError: If the step does not fit. A TPU's compiler refuses such a step, so the
            sizes are printed before it is compiled.
    """
    config = trainable.settings
    shapes = train_step.get_state_shapes(trainable)
    lines = [
        f"Images: {config.size[1]}×{config.size[0]} pixels, {config.precision}",
        f"Steps: {config.total_steps:,} of {config.batch_size} images",
        f"Devices: {mesh.size} × {mesh.devices.flat[0].device_kind}",
    ]
    for name, state_field in shapes._asdict().items():
        if hasattr(state_field, "params"):
            param_count = sum(leaf.size for leaf in jax.tree.leaves(state_field.params))
            lines.append(f"{name.capitalize()}: {param_count:,} parameters")
    print(*lines, "Compiling one step to measure its memory.", sep="\n", flush=True)
    compiled_step = train_step.compile_step(trainable, mesh)
    required_bytes = memory.get_required_bytes(compiled_step)
    available_bytes = memory.get_available_bytes(mesh)
    print(f"Memory per device: {required_bytes / 1e9:,.2f} GB of {available_bytes / 1e9:,.2f}")
    print("The config and the data are valid. Nothing was trained.")
    memory.check_fits(required_bytes, mesh)
