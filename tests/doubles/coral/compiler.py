"""Stands in for edgetpu_compiler 16, in its files, its output and its habit of exiting with 0."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

BANNER = "Edge TPU Compiler version 16.0.384591198"
MAPPED = "Mapped to Edge TPU"
MARK = b"DWN1 double"


def statuses(model, maps):
    """Each operator and its fate. All that follows one that is not mapped stays on the CPU too."""
    graph, stopped = model.subgraphs[0], False
    for operator in graph.operators:
        kind = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
        types = {graph.tensors[index].type for index in (*operator.inputs, *operator.outputs)}
        if schema.TensorType.FLOAT32 in types:
            status = "Operation is working on an unsupported data type"
        elif maps in ("none", kind):
            status = "Operation not supported"
        else:
            status = "More than one subgraph is not supported" if stopped else MAPPED
        stopped = stopped or status != MAPPED
        yield kind, status


def compiled(data, mapped):
    """The model with its first `mapped` operators as one custom operator, and no signature."""
    model = flatbuffer_utils.read_model_from_bytearray(data)
    graph, code, operator = model.subgraphs[0], schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = "edgetpu-custom-op"
    operator.opcodeIndex, operator.inputs = len(model.operatorCodes), graph.inputs
    operator.outputs = graph.operators[mapped - 1].outputs
    operator.customOptions = list(MARK + len(data).to_bytes(8, "little") + data)
    model.operatorCodes.append(code)
    graph.operators[:mapped] = [operator]
    model.signatureDefs = None
    return flatbuffer_utils.convert_object_to_bytearray(model)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--maps", default="all")
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    print(BANNER)
    if arguments.maps == "crash":
        sys.exit("\nInternal compiler error. Aborting! ")
    data = arguments.model.read_bytes()
    rows = Counter(statuses(flatbuffer_utils.read_model_from_bytearray(data), arguments.maps))
    total = sum(rows.values())
    mapped = sum(count for (_, status), count in rows.items() if status == MAPPED)
    output = Path(f"{arguments.model.stem}_edgetpu.tflite")
    output.write_bytes(compiled(data, mapped) if mapped else data)
    output.with_suffix(".log").write_text(
        f"{BANNER}\nInput: {arguments.model}\nOutput: {output}\n\n"
        f"{'Operator':<31}{'Count':<11}Status\n\n"
        + "".join(f"{kind:<31}{count:<11}{status}\n" for (kind, status), count in rows.items())
    )
    on_chip, streamed = min(len(data) / 2**20, 7.5), max(len(data) / 2**20 - 7.5, 0)
    print(
        "\nModel compiled successfully in 900 ms.\n\n"
        f"Input model: {arguments.model}\nOutput model: {output}\n"
        f"On-chip memory used for caching model parameters: {on_chip:.2f}MiB\n"
        f"On-chip memory remaining for caching model parameters: {7.5 - on_chip:.2f}MiB\n"
        "Off-chip memory used for streaming uncached model parameters: "
        f"{streamed:.2f}{'MiB' if streamed else 'B'}\n"
        f"Number of Edge TPU subgraphs: {int(mapped > 0)}\n"
        f"Total number of operations: {total}\nOperation log: {output.with_suffix('.log')}"
    )
    if mapped < total:
        print(f"Number of operations that will run on Edge TPU: {mapped}")
        print(f"Number of operations that will run on CPU: {total - mapped}")
    print("Compilation succeeded!")


if __name__ == "__main__":
    main()
