"""A file of timings. Each is taken once, so that a search gives the same result whenever it is continued."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from nas.common import limits
from nas.common.files import cache_folder, read_text, write_json
from nas.common.formats import TIMINGS
from nas.common.locks import locked
from nas.common.progress import progress_bar
from nas.common.seeds import derive_seed
from nas.errors import InputError
from nas.layers.tracing import check_onnx
from nas.runtime.hardware import choose_device, describe_device
from nas.searching.latency import timing
from nas.spaces.base import Part, Space

OP_SECONDS, NETWORK_SECONDS = 0.1, 1.0  # for which each is timed


class _Content(BaseModel):
    version: int = Field(default_factory=lambda: TIMINGS.version)
    runtime: str
    machine: str
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None  # None in a file whose `machine` names no processor
    closed: bool = False  # to more timings, since it is for use on other machines
    milliseconds: dict[str, Annotated[float, Field(gt=0, lt=1e7)]] = {}


class Timings:
    def __init__(self, space: Space, path: Path | None = None) -> None:
        """Those of `search.latency_table`, or else this machine's. Or a new table at `path`."""
        self.space, self.settings, self._keys = space, space.search, dict[tuple, str]()
        self.runtime, given = self.settings.latency_runtime, self.settings.latency_table
        if given and not path:
            self.path = Path(given).expanduser()
            self.content = self._read()
        else:
            self.content = _Content(runtime=self.runtime, machine=self._machine(), threads=torch.get_num_threads())
            name = f"{derive_seed(platform.node(), self.content.machine):x}.json"
            self.path = path or cache_folder() / "latency" / name
            self.content = self._read() if self.path.exists() else self.content

    def has(self, part: Part) -> bool:
        return self._key(part) in self.content.milliseconds

    def can_give(self, part: Part) -> bool:
        return self.has(part) or self._may_add

    @property
    def _may_add(self) -> bool:
        """Two machines' timings are never mixed."""
        if self.content.closed:
            return False
        with _on_threads(self.content.threads):
            here = self._machine()
        return here == self.content.machine or (not self.content.threads and here.endswith(self.content.machine))

    def of(self, parts: Sequence[Part], seconds: float) -> list[float]:
        """In milliseconds. Those that are missing are timed now, each for `seconds`."""
        if missing := {self._key(part): part for part in parts if not self.has(part)}:
            if not self._may_add:
                raise InputError(
                    f"{self.path} has no timing of {next(iter(missing))}, and is of {self.content.machine}. "
                    "Run `nas latency` on that device again, with this run's ops, model and image size."
                )
            self._time(missing, seconds)
        return [self.content.milliseconds[self._key(part)] for part in parts]

    def save(self, path: Path, closed: bool = False) -> None:
        write_json(path, self.content.model_dump() | {"closed": closed or self.content.closed})

    def _time(self, parts: dict[str, Part], seconds: float) -> None:
        # One process at a time: they share the file, and would slow each other.
        with (
            locked(cache_folder() / "latency.lock", "timing ops"),
            _on_threads(self.content.threads),
            progress_bar("timing", len(parts)) as advance,
        ):
            self.content = self._read() if self.path.exists() else self.content
            for key, part in parts.items():
                if key not in self.content.milliseconds:
                    with torch.random.fork_rng(devices=[]):
                        self.content.milliseconds[key] = round(timing.milliseconds(self._pass(part), seconds), 6)
                    self.save(self.path)
                advance(1)

    def _pass(self, part: Part) -> timing.Pass:
        if self.runtime == "onnxruntime":
            return timing.in_onnxruntime(part.build(), part.shape, part.is_estimate)
        device = choose_device(self.settings.latency_device)
        return timing.in_torch(part.build(), part.shape, device, self.space.channels_last)

    def _key(self, part: Part) -> str:
        """It ends in a digest of the layers, so that a changed op or model is timed anew."""
        if part[:2] not in self._keys:
            with torch.random.fork_rng(devices=[]):
                module = part.build()
            layers = [type(layer).__name__ for layer in module.modules()]
            digest = derive_seed(str(layers), str([tuple(weight.shape) for weight in module.parameters()]))
            self._keys[part[:2]] = f"{part.name} on {'x'.join(map(str, part.shape))} #{digest % 16**8:08x}"
        return self._keys[part[:2]]

    def _machine(self) -> str:
        if self.runtime == "onnxruntime":
            check_onnx("search.latency_runtime=onnxruntime", "onnxruntime")
        release = import_module(self.runtime).__version__
        device = describe_device(choose_device(self.settings.latency_device))
        return f"{timing.processor()}, {device}, {self.runtime} {release}"

    def _read(self) -> _Content:
        try:
            stored = TypeAdapter(dict).validate_json(read_text(self.path, limits.TIMINGS_BYTES))
            content = _Content.model_validate(TIMINGS.upgraded(stored, self.path))
        except ValidationError as error:
            first = error.errors()[0]
            reason = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise InputError(f"{self.path} is no table of timings ({reason}). Make one with `nas latency`.") from None
        if content.runtime != self.runtime:
            raise InputError(
                f"{self.path} was timed in {content.runtime}, and search.latency_runtime is {self.runtime}. "
                "Make them agree."
            )
        return content


@contextmanager
def _on_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
