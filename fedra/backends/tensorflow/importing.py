"""Makes the import of TensorFlow quick and quiet, whenever it comes.

Only processes that are Fedra's own do this: the command line, workers and their children.
TensorFlow has no setting for it, so an import hook refuses Keras and JAX while TensorFlow is being
imported, which halves the time. That depends on TensorFlow treating them as optional, so
pyproject.toml bounds its version, and tests/backends/tensorflow/test_importing.py checks it.
"""

import contextlib
import contextvars
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from fedra.imports import collector_paused

# TensorFlow imports these if it can, and Keras then imports much else.
_OPTIONAL = ("jax", "keras")

# It is set only in the thread that imports TensorFlow. Another may want JAX at the same time.
_is_importing = contextvars.ContextVar("is importing TensorFlow", default=False)


def keep_tensorflow_alone() -> None:
    """Makes a later import of TensorFlow skip Keras and JAX, and print no notices.

    Other code can still import those two. Afterwards, the garbage collector ignores all the objects
    that the process has made so far.
    """
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)


class _TensorFlowLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        token = _is_importing.set(True)
        try:
            with collector_paused(), _muted():
                super().exec_module(module)
                module.get_logger().setLevel("ERROR")
                # Otherwise each full collection would visit the import's half a million objects.
                gc.freeze()
        finally:
            _is_importing.reset(token)


class _ImportHook(MetaPathFinder, Loader):
    """An import hook that lets TensorFlow find Keras and JAX, but not load them.

    They must still be found, or a later `import tensorflow.keras` would fail.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_refused = fullname in _OPTIONAL and _is_importing.get()
        spec = PathFinder.find_spec(fullname) if is_refused or fullname == "tensorflow" else None
        if spec is not None and spec.origin is not None:
            spec.loader = self if is_refused else _TensorFlowLoader(fullname, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise ImportError(f"{spec.name} is left out while TensorFlow is imported.")

    def exec_module(self, module: ModuleType) -> None:
        """This is never reached, but a loader must have it."""


_HOOK = _ImportHook()


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Mutes descriptor 2, where TensorFlow writes before it reads its log level."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as sink:
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)
