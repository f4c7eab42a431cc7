"""A stage's TensorBoard log, written by the leading rank."""

import io
from typing import Any

import numpy as np
from PIL import Image

from nas.runtime.session import Session

_NOT_CURVES = ("version", "stage", "epoch", "steps", "stopped")


class Logbook:
    def __init__(self, session: Session, stage: str, first_epoch: int) -> None:
        self.session, self.stage, self.first_epoch = session, stage, first_epoch
        self.writer: Any = None

    def scalars(self, metrics: dict[str, Any]) -> None:
        curves = {f"{self.stage}/{key}": value for key, value in metrics.items() if key not in _NOT_CURVES}
        self.curves(curves, metrics["epoch"])

    def curves(self, values: dict[str, float], epoch: int) -> None:
        if self.session.ranks.leads:
            for tag, value in values.items():
                self._open().add_scalar(tag, value, epoch)
            self._open().flush()

    def picture(self, tag: str, png: bytes, epoch: int) -> None:
        if self.session.ranks.leads:
            pixels = np.array(Image.open(io.BytesIO(png)).convert("RGB"))
            self._open().add_image(tag, pixels, epoch, dataformats="HWC")

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    def _open(self) -> Any:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run logged after its last checkpoint.
            folder = self.session.folder.path / "tensorboard" / self.stage
            self.writer = SummaryWriter(str(folder), purge_step=self.first_epoch)
        return self.writer
