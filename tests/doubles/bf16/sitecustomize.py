"""Makes OpenVINO in a child process claim bf16, and notes the precisions that it is asked for.

A processor without bf16 computes in fp32 all the same.
"""

import os
import sys
from pathlib import Path

if "sdk.base.process" in sys.argv:
    from sdk.runtimes.openvino.library import import_runtime

    openvino = import_runtime()

    class Core(openvino.Core):
        def get_property(self, device, name):
            found = super().get_property(device, name)
            return [*found, "BF16"] if name == "OPTIMIZATION_CAPABILITIES" else found

        def compile_model(self, model, device, settings):
            with Path(os.environ["BF16_DOUBLE_LOG"]).open("a") as log:
                print(settings["INFERENCE_PRECISION_HINT"], file=log)
            return super().compile_model(model, device, settings)

    openvino.Core = Core
