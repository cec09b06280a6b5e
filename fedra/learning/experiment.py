"""Describes the experiment that a checkpoint belongs to, and how two experiments differ.

The driver uses this to notice that a run is being resumed with other settings.
"""

import functools
import importlib
import inspect
import json
import numbers
import re
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedra.data.site_functions.dataset_views import Census, HeldView, ResidentView
from fedra.data.viewable import Viewable
from fedra.language import calling, row_maps
from fedra.language.front_ends import TENSORFLOW
from fedra.learning import frozen
from fedra.learning.process import Process
from fedra.learning.state import State
from fedra.types import SequenceType
from fedra.values.digests import digest_of

# A worker that was given no name goes by its address, or by a new name each time that it starts.
_AUTOMATIC_NAME = re.compile(r".*:\d+|worker-[0-9a-f]{8}")


@attrs.frozen
class Experiment:
    """A record of all that determines a run's results, except initial weights and learning rates.

    The names of the fields are stored in checkpoints.

    Attributes:
        program: The digest of the round's computation, which has no weights in it.
        tracer: A digest of the code that traced the program. Other versions of Fedra or of the
            model's framework may trace the same experiment to a different program.
        parts: What the program was made of, in words, to say how two programs differ.
        settings: The arguments of `fit` and of the privacy accountant, by their names.
        digests: The digests of the data and of the frozen weights, by their names in messages.
        sites: For each worker that holds data, its name if it has one, and its number of clients.
    """

    program: str
    tracer: str
    parts: Mapping[str, str]
    settings: Mapping[str, str]
    digests: Mapping[str, str]
    sites: list[str]

    @classmethod
    def of(
        cls,
        process: Process,
        first: State,
        data: Viewable,
        validation_data: Viewable | None,
        settings: Mapping[str, Any],
        functions: Mapping[str, Any],
    ) -> "Experiment":
        """The experiment of a call of `fit`. `data` and `validation_data` must be batched.

        `functions` are those of its arguments that the driver calls, by their names.
        """
        model, sampling = process._model, process.aggregator.sampling
        moving = model.objective(model.batch_type(data)).moving
        if sampling is not None:
            settings = {**settings, "delta": sampling.delta, "insecure_seed": sampling.seed}
        if process._privacy is not None:
            settings = {**settings, "the insecure_seed of dp_sgd": process._privacy.insecure_seed}
        view = _typed_view(data, process)
        validation_digest = ""
        if validation_data is not None:
            validation_digest = _digest_of_data(_typed_view(validation_data, process))
        # Each version of Python has its own bytecode, and so its own entries.
        python = f"as Python {sysconfig.get_python_version()} compiles it"
        code = {f"{name}, {python},": _digest_of_code(x) for name, x in functions.items() if x}
        return cls(
            program=process.computation(data).definition.digest,
            tracer=_tracer(model.framework),
            parts={
                "the algorithm": _algorithm(process._client_update),
                "the client optimizer": _in_words(process._client_optimizer),
                "the server optimizer": _in_words(process._server_optimizer),
                "the aggregator": _in_words(process.aggregator),
                "the example privacy": _in_words(process._privacy),
            },
            settings={name: str(value) for name, value in settings.items()},
            digests={
                "the data": _digest_of_data(view),
                "the validation data": validation_digest,
                "the frozen weights": frozen.digest_of_base(first._weights, moving),
                **code,
            },
            sites=_sites_of(view) if isinstance(view, HeldView) else [],
        )

    def can_compare_programs(self, earlier: "Experiment") -> bool:
        return self.program == earlier.program or self.tracer == earlier.tracer

    def differences(self, earlier: "Experiment") -> Iterator[str]:
        """A clause for each way in which this experiment differs from an earlier one."""
        if self.program != earlier.program and self.can_compare_programs(earlier):
            changed_parts = list(_changes(earlier.parts, self.parts))
            yield from changed_parts
            if not changed_parts:
                yield "the model's layers, constants, loss or metrics are not the same"
        yield from _changes(earlier.settings, self.settings)
        for what, digest in self.digests.items():
            if earlier.digests.get(what, digest) != digest:
                yield f"{what} changed"
        if self.sites != earlier.sites:
            was, now = (", ".join(sites) or "none" for sites in (earlier.sites, self.sites))
            yield f"the sites were {was}, and are now {now}"


@attrs.frozen
class LearningRates:
    """A record of the client and server learning rates that each round of a run used.

    Attributes:
        calls: For each call of `fit`, a mapping from the number of rounds done to the two rates of
            the round that followed.
    """

    calls: list[dict[int, tuple[float, float]]] = attrs.field(factory=list)

    @classmethod
    def of_rows(cls, rows: list[list[Any]]) -> "LearningRates":
        return cls([{done: (client, server) for done, client, server in row} for row in rows])

    @property
    def rows(self) -> list[list[Any]]:
        return [[[done, *rates] for done, rates in call.items()] for call in self.calls if call]

    def differences(self, process: Process, rounds: int) -> Iterator[str]:
        """Gives a clause for the first rate that differs from the one that `process` would use.

        It checks the rounds up to number `rounds`, in the call of `fit` that ran that round.
        """
        call = next((call for call in self.calls if rounds - 1 in call), {})
        for done, rates in call.items():
            if done >= rounds:
                continue
            pairs = zip(("client", "server"), rates, process._rates_at(done), strict=True)
            for whose, was, now in pairs:
                if was != now:
                    what = f"the {whose} learning rate of round {done + 1}"
                    yield f"{what} was {was}, and is now {now}"
                    return


def _changes(earlier: Mapping[str, str], later: Mapping[str, str]) -> Iterator[str]:
    for what, now in later.items():
        if (was := earlier.get(what, now)) != now:
            yield f"{what} was {was}, and is now {now}"


@functools.cache
def _tracer(framework: str) -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = [framework, "keras"] if framework == TENSORFLOW else [framework]
    versions = [importlib.import_module(name).__version__ for name in libraries]
    return digest_of(*versions, *(path.read_bytes() for path in sources))


def _algorithm(client_update: Any) -> str:
    """The name of the function that made a client update, and the numbers that it was given."""
    name = getattr(client_update, "__qualname__", type(client_update).__name__).split(".")[0]
    if not inspect.isfunction(client_update):
        return name
    return name + _numbers(inspect.getclosurevars(client_update).nonlocals)


def _in_words(part: Any) -> str:
    """Describes an optimizer or an aggregator by its class and its numeric settings."""
    if not attrs.has(type(part)):
        return "none" if part is None else type(part).__name__
    fields = attrs.asdict(part, recurse=False, filter=lambda a, _: a.name != "learning_rate")
    inner = f" around {_in_words(fields['inner'])}" if "inner" in fields else ""
    return type(part).__name__ + _numbers(fields) + inner


def _numbers(values: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{name}={x}" for name, x in values.items() if isinstance(x, int | float))
    return f"({listed})" if listed else ""


def _digest_of_code(function: Any) -> str:
    """Covers a function's code, and the numbers and strings that it uses from outside."""
    if isinstance(function, functools.partial):
        given = [*function.args, *function.keywords.values()]
        return digest_of(_digest_of_code(function.func), *_constants_among(given))
    if inspect.iscode(function):
        inner = map(_digest_of_code, filter(inspect.iscode, function.co_consts))
        constants = _constants_among(function.co_consts)
        return digest_of(function.co_code, *function.co_names, *constants, *inner)
    if not inspect.isfunction(function):
        return digest_of(type(function).__qualname__)
    outside = inspect.getclosurevars(function)
    used = [*outside.nonlocals.values(), *outside.globals.values(), *(function.__defaults__ or ())]
    return digest_of(_digest_of_code(function.__code__), *_constants_among(used))


def _constants_among(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, tuple):
            yield from _constants_among(value)
        elif isinstance(value, numbers.Number | str | range):
            yield str(value)


def _typed_view(data: Viewable, process: Process) -> Any:
    if data._maps:  # They are part of the program.
        return data._before_maps()._bind(row_maps.type_before_maps(data).member, "The data")
    return data._bind(SequenceType(process._model.batch_type(data)), "The data")


def _digest_of_data(view: Any) -> str:
    """A digest of the data. It covers the rows only if they are in this process's memory."""
    if isinstance(view, ResidentView):
        return digest_of(view.base.digest, view.positions, str(view.arrangement.epochs))
    # Leaving out defaults keeps the digest when a later Fedra gives views more fields.
    given = attrs.asdict(view.view, filter=lambda field, value: value != field.default)
    given["arrangement"] = view.view.arrangement.epochs
    source = [view.name] if isinstance(view, HeldView) else [view.ids, view.table.split_digest]
    return digest_of(*source, json.dumps(given, sort_keys=True))


def _sites_of(held: HeldView) -> list[str]:
    counts = calling.ask_workers(calling.WorkerQuery("fit", lambda _: Census(held.name, (), None)))
    return sorted(
        f"{'a worker' if _AUTOMATIC_NAME.fullmatch(name) else name} with {count} clients"
        for name, count in counts.items()
    )
