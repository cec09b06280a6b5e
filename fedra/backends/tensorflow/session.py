"""Runs a graph in a TensorFlow session of its own, on a driver or a worker.

The session is separate from any TensorFlow state that the user has.
"""

import functools
import math
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from fedra.backends.protocol import Cancellation
from fedra.backends.tensorflow import onednn, thread_limit
from fedra.cores import threads_per_op
from fedra.errors import BackendError, ExecutionError, FedraError
from fedra.formats.tensorflow.protos import nodes_in

_WORTH_NOT_COPYING = 2**22
_LARGEST_FOLDED_BYTES = 2**16
_EXECUTOR_FAILURE = re.compile("Single-threaded executor", re.IGNORECASE)
_TENSORFLOW_1_OPS = re.compile(r"(Ref\w+|Switch|Merge|Enter|Variable(V2)?|TemporaryVariable)$")


class GraphRunner:
    """A runner of one graph, which feeds and fetches NumPy arrays on the calling thread.

    Args:
        is_optimized: Whether TensorFlow's optimizer, Grappler, goes over the graph first.
    """

    def __init__(
        self,
        graph: tf.Graph,
        feeds: Sequence[tf.Tensor],
        fetches: Sequence[tf.Tensor],
        targets: Sequence[tf.Operation],
        device: str,
        is_optimized: bool = True,
    ) -> None:
        self._graph = graph
        self._device = device
        self._is_optimized = is_optimized
        self._options = CallableOptions(
            feed=[tensor.name for tensor in feeds],
            fetch=[tensor.name for tensor in fetches],
            target=[op.name for op in targets],
        )
        self._has_large_results = sum(map(_least_bytes, fetches)) >= _WORTH_NOT_COPYING
        self._dtypes = [np.dtype(tensor.dtype.as_numpy_dtype) for tensor in fetches]
        self._lock = threading.Lock()
        self._calls_onednn = _has_loops(graph) and onednn.is_in(graph.as_graph_def())
        # There is a session for each value of `_has_one_thread` that a run has had.
        self._sessions = {self._has_one_thread: self._open()}

    def run(self, feeds: Sequence[np.ndarray], cancellation: Cancellation) -> list[np.ndarray]:
        run = object()
        thread_limit.limit_threads(threads_per_op.get())
        with self._lock:
            session = self._sessions.get(self._has_one_thread)
            if session is None or session.is_retired:
                session = self._sessions[self._has_one_thread] = self._open()
            session.live_runs.add(run)
        try:
            with cancellation.calling(functools.partial(self._leave, session, run, retire=True)):
                fetched = session.call(*feeds)
        except (tf.errors.OpError, RuntimeError) as error:
            cancellation.check()
            raise _run_failure(error) from None
        finally:
            self._leave(session, run, retire=False)
        return [
            np.asarray(value, dtype) for value, dtype in zip(fetched, self._dtypes, strict=True)
        ]

    @property
    def _has_one_thread(self) -> bool:
        """Whether the calling thread's runs need a session that keeps oneDNN to one thread."""
        return self._calls_onednn and threads_per_op.get() == 1

    def _leave(self, session: "_Session", run: object, retire: bool) -> None:
        # Closing a session is the only way to stop a run, and it stops them all. So a session with
        # a cancelled run takes no new ones, and closes once its other runs are over.
        with self._lock:
            session.live_runs.discard(run)
            session.is_retired |= retire
            if session.is_retired and not session.live_runs:
                session.close()

    def _open(self) -> "_Session":
        try:
            session = _new_session(
                self._graph, self._device, self._has_one_thread, self._is_optimized
            )
            return _Session(session, self._options, self._has_large_results, self._has_one_thread)
        except tf.errors.OpError as error:
            raise failure("TensorFlow cannot build the graph.", error) from None


class _Session:
    """A TensorFlow session, and the runs in it that have been neither cancelled nor finished."""

    def __init__(
        self, session: Any, options: Any, has_large_results: bool, has_one_thread: bool
    ) -> None:
        # Session.run costs ten times as much for each call, but it does not copy the results.
        self.call = (
            functools.partial(_run, session, options)
            if has_large_results
            else session._make_callable_from_options(options)
        )
        if has_one_thread:
            self.call = functools.partial(thread_limit.call_with_one_thread, self.call)
        self.close = session.close
        self.live_runs: set[object] = set()
        self.is_retired = False


def _new_session(graph: tf.Graph, device: str, has_one_thread: bool, is_optimized: bool) -> Any:
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        # Ops run on the caller's thread. The parallelism comes from shards.
        inter_op_parallelism_threads=-1,
        device_count={"CPU": _cpu_count()},
    )
    config.gpu_options.allow_growth = True
    config.graph_options.rewrite_options.disable_meta_optimizer = not is_optimized
    # For a large model, this pass adds swap ops, which the single-threaded executor refuses.
    config.graph_options.rewrite_options.memory_optimization = RewriterConfig.NO_MEM_OPT
    # Otherwise the zeros that start a model's sum become constants that are never freed.
    config.graph_options.optimizer_options.max_folded_constant_in_bytes = _LARGEST_FOLDED_BYTES
    if device == "CPU:0" and _suits_single_threaded_executor(graph):
        # It has no scheduler, and keeps loops as functions, so small ops cost half as much.
        config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
        if onednn.is_on():
            # This pass then makes fused ops that are only stand-ins for oneDNN's, and that nothing
            # replaces in such a loop. The one for a depthwise convolution gives an empty tensor.
            config.graph_options.rewrite_options.remapping = RewriterConfig.OFF
    session = thread_limit.open_session(graph, config, has_one_thread)
    present = [found.name.rpartition("device:")[2] for found in session.list_devices()]
    if device not in present:
        raise BackendError(f"TensorFlow has no device {device}. It has {', '.join(present)}.")
    return session


def _run(session: Any, options: Any, *feeds: np.ndarray) -> list[np.ndarray]:
    fetches = list(options.fetch), list(options.target)
    return session.run(fetches, dict(zip(options.feed, feeds, strict=True)))[0]


def _least_bytes(tensor: tf.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.size if tensor.shape.is_fully_defined() else 0


def _has_loops(graph: tf.Graph) -> bool:
    return any(op.type in ("While", "StatelessWhile") for op in graph.get_operations())


def _suits_single_threaded_executor(graph: tf.Graph) -> bool:
    """Whether a graph has loops, but neither the control flow nor the variables of TensorFlow 1."""
    if not _has_loops(graph):
        return False
    return not any(_TENSORFLOW_1_OPS.match(node.op) for node in nodes_in(graph.as_graph_def()))


def _cpu_count() -> int:
    """How many logical devices the user has divided the CPU into."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    return max(1, len(tf.config.get_logical_device_configuration(cpu) or ()))


def _run_failure(error: Exception) -> FedraError:
    """An `ExecutionError` if the program's ops failed, or a `BackendError` if TensorFlow did."""
    if isinstance(error, tf.errors.ResourceExhaustedError):
        advice = "Use smaller batches, or fewer threads so that fewer clients run at once."
        return failure(f"There is not enough memory. {advice}", error)
    if isinstance(error, tf.errors.InternalError) or _EXECUTOR_FAILURE.search(str(error)):
        # The stage is then tried leaf by leaf, or on the next backend.
        return BackendError("TensorFlow itself failed", detail=failure("", error).detail)
    return failure("An op failed.", error)


def failure(message: str, error: Exception) -> ExecutionError:
    """An error whose detail is TensorFlow's text, without the internals that TensorFlow appends."""
    text = getattr(error, "message", str(error))
    text = re.split(r"=== Source Location Trace|\n\s*\[\[", text)[0]
    text = re.sub(r"\{\{(function_)?node [^}]*\}\}\s*", "", text)
    return ExecutionError(message, detail=text.strip())
