"""Tries everything that needs a CUDA card, and writes one file to send back. Its time limits add up to 10 minutes."""

import argparse
import getpass
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).parents[1]
NAS = (sys.executable, "-m", "nas")
RECIPE = "pc_darts_circle_cifar10"
GRACE_SECONDS = 5
KEPT_CHARACTERS = 200_000  # of each output, from its end


class Part(NamedTuple):
    name: str
    seconds: int
    command: tuple[str, ...]


def parts(cifar10: str | None, scratch: Path) -> list[Part]:
    """The later parts find the verdicts and the compiled kernels that the earlier ones have cached."""
    stand_in = ("data.name=fashion_mnist", "data.image_size=32", "data.channels=3")
    search = (*((f"data.root={cifar10}",) if cifar10 else stand_in), "search.epochs=4", "search.warmup_epochs=1")
    workers = min(max((os.cpu_count() or 1) // 2, 1), 8)
    return [
        Part("bench", 200, (*NAS, "bench", "pc_darts_circle", "device=cuda", "--no-compiled", "--json")),
        Part("search", 90, (*NAS, "search", RECIPE, "device=cuda", *search, "--out", str(scratch))),
        Part("tests", 290, (sys.executable, "-m", "pytest", "-m", "gpu", f"-n{workers}", "-v", "--tb=short")),
    ]


def run(part: Part) -> dict[str, Any]:
    """A part that runs out of time is ended with all its children, and its `status` is null."""
    start, status = time.monotonic(), None
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as messages,
        subprocess.Popen(part.command, cwd=ROOT, start_new_session=True, stdout=output, stderr=messages) as process,
    ):
        try:
            process.wait(part.seconds)
            status = process.returncode
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # at which pytest reports the failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        messages.seek(0)
        kept = {"output": output.read()[-KEPT_CHARACTERS:], "messages": messages.read()[-KEPT_CHARACTERS:]}
    return {"command": part.command[1:], "status": status, "seconds": round(time.monotonic() - start), **kept}


def anonymous(text: str, cifar10: str | None) -> str:
    """Without the names of the user and their folders."""
    folders = {"CIFAR10": cifar10, "CHECKOUT": ROOT, "ENVIRONMENT": sys.prefix, "PYTHON": sys.base_prefix}
    folders |= {"HOME": Path.home(), "TEMPORARY": tempfile.gettempdir()}
    names = {str(folder): name for name, folder in folders.items() if folder and str(folder) != "/"}
    names[f"pytest-of-{getpass.getuser()}"] = "PYTEST"
    for private in sorted(names, key=len, reverse=True):
        text = re.sub(rf"{re.escape(json.dumps(private)[1:-1])}\b", f"<{names[private]}>", text)
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=os.path.abspath, help="CIFAR-10's folder; else the embedded images serve")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA card. `nas doctor --compile sm_90` works without one.")

    report: dict[str, Any] = {"version": 1, "card": torch.cuda.get_device_name(), "parts": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts(arguments.cifar10, Path(scratch)):
            print(f"Running the {part.name}, for at most {part.seconds} seconds", file=sys.stderr)
            report["parts"][part.name] = run(part)
            report["search_files"] = {path.name: path.read_text("utf-8") for path in Path(scratch).glob("*.json*")}
            arguments.out.write_text(anonymous(json.dumps(report, indent=2), arguments.cifar10), encoding="utf-8")
    failed = [name for name, result in report["parts"].items() if result["status"] != 0]
    print(f"Failed or unfinished: {', '.join(failed)}." if failed else "All passed.", f"See {arguments.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
