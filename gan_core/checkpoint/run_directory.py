"""The layout of a run directory, and the checks that a config and a dataset may resume it."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gan_core.checkpoint import formats, lock, run_inputs
from gan_core.config.schema import RunConfig, flatten_config, override_config
from gan_core.errors import require
from gan_core.runtime import distributed
from gan_core.storage import gcs, paths

if TYPE_CHECKING:
    from gan_core.data.datasets.image_dataset import Dataset

# A resumed run may change these config keys and sections. The data is compared by its digest.
MUTABLE_CONFIG_KEYS = (
    "total_images",
    "accumulation",
    "remat",
    "augmentation.images",
    "every",
    "scores",
    "data.path",
    "data.labels",
    "data.classes",  # The result of these three keys is compared, as `classes`.
    "data.palette",
    "data.void",
    "data.label_encoding",  # The digest changes if the label maps give other classes.
    "data.renumber",
    "data.download",
    "data.skip_broken",
    "data.split",
    "data.subset",
)
_GENERATOR_KEY = "generator"  # Ctrl-SIS compares this MODEL with the run's own copy.
_VISIBILITY_TIMEOUT_SECONDS = 10  # A network file system may show a new file late.


def _list_entries(directory: Path) -> list[Path]:
    if not directory.is_dir():
        return []
    return [entry for entry in directory.iterdir() if entry != directory]


def _is_mutable(name: str) -> bool:
    """Return whether a resumed run may have another value for the dotted config key `name`."""
    section = name.partition(".")[0]
    return name in (*MUTABLE_CONFIG_KEYS, _GENERATOR_KEY) or section in MUTABLE_CONFIG_KEYS


def _get_input_paths(config: RunConfig) -> dict[str, str]:
    """Return the config values that are compared by the content of the file that they name."""
    path_fields = run_inputs.iterate_path_fields(config)
    return {name: location for name, location in path_fields if not _is_mutable(name)}


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """A local or gs:// directory with the config.json and the checkpoints of one run."""

    path: Path

    @property
    def config_path(self) -> Path:
        return self.path / "config.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.steps)

    @property
    def steps(self) -> list[int]:
        """The steps of the committed checkpoints, in ascending order.

        orbax commits a checkpoint with a rename on a disk, and with a marker file in a bucket.
        """
        entries = [entry for entry in _list_entries(self.checkpoints) if entry.name.isdecimal()]
        if gcs.is_gcs_path(self.path):
            entries = [entry for entry in entries if (entry / "commit_success.txt").exists()]
        return sorted(int(entry.name) for entry in entries)

    def read_header(self) -> formats.Header:
        """Return the content of config.json, with the data paths of a moved project relocated.

        Raises:
            InputError: If config.json is missing or invalid.
        """
        require(
            self.config_path.is_file(),
            f"{self.path} is not a run directory: it has no config.json.",
        )
        header = formats.parse_header(self.config_path.read_bytes(), self.config_path)
        return run_inputs.relocate_data_paths(header, self.path)

    def write_header(self, header: formats.Header) -> None:
        """Write config.json, with the data's paths also relative to this directory."""
        relative_paths = run_inputs.get_relative_data_paths(header["settings"]["data"], self.path)
        text = formats.serialize_header(header | {"relative_data_paths": relative_paths})
        paths.write_text(self.config_path, text)

    def check_directory(self, model: str) -> None:
        """Raise `InputError` if the directory has other content than a run of `model`."""
        if not self.config_path.exists():
            require(
                not self.path.is_file(), f"{self.path} is a file. Pass a directory as --workdir."
            )
            visible = [
                entry for entry in _list_entries(self.path) if not entry.name.startswith(".")
            ]
            require(
                not visible, f"{self.path} contains files but no run. Choose another --workdir."
            )
            return
        stored_model = self.read_header()["settings"].get("model")
        require(
            stored_model == model or not self.has_checkpoint,
            f"{self.path} contains a {stored_model} run. Use another --workdir.",
        )

    def check_config(self, config: RunConfig) -> None:
        """Check that `config` may start or resume a run in this directory.

        Raises:
            InputError: If `check_directory` fails, or the run has a checkpoint and a value
                outside `MUTABLE_CONFIG_KEYS` differs from the stored one.
            ChangedInputError: If an input file has other content than when the run started.
        """
        self.check_directory(config.model)
        if not self.has_checkpoint:  # Nothing was trained, so nothing can be lost.
            return
        header = self.read_header()
        parse = functools.partial(override_config, type(config)())
        stored_values = flatten_config(formats.parse_header_config(parse, header, self.config_path))
        input_paths = {
            name: path for name, path in _get_input_paths(config).items() if stored_values[name]
        }
        changes = [
            f"\n  {name} was {json.dumps(stored_values[name])}, and is now {json.dumps(value)}"
            for name, value in flatten_config(config).items()
            if value != stored_values[name] and not _is_mutable(name) and name not in input_paths
        ]
        require(
            not changes,
            f"{self.path} contains a run with a different config:{''.join(changes)}\n"
            "Use the stored values to resume it, or choose another --workdir.",
        )
        for name, location in input_paths.items():
            self._check_input(
                name, stored_values[name], header.get("input_digests", {}).get(name), location
            )

    def _check_input(self, name: str, old_path: str, old_digest: str | None, new_path: str) -> None:
        is_warm_start = name == "start_from"
        if is_warm_start and Path(new_path).expanduser().resolve() == Path(self.path).resolve():
            return
        if not run_inputs.has_same_content(old_path, old_digest, new_path):
            value = self.path if is_warm_start else "ORIGINAL_FILE"
            raise run_inputs.ChangedInputError(
                f"{name}={new_path} differs from what {self.path} read from {old_path} when it "
                "started. Choose another --workdir, or continue the run with "
                f"--config.{name}={value}"
            )

    def check_data(self, dataset: "Dataset", *, allow_changes: bool = False) -> None:
        """Check that `dataset` has the content that the run was trained on, at any location.

        Raises:
            ChangedInputError: An image, a label map or the training split differs, and
                `allow_changes` is false.
        """
        header = self.read_header() if self.has_checkpoint else {}
        # The digest covers both splits in sequence, so it misses a move of their boundary.
        current = {"data_digest": dataset.digest, "example_count": len(dataset)}
        if all(not header.get(key) or header[key] == value for key, value in current.items()):
            return
        data = header["settings"]["data"]
        locations = " and ".join(filter(None, (data["path"], data.get("labels"))))
        message = f"The data differs from what {self.path} was trained on, read from {locations}."
        if not allow_changes:
            raise run_inputs.ChangedInputError(
                f"{message} Choose another --workdir, or add --allow_changed_data to continue the "
                "run on the new data."
            )
        print(f"{message} The run continues on the new data.")

    @contextlib.contextmanager
    def acquire(
        self, config: RunConfig, data_digest: str, example_count: int | None = None
    ) -> Iterator[lock.VerifyLockFn]:
        """Lock the directory and write config.json. The primary process does so for all.

        Args:
            config: The config to check and to record.
            data_digest: The content digest of the dataset.
            example_count: The number of examples in the training split.

        Yields:
            A function that raises `InputError` if the lock has been lost.

        Raises:
            InputError: If another process has the lock, `check_config` fails, or a host cannot
                access the directory.
        """

        def lock_and_write_header() -> lock.VerifyLockFn:
            self.path.mkdir(parents=True, exist_ok=True)
            verify_lock = stack.enter_context(lock.acquire_lock(self.path))
            self.check_config(config)
            header = formats.create_header(
                config,
                data_digest=data_digest,
                example_count=example_count,
                input_digests=self._get_input_digests(config),
            )
            self.write_header(header)
            return verify_lock

        with contextlib.ExitStack() as stack:
            verify_lock = distributed.run_on_primary(lock_and_write_header)
            self._check_visible_to_all_hosts()
            yield verify_lock or (lambda: None)

    def _get_input_digests(self, config: RunConfig) -> dict[str, str | None]:
        """Return the digests that the input files had when the run started."""
        if self.has_checkpoint:
            return self.read_header().get("input_digests", {})
        input_paths = _get_input_paths(config)
        return {
            name: run_inputs.compute_input_digest(location)
            for name, location in input_paths.items()
        }

    def _check_visible_to_all_hosts(self) -> None:
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
        while True:
            is_visible = self.config_path in _list_entries(self.path)
            if is_visible or time.monotonic() >= deadline:
                break
            time.sleep(0.5)
        require(
            all(distributed.all_gather(is_visible)),
            f"Not every host can see {self.path}. Pass a shared directory or gs://BUCKET/NAME "
            "as --workdir.",
        )
