"""A ready-made TFLite SSD, with TFLite's own last operator and TensorFlow's metadata."""

import json
import zipfile

import flatbuffers
import numpy as np
import pytest
from flatbuffers import flexbuffers

import host_tools
import sdk
from host_tools.converters.tflite.graph import flatbuffer_tools, schema
from sdk.runtimes.litert.metadata import read_metadata

# Each is y, x, height and width. The last overlaps the first, and the operator suppresses it.
ANCHORS = [[0.25, 0.5, 0.3, 0.2], [0.7, 0.2, 0.2, 0.3], [0.26, 0.5, 0.3, 0.2]]
SCORES = [[0, 0.1, 0.9], [0, 0.6, 0.1], [0, 0.1, 0.8]]
OPTIONS = {
    "max_detections": 5,
    "max_classes_per_detection": 1,
    "num_classes": 2,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.6,
    **{f"{name}_scale": 1.0 for name in "xywh"},
}


def normalisation(mean, std):
    """A ModelMetadata whose first input has these NormalizationOptions."""
    builder = flatbuffers.Builder()

    def table(offsets, kind=0):
        builder.StartObject(8)
        builder.PrependUint8Slot(0, kind, 0)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        return builder.EndObject()

    vectors = [builder.CreateNumpyVector(np.float32([each])) for each in (mean, std)]
    inner = table({1: table(dict(enumerate(vectors)))}, kind=1)
    for field in (4, 2, 3):  # process_units, input_tensor_metadata, subgraph_metadata
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(inner)
        inner = table({field: builder.EndVector()})
    builder.Finish(inner, b"M001")
    return bytes(builder.Output())


def write_ssd(path, order, packed):
    fb = schema()

    def made(kind, **fields):
        vars(record := kind()).update(fields)
        return record

    constants = [np.zeros((1, 3, 4), np.float32), np.float32([SCORES]), np.float32(ANCHORS)]
    data = [b"", *(each.tobytes() for each in constants), normalisation(127.5, 64)]
    tensors = [made(fb.TensorT, name="image", shape=[1, 30, 30, 3])]
    for number, each in enumerate(constants, 1):
        tensors.append(made(fb.TensorT, name=f"c{number}", shape=each.shape, buffer=number))
    # As in real files, the outputs have no shapes, and their names say nothing.
    tensors += [made(fb.TensorT, name=f"out:{number}", shape=[]) for number in (3, 1, 2, 0)]
    options = list(flexbuffers.Dumps(OPTIONS))
    last = made(fb.OperatorT, inputs=[1, 2, 3], outputs=[4, 5, 6, 7], customOptions=options)
    custom = dict.fromkeys(("builtinCode", "deprecatedBuiltinCode"), fb.BuiltinOperator.CUSTOM)
    model = made(
        fb.ModelT,
        version=3,
        operatorCodes=[made(fb.OperatorCodeT, customCode="TFLite_Detection_PostProcess", **custom)],
        subgraphs=[
            made(fb.SubGraphT, tensors=tensors, inputs=[0], outputs=order, operators=[last])
        ],
        buffers=[made(fb.BufferT, data=np.frombuffer(each, np.uint8)) for each in data],
        metadata=[made(fb.MetadataT, name="TFLITE_METADATA", buffer=4)],
    )
    path.write_bytes(flatbuffer_tools().convert_object_to_bytearray(model))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(*packed)
    return path


@pytest.mark.parametrize(
    ("order", "is_built"), [([4, 5, 6, 7], False), ([6, 4, 7, 5], False), ([6, 4, 7, 5], True)]
)
def test_an_ssd_needs_no_options(tmp_path, order, is_built):
    path = write_ssd(tmp_path / "ssd.tflite", order, ("labelmap.txt", "cat\r\ndog\r\n"))
    if is_built:
        host_tools.build(path, path := tmp_path / "ssd.edge")
    model = sdk.load(path)
    assert (model.preparation.mean, model.preparation.std) == ((127.5,), (64,))
    found = model.detect(np.zeros((100, 200, 3), np.uint8), channels="bgr")
    assert [(each.name, round(each.score, 2)) for each in found] == [("dog", 0.9), ("cat", 0.6)]
    wanted = [(80, 10, 120, 40), (10, 60, 70, 80)]
    np.testing.assert_allclose([each.box for each in found], wanted, atol=1e-3)


def test_the_metadata_that_ultralytics_appends(tmp_path):
    own = {"task": "pose", "names": {0: "person"}, "kpt_shape": [17, 3]}
    for packed in (("metadata.json", json.dumps(own)), ("temp_meta.txt", repr(own))):
        found = read_metadata(write_ssd(tmp_path / "pose.tflite", [4, 5, 6, 7], packed))
        assert (found["task"], found["kpt_shape"]) == ("pose", "[17, 3]")
        assert "'person'" in found["names"]
