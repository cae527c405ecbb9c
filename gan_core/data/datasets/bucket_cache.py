"""Copies of prepared datasets in a bucket, for machines whose disks do not outlive a preemption.

An entry consists of the files of one directory and a manifest of their SHA-256 digests. The
manifest is uploaded last and every download is verified against it, so an entry that is partly
uploaded, partly expired or mixed by concurrent writers is a cache miss. A storage error is
reported and is not fatal, because the dataset can always be prepared again.
"""

import json
from pathlib import Path

from gan_core.runtime.fingerprints import compute_file_digest
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage import gcs
from gan_core.storage.paths import remove_directory, write_text

_MANIFEST_NAME = "manifest.json"


def download_entry(entry: Path, directory: Path) -> bool:
    """Create `directory` atomically from the bucket's `entry`, and return whether that succeeded.

    The caller holds the lock of `directory`, which does not exist yet.
    """
    staging_directory = directory.with_name(f"{directory.name}.download")
    remove_directory(staging_directory)
    try:
        if not (entry / _MANIFEST_NAME).exists():
            return False
        digests = json.loads((entry / _MANIFEST_NAME).read_text())
        staging_directory.mkdir()
        for name, digest in create_progress_bar(
            digests.items(), desc="Downloading the cached records"
        ):
            path = staging_directory / Path(name).name
            gcs.get_filesystem().get_file(str(entry / name), str(path))
            if compute_file_digest(path) != digest:
                raise ValueError(f"{name} does not match its digest in {_MANIFEST_NAME}")
        staging_directory.rename(directory)
    except Exception as error:  # The errors of gcsfs have no common base class.
        print(f"Ignoring the cache entry {entry} ({type(error).__name__}: {error}).")
        return False
    finally:
        remove_directory(staging_directory)
    return True


def upload_entry(directory: Path, entry: Path, *, overwrite: bool) -> None:
    """Upload the files of `directory` as `entry`, if that has no manifest or `overwrite` is set."""
    try:
        if not overwrite and (entry / _MANIFEST_NAME).exists():
            return
        digests = {}
        for path in create_progress_bar(sorted(directory.iterdir()), desc="Uploading the records"):
            digests[path.name] = compute_file_digest(path)
            gcs.get_filesystem().put_file(str(path), str(entry / path.name))
        write_text(entry / _MANIFEST_NAME, json.dumps(digests))
    except Exception as error:  # The errors of gcsfs have no common base class.
        print(
            f"Uploading the cache entry {entry} failed ({type(error).__name__}: {error}). "
            "A new machine will prepare the dataset again."
        )
