"""The table of variants: how each one is made, and what runs it on the host."""

from dataclasses import dataclass

from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.runtimes.model_formats import NCNN, ONNX, TFLITE, ModelFormat

_IN = "host_tools.converters"
_ONNX2TF = f"{_IN}.tflite.environment:ONNX2TF"
_PNNX = f"{_IN}.ncnn.pnnx:PNNX"
_OF_TFLITE = ("tflite-fp32", "onnx-fp32")


@dataclass(frozen=True)
class VariantRecipe:
    name: str
    format: ModelFormat
    precision: str
    runtime: str
    # "module:function", imported late. None ships the simplified graph itself.
    converter: str | None
    # The variant is calibrated on some of the samples, which the accuracy check then sets aside.
    calibrates: bool = False
    # The variant cannot be built without samples.
    needs_samples: bool = False
    # The variant whose file the converter reads, built even where it is not shipped.
    built_from: str | None = None
    # The function that takes a file given with --variant-file, in place of the converter.
    adopter: str | None = None
    # "module:name" of the `Tool` that converts the file. A bundle records the tool's version.
    tool: str | None = None
    # The converter starts a program that may change unnoticed, so its result is never cached.
    uses_outside_tool: bool = False
    # The variant is searched for only if the first of these that applies has missed the limit.
    searches_after: tuple[str, ...] = ()
    # For a lossy variant, the exact ones that may answer outside its range, its own format first.
    fallbacks: tuple[str, ...] = ("onnx-fp32",)
    # This variant is the `in_float` file of the named one.
    in_float_of: str | None = None
    # This variant ships the named float variant's file, which an Arm core computes in fp16.
    fp16_of: str | None = None
    # The variant's description in docs/reference/variants.md.
    summary: str = ""

    @property
    def is_lossy(self) -> bool:
        return self.precision != "fp32"

    @property
    def use_of_samples(self) -> str:
        """The reason for `needs_samples`, worded to follow the variant's name in a sentence."""
        return f"is {'calibrated' if self.calibrates else 'only ever checked'} on real inputs"

    @property
    def in_float(self) -> "VariantRecipe":
        return VariantRecipe(
            f"{self.name}-fallback", self.format, "fp32", self.runtime, None, in_float_of=self.name
        )

    @property
    def family(self) -> str:
        """The name without its precision, as `edge convert --to` takes it."""
        return self.name.partition("-")[0]


def _arm_fp16(
    name: str, model_format: ModelFormat, float_variant: str, runner: str
) -> VariantRecipe:
    return VariantRecipe(
        name,
        model_format,
        "fp16",
        EMULATED_FP16.runtime,
        None,
        needs_samples=True,
        fallbacks=tuple(dict.fromkeys((float_variant, "onnx-fp32"))),
        fp16_of=float_variant,
        summary=f"The file of {float_variant}, which {runner} runs in fp16 on an Arm core that "
        "has fp16 arithmetic.",
    )


# This recipe stands in on the host for every variant with `fp16_of`, and never ships.
EMULATED_FP16 = VariantRecipe(
    "emulated fp16", ONNX, "fp16", "onnxruntime", f"{_IN}.fp16.emulation:to_emulated_fp16"
)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        VariantRecipe(
            "onnx-fp32",
            ONNX,
            "fp32",
            "onnxruntime",
            None,
            summary="The simplified ONNX graph, in full precision.",
        ),
        VariantRecipe(
            "onnx-fp16",
            ONNX,
            "fp16",
            "onnxruntime",
            f"{_IN}.fp16.conversion:to_fp16",
            calibrates=True,
            summary="The ONNX graph in half precision, for a GPU.",
        ),
        VariantRecipe(
            "onnx-bf16",
            ONNX,
            "bf16",
            "openvino",
            None,
            summary="The file of onnx-fp32, which OpenVINO runs in bf16. A build for this "
            "computer adds it if there are samples, OpenVINO and AVX-512 BF16.",
        ),
        _arm_fp16("openvino-fp16", ONNX, "onnx-fp32", "OpenVINO"),
        VariantRecipe(
            "onnx-int8",
            ONNX,
            "int8",
            "onnxruntime",
            f"{_IN}.int8.static:to_static_int8",
            calibrates=True,
            needs_samples=True,
            summary="Static int8 for a CPU. The samples set the range of each activation.",
        ),
        VariantRecipe(
            "onnx-int8-dynamic",
            ONNX,
            "int8",
            "onnxruntime",
            f"{_IN}.int8.dynamic:to_dynamic_int8",
            calibrates=True,
            summary="int8 weights for MatMul, Gemm and LSTM. The range of each activation is "
            "found anew in every call.",
        ),
        VariantRecipe(
            "onnx-int8-symmetric",
            ONNX,
            "int8",
            "onnxruntime",
            f"{_IN}.tensorrt.int8:to_symmetric_int8",
            calibrates=True,
            needs_samples=True,
            summary="Static int8 with ranges that are centred on zero, as TensorRT needs.",
        ),
        VariantRecipe(
            "onnx-mixed",
            ONNX,
            "int8",
            "onnxruntime",
            f"{_IN}.int8.mixed.search:to_mixed",
            calibrates=True,
            needs_samples=True,
            searches_after=("onnx-int8-dynamic", "onnx-int8"),
            summary="int8 with the most sensitive layers left in float. It is built when plain "
            "int8 loses too much accuracy.",
        ),
        VariantRecipe(
            "tflite-fp32",
            TFLITE,
            "fp32",
            "litert",
            f"{_IN}.tflite.variants:to_tflite_fp32",
            tool=_ONNX2TF,
            summary="The model converted to TFLite, in full precision.",
        ),
        _arm_fp16("tflite-fp16", TFLITE, "tflite-fp32", "LiteRT"),
        VariantRecipe(
            "tflite-int8",
            TFLITE,
            "int8",
            "litert",
            f"{_IN}.tflite.variants:to_tflite_int8",
            calibrates=True,
            needs_samples=True,
            built_from="tflite-fp32",
            tool=_ONNX2TF,
            fallbacks=_OF_TFLITE,
            summary="The TFLite model in static int8, with int8 inputs and outputs.",
        ),
        VariantRecipe(
            "edgetpu-int8",
            TFLITE,
            "int8",
            "litert",
            f"{_IN}.edgetpu.compiler:to_edgetpu",
            calibrates=True,
            needs_samples=True,
            built_from="tflite-int8",
            tool=_ONNX2TF,
            adopter=f"{_IN}.edgetpu.compiler:adopt_compiled",
            uses_outside_tool=True,
            fallbacks=_OF_TFLITE,
            summary="The file of tflite-int8, compiled for the Edge TPU.",
        ),
        VariantRecipe(
            "ncnn-fp32",
            NCNN,
            "fp32",
            "ncnn",
            f"{_IN}.ncnn.variants:to_ncnn_fp32",
            tool=_PNNX,
            summary="The model converted to ncnn, in full precision.",
        ),
        _arm_fp16("ncnn-fp16", NCNN, "ncnn-fp32", "ncnn"),
    )
}
# The families that `edge convert` makes by a recipe. `edge quantize` makes the ONNX variants.
CONVERTED_FAMILIES = {each.family: each.format for each in RECIPES.values() if each.format != ONNX}


def find_recipe(name: str) -> VariantRecipe:
    if name not in RECIPES:
        raise InputError(f"There is no variant {name!r}. {suggest(name, RECIPES)}")
    return RECIPES[name]
