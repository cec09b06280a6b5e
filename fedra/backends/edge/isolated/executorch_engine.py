"""Runs .pte programs with ExecuTorch, in a child process."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

Arrays = list[np.ndarray]

_set_threads = functools.cache(portable_lib._unsafe_reset_threadpool)


def load(model: bytes, method: str, threads: int) -> Callable[[Arrays], Arrays]:
    _set_threads(threads)
    program = Runtime.get().load_program(model)
    program.load_method(method)

    def run(arguments: Arrays) -> Arrays:
        results = program.load_method(method).execute(list(map(torch.from_numpy, arguments)))
        return [result.numpy() for result in results]

    return run
