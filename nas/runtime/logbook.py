"""A stage's TensorBoard log, written by the leading rank.

`SummaryWriter` writes from a thread, which dies with a traceback when a write fails. So each event is written here.
"""

import io
import logging
import time
from contextlib import closing
from typing import Any

from PIL import Image

from nas.runtime.session import Session

log = logging.getLogger("nas")

_NOT_CURVES = ("version", "stage", "epoch", "steps", "stopped")


class Logbook:
    def __init__(self, session: Session, stage: str, first_epoch: int) -> None:
        self.stage, self.is_kept = stage, session.ranks.leads
        seconds, rest = divmod(time.time_ns(), 10**9)
        self.file = session.folder.path / "tensorboard" / stage / f"events.out.tfevents.{seconds}.{rest:09d}"
        # A start hides what a killed run logged after its last checkpoint.
        start = {"step": first_epoch, "session_log": {"status": "START"}}
        self.opening: list[dict[str, Any]] = [{"file_version": "brain.Event:2"}, start]

    def scalars(self, metrics: dict[str, Any]) -> None:
        curves = {f"{self.stage}/{key}": value for key, value in metrics.items() if key not in _NOT_CURVES}
        self.curves(curves, metrics["epoch"])

    def curves(self, values: dict[str, float], epoch: int) -> None:
        self._write([{"tag": tag, "simple_value": float(value)} for tag, value in values.items()], epoch)

    def picture(self, tag: str, png: bytes, epoch: int) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        self._write([{"tag": tag, "image": {"width": width, "height": height, "encoded_image_string": png}}], epoch)

    def _write(self, values: list[dict[str, Any]], epoch: int) -> None:
        """A run does not end for want of this copy of its metrics."""
        if not self.is_kept:
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events, self.opening = [*self.opening, {"step": epoch, "summary": {"value": values}}], []
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with closing(RecordWriter(self.file.open("ab"))) as writer:
                for event in events:
                    writer.write(Event(wall_time=time.time(), **event).SerializeToString())
        except OSError as error:
            self.is_kept = False  # nothing after a broken record can be read
            log.warning(
                f"Cannot write to {self.file.parent}: {error.strerror}. Free some space, or make it a folder that you "
                "may write to. This stage goes on without TensorBoard's log; metrics.jsonl has its scores."
            )
