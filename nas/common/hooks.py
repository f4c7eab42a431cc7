"""Users' hooks, which hear how a run goes."""

import copy
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from nas.common.subclasses import check_overrides
from nas.errors import InputError

log = logging.getLogger("nas")


class Stop(Exception):
    """Raise it in a hook to pause the run. The command then raises `Paused`, and the same command continues."""


class Hook:
    """Override what you need. Only the leading rank calls it."""

    def on_start(self, run: Path, settings: dict[str, Any]) -> None:
        """A run begins or continues in that folder. `settings` is its config, under dotted keys."""

    def on_epoch(self, metrics: dict[str, Any]) -> None:
        """An epoch has ended and been saved. `metrics` is its line of `metrics.jsonl`."""

    def on_result(self, result: dict[str, Any]) -> None:
        """The command has finished. `result` is what it returns."""


def _check(kind: type[Hook]) -> None:
    check_overrides(kind, Hook, ("on_start", "on_epoch", "on_result"), prefix="on_")


_registered: dict[str, type[Hook]] = {}
HookClass = TypeVar("HookClass", bound=type[Hook])


def register_hook(hook: HookClass) -> HookClass:
    """Every later run of this process makes one of this class, without arguments."""
    if not (isinstance(hook, type) and issubclass(hook, Hook)):
        raise InputError("Put @nas.register_hook, without brackets, above a subclass of nas.Hook.")
    _check(hook)
    _registered[f"{hook.__module__}.{hook.__qualname__}"] = hook
    return hook


class Hooks:
    """Those of one run. A hook that fails is reported, since a tool that is down should not cost the run."""

    def __init__(self, given: Hook | Iterable[Hook] = ()) -> None:
        self.given = list(given) if isinstance(given, Iterable) else [given]
        for hook in self.given:
            if not isinstance(hook, Hook):
                raise InputError(f"`hooks` takes instances of nas.Hook, and {hook!r:.80} is none.")
            _check(type(hook))
        self.want_stop = False
        self._listening: list[Hook] = []
        self._failed: set[tuple[int, str]] = set()

    def start(self, run: Path, settings: dict[str, Any]) -> None:
        """A process that does not call this tells the hooks nothing."""
        self._listening = [*_made(_registered.values()), *self.given]
        self.tell("on_start", run, settings)

    def tell(self, event: str, *arguments: Any) -> None:
        for number, hook in enumerate(self._listening):
            try:
                getattr(hook, event)(*copy.deepcopy(arguments))
            except Stop as stop:
                self.want_stop = True
                log.info(f"{type(hook).__name__}.{event} asks for a pause{f': {stop}' if str(stop) else '.'}")
            except Exception as error:
                if (number, event) not in self._failed:
                    self._failed.add((number, event))
                    log.warning(f"{type(hook).__name__}.{event} failed, and the run goes on: {error!r}")


def _made(kinds: Iterable[type[Hook]]) -> Iterator[Hook]:
    for kind in kinds:
        try:
            yield kind()
        except Exception as error:
            log.warning(f"{kind.__name__}.__init__ failed, and the run goes on: {error!r}")
