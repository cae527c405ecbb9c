"""Progress bars that suit both a terminal and a job's log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from gan_core.runtime import distributed


def create_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm progress bar, which only the primary process displays.

    The bar appears after a delay, so short tasks show none. If standard error is not a terminal,
    it is updated twice a minute.

    Args:
        items: The iterable to wrap, or None for a bar that the caller updates.
        **options: Keyword arguments of `tqdm`.
    """
    delay, interval = (1, 0.3) if sys.stderr.isatty() else (10, 30)
    defaults = {"delay": delay, "mininterval": interval, "maxinterval": 10 * interval}
    overrides = {} if distributed.is_primary() else {"disable": True}
    return tqdm(items, **defaults | options | overrides)
