"""Captures PyTorch code on the driver, as a graph that must give the same results."""

import abc
import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fedra.backends.protocol import summary_of
from fedra.backends.torch.devices import dtype_of
from fedra.backends.torch.engine import OP_ERRORS
from fedra.errors import FedraError, TypeCheckError
from fedra.formats.aten.graphs import Captured, Graph, Reference
from fedra.language.torch_capture import checking, draws
from fedra.language.torch_capture.recorder import Recorder
from fedra.language.torch_capture.rewrites import Rewrites
from fedra.language.torch_capture.sizes import LENGTH, USUAL_LENGTHS
from fedra.types import TensorType, Type

# Takes the position of an input and an axis of unknown size. Axes with the same key are equal.
KeyOf = Callable[[int, int], Hashable]
# Gives the size to try for a key.
SizeOf = Callable[[Hashable], int]


class Code(abc.ABC):
    """PyTorch code with a flat list of inputs, to which its first run may add."""

    inputs: list[TensorType]

    @abc.abstractmethod
    def run(self, input_at: Callable[[int], torch.Tensor]) -> tuple[list[torch.Tensor], Type]:
        """Gives the flat results, and the type that they make up."""


class Options(NamedTuple):
    """What errors call the code, and then the arguments of `torch_leaves.trace_leaf`."""

    name: str
    examples: Mapping[int, torch.Tensor]
    is_for_batches: bool
    has_rounding: bool = False


class _Trial(NamedTuple):
    """One run of the code on real tensors."""

    inputs: list[torch.Tensor]
    results: list[torch.Tensor]


class _Recording(NamedTuple):
    recorder: Recorder
    results: list[Reference]
    result_type: Type

    @property
    def graph(self) -> Graph:
        return self.recorder.graph.finish(self.results)


def capture(code: Code, options: Options) -> tuple[Captured, Type]:
    """The graph of some code, and the type of its result."""
    if options.is_for_batches:
        return _Capture(code, options, lambda position, axis: LENGTH if axis else "rows").captured()
    try:
        return _Capture(code, options, lambda position, axis: (position, axis)).captured()
    except Exception:
        # The code may need unknown sizes of different tensors to be equal.
        if sum(None in (type_.shape or ()) for type_ in code.inputs) < 2:
            raise
    return _Capture(code, options, lambda position, axis: axis).captured()


@attrs.define
class _Capture:
    code: Code
    options: Options
    key_of: KeyOf

    def captured(self) -> tuple[Captured, Type]:
        # The user's own errors come out of this run, in the words that they know.
        first = self._trial(lambda key: 2)
        keys = self._keys()
        recording = self._record({})
        graph = recording.graph
        second = self._trial(lambda key: 3 + keys.index(key))
        if not (self._agrees(graph, first) and self._agrees(graph, second)):
            raise TypeCheckError(
                f"The graph that was captured of {self.options.name} does not give what PyTorch "
                "itself does. The code may keep state in Python between calls, draw with Python or "
                "NumPy, or act differently while it is traced. Keep its state in buffers."
            )
        for_one_row = None
        # PyTorch takes a symbolic size to be 2 or more, and so records no branch on a smaller one.
        may_be_small = [key for key in keys if key != LENGTH]
        for key in may_be_small:
            for size in (1,) if self.options.is_for_batches else (0, 1):
                is_only_key = len(may_be_small) == 1
                for_one_row = self._cover(recording, graph, key, size, is_only_key) or for_one_row
        captured = Captured(recording.graph, recording.recorder.bytes_per_row, for_one_row)
        return captured, recording.result_type

    def _cover(
        self, recording: _Recording, graph: Graph, key: Hashable, size: int, is_only_key: bool
    ) -> Graph | None:
        """Covers a small size with the same graph, with one that it returns, or with an error."""
        reason = "The code takes another path for it."
        try:
            with warnings.catch_warnings(action="ignore"):
                trial = self._trial(lambda each: size if each == key else 2)
        except Exception as error:
            reason = f"PyTorch itself fails on it, with {summary_of(error)}"
        else:
            if self._agrees(graph, trial):
                return None
            if size == 1 and is_only_key:
                own = self._record({key: size})
                fits = recording.result_type.is_assignable_from(own.result_type)
                if fits and self._agrees(own.graph, trial):
                    return own.graph
        recorder, what = recording.recorder, "batch" if self.options.is_for_batches else "tensor"
        message = " ".join(f"A {what} has {size} row{'s' * (size != 1)}. {reason}".split())
        is_other = recorder.graph.add("size.ne", recorder.sizes.value_of(key), size)
        recorder.sizes.require(is_other, message)
        return None

    def _keys(self) -> list[Hashable]:
        shapes = enumerate(type_.shape or () for type_ in self.code.inputs)
        axes = [(at, axis) for at, shape in shapes for axis, n in enumerate(shape) if n is None]
        return list(dict.fromkeys(self.key_of(*each) for each in axes))

    def _shape(self, position: int, size_of: Callable[[Hashable, int], Any]) -> list[Any]:
        sizes = enumerate(self.code.inputs[position].shape or ())
        return [size_of(self.key_of(position, axis), axis) if n is None else n for axis, n in sizes]

    def _trial(self, size_of: SizeOf) -> _Trial:
        """Runs the code on made-up inputs. If it rejects their integers, it gets plainer ones."""
        for integer in (None, 1):
            with contextlib.suppress(Exception):
                return self._trial_with(size_of, integer)
        return self._trial_with(size_of, 0)

    def _trial_with(self, size_of: SizeOf, integer: int | None) -> _Trial:
        @functools.cache
        def example_at(position: int) -> torch.Tensor:
            if position in self.options.examples:
                return self.options.examples[position]
            shape = self._shape(
                position, lambda key, _: USUAL_LENGTHS[0] if key == LENGTH else size_of(key)
            )
            return checking.made_up(self.code.inputs[position].dtype, shape, position, integer)

        # The code may write to its arguments.
        input_at = functools.cache(lambda position: example_at(position).clone())
        with as_while_captured():
            results, _ = checking.run_eagerly(lambda: self.code.run(input_at))
        inputs = list(map(example_at, range(len(self.code.inputs))))
        return _Trial(inputs, [result.detach() for result in results])

    def _agrees(self, graph: Graph, trial: _Trial) -> bool:
        try:
            found = checking.run_graph(graph, trial.inputs)
            if self.options.has_rounding:
                return checking.have_same_types(found, trial.results)
            return checking.are_alike(found, trial.results)
        except (FedraError, *OP_ERRORS):
            return False

    def _record(self, fixed_sizes: Mapping[Hashable, int]) -> _Recording:
        recorder = Recorder()
        sizes = recorder.sizes
        fake = FakeTensorMode(
            shape_env=sizes.environment, allow_non_fake_inputs=True, static_shapes=True
        )
        inputs = []
        for position, type_ in enumerate(self.code.inputs):
            value = recorder.graph.input()

            def size_of(key: Hashable, axis: int, value: Reference = value) -> Any:
                return fixed_sizes.get(key) or sizes.of_axis(key, value, axis)

            shape = self._shape(position, size_of)
            with fake:
                inputs.append(recorder.bind(torch.empty(shape, dtype=dtype_of(type_.dtype)), value))

        @functools.cache
        def fresh_key() -> torch.Tensor:
            key = recorder.graph.add("fedra.fresh_key")
            return recorder.bind(torch.zeros((), dtype=torch.int64), key)

        with (
            draws.from_the_start(),
            draws.keyed_by(fresh_key),
            as_while_captured(),
            self._explaining_failure(recorder),
            fake,
            Rewrites(recorder),
            recorder,
        ):
            results, result_type = self.code.run(inputs.__getitem__)
            values = list(map(recorder.value_of, results))
        sizes.check_assumptions()
        return _Recording(recorder, values, result_type)

    @contextlib.contextmanager
    def _explaining_failure(self, recorder: Recorder) -> Iterator[None]:
        log = logging.getLogger("torch._subclasses.fake_tensor")  # It would log the same error.
        log.addFilter(_drop_record)
        try:
            yield
        except Exception as error:
            recorder.sizes.check_assumptions()  # One of those may be the cause.
            if isinstance(error, FedraError):
                raise
            if isinstance(error, TypeError) and recorder.refusal is not None:
                raise recorder.refusal from None
            raise TypeCheckError(
                f"{self.options.name} cannot be captured: it runs on real tensors, but not on ones "
                "without contents. Keep to PyTorch's own functions, with no .numpy() or .tolist().",
                detail=summary_of(error),
            )._at_line_of(error) from error
        finally:
            log.removeFilter(_drop_record)


def _drop_record(_: logging.LogRecord) -> bool:
    return False


@contextlib.contextmanager
def as_while_captured() -> Iterator[None]:
    """Turns on gradients, with no `as_strided` in their ops, and turns off checks of contents."""
    distribution = torch.distributions.Distribution
    validates = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        with torch.enable_grad(), torch.autograd._force_original_view_tracking(True):
            yield
    finally:
        distribution.set_default_validate_args(validates)
