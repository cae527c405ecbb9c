import json

import jax
import numpy as np
import pytest

from giraffe_hd_jax import load_scene, save_scene
from giraffe_hd_jax.scene import serialization
from tests.support.tiny import TINY, TINY_GIRAFFE, create_random_model


@pytest.mark.parametrize("config", [TINY, TINY_GIRAFFE], ids=lambda config: config.model)
def test_load_scene_round_trips_exactly_with_any_encoding_and_key_case(tmp_path, config):
    scene = create_random_model(config).sample(count=50).replace(truncation=0.7)
    path = save_scene(scene, tmp_path / "a.JSON")
    text = path.read_text()
    edited = "\n" + text.replace("\n", "\r\n").replace('"rotation"', '"Rotation"')
    edited = edited.replace('version": 1', 'version": 1.0')
    for data in (text.encode(), edited.encode("utf-8-sig"), edited.encode("utf-16")):
        path.write_bytes(data)
        is_equal = jax.tree.map(
            lambda actual, expected: actual.tobytes() == expected.tobytes(), load_scene(path), scene
        )
        assert jax.tree.all(is_equal)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda document: document.pop("format"), "does not contain"),
        (lambda document: document.update(format_version=2), "version 2.*Upgrade"),
        (lambda document: document["scenes"].clear(), "must list 1 to 10,000"),
        (lambda document: document["scenes"][1].pop("scale"), "scene 1 lacks scale"),
        (lambda document: document["scenes"][0].update(rotaton=3), "Did you mean rotation"),
        (lambda document: document["scenes"][0].update(ROTATION=3), "ROTATION is a duplicate key"),
        (
            lambda document: document["scenes"][0]["shape"].pop(),
            "shape must be finite numbers, with the same shape",
        ),
        (lambda document: document["scenes"][0].update(rotation=None), "rotation must be finite"),
        (lambda document: document["scenes"][0].update(rotation="left"), "rotation must be finite"),
        (lambda document: document["scenes"][0].update(rotation=1e99), "rotation must be finite"),
    ],
)
def test_load_scene_rejects_invalid_document(tmp_path, corrupt, message):
    path = save_scene(create_random_model(TINY).sample(count=2), tmp_path / "a.json")
    document = json.loads(path.read_text())
    corrupt(document)
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=rf"a\.json cannot be used: .*{message}"):
        load_scene(path)


def test_load_scene_rejects_invalid_json_and_oversized_file(tmp_path, monkeypatch):
    path = tmp_path / "a.json"
    for text in ("", '{"format": ', "[" * 100_000):
        path.write_text(text)
        with pytest.raises(ValueError, match=r"a\.json is not JSON"):
            load_scene(path)
    monkeypatch.setattr(serialization, "MAX_BYTES", np.int64(99))
    with pytest.raises(ValueError, match=r"a\.json is over"):
        load_scene(path)
