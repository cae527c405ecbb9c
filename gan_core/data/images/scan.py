"""A single pass over a dataset's files that collects their digest, sizes and errors."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from PIL import Image

from gan_core.data.images import decoding
from gan_core.data.images.file_sources import Entry, Source
from gan_core.errors import InputError, add_error_context
from gan_core.runtime import thread_pool
from gan_core.runtime.progress import create_progress_bar

# The files' digest, the source image's width and height, and the loaded value.
type LoadResult[T] = tuple[bytes, tuple[int, int], T]


class DatasetScanner:
    """Loads files on all cores, in order and in bounded memory, and skips corrupt ones."""

    def __init__(self) -> None:
        self.corrupt_files: list[str] = []
        self._digest = hashlib.sha256()
        self._sizes = collections.Counter[tuple[int, int]]()

    @property
    def metadata(self) -> dict[str, Any]:
        """The digest, sizes and corrupt files ("broken") so far, as `Dataset` defines them."""
        sizes = [(*size, count) for size, count in self._sizes.most_common()]
        return {"digest": self._digest.hexdigest(), "sizes": sizes, "broken": self.corrupt_files}

    def load_files[F, T](
        self, load: Callable[[F], LoadResult[T]], files: Iterable[F], **progress_options: Any
    ) -> Iterator[T]:
        """Yield the value that `load` returns for each file, and record each `InputError`."""
        futures = thread_pool.submit_in_order(load, files)
        for _, future in create_progress_bar(futures, **progress_options):
            try:
                digest, size, result = future.result()
            except InputError as error:
                self.corrupt_files.append(str(error))
                continue
            self._digest.update(digest)
            self._sizes[size] += 1
            yield result

    def load_images[T](
        self, source: Source, convert: Callable[[Image.Image], T], *, quiet: bool = False
    ) -> Iterator[T]:
        """Yield `convert` of each decoded image of `source`. `quiet` hides the progress bar."""

        def load(entry: Entry) -> LoadResult[T]:
            name, read = entry
            with add_error_context(f"{name}:"):
                data = read()
                image = decoding.decode_image(data)
                return hashlib.sha256(data).digest(), image.size, convert(image)

        progress_options = {"desc": "Reading images", "total": source.count, "disable": quiet}
        return self.load_files(load, source.entries(), **progress_options)
