"""Loads the compiled library, which registers ``torch.ops.softmax_ext``."""

import importlib
from importlib.machinery import PathFinder
from pathlib import Path

import torch


def _load() -> None:
    library = PathFinder.find_spec("torch_softmax_ext._C", [str(Path(__file__).parent)])
    if library is None or library.origin is None:
        raise ImportError(
            f"{Path(__file__).parent} is an unbuilt source folder, and shadows any installed "
            "torch_softmax_ext. Run Python from another directory, or build this folder with "
            "`pip install -e .`"
        )
    built_for = Path(library.origin).with_suffix(".torch-version").read_text()
    if built_for != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"torch_softmax_ext was built for torch {built_for}, but this is torch "
            f"{torch.__version__}. Rebuild it from its source folder with "
            "`pip install --force-reinstall --no-deps --no-cache-dir .`"
        )
    importlib.import_module(library.name)


_load()
