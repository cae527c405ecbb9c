"""Training logs: the progress bar, JSON Lines files, TensorBoard events and sample images."""

import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from gan_core import media
from gan_core.config.schema import RunConfig
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage import gcs, paths
from gan_core.training.health_checks import HealthCheck, HealthMonitor
from gan_core.types import Uint8Image

_BAR_FORMAT = (
    "{l_bar}{bar}| {n_fmt}/{total_fmt} images, {rate_noinv_fmt}, {remaining} left{postfix}"
)
_METRICS_FILE = "metrics.jsonl"
_SCORES_FILE = "scores.jsonl"
_WARNINGS_FILE = "warnings.jsonl"
_EVENTS_DIRECTORY = "tensorboard"


class MetricWriter:
    """Writes the logs of a run. Only the primary process creates one.

    Args:
        directory: The local or gs:// run directory.
        config: The run's config.
        first_step: The step at which training starts or resumes. Later log lines are deleted.
        checks: The health checks to apply to the logged metrics.
    """

    def __init__(
        self, directory: Path, config: RunConfig, first_step: int, checks: Sequence[HealthCheck]
    ) -> None:
        self._directory = directory
        self._config = config
        self._monitor = HealthMonitor(checks)
        # A bucket does not support appends, so its logs are staged in a local directory.
        self._local_directory = (
            Path(tempfile.mkdtemp()) if gcs.is_gcs_path(directory) else directory
        )
        for name in (_METRICS_FILE, _SCORES_FILE, _WARNINGS_FILE):
            if (directory / name).exists():
                # A killed run leaves lines past its checkpoint.
                lines = paths.read_json_lines(directory / name)
                records = [record for record in lines if record["step"] <= first_step]
                text = "".join(f"{json.dumps(record)}\n" for record in records)
                paths.write_text(self._local_directory / name, text)
                for record in records:  # A check may have started to fail before the resume.
                    self._monitor.collect_warnings(record["step"], record)
        self._events_writer: EventsWriter | None = None
        # This makes TensorBoard drop what a killed run wrote past its checkpoint.
        self._write_event(first_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._buffered_metrics: list[dict[str, float]] = []
        self._interval_start = time.monotonic()
        self._loader_wait_seconds = 0.0
        self._progress_bar = create_progress_bar(
            initial=first_step * config.batch_size,
            total=config.total_steps * config.batch_size,
            unit=" images",
            bar_format=_BAR_FORMAT,
            smoothing=0.05,
            delay=0,
        )

    def measure_loader_wait[T](self, batches: Iterator[T]) -> Iterator[T]:
        """Yield `batches`, and add the wait for each but the first to the metric "loader_wait"."""
        yield next(batches)
        while True:
            start = time.monotonic()
            batch = next(batches)
            self._loader_wait_seconds += time.monotonic() - start
            yield batch

    def record_step(self, step: int, metrics: dict[str, float]) -> None:
        """Buffer the metrics of `step`, and flush every `every.log_steps` steps."""
        self._buffered_metrics.append(metrics)
        self._progress_bar.update(self._config.batch_size)
        if step % self._config.every.log_steps == 0:
            self.flush(step)

    def flush(self, step: int) -> None:
        """Write the means of the metrics that were buffered since the last flush."""
        if not self._buffered_metrics:
            return
        buffered = self._buffered_metrics
        now = time.monotonic()
        batch_size = self._config.batch_size
        means = {
            name: statistics.fmean(metrics[name] for metrics in buffered) for name in buffered[0]
        }
        postfix = {
            name: f"{means[name]:.2f}"
            for name in ("generator", "discriminator", "loss")
            if name in means
        }
        self._progress_bar.set_postfix(postfix, refresh=False)
        means["images_per_second"] = len(buffered) * batch_size / (now - self._interval_start)
        means["loader_wait"] = self._loader_wait_seconds / (now - self._interval_start)
        self._buffered_metrics = []
        self._interval_start = now
        self._loader_wait_seconds = 0.0
        self._append_record(_METRICS_FILE, step, means)
        self._write_and_check_scalars(step, means)

    def write_scores(self, step: int, scores: dict[str, float]) -> None:
        """Log and print the evaluation results of `step`."""
        self._append_record(_SCORES_FILE, step, scores)
        self._write_and_check_scalars(step, scores)
        text = ", ".join(f"{name} {value:.5g}" for name, value in scores.items())
        self.print_message(f"Step {step}: {text}")
        self._interval_start = time.monotonic()  # Exclude evaluation from the throughput.

    def print_message(self, text: str) -> None:
        """Print `text` above the progress bar."""
        self._progress_bar.write(text)

    def write_preview(self, step: int, image: Uint8Image, diagnostics: dict[str, float]) -> None:
        """Write `image` to samples/ and to TensorBoard, and log `diagnostics`."""
        path = self._directory / "samples" / f"{step:08d}.png"
        media.write_image(paths.prepare_output_path(path, media.STILL_SUFFIXES), image)
        # Downsample, because thousands of full-size grids would make the event file unreadable.
        while image.shape[1] > 1024:
            image = image[::2, ::2]
        self._write_event(step, summary=summary.image("samples", image, dataformats="HWC"))
        self._write_and_check_scalars(step, diagnostics)

    def upload_logs(self) -> None:
        """Upload the logs if the run directory is in a bucket.

        Each event file is uploaded once, and later events start a new file.
        """
        if self._local_directory == self._directory:
            return
        self._close_events_writer()
        events = sorted((self._local_directory / _EVENTS_DIRECTORY).iterdir())
        for path in [*self._local_directory.glob("*.jsonl"), *events]:
            gcs.get_filesystem().put_file(
                str(path), f"{self._directory}/{path.relative_to(self._local_directory)}"
            )
        for path in events:
            path.unlink()

    def close(self) -> None:
        """Close the progress bar and the event file, and upload the staged logs."""
        self._progress_bar.close()
        self._close_events_writer()
        self.upload_logs()
        if self._local_directory != self._directory:
            shutil.rmtree(self._local_directory)

    def _append_record(self, name: str, step: int, values: dict[str, Any]) -> None:
        line = {"step": step, "images": step * self._config.batch_size, **values}
        with (self._local_directory / name).open("a") as file:
            print(json.dumps(line), file=file)

    def _write_and_check_scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._write_event(step, summary=summary.scalar(name, value))
        for warning in self._monitor.collect_warnings(step, values):
            self.print_message(f"Warning: {warning}")
            self._append_record(_WARNINGS_FILE, step, {"warning": warning})

    def _write_event(self, step: int, **content: Any) -> None:
        """Write an event synchronously. tensorboardX's thread would not report a full disk."""
        if self._events_writer is None:
            (self._local_directory / _EVENTS_DIRECTORY).mkdir(exist_ok=True)
            self._events_writer = EventsWriter(
                str(self._local_directory / _EVENTS_DIRECTORY / "events"), f".{time.time_ns()}"
            )
        self._events_writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._events_writer.flush()

    def _close_events_writer(self) -> None:
        if self._events_writer:
            events, self._events_writer = self._events_writer, None
            events.close()
