"""`load` and `infer`, which find a model by its name or its path."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

from sdk.app.loaded import loading
from sdk.app.sources import FileSource, StoreSource
from sdk.base.formats import is_name
from sdk.bundle.manifest import short
from sdk.bundle.release import split_name
from sdk.errors import InputError, ModelNotFoundError
from sdk.interface import Array, Tensors
from sdk.model import Model
from sdk.store.reader import find_store


def load(name: str | os.PathLike[str], *, follow: bool = True, shared: bool | None = None) -> Model:
    """Load a deployed model by its name, or a bundle or a model file by its path.

        model = sdk.load("classifier")
        print(model.class_names[model.infer(image).argmax()])

    One model of a release has a name such as "ocr/rec". To use several together, load "ocr" and
    take a `snapshot`.

    A deployed model switches to each new version that keeps its interface, unless you pass
    `follow=False`. With `shared=True` the agent runs the model, and with `shared=False` this
    process does. By default the agent runs it only if this process cannot run the winner of the
    race, or would keep its accelerator from other apps. Raises `ModelNotFoundError` if no such
    model is deployed.
    """
    if not isinstance(name, str):
        return _load_file(Path(name), shared)
    try:
        release, member = split_name(name)
        store = find_store(release if is_name(member) else name)
        model = Model(StoreSource(store, name, follow, shared))
    except ModelNotFoundError:
        from sdk.runtimes.model_formats import MODEL_SUFFIXES  # Only files need this table.

        path = Path(name)
        is_there = path.is_file() and path.suffix if is_name(name) else path.exists()
        if is_there or name.lower().endswith(MODEL_SUFFIXES):
            return _load_file(Path(name), shared)
        raise
    # Loading again is how an app accepts a changed interface, for `infer` too.
    cached = _models.get(_key(name))
    if follow and cached is not None and short(cached._source.release.version) != model.version:
        if shared is None:
            _models[_key(name)] = model
        else:
            _models.pop(_key(name), None)
    return model


def _load_file(path: Path, shared: bool | None) -> Model:
    if shared:
        raise InputError(
            f"The agent shares deployed models, and {path} is a file. Deploy it first."
        )
    return Model(FileSource(path))


@overload
def infer(name: str, inputs: Mapping[str, Any]) -> Tensors: ...


@overload
def infer(name: str, inputs: Array) -> Any: ...


def infer(name: str, inputs: Any) -> Any:
    """Run the deployed model `name` on `inputs`, and return its outputs.

        scores = sdk.infer("classifier", image)

    The first call loads the model as `load` does, and later calls reuse it. The inputs and the
    result are those of `Model.infer`.
    """
    key = _key(name)
    model = _models.get(key)
    if model is None:
        with loading:
            model = _models[key] = _models.get(key) or load(name)
    return model._call(inputs)[0]


_models: dict[tuple[str, str | None], Model] = {}


def _key(name: str) -> tuple[str, str | None]:
    """Return the key in `_models`. It includes the store, which the environment may change."""
    return name, os.environ.get("EDGE_STORE") or os.environ.get("EDGE_HOME")
