"""Whether modules have hooks, which neither a back end nor a replayed graph would call."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules import module as all_modules
from torch.utils.hooks import RemovableHandle

from nas.layers.resizing import ResizeInput

_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class HookWatch:
    """It is asked at every pass, so it looks again only when some hook has been registered, anywhere."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self.modules, self.none_until = list(modules), -1

    def finds_any(self) -> bool:
        if self.none_until == RemovableHandle.next_id or not self.modules:
            return False
        for kind in _KINDS:
            hooks = (hook for module in self.modules for hook in getattr(module, kind).values())
            if getattr(all_modules, f"_global{kind}") or any(not isinstance(hook, ResizeInput) for hook in hooks):
                return True
        self.none_until = RemovableHandle.next_id
        return False
