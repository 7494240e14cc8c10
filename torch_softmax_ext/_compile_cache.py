"""Adds to the keys of torch.compile's disk caches what its graphs hold of this package.

A key covers the names of the ops that a graph calls. The cached code also holds what tracing made
of them: the backward formulas, the ops that are made of other ops, and the results' strides.
"""

import hashlib
from pathlib import Path

from . import _C
from ._imports import when_imported


def _checksum(path: Path) -> str:
    """Of bytes, which a cluster's machines share, and which change where the version does not."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# The files are read at import: by the first compilation, they may be those of another build.
_FILES = Path(_C.__file__), *sorted(Path(__file__).parent.rglob("*.py"))
key: dict[str, object] = {"build": [*map(_checksum, _FILES)]}


def _install() -> None:
    """Inductor hashes every device's custom pass into every key, and runs none for this "device".

    The public `cache_key_tag` would not do: it holds for one thread, and users assign to it.
    """
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    class Key(CustomGraphModulePass):
        def __call__(self, module: object) -> None:
            pass

        def uuid(self) -> str:
            return repr(key)

    custom_backend_passes["softmax_ext"] = Key()


when_imported("torch._inductor.codegen.common", _install)
