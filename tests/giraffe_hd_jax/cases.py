"""Helpers for the reference cases, which store outputs of the upstream code."""

import numpy as np

from benchmarks.ours.scenes import scene_from_arrays

SCENE_ARRAYS = [
    *("z_shape_fg", "z_app_fg", "z_shape_bg", "z_app_bg"),
    *("u", "v", "radius", "scale", "translation", "rotation"),
]


def get_case_scene(case):
    """Return the `Scene` for the upstream inputs of a reference case."""
    return scene_from_arrays([case[name] for name in SCENE_ARRAYS])


def assert_close(actual, expected, tolerance):
    """Assert that the absolute error of every element is at most `tolerance`."""
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
