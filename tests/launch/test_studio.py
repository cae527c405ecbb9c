"""Tests of the studio's server and page logic. test_studio_browser.py tests the pages."""

import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

import ctrl_sis_jax
import giraffe_hd_jax
from launch.studio import label_maps, scenes
from launch.studio.server import serve_studio
from tests.ctrl_sis_jax.tiny import get_tiny_model
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def demo():
    return giraffe_hd_jax.load(giraffe_hd_jax.DEMO)


@pytest.fixture(scope="module")
def url(demo):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_ALLOWED_PATHS", str(ROOT))
        patch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
        with serve_studio([("a", demo), ("b", get_tiny_model("oasis"))]) as url:
            yield url


def test_serve_studio_listens_on_loopback_and_rejects_cross_origin_requests(url):
    port = int(url.rpartition(":")[2])
    connections = psutil.Process().net_connections()
    listening = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert [endpoint.ip for endpoint in listening if endpoint.port == port] == ["127.0.0.1"]
    page = requests.get(url, headers={"Origin": url})
    assert page.ok and page.headers["Content-Security-Policy"].startswith("default-src 'self'")
    for headers in ({"Host": f"site.test:{port}"}, {"Origin": "http://site.test"}):
        assert requests.get(f"{url}/config", headers=headers).status_code == 403


def test_serve_studio_serves_only_files_in_its_temporary_directory(url, tmp_path):
    served_path = next(Path(os.environ["GRADIO_TEMP_DIR"]).rglob("*.png"))
    assert requests.get(f"{url}/gradio_api/file={served_path}").content == served_path.read_bytes()
    (tmp_path / "other.png").write_bytes(served_path.read_bytes())
    for path in (tmp_path / "other.png", "other.png", ROOT / "README.md", giraffe_hd_jax.DEMO):
        assert requests.get(f"{url}/gradio_api/file={path}").status_code == 403


def test_serve_studio_refuses_to_fetch_url(url):
    for route in ("file=", "file/", "proxy="):
        response = requests.get(f"{url}/gradio_api/{route}{url}/config")
        assert (response.status_code, response.text) == (403, "Only the studio's own page may ask.")


def test_save_file_scene_matches_image_after_resampling_one_latent(demo, tmp_path):
    initial_session = scenes.adjust_factors(demo, scenes.Session(demo.sample()), rotation=40)
    session = scenes.resample_latents(demo, initial_session, ["appearance"])
    scene, image = (
        scenes.save_file(demo, tmp_path, name, session, "")
        for name in ("scene.json", "picture.png")
    )
    expected = demo.sample().replace(rotation=40, appearance=demo.sample(1).appearance)
    np.testing.assert_equal(giraffe_hd_jax.load_scene(scene).arrays(), expected.arrays())
    np.testing.assert_allclose(
        np.asarray(Image.open(image)) / 255, demo.render(expected).image[0], atol=1 / 255
    )


def test_generate_images_matches_model_with_and_without_edit():
    model, labels = ctrl_sis_jax.load(ctrl_sis_jax.DEMO), np.zeros((64, 64), int)
    unedited = label_maps.Session((labels,), model.sample(), {}, class_index=0)
    actual = label_maps.generate_images(model, [unedited, unedited.with_edit(2, 0.5)])
    expected = [model.generate(labels, edits=edits)[0] for edits in (None, {0: (2, 0.5)})]
    np.testing.assert_allclose(actual / 255, expected, atol=1 / 255)


def test_rasterize_stroke_writes_exact_value_near_path():
    actual = label_maps.rasterize_stroke(
        np.zeros((40, 80), int), 300, [(0.25, 0.5), (0.75, 0.5)], 0.125
    )
    rows, columns = np.mgrid[:40, :80] + 0.5
    distances = np.hypot(rows - 20, columns - columns.clip(20, 60))
    assert (actual[distances < 4] == 300).all() and not actual[distances > 6.5].any()
    assert set(actual.ravel()) == {0, 300}
