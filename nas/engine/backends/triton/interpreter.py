"""Adjustments to Triton's interpreter."""

from dataclasses import replace
from typing import Any

import triton


def adjust_interpreter() -> None:
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    # It spends a third of its time on tests for overflow, whose result it does not use.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # At each call of a function it patches the whole language again, which the launch has done for our modules.
    call = interpreter.InterpretedFunction.__call__

    def quick_call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.fn.__module__.startswith(__package__):
            return self.rewrite()(*arguments, **keywords)
        return call(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = quick_call

    # Version 3.6 takes a loop's bound with `int(array)`, which NumPy 2.4 refuses for an array of one.
    if triton.__version__.startswith("3.6."):
        original = interpreter._patch_lang_tensor

        def patch(tensor: Any, scope: Any) -> None:
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = patch
