"""Stops real runs at random moments, and compares them with unbroken ones.

The tests stop each stage twice. For the long form: python tests/interruptions.py 20
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import MODERN, NAS, TINY, assert_same_bits, make_images, metrics, run_process

from nas.store.checkpoints import read_position


def interrupt_and_compare(stage, stops, scratch, modern=False):
    """Returns the (epoch, step) that the checkpoint held after each stop."""
    root = make_images(scratch / "images", {f"{split}/{name}": 30 for split in ("train", "test") for name in "abc"})
    command = [*NAS, stage, "folder", *TINY, f"data.root={root}", "data.limit=90", f"{stage}.epochs={3 * stops + 2}"]
    command += [
        "data.memory_mb=0",
        "runtime.workers=2",
        "train.drop_path=0.3",
        "train.cutout=4",
        "train.color_jitter=true",
        *MODERN * modern,
    ]
    command += ["search.batch_size=4", "train.batch_size=4", *["--genotype", "darts_v2"] * (stage == "train"), "--out"]
    run_process(*command, scratch / "whole")
    steps_per_epoch = metrics(scratch / "whole")[0]["steps"]

    moments, reached = random.Random(0), [0]
    for stop in range(stops):
        number = (signal.SIGTERM, signal.SIGKILL)[stop % 2]
        with subprocess.Popen(
            [*command, scratch / "broken"], stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            ended = next(int(line.split()[1].split("/")[0]) for line in process.stderr if line.startswith(f"{stage} "))
            # By the fastest epoch yet, so that the run cannot end first on a machine that has sped up.
            epoch_seconds = min(line["train_seconds"] for run in ("whole", "broken") for line in metrics(scratch / run))
            time.sleep(moments.uniform(0.1, 0.6 if number == signal.SIGTERM else 1.5) * epoch_seconds)
            os.killpg(process.pid, number)  # the workers too, as a scheduler does
            rest = process.stderr.read()
        assert process.returncode == (143 if number == signal.SIGTERM else -9), rest
        assert "Traceback" not in rest
        reached.append(read_position(scratch / "broken" / "checkpoints" / f"{stage}.safetensors")[0].step)
        assert reached[-1] >= ended * steps_per_epoch > reached[-2]  # no whole epoch is lost
        assert number == signal.SIGKILL or f"at step {reached[-1]:,} " in rest
    run_process(*command, scratch / "broken")
    assert_same_bits(scratch / "whole", scratch / "broken", [stage])
    return [divmod(step, steps_per_epoch) for step in reached[1:]]


if __name__ == "__main__":
    for stage in ("search", "train"):
        with tempfile.TemporaryDirectory() as scratch:
            places = interrupt_and_compare(stage, int(sys.argv[1]), Path(scratch))
        print(f"{stage}: the same bits after stops at (epoch, step) {places}")
