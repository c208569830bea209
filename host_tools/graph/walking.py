"""Follows a graph's edges, including those that If, Loop and Scan bodies borrow from outside."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def reads(node: ir.Node) -> list[ir.Value]:
    """Every value of the surrounding graphs that a node needs, each once."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        inner = [*body.outputs, *(value for child in body for value in reads(child))]
        own = {*body.inputs, *body.initializers.values(), *(v for n in body for v in n.outputs)}
        values += (value for value in inner if value not in own)
    return list(dict.fromkeys(values))


def ancestry(
    outputs: Iterable[ir.Value], stop: Container[ir.Value] = ()
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that compute `outputs`, in no set order, and the values that they start from."""
    nodes: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}
    pending = list(outputs)
    while pending:
        value = pending.pop()
        producer = value.producer()
        if producer is None or value in stop:
            sources[value] = None
        elif producer not in nodes:
            nodes[producer] = None
            pending += reads(producer)
    return list(nodes), list(sources)


def downstream(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and every value of `graph` that is computed from one of them."""
    reached = set(values)
    for node in graph:
        if not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def constants(graph: ir.Graph) -> set[ir.Value]:
    """The weights of a graph and its bodies, and what is computed from weights alone."""
    found: set[ir.Value] = set()

    def visit(current: ir.Graph) -> None:
        found.update(current.initializers.values())
        for node in current:
            inner = list(bodies(node))
            for body in inner:
                visit(body)
            # An unknown operator or a body may draw random numbers.
            plain = node.domain == "" or node.op_type == "DequantizeLinear"
            is_deterministic = plain and not inner and node.op_type not in RANDOM_OPERATORS
            if is_deterministic and found.issuperset(reads(node)):
                found.update(node.outputs)

    visit(graph)
    return found


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def count_operators(model: ir.Model) -> Counter[str]:
    """Operators by type, in bodies too. A call counts as its function; Constant is a weight."""
    called: dict[ir.OperatorIdentifier, Counter[str]] = {}

    def count(graph: ir.Graph) -> Counter[str]:
        counts: Counter[str] = Counter()
        for node in graph.all_nodes():
            key = node.op_identifier()
            if key in model.functions:
                if key not in called:
                    called[key] = count(model.functions[key].graph)
                counts += called[key]
            elif node.op_type != "Constant":
                counts[operator_name(node)] += 1
        return counts

    return count(model.graph)


def names_of(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)


def quoted(values: Iterable[ir.Value]) -> str:
    return ", ".join(map(repr, names_of(values)))
