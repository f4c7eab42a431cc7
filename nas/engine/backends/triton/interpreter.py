"""Adjustments to Triton's interpreter."""

import operator
from collections.abc import Callable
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

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        if tensor.__add__.__module__ != __name__:  # Triton's own functions patch again within a launch
            for name in ("__add__", "__mul__"):
                scope.set_attr(tensor, name, _quick_for_floats(getattr(tensor, name), getattr(operator, name)))
        # Version 3.6 takes a loop's bound with `int(array)`, which NumPy 2.4 refuses for an array of one.
        if triton.__version__.startswith("3.6."):
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _quick_for_floats(general: Callable[..., Any], compute: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """A filter is mostly these, and working out the result's type takes far longer than the arithmetic."""

    def operate(left: Any, right: Any, **keywords: Any) -> Any:
        if type(right) is type(left) and left.dtype is right.dtype and left.dtype.name in ("fp32", "fp64"):
            data = compute(left.handle.data, right.handle.data)
            if right.shape and data.shape == right.handle.data.shape:
                result = object.__new__(type(right))
                vars(result).update(vars(right), handle=type(right.handle)(data, right.dtype))
                return result
        return general(left, right, **keywords)

    return operate
