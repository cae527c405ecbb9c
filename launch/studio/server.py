"""A Gradio server confined to loopback: no public link, outbound requests or outside files."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_SIZE = "256mb"
MAX_SESSIONS = 100  # The number of browser sessions whose state is retained.
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"
)
# Gradio fetches a "file" that is a URL, and the other routes contact Hugging Face.
_OUTBOUND_ROUTES = re.compile(
    r"/file[=/]\s*\w+:/|/proxy=|/(runs|run-history|login|vibe[\w-]*)(/|$)"
)


class _SameOriginMiddleware:
    """ASGI middleware that rejects cross-origin requests and sets a content security policy.

    Binding to loopback is not enough: any site that the user visits could still reach the server.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
            await send(message)

        is_refused = scope["type"] != "lifespan" and not _is_allowed_request(scope)
        app = (
            PlainTextResponse("Only the studio's own page may ask.", 403)
            if is_refused
            else self.app
        )
        await app(scope, receive, send_with_policy)


def _is_allowed_request(scope: Scope) -> bool:
    """Return whether a request is same-origin, names a loopback host and has no outbound route."""
    headers = Headers(scope=scope)
    server_origin = f"http://{headers.get('host', '')}"
    is_local = (
        urlsplit(server_origin).hostname in _LOOPBACK
        and headers.get("origin", server_origin) == server_origin
    )
    return is_local and not _OUTBOUND_ROUTES.search(scope["path"])


@contextlib.contextmanager
def serve_studio(models: Sequence[tuple[str, Any]], port: int | None = None) -> Iterator[str]:
    """Serve the studio for the duration of the context, and yield its URL.

    Args:
        models: (name, model) pairs, each of which gets a tab.
        port: The TCP port, or None for 7860 or the next free port.
    """
    with tempfile.TemporaryDirectory(prefix="gan-controls-") as directory:
        # Gradio's environment variables could share the page, or serve other directories.
        other_variables = {
            name: value for name, value in os.environ.items() if not name.startswith("GRADIO_")
        }
        gradio_variables = {"GRADIO_TEMP_DIR": directory, "GRADIO_ANALYTICS_ENABLED": "False"}
        with mock.patch.dict(os.environ, other_variables | gradio_variables, clear=True):
            blocks = _create_blocks(models, Path(directory))
            try:
                yield blocks.launch(
                    server_name=_LOOPBACK[0],
                    server_port=port,
                    share=False,
                    inline=False,
                    quiet=True,
                    prevent_thread_lock=True,
                    ssr_mode=False,
                    run_history=False,
                    enable_monitoring=False,
                    footer_links=[],
                    max_file_size=MAX_UPLOAD_SIZE,
                    state_session_capacity=MAX_SESSIONS,
                    css_paths=Path(__file__).with_name("style.css"),
                    app_kwargs={"middleware": [Middleware(_SameOriginMiddleware)]},
                )[1].rstrip("/")
            finally:
                blocks.close(verbose=False)


def _create_blocks(models: Sequence[tuple[str, Any]], directory: Path) -> Any:
    import gradio as gr

    from giraffe_hd_jax.common.base_model import BaseModel
    from launch.studio import label_maps, scenes

    # Every 10 minutes, delete the cached images that are over an hour old.
    with gr.Blocks(
        title="gan-controls", analytics_enabled=False, delete_cache=(600, 3600)
    ) as blocks:
        for name, model in models:
            with gr.Tab(f"{model.title}: {name}"):
                page_module = scenes if isinstance(model, BaseModel) else label_maps
                page_module.add_page(model, directory)
    return blocks
