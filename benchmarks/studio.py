"""Measure the latency from a slider input to the updated image. It needs chromium on the PATH.

python -m benchmarks.studio --model=demo
"""

import argparse
import contextlib
import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np
from playwright.sync_api import Page, sync_playwright

MOVE_COUNT = 40
_LATENCY_SCRIPT = """() => {
  const getImage = () => [...document.querySelectorAll(".result img")].find((x) => x.offsetParent);
  const previousSource = getImage().src;
  window.latency = null;
  let start = performance.now();
  const restart = () => (start = performance.now());
  document.addEventListener("input", restart, { once: true, capture: true });
  (function poll() {
    if (getImage()?.complete && getImage().src !== previousSource) {
      window.latency = performance.now() - start;
    } else requestAnimationFrame(poll);
  })();
}"""


@contextlib.contextmanager
def open_studio(*flags: str) -> Iterator[Page]:
    """Start `launch.app` with `flags`, and yield its page once the first image has loaded."""
    command = [sys.executable, "-m", "launch.app", "--no_browser", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            (address,) = re.findall(r"http://\S+", server.stdout.readline())
            with sync_playwright() as driver:
                browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1280, "height": 800})
                page.goto(address)
                page.locator(".result img").first.wait_for()
                yield page
        finally:
            server.terminate()


def measure_update_milliseconds(page: Page, action: Callable[[], object]) -> float:
    """Run `action`, wait until the result image changes, and return the latency."""
    page.evaluate(_LATENCY_SCRIPT)
    action()
    return page.wait_for_function("window.latency", polling=100).json_value()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to launch.app.")
    with open_studio(*parser.parse_known_args()[1]) as studio_page:
        slider = studio_page.get_by_label("range slider for rotation")
        low, high = (float(slider.get_attribute(x) or 0) for x in ("min", "max"))
        values = [f"{x:g}" for x in np.linspace(low, high, MOVE_COUNT).round(1)]
        times = [
            measure_update_milliseconds(studio_page, functools.partial(slider.fill, x))
            for x in values
        ]
    print(f"Median {np.median(times):.0f} ms; slowest {max(times):.0f} ms; first {times[0]:.0f} ms")
