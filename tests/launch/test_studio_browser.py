"""Tests of `launch.app` in Chromium."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ctrl_sis_jax
import giraffe_hd_jax
from benchmarks.studio import measure_update_milliseconds, open_studio
from giraffe_hd_jax.editing import factors
from tests.support.tiny import TINY_GIRAFFE, create_random_model

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH"),
]


def read_result_image(page):
    url = page.locator(".result img:visible").get_attribute("src")
    return np.asarray(Image.open(io.BytesIO(page.request.get(url).body())))


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def measure_image_change(page, action):
    """Run `action`, and return the absolute change of each pixel of the result image."""
    before = read_result_image(page)
    measure_update_milliseconds(page, action)
    return np.abs(read_result_image(page).astype(int) - before)


def download_file(page, button, name):
    click_button(page, button)
    with page.expect_download() as event_info:
        page.locator(f"a[download='{name}']:visible").first.click()
    event_info.value.save_as(name)
    return name


def upload_file(page, button, path):
    with page.expect_file_chooser() as event_info:
        click_button(page, button)
    event_info.value.set_files(path)


def test_scene_page_controls_change_image_and_saved_scene_reproduces_it():
    model = giraffe_hd_jax.load(giraffe_hd_jax.DEMO)
    with open_studio("--model=demo") as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.reload()
        page.get_by_text("Camera and background").click()
        for name in factors.FACTORS:
            label = re.compile(rf"range slider for {name.replace('_', ' ')}( \(|$)")
            assert measure_image_change(
                page, lambda label=label: page.get_by_label(label).press("Home")
            ).any(), name
        measure_update_milliseconds(
            page, lambda: page.get_by_label("range slider for truncation").press("End")
        )
        for latent in ("all", "shape", "appearance", "background shape", "background appearance"):
            assert measure_image_change(
                page, lambda latent=latent: click_button(page, f"Redraw {latent}")
            ).any(), latent
        before = giraffe_hd_jax.load_scene(download_file(page, "Save scene", "scene.json"))
        page.get_by_label("lock").first.check()
        measure_update_milliseconds(page, lambda: click_button(page, "Redraw all"))
        saved_image = np.asarray(Image.open(download_file(page, "Save picture", "picture.png")))
        scene = giraffe_hd_jax.load_scene(download_file(page, "Save scene", "scene.json"))
        assert (scene.shape == before.shape).all() and (scene.appearance != before.appearance).all()
        np.testing.assert_array_equal(saved_image, read_result_image(page))
        np.testing.assert_allclose(saved_image / 255, model.render(scene).image[0], atol=1.1 / 255)
        assert b"ftyp" in Path(download_file(page, "Save video", "rotation.mp4")).read_bytes()[:12]
        measure_update_milliseconds(
            page,
            lambda: upload_file(
                page, "Open a scene", giraffe_hd_jax.save_scene(model.sample(5), "b.json")
            ),
        )
        np.testing.assert_allclose(
            read_result_image(page) / 255, model.render(model.sample(5)).image[0], atol=1.1 / 255
        )
        assert Path(download_file(page, "Save mesh", "mesh.glb")).read_bytes()[:4] == b"glTF"
        Path("bad.json").write_text(
            '{"format": "gan-controls scenes", "format_version": 1, "scenes": [{"<b>x": 1}]}'
        )
        upload_file(page, "Open a scene", "bad.json")
        page.get_by_text("bad.json cannot be used: a scene has no <b>x").wait_for()
        assert all(url.startswith((page.url.rstrip("/"), "data:", "blob:")) for url in requests)


def test_scene_page_sliders_change_selected_giraffe_object():
    model = create_random_model(TINY_GIRAFFE)
    with open_studio(f"--model={model.export('two.safetensors').absolute()}") as page:
        page.get_by_role("radio", name="1").check()
        measure_update_milliseconds(
            page, lambda: page.get_by_label("range slider for horizontal").press("End")
        )
        scene = giraffe_hd_jax.load_scene(download_file(page, "Save scene", "scene.json"))
    assert scene.translation[0, :, 1] == pytest.approx([model.sample().translation[0, 0, 1], 0.12])


def test_label_map_page_strokes_and_edits_match_python_api():
    model = ctrl_sis_jax.load(ctrl_sis_jax.DEMO)

    def select_class(name):
        page.get_by_label("class, to paint and to edit").click()
        page.get_by_role("option", name=name).click()
        page.wait_for_timeout(1000)

    def paint_stroke():
        box = page.locator(".map img").bounding_box()
        page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 0.1 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 0.1 * box["height"], steps=5)
        page.mouse.up()

    with open_studio("--model=demo_sis") as page:
        thumbnails = page.locator(".directions .thumbnail-item")
        assert measure_image_change(page, thumbnails.nth(3).click).any()
        select_class("tree")
        page.get_by_label("range slider for brush").fill("0.2")
        page.wait_for_timeout(1000)
        assert measure_image_change(page, paint_stroke)[5, 16:48].any()
        assert measure_image_change(page, thumbnails.nth(1).click).any()
        assert measure_image_change(
            page, lambda: page.get_by_label("range slider for strength").press("End")
        ).any()
        assert page.get_by_label("edits").input_value() == "sky:2:0.5, tree:0:2"
        labels = model.read_labels(download_file(page, "Save", "map.png"))
        assert (labels[2:11, 16:48] == 4).all()
        expected = model.generate(labels, edits={"sky": (2, 0.5), "tree": (0, 2)})[0]
        np.testing.assert_allclose(read_result_image(page) / 255, expected, atol=1.1 / 255)
        for name in ("Undo", "Next map", "Redraw class", "Redraw all", "Clear edits"):
            assert measure_image_change(page, lambda name=name: click_button(page, name)).any(), (
                name
            )
        assert measure_image_change(page, lambda: upload_file(page, "Open a map", "map.png")).any()
        Image.fromarray(np.uint8(labels)).save("map.jpg")
        upload_file(page, "Open a map", "map.jpg")
        page.get_by_text("map.jpg: JPEG changes ids").wait_for()
