"""Open the studio, a browser interface to a model's controls.

examples:
  python -m launch.app
  python -m launch.app --model=runs/cats --model=runs/ctrl_sis_small

Without --model, it shows the two demos. It listens only on the loopback interface. To use it from
another machine, forward its port: ssh -L 7860:127.0.0.1:7860 HOST
"""

import argparse
import importlib.util
import signal
import threading
import webbrowser
from pathlib import Path

from launch.cli import command, model_flags


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("app", __doc__)
    model_flags.add_flags(parser, required=False, action="append")
    parser.add_argument(
        "--port", type=command.parse_positive_int, help="default: 7860, or the next free port"
    )
    parser.add_argument("--no_browser", action="store_true", help="only print the URL")
    flags = parser.parse_args(argv)
    if (flags.port or 0) > 65535:
        parser.error("--port must be at most 65535")
    if importlib.util.find_spec("gradio") is None:
        parser.exit(1, 'Error: the studio needs Gradio. Install it: pip install "gradio>=6.34"\n')

    from gan_core.runtime import jax_setup
    from launch.studio.server import serve_studio

    jax_setup.configure_process()
    named_models = [
        (Path(path).stem, model_flags.load(argparse.Namespace(**vars(flags) | {"model": path})))
        for path in flags.model or map(model_flags.resolve_model_path, model_flags.DEMOS)
    ]
    stop_event = threading.Event()
    with serve_studio(named_models, flags.port) as url:
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # Both remove the temporary files.
            signal.signal(signal_number, lambda *_: stop_event.set())
        # A period after the URL would be copied with it.
        print(f"The studio is at {url} (Ctrl-C closes it)", flush=True)
        if not flags.no_browser:
            webbrowser.open(url)
        stop_event.wait()


if __name__ == "__main__":
    command.run(main)
