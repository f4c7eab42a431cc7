"""Users' modules between the kernels of a cell, which is one node of autograd.

Each call has a small graph of its own. So that no gradient is lost, a tensor that outlives the call, as one kept for an
extra loss does, becomes a further output of the cell's node. One that the call reads from elsewhere becomes an input.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from nas.errors import InputError

_MEND = "Set search.engine=plain and train.engine=plain."


class _Graph(NamedTuple):
    """Of one call. Its tensors are known by their places among the cell's further inputs and outputs."""

    source: Tensor
    result: GradientEdge | None
    kept: dict[int, GradientEdge]
    read: dict[int, Tensor]  # the leaves that stand for the cell's inputs
    received: dict[int, Tensor]  # and those for what an earlier call in this cell has kept


class ModuleCalls:
    """Those of one pass through a cell: forward, and then backward in the opposite order."""

    def __init__(self) -> None:
        self.learns = torch.is_grad_enabled()
        self.graphs: dict[Hashable, _Graph] = {}
        self.inputs: list[Tensor] = []  # the modules' weights, and what they read from elsewhere
        self.input_gradients: list[Tensor | None] = []
        self._kept: list[Tensor] = []
        self._kept_gradients: list[Tensor | None] = []
        self._done: set[int] = set()

    def forward(self, key: Hashable, module: nn.Module, x: Tensor, layout: torch.memory_format, target: Tensor) -> None:
        """Writes the module's result to `target`. The caller has turned gradients off."""
        if not self.learns:
            target.copy_(module(x.clone(memory_format=layout)))
            return
        source, weights = x.detach().requires_grad_(), [each for each in module.parameters() if each.requires_grad]
        watch = _Watch([source, *weights])
        # The hooks keep this graph out of a surrounding checkpoint, which would rerun the cell for each module.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            with watch:
                result = module(source.clone(memory_format=layout))
            result = watch.own(result)
        target.copy_(result)
        edge = get_gradient_edge(result) if result.requires_grad else None
        del result
        kept = watch.survivors()
        edges = {len(self._kept) + place: get_gradient_edge(tensor) for place, tensor in enumerate(kept)}
        graph = self.graphs[key] = _Graph(source, edge, edges, {}, {})
        for tensor, leaf in (*zip(weights, weights, strict=True), *watch.borrowed([edge, *edges.values()], module)):
            if (place := _place(tensor, self._kept)) < len(self._kept):
                graph.received[place] = leaf
            else:
                graph.read[len(self.inputs)] = leaf
                self.inputs.append(tensor)
        self._kept += kept

    def further_outputs(self) -> list[Tensor]:
        """For the cell's node to return, which makes itself their history. They are not held here, as it holds us."""
        kept, self._kept = self._kept, []
        return kept

    def begin_backward(self, gradients: Sequence[Tensor | None]) -> bool:
        """With those of the further outputs. Returns whether there are any."""
        are_used = any(gradient is not None for gradient in gradients)
        if are_used and torch.is_grad_enabled():
            raise InputError(f"The kernels have no double backward through a tensor that your op keeps. {_MEND}")
        self._kept_gradients, self.input_gradients, self._done = list(gradients), [None] * len(self.inputs), set()
        return are_used

    def backward(self, key: Hashable, upstream: Tensor | None, wants_source: bool) -> Tensor | None:
        """The gradient of the module's input, which may be a view of `upstream`."""
        graph = self.graphs[key]
        self._done |= graph.kept.keys()
        outputs = [(graph.result, upstream), *((edge, self._kept_gradients[at]) for at, edge in graph.kept.items())]
        outputs = [(edge, gradient) for edge, gradient in outputs if edge is not None and gradient is not None]
        wanted = [*graph.read.values(), *graph.received.values(), *[graph.source] * wants_source]
        if not (outputs and wanted):
            return None
        edges, gradients = zip(*outputs, strict=True)
        found = iter(torch.autograd.grad(edges, wanted, gradients, retain_graph=True, allow_unused=True))
        for places, sums in ((graph.read, self.input_gradients), (graph.received, self._kept_gradients)):
            for place, gradient in zip(places, found, strict=False):
                if gradient is not None and places is graph.received and place in self._done:
                    raise InputError(f"Your ops hand on a tensor in an order that the kernels do not keep. {_MEND}")
                if gradient is not None:
                    sums[place] = gradient.clone() if (earlier := sums[place]) is None else gradient + earlier
        return next(found, None)

    def end_backward(self) -> list[Tensor | None]:
        gradients, self.input_gradients, self._kept_gradients = self.input_gradients, [], []
        return gradients


class _Watch(TorchFunctionMode):
    """Notes the tensors that a module makes, and hands it a copy of each one that has a history elsewhere."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        super().__init__()
        self.leaves, self.first_node = set(map(id, leaves)), torch.autograd._get_sequence_nr()
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}  # each with the leaf that stands for it
        self.copies: dict[int, Tensor] = {}

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = {name: self.own(value) for name, value in keywords.items()} if keywords else {}
        result = function(*map(self.own, arguments), **keywords)
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, Tensor):
                self.made[id(tensor)] = tensor
        return result

    def own(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.own, value))
        if not (isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()):
            return value
        if (key := id(value)) in self.leaves or (self._is_new(value) if value.grad_fn else key in self.made):
            return value
        if key not in self.copies:
            self.originals[key] = value, (leaf := value.detach().requires_grad_())
            self.copies[key] = leaf.clone()
        return self.copies[key]

    def survivors(self) -> list[Tensor]:
        changed = [ref(copy) for copy in self.copies.values() if copy._version]
        self.copies.clear()
        if any(copy() is None for copy in changed):
            raise InputError(f"Your op changes in place a tensor that another has made. Assign the result, or: {_MEND}")
        return [tensor for tensor in self.made.values() if self._is_new(tensor)]

    def borrowed(self, edges: Sequence[GradientEdge | None], module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """The tensors from elsewhere on which these depend, each with its leaf."""
        stand_ins = {id(leaf): (tensor, leaf) for tensor, leaf in self.originals.values()}
        nodes: list[Any] = [edge.node for edge in edges if edge]
        seen = set()
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is None or id(leaf) in self.leaves:
                continue
            if id(leaf) in stand_ins:
                yield stand_ins[id(leaf)]
            elif id(leaf) not in self.made:  # TorchScript and `autograd.Function` take their arguments unseen
                raise InputError(f"{type(module).__name__} reads a tensor that the kernels cannot follow. {_MEND}")

    def _is_new(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return node is not None and self.first_node <= node._sequence_nr() < torch.autograd._get_sequence_nr()


def _place(tensor: Tensor, tensors: Sequence[Tensor]) -> int:
    return next((place for place, other in enumerate(tensors) if other is tensor), len(tensors))
