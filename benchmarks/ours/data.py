"""Times `launch.data` and the training loop's input pipeline."""

import jax
import numpy as np

from benchmarks.job import BATCHES_PER_CALL, Job, Result, create_command_result, measure
from gan_core.config.schema import DataConfig, RunConfig
from gan_core.data.datasets import image_dataset, input_pipeline


def run(job: Job) -> Result:
    if job.kind == "data_command":
        output_flag = f"--out={job.exchange_directory}/preview.png"
        return create_command_result(
            "data", job.get_image_directory("{seed}"), f"--size={job.size}", output_flag
        )
    config = RunConfig(image_size=job.size, batch_size=job.batch)
    records = image_dataset.prepare_dataset(
        DataConfig(path=job.get_image_directory(0)), job.size
    ).records
    batches = input_pipeline.prefetch_batches(records, config, 0, jax.device_put)

    def load_batches(_: int) -> None:
        for _ in range(BATCHES_PER_CALL):
            next(batches).block_until_ready()

    difference = np.abs(records[0]["image"] / 255 - np.load(job.peer_output_file)["image"]).max()
    return measure(job, load_batches) | {"difference": float(difference)}
