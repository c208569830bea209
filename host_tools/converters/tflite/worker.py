"""The jobs that run in the converter's own environment, where nothing of edgeship is installed.

Usage: worker.py convert|quantize SOURCE RESULT. A failure is the last line on stderr.
"""

import shutil
import sys
import tempfile
from pathlib import Path


def convert(source: Path, result: Path) -> None:
    import onnx
    import onnx2tf

    with tempfile.TemporaryDirectory(dir=result.parent) as folder:
        # Pass a graph, since onnx2tf would overwrite a file.
        onnx2tf.convert(
            onnx_graph=onnx.load(source),
            output_folder_path=folder,
            not_use_onnxsim=True,
            verbosity="error",
        )
        shutil.move(Path(folder) / "model_float32.tflite", result)


def quantize(source: Path, result: Path) -> None:
    """Apply TensorFlow's own quantizer, which LiteRT carries, to a file that holds its ranges."""
    import numpy as np
    from ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper import CalibrationWrapper

    int8, int32 = np.dtype(np.int8).num, np.dtype(np.int32).num
    arguments = {
        "input_type": int8,
        "output_type": int8,
        "allow_float": True,
        "activations_type": int8,
        "bias_type": int32,
        "disable_per_channel": False,
        # With a scale for each channel, FULLY_CONNECTED is silently wrong on older runtimes.
        "disable_per_channel_for_dense_layers": True,
    }
    model = source.read_bytes()
    result.write_bytes(CalibrationWrapper(model, [], []).QuantizeModel(*arguments.values()))


if __name__ == "__main__":
    job = {"convert": convert, "quantize": quantize}[sys.argv[1]]
    try:
        job(Path(sys.argv[2]), Path(sys.argv[3]))
    except Exception as error:
        sys.exit("\n" + " ".join(str(error).split()) if str(error) else f"\n{error!r}")
