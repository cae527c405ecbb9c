"""Components and event handling that both kinds of page share."""

import functools
import html
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from gan_core.errors import InputError, translate_out_of_memory
from gan_core.types import Uint8Image

MEMORY_ADVICE = "Stop other processes that use the memory, or open a smaller model."


def create_image(label: str, initial_image: Uint8Image) -> gr.Image:
    """Return an image component. The image is sent at its native size and the browser scales it."""
    return gr.Image(
        initial_image,
        label=label,
        show_label=False,
        format="png",
        interactive=False,
        buttons=[],
        elem_classes=["picture", label],
    )


def add_handler(
    event: Callable[..., Any],
    action: Callable[..., Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    **options: Any,
) -> None:
    """Register `action` as the handler of `event`, and show its expected errors as messages.

    Handlers run one at a time, because they share a state.

    Args:
        event: A Gradio event listener, such as `button.click`.
        action: Takes the values of `inputs`, and returns the values of `outputs`.
        inputs: The components that `action` reads.
        outputs: The components that `action` updates.
        **options: Further arguments of `event`.
    """

    @functools.wraps(action)
    def handle_event(*values: Any) -> Any:
        try:
            with translate_out_of_memory(MEMORY_ADVICE):
                return action(*values)
        except (InputError, OSError) as error:
            message = str(error)
            for value in values:  # Show an upload's file name, not its temporary path.
                if isinstance(value, str) and Path(value).is_absolute():
                    message = message.replace(value, Path(value).name)
            raise gr.Error(html.escape(message), print_exception=False) from None

    default_options = {"show_progress": "hidden", "trigger_mode": "always_last"}
    event(
        handle_event,
        inputs,
        outputs,
        concurrency_id="studio",
        api_visibility="private",
        **default_options | options,
    )


def create_temporary_path(directory: Path, name: str) -> Path:
    """Return a path called `name` in a new subdirectory of `directory`."""
    return Path(tempfile.mkdtemp(dir=directory)) / name


def create_download_link() -> gr.File:
    """Return a download link, which is hidden until a file is saved."""
    return gr.File(label="saved: click to download", interactive=False, visible=False)


def add_save_handler(
    button: gr.Button, save: Callable[..., Any], inputs: Sequence[Any], file: gr.File
) -> None:
    """Make `button` call `save` with `inputs`, and offer the returned paths in `file`."""

    def save_and_offer(*values: Any) -> gr.File:
        return gr.File(save(*values), visible=True)

    add_handler(
        button.click, save_and_offer, inputs, [file], show_progress="full", show_progress_on=button
    )
