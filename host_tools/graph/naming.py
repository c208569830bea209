"""Finds tensors and nodes by name, and keeps names unique."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from host_tools.graph.walking import bodies
from host_tools.graph.weights import all_graphs
from sdk.base.text import suggest
from sdk.errors import InputError


class FreshNames:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    def like(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._next[stem] = self._next.get(stem, 0) + 1
            name = f"{stem}_{self._next[stem]}"
        self._taken.add(name)
        return name


def name_nodes(model: ir.Model) -> None:
    """Give every node a name of its own. The first holder of a name keeps it."""
    nodes = [node for graph in all_graphs(model) for node in graph]
    fresh = FreshNames(node.name for node in nodes)
    seen = set()
    for index, node in enumerate(nodes):
        if not node.name or node.name in seen:
            node.name = fresh.like(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """The named values that a graph itself defines."""
    yield from graph.inputs
    yield from graph.initializers.values()
    yield from (value for node in graph for value in node.outputs if value.name)


def fresh_tensor_names(model: ir.Model) -> FreshNames:
    return FreshNames(value.name for graph in all_graphs(model) for value in values_of(graph))


class Index:
    """A model's tensors and nodes by name. The main graph's come first."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.tensors: dict[str, ir.Value] = {}
        self.nodes: dict[str, ir.Node] = {}
        for graph in all_graphs(model):
            for value in values_of(graph):
                self.tensors.setdefault(value.name or "", value)
            for node in graph:
                self.nodes.setdefault(node.name or "", node)

    def node(self, name: str) -> ir.Node:
        """The node of that name, or the one that computes the tensor of that name."""
        found = self.find(name, nodes_first=True)
        node = found if isinstance(found, ir.Node) else found.producer()
        if node is None:
            raise InputError(f"{name!r} is an input or a weight. Name a node that reads it.")
        return node

    def find(self, name: str, nodes_first: bool = False) -> ir.Value | ir.Node:
        if name in self.nodes and (nodes_first or name not in self.tensors):
            return self.nodes[name]
        if name in self.tensors:
            return self.tensors[name]
        raise InputError(
            f"The model has no tensor or node {name!r}. "
            f"{suggest(name, {**self.tensors, **self.nodes})} `edge inspect --nodes` lists them."
        )

    def outer(self, name: str) -> ir.Value | ir.Node:
        """Like `find`, but refuse a name in a body or function, where no cut is possible."""
        found = self.find(name)
        if found.graph is not self._model.graph:
            raise InputError(
                f"{name!r} is inside {self.place(found.graph)}, where the model cannot be cut. "
                "Name a tensor before or after that node."
            )
        return found

    def place(self, graph: ir.Graph | ir.Function | None) -> str:
        for node in self.nodes.values():
            if any(body is graph for body in bodies(node)):
                part = "a branch" if node.op_type == "If" else "the body"
                return f"{part} of the {node.op_type} node {node.name!r}"
        names = (f.name for f in self._model.functions.values() if f.graph is graph)
        return f"the local function {next(names, '')!r}"
