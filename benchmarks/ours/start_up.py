"""Commands with minimal work, whose duration is the start-up time."""

from benchmarks.job import Job, Result, create_command_result


def run(job: Job) -> Result:
    output_path = f"{job.exchange_directory}/out_{{seed}}"
    if job.kind == "help_command":
        return create_command_result("main", "--help")
    if job.kind == "render_command":
        model = "--model=models/afhq_cat_small.safetensors"
        return create_command_result(
            "render", model, "--seed={seed}", f"--count={job.batch}", f"--out={output_path}.png"
        )
    return create_command_result(
        "main",
        "--config=configs/afhq_cat.py:small",
        f"--config.data.path={job.get_image_directory('{seed}')}",
        f"--config.total_images={job.batch}",
        f"--workdir={output_path}",
    )
