"""Two hosts with empty disks and one bucket, before and after a simulated preemption."""

import json
from pathlib import Path

from tests.support import fake_storage
from tests.support.images import create_noise_images, encode_png
from tests.support.processes import create_host_flags, start_process, wait_for_output

PROGRAM = """
import json, pathlib, time
import jax, numpy as np
from gan_core.config.schema import DataConfig
from gan_core.data.datasets import image_dataset
from gan_core.data.images import decoding
from gan_core.runtime import distributed
from launch.cli import command

parser = command.Parser("test", None)
command.add_host_flags(parser)
flags = parser.parse_args()
command.start_runtime(parser, flags)
decoded, decode = [], decoding.decode_image
decoding.decode_image = lambda data: decoded.append(1) or decode(data)
data_config = DataConfig("gs://bucket/images", encoding="png")
records = image_dataset.prepare_dataset(data_config, 8).records
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
replicated = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P())
images = np.stack([record["image"] for record in records]).astype(np.int32)
total = jax.jit(lambda: jax.numpy.sum(images), out_shardings=replicated)()
hit_count = events.count("/jax/compilation_cache/cache_hits")
pathlib.Path(f"{flags.host}.json").write_text(json.dumps([int(total), len(decoded), hit_count]))
distributed.all_gather(None)
if flags.host == 1:
    distributed.exit_process(3)
time.sleep(100)
"""


def run_hosts(machine_name: str, variables: dict[str, str]) -> list[list[int]]:
    """Return each host's pixel sum, count of decoded files and count of compilation cache hits.

    Host 1 exits alone at the end, and its status must survive JAX's shutdown.
    """
    environment = variables | {
        "GAN_CONTROLS_BUCKET_CACHE": "gs://bucket/cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_COMPILATION_CACHE_MAX_SIZE": "1000",  # The bucket must not use eviction.
        "JAX_RAISE_PERSISTENT_CACHE_ERRORS": "true",
    }
    processes = [
        start_process(
            "-c", PROGRAM, *flags, GAN_CONTROLS_CACHE=f"{machine_name}_{index}", **environment
        )
        for index, flags in enumerate(create_host_flags())
    ]
    try:
        wait_for_output(processes[1], 3)
    finally:
        processes[0].kill()
        processes[0].communicate()
    return [json.loads(Path(f"{index}.json").read_text()) for index in range(2)]


def test_prepare_dataset_reuses_records_and_compiled_programs_after_preemption():
    images = create_noise_images(3, 8, 8)
    total = int(images.sum())
    with fake_storage.serve_bucket() as (objects, variables):
        objects |= {
            f"images/{index}.png": (1, encode_png(image)) for index, image in enumerate(images)
        }
        first_host, second_host = run_hosts("preempted", variables)
        assert first_host == [total, 3, 0] and second_host[:2] == [total, 0]
        assert run_hosts("replacement", variables) == [[total, 0, 1]] * 2
    assert {name.split("/")[0] for name in objects} == {"images", "cache"}
