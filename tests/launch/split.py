"""`launch.main`, which also writes its compiled step to the file that STEP_TEXT names."""

import os
from pathlib import Path

from gan_core.training import train_step
from giraffe_hd_jax.training import job
from giraffe_hd_jax.visualization import preview
from launch import main
from launch.cli import command


def compile_and_write(*arguments, compile_step=train_step.compile_step):
    compiled = compile_step(*arguments)
    Path(os.environ["STEP_TEXT"]).write_text(compiled.as_text())
    return compiled


if __name__ == "__main__":
    train_step.compile_step = compile_and_write
    job.TURNTABLE_FRAMES, preview.PREVIEW_SCENE_COUNT = 1, 4
    command.run(main.main)
