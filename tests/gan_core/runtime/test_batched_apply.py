import weakref

import jax
import numpy as np
import pytest

from gan_core import media, output_dtypes
from gan_core.runtime import batched_apply
from tests.support.transfers import measure_transfers

CHUNK_SIZE = 4


def compute_powers(_, values):
    return {"square": values**2, "cube": values**3}


def create_values(count):
    return np.arange(2 * count, dtype=np.float32).reshape(count, 2)


@pytest.mark.parametrize("count", [1, 4, 9])
def test_apply_in_chunks_fetches_only_postprocessed_examples(count):
    values = create_values(count)
    with measure_transfers() as transfers:
        actual = batched_apply.apply_in_chunks(
            compute_powers, (), None, values, CHUNK_SIZE, postprocess=lambda result: result["cube"]
        )
    np.testing.assert_array_equal(actual, values**3)
    assert transfers.fetched == values.nbytes


def test_apply_in_chunks_without_to_host_fetches_nothing():
    values = create_values(5)
    with measure_transfers() as transfers:
        actual = batched_apply.apply_in_chunks(
            compute_powers, (), None, values, CHUNK_SIZE, to_host=False
        )
    assert transfers.fetched == 0 and isinstance(actual["square"], jax.Array)
    np.testing.assert_array_equal(actual["square"], values**2)


def test_apply_in_chunks_bounds_live_chunks_on_device():
    references, live_counts = [], []

    def count_live_chunks(result):
        references.append(weakref.ref(result["cube"].addressable_shards[0].data))
        live_counts.append(sum(reference() is not None for reference in references))
        return result

    values = create_values(20 * CHUNK_SIZE * jax.local_device_count())
    batched_apply.apply_in_chunks(
        compute_powers, (), None, values, CHUNK_SIZE, postprocess=count_live_chunks
    )
    assert len(live_counts) == 20 and max(live_counts) == 2


def test_convert_outputs_matches_host_rounding_at_every_tie():
    ties = np.float32((np.arange(-2, 257) + 0.5) / 255)
    values = np.concatenate([ties, np.nextafter(ties, 2), np.nextafter(ties, -2)])
    expected = [min(max(round(float(value * np.float32(255))), 0), 255) for value in values]
    with measure_transfers():
        on_device = output_dtypes.convert_outputs(jax.device_put(values), np.dtype(np.uint8))
    assert isinstance(on_device, jax.Array) and on_device.dtype == np.uint8
    assert on_device.tolist() == media.to_uint8(values).tolist() == expected
