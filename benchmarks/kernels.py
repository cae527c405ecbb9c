"""Compile a preset's training step for an H100, without one, and bound each kernel's time.

examples:
  python -m benchmarks.kernels ffhq.py
  python -m benchmarks.kernels oasis.py:ade20k --config.batch_size=8 --slowest=20
  python -m benchmarks.kernels ffhq.py --measure

It needs JAX's CUDA plugin and the CUDA toolkit's compiler, but no driver, data or weights.
The precision is bfloat16 unless --config.precision is given.
"""

import argparse
import sys
import time

import jax
from jax.sharding import Mesh

from benchmarks.job import R1_INTERVAL
from benchmarks.presets import create_preset_trainer
from benchmarks.roofline import bounds, h100, hlo, profile, report
from gan_core.runtime import jax_setup, sharding
from gan_core.training import memory, train_step
from gan_core.training.trainer import Trainable
from launch.cli import command


def create_gpu_mesh() -> Mesh:
    if jax.default_backend() != "gpu":
        sys.exit(f"--measure needs a GPU, and JAX's backend is {jax.default_backend()}.")
    jax_setup.configure_process()
    return sharding.create_mesh(jax.devices()[:1])


def print_report(trainer: Trainable, mesh: Mesh, *, measure: bool, slowest_count: int) -> None:
    start = time.process_time()
    options = jax_setup.get_low_memory_compiler_options() if measure else h100.COMPILER_OPTIONS
    jitted, shapes = train_step.create_sharded_step(trainer, mesh, compiler_options=options)
    step = jitted.lower(*shapes).compile()
    compile_seconds = time.process_time() - start

    r1_interval = getattr(trainer.settings.loss, "r1_interval", R1_INTERVAL)
    kernels = bounds.list_kernels(hlo.parse_module(str(step.as_text())), 1 / r1_interval)
    measurement = profile.measure_step(trainer, step, mesh) if measure else None
    measured = measurement.kernel_seconds if measurement else None
    print(report.format_kind_table(kernels, measured), end="\n\n")
    if slowest_count:
        print(report.format_slowest_table(kernels, measured, slowest_count), end="\n\n")
    if measurement:
        print(f"Measured step: {measurement.step_seconds * 1e3:.1f} ms")
    arithmetic_seconds = sum(x.launch_count * x.arithmetic_seconds for x in kernels)
    print(f"Bound of the FLOPs alone: {arithmetic_seconds * 1e3:.1f} ms")
    print(f"Scattered values: {sum(x.launch_count * x.scatter_update_count for x in kernels):,.0f}")
    print(f"Memory: {memory.get_required_bytes(step) / 1e9:.1f} GB")
    print(f"Processor time to compile: {compile_seconds:.0f} s\n", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_flag = parser.add_argument
    add_flag("presets", nargs="+", help="files in configs/, each with an optional :variant")
    add_flag(
        "--slowest", type=command.parse_positive_int, default=0, help="also list this many kernels"
    )
    add_flag("--measure", action="store_true", help="compile for this machine's GPU, and time it")
    flags, overrides = parser.parse_known_args(argv)
    mesh = create_gpu_mesh() if flags.measure else h100.create_mesh()
    trainers = [
        create_preset_trainer(x, ["--config.precision=bfloat16", *overrides]) for x in flags.presets
    ]
    device = mesh.devices.flat[0].device_kind
    for preset, trainer in zip(flags.presets, trainers, strict=True):
        config = trainer.settings
        print(
            f"{preset}: {config.size[1]}×{config.size[0]}, batch {config.batch_size}, "
            f"{config.precision}; JAX {jax.__version__}, {device}\n",
            flush=True,
        )
        print_report(trainer, mesh, measure=flags.measure, slowest_count=flags.slowest)


if __name__ == "__main__":
    command.run(main)
