"""What an app calls: `infer`, `load` and `Model`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

from numpy import ndarray

from sdk.bundle.manifest import short
from sdk.errors import ModelNotFoundError
from sdk.formats import is_name
from sdk.interface import Array, Preparation, Tensors, TensorSpec
from sdk.loaded import loading
from sdk.model_files import MODEL_SUFFIXES
from sdk.sources import FileSource, Source, StoreSource
from sdk.store import find_store


class Model:
    """A loaded model, from `sdk.load`. Safe to call from many threads, and after `fork`."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @overload
    def infer(self, inputs: Mapping[str, Any]) -> Tensors: ...

    @overload
    def infer(self, inputs: Array) -> Any: ...

    def infer(self, inputs: Any) -> Any:
        """Run the model. The arrays that come back are the caller's own.

        A dict of arrays gives a dict. One array gives the output array, or a dict if there are
        several outputs. Raises `InputError` for a wrong name, type or shape.
        """
        loaded = self._source.loaded
        if loaded.inherited:
            loaded = self._source.after_fork()
        if type(inputs) is not ndarray and isinstance(inputs, Mapping):
            return loaded.runner.run(loaded.inputs.from_mapping(inputs))
        outputs = loaded.runner.run(loaded.inputs.from_array(inputs))
        return outputs if loaded.only_output is None else outputs[loaded.only_output]

    @property
    def name(self) -> str:
        return self._source.loaded.name

    @property
    def version(self) -> str:
        """The eight digits that `edge deploy` and `edge status` show."""
        return short(self._source.loaded.version)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._source.loaded.interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._source.loaded.interface.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The model file's own metadata, and what `--meta` added."""
        return dict(self._source.loaded.metadata)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._source.loaded.interface.class_names

    @property
    def preparation(self) -> Preparation | None:
        """How the sample images were prepared, where that was given."""
        return self._source.loaded.interface.preparation

    @property
    def variant(self) -> str | None:
        """The variant that answers, such as "onnx-int8"; None for a plain model file."""
        return self._source.loaded.variant

    @property
    def provider(self) -> str:
        """What it runs on: "cpu", "cuda", "tensorrt" or "edgetpu"."""
        return self._source.loaded.launch.provider

    @property
    def fallback(self) -> str | None:
        """Why this process does not run the deployed winner; None when it does."""
        return self._source.loaded.fallback

    def __repr__(self) -> str:
        return f"<Model {self.name} {self.version} {self.variant or 'file'} on {self.provider}>"


def load(name: str | os.PathLike[str], *, follow: bool = True) -> Model:
    """Load a deployed model by its name, or a file: .edge, .onnx, .tflite, .engine, TorchScript.

    A deployed model switches to each new deployment that keeps its interface, unless `follow` is
    false.
    """
    if not isinstance(name, str):
        return Model(FileSource(Path(name)))
    try:
        store = find_store(name)
    except ModelNotFoundError:
        if name.lower().endswith(MODEL_SUFFIXES) or (not is_name(name) and Path(name).exists()):
            return Model(FileSource(Path(name)))
        raise
    model = Model(StoreSource(store, name, follow))
    # Loading again is how an app accepts a changed interface, for `infer` too.
    kept = _models.get(_key(name))
    if follow and kept is not None and kept.version != model.version:
        _models[_key(name)] = model
    return model


@overload
def infer(name: str, inputs: Mapping[str, Any]) -> Tensors: ...


@overload
def infer(name: str, inputs: Array) -> Any: ...


def infer(name: str, inputs: Any) -> Any:
    """Run the model `name`, loading it on first use. See `load` and `Model.infer`."""
    key = _key(name)
    model = _models.get(key)
    if model is None:
        with loading:
            model = _models[key] = _models.get(key) or load(name)
    return model.infer(inputs)


_models: dict[tuple[str, str | None], Model] = {}


def _key(name: str) -> tuple[str, str | None]:
    return name, os.environ.get("EDGE_STORE") or os.environ.get("EDGE_HOME")
