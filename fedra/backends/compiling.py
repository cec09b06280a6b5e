"""The base class of the backends that compile a leaf before running it, on a driver or a worker."""

import abc
import functools
import importlib.util
import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np

from fedra import extras
from fedra.backends import checking, options, semantics
from fedra.backends.disk_cache import DiskCache, processor
from fedra.backends.edge.capabilities import tables
from fedra.backends.options import Configured, option
from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.reuse import once_each
from fedra.errors import BackendError
from fedra.formats.effects import TENSORFLOW_FORMAT, effects_of
from fedra.formats.operations import Operation, operations_in
from fedra.ir.leaf import Effect, Leaf
from fedra.types import TensorType, Type, dtypes
from fedra.values.digests import digest_of
from fedra.version import __version__

Inputs = tuple[TensorType, ...]

# Raise this when the form of artifacts changes, so that older ones on disk are ignored.
_ARTIFACT_VERSION = "3"

_logger = logging.getLogger("fedra.backends")


@attrs.frozen(kw_only=True)
class CompilingBackend(Configured, abc.ABC):
    """A backend that translates a leaf to an artifact, and loads it for each shape of arguments.

    An artifact is bytes, so it can be cached on disk. The pip extra that installs a backend has the
    same name as the backend.

    Attributes:
        formats: The formats of leaf that the backend reads.
        libraries: Each module that it needs, with the package that provides that module.
    """

    formats: ClassVar[tuple[str, ...]]
    libraries: ClassVar[Mapping[str, str]]
    # The options that do not affect the artifact, and so are not part of its cache key.
    _run_time_options: ClassVar[tuple[str, ...]] = ()

    cache_dir: Path | None = option(options.FOLDER, None, "Where to keep what is compiled.")
    capabilities: Path | None = option(options.FILE, None, "A table in place of the shipped one.")
    partition: bool = option(
        options.FLAG, True, "Whether to take part of a leaf, and leave the rest to later backends."
    )
    log_level: str = option(
        options.one_of("debug", "info", "warning"),
        "warning",
        "What to log: info shows each compile, and debug each call.",
    )

    @abc.abstractmethod
    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        """The artifact of a leaf, for arguments of these types."""

    @abc.abstractmethod
    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        """An executable for arguments of exactly these types."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.capabilities is not None:
            tables.read(self.capabilities, self.name)

    def why_unavailable(self) -> str | None:
        missing = [package for module, package in self.libraries.items() if not _exists(module)]
        if not missing:
            return None
        return f"it needs {missing[0]}. {extras.how_to_install(self.name)}"

    def versions(self) -> dict[str, str]:
        """The versions of the libraries that artifacts and capability tables depend on."""
        libraries = dict(self.libraries)
        if TENSORFLOW_FORMAT in self.formats:
            libraries["tensorflow"] = "tensorflow"
        return {package: _version(package, module) for module, package in libraries.items()}

    def table(self) -> tables.Table:
        """The capability table: the user's if one was given, or else the one that Fedra ships."""
        if self.capabilities is None:
            return tables.shipped(self.name)
        return tables.read(self.capabilities, self.name)

    def why_not(self, leaf: Leaf) -> str | None:
        if leaf.format not in self.formats:
            return f"it cannot read {leaf.format!r}"
        effects_of(leaf)  # This raises for a damaged leaf, which is not the backend's failure.
        signature = leaf.type_signature
        for atom in (atom for part in signature.children for atom in part.atoms):
            if not isinstance(atom, TensorType) or atom.dtype == dtypes.STRING:
                return f"it works on tensors of numbers, not on {atom}"
        if leaf.format == TENSORFLOW_FORMAT and (
            difference := semantics.why_it_would_differ(leaf, self._allowed)
        ):
            return difference
        for operation in operations_in(leaf):
            if reason := self._why_not_by_table(operation):
                return reason
        return None

    def why_not_op(self, operation: Operation, effect: Effect) -> str | None:
        """The reason that this backend cannot run one op of a split TensorFlow leaf, or None."""
        reason = semantics.why_op_would_differ(operation.op, effect, self._allowed)
        return reason or self._why_not_by_table(operation)

    def compile(self, leaf: Leaf) -> Executable:
        if (with_status := self.checked_form(leaf)) is None:
            return self._compile_as_it_is(leaf)
        executable = self._compile_as_it_is(with_status)
        return lambda *call: checking.without_status(executable(*call))

    def checked_form(self, leaf: Leaf) -> Leaf | None:
        """The leaf with checks that fail where TensorFlow would, or None if none are wanted."""
        return None if "unchecked" in self._allowed else checking.checked_form(leaf)

    def _compile_as_it_is(self, leaf: Leaf) -> Executable:
        declared = inputs_of(leaf)
        results = leaf.type_signature.result.atoms

        @once_each
        def artifact_for(inputs: Inputs) -> bytes:
            return self.artifact(
                leaf.name, leaf.digest, inputs, lambda: self.translate(leaf, inputs)
            )

        @once_each
        def executable_for(shapes: tuple[tuple[int, ...], ...]) -> Executable:
            inputs = tuple(TensorType(t.dtype, s) for t, s in zip(declared, shapes, strict=True))
            return self.load(artifact_for(self._translated_for(leaf, inputs)), leaf, inputs)

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[np.ndarray]:
            shapes = tuple(argument.shape for argument in arguments)
            self.log(logging.DEBUG, "runs %s on the shapes %s", leaf.name, shapes)
            return checked(executable_for(shapes)(arguments, cancellation), results)

        return run

    def artifact(self, name: str, digest: str, variant: Any, build: Callable[[], bytes]) -> bytes:
        """The artifact for a digest and a variant: from the disk cache, or else from `build`."""
        cache = None if self.cache_dir is None else DiskCache(self.cache_dir)
        key = "" if cache is None else self._cache_key(digest, repr(variant))
        if cache and (artifact := cache.read(key)) is not None:
            self.log(logging.INFO, "found %s in the cache", name)
            return artifact
        started = time.perf_counter()
        artifact = build()
        self.log(logging.INFO, "compiled %s in %.2f s", name, time.perf_counter() - started)
        if cache:
            cache.write(key, artifact)
        return artifact

    def is_logging(self, level: int) -> bool:
        return level >= getattr(logging, self.log_level.upper()) or _logger.isEnabledFor(level)

    def log(self, level: int, message: str, *args: object) -> None:
        if self.is_logging(level):
            self.show(level, message % args)

    def show(self, level: int, message: str) -> None:
        """Logs a message that an option asked for, even if the level of the logger is higher."""
        text = f"{self.name} {message}"
        if _logger.hasHandlers():
            _logger.handle(_logger.makeRecord(_logger.name, level, __file__, 0, text, (), None))
        else:
            sys.stderr.write(f"{text}\n")

    @property
    def _allowed(self) -> tuple[str, ...]:
        """The differences from TensorFlow that the user accepts. Not every backend has `allow`."""
        return getattr(self, "allow", ())

    def _why_not_by_table(self, operation: Operation) -> str | None:
        return self.table().why_not(operation)

    def _translated_for(self, leaf: Leaf, inputs: Inputs) -> Inputs:
        """The types to translate a leaf for, which may be more general than `inputs`."""
        return inputs

    def _hardware(self) -> str:
        """A description of what artifacts are compiled for."""
        return processor()

    def _cache_key(self, *content: str) -> str:
        ignored = {"cache_dir", "capabilities", "log_level", "partition", *self._run_time_options}
        settings = attrs.asdict(self, filter=lambda field, _: field.name not in ignored)
        context = (__version__, self.name, repr(settings), repr(self.versions()))
        return digest_of(_ARTIFACT_VERSION, *context, self._hardware(), *content)


def inputs_of(leaf: Leaf) -> Inputs:
    """The tensor types in a leaf's parameter."""
    parameter = leaf.type_signature.parameter
    atoms = () if parameter is None else parameter.atoms
    return tuple(atom for atom in atoms if isinstance(atom, TensorType))


def checked(arrays: Sequence[Any], types: Sequence[Type]) -> Sequence[Any]:
    """Returns a backend's results after checking that they have the expected types.

    A model may not keep to the type that it declares, and nothing later checks its results.
    """
    if len(arrays) != len(types) or not all(
        isinstance(type_, TensorType)
        and array.dtype == type_.dtype
        and type_.admits_shape(array.shape)
        for array, type_ in zip(arrays, types, strict=True)
    ):
        found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
        raise BackendError("its results do not have the leaf's type", detail=f"They are {found}.")
    return arrays


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _version(package: str, module: str) -> str:
    """The version of a library, which is not imported for that."""
    return _installed_version(package, module) or str(
        getattr(sys.modules.get(module), "__version__", "unknown")
    )


@functools.cache
def _installed_version(package: str, module: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # Its package may have another name, as tensorflow-cpu.
        others = metadata.packages_distributions().get(module)
        return metadata.version(others[0]) if others else None
