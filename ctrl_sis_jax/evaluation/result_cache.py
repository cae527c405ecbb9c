"""An append-only cache of results, which lets an interrupted computation resume."""

import contextlib
import json
from typing import Any

from gan_core.runtime import distributed
from gan_core.storage import cache
from gan_core.storage.paths import compute_cache_key, get_cache_directory, read_json_lines


class ResultCache(dict[str, Any]):
    """A dictionary that starts with every result added earlier under the same `identity`.

    Args:
        name: The name of the cache directory.
        identity: Everything that the results depend on, apart from their keys.
    """

    def __init__(self, name: str, identity: object) -> None:
        super().__init__()
        directory = get_cache_directory(name)
        key = compute_cache_key(identity)
        # Each process has a separate file, because hosts may share the cache directory.
        self.path = directory / f"{key}-{distributed.get_process_index()}.jsonl"
        with cache.create_entry(self.path):
            self.path.touch()
        for path in directory.glob(f"{key}-*.jsonl"):
            cache.pin_entry(path)
            with contextlib.suppress(FileNotFoundError):  # It was evicted before it was pinned.
                for line in read_json_lines(path):
                    self.update(line)

    def add(self, key: str, value: list[Any]) -> None:
        """Set `key` to the JSON-serializable `value`, and append it to this process's file."""
        self[key] = value
        with cache.translate_full_disk(self.path.parents[1]), self.path.open("a") as file:
            file.write(f"\n{json.dumps({key: value})}")
