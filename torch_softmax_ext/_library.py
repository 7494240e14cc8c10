"""Loads the compiled library, which registers ``torch.ops.softmax_ext``."""

import importlib
from pathlib import Path

import torch


def _load() -> None:
    folder = Path(__file__).parent
    stamp = folder / "_C.torch-version"
    if not stamp.exists():
        raise ImportError(
            f"{folder} is an unbuilt source folder, and shadows any installed torch_softmax_ext. "
            "Run Python from another directory, or build this folder with `pip install -e .`"
        )
    built_for = stamp.read_text()
    if built_for != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"torch_softmax_ext was built for torch {built_for}, but this is torch "
            f"{torch.__version__}. Rebuild it from its source folder with "
            "`pip install --force-reinstall --no-deps --no-cache-dir .`"
        )
    importlib.import_module("torch_softmax_ext._C")


_load()
