"""What a worker refuses. After each refusal, it still serves."""

import json

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.data.site_functions.dataset_views import HeldView
from fedra.data.state.contents import Recall
from fedra.data.views import Group, Preparation, Single, View
from fedra.errors import ExecutionError, FormatError, RefusedError
from fedra.executors import RemoteExecutor, to_value
from fedra.language.arguments import Arguments
from fedra.language.computation import TypedComputation
from fedra.planner.plans import plan_for
from fedra.runtime import background
from tests.support.computations import add_rows, total, total_of_rows
from tests.support.workers import Worker

AGES = fd.held("patients").select("age")
SECRET = "987654321"
ROWS = "{int64[?]}@CLIENTS"


@fd.federated_computation(ROWS)
def clipped_spread(rows):
    clipped = fd.federated_map(lambda own: tf.minimum(own, 100), rows)
    top = fd.federated_broadcast(fd.federated_max(fd.federated_map(add_rows, clipped)))
    return total_of_rows(fd.federated_map(lambda own, by: by - own, (clipped, top)))


@fd.federated_computation(ROWS)
def concatenated(rows):
    def join(left, right):
        return tf.concat([left, right], 0)

    return fd.federated_aggregate(rows, np.zeros(0, np.int64), join, join, lambda all_: all_)


fetched = fd.federated_computation(lambda rows: fd.federated_map(add_rows, rows), ROWS)


@pytest.fixture
def west(sites):
    with fd.connect(sites[1].address):
        yield sites[1]
        assert total_of_rows(AGES) == int(SECRET) + 160


def at_clients(function):
    leaf = fd.tf_computation(function, "str")
    return fd.federated_computation(
        lambda paths: total(fd.federated_map(leaf, paths)), "{str}@CLIENTS"
    )


def _write(path):
    tf.io.write_file(path, "written")
    return 0


def _read(path):
    return tf.strings.length(tf.io.read_file(path))


def _count(dataset):
    return dataset.reduce(0, lambda count, _: count + 1)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (_read, "ReadFile"),
        (_write, "WriteFile"),
        (lambda path: tf.function(_write)(path), "WriteFile"),
        (lambda path: fd.tf_computation(_read)(path), "ReadFile"),
        (lambda path: tf.cond(path == "x", lambda: 0, lambda: _write(path)), "WriteFile"),
        (lambda path: tf.map_fn(_read, path[None], fn_output_signature=tf.int32)[0], "ReadFile"),
        (lambda path: _count(tf.data.Dataset.from_tensors(path).map(_read)), "ReadFile"),
        (lambda path: _count(tf.data.TextLineDataset(path)), "TextLineDataset"),
        (lambda path: _count(tf.data.Dataset.range(2).cache(path)), "CacheDataset"),
        (lambda path: tf.size(tf.io.matching_files(path)), "MatchingFiles"),
        (lambda path: (tf.print(path, output_stream="file://written"), 0)[1], "PrintV2"),
    ],
)
def test_ops_that_reach_outside_are_refused_wherever_they_are(west, tmp_path, function, op):
    with pytest.raises(RefusedError, match=f"worker west.*{op}"):
        at_clients(function)([str(tmp_path / "file")])
    assert not list(tmp_path.iterdir())


def test_a_cache_in_a_file_is_refused_even_beside_one_in_memory(west, tmp_path):
    path = str(tmp_path / "file")
    with pytest.raises(RefusedError, match="CacheDataset"):
        at_clients(lambda _: _count(tf.data.Dataset.range(2).cache().cache(path)))([""])
    assert not list(tmp_path.iterdir())


def test_a_site_can_allow_an_op(tmp_path):
    (tmp_path / "file").write_text("four")
    with Worker("--allow-op=ReadFile") as worker, fd.connect(worker.ready().address):
        assert at_clients(_read)([str(tmp_path / "file")]) == 4


def test_an_op_inside_a_nested_program_is_refused(west):
    read = fd.tf_computation(_read, "str")
    nested = fd.federated_computation(
        lambda x: fd.sequence_sum(fd.sequence_map(read, x)), "{str*}@CLIENTS"
    )
    with pytest.raises(RefusedError, match="ReadFile"):
        nested([[__file__]])


@pytest.mark.parametrize(
    ("computation", "flag"),
    [
        (fd.federated_computation(lambda rows: rows, ROWS), "per-client"),
        (fetched, "per-client"),
        (concatenated, "custom"),
        (
            fd.federated_computation(
                lambda rows: fd.sequence_sum(
                    fd.federated_select(
                        fd.federated_map(lambda r: tf.cast(r[0], tf.int32)[None], rows),
                        2**31 - 1,
                        0,
                        lambda _, key: key,
                    )
                ),
                ROWS,
            ),
            "per-client",
        ),
    ],
)
def test_held_rows_cannot_leave_by_default(west, computation, flag):
    with pytest.raises(RefusedError, match=f"--release .*{flag}"):
        computation(AGES)


def test_the_text_of_an_error_stays_at_the_site(west):
    def check(own):
        tf.debugging.assert_less(own, tf.constant(100, tf.int64))
        return 0

    telling = fd.federated_computation(lambda rows: total(fd.federated_map(check, rows)), ROWS)
    with pytest.raises(ExecutionError, match="worker's log") as caught:
        telling(AGES)
    assert SECRET not in f"{caught.value!r} {caught.value} {caught.value.__cause__}"
    assert SECRET in west.log
    assert SECRET not in west.audit.read_text()
    with pytest.raises(ExecutionError, match="1234"):
        telling([[1234]])


def test_a_graph_cannot_pass_rows_off_as_a_scalar(west):
    def lie(own):
        disguised = tf.reshape(own, tf.shape(own)[: tf.size(own) ** 0])
        disguised.set_shape([])
        return disguised

    with pytest.raises((ExecutionError, FormatError)) as caught:
        fd.federated_computation(lambda rows: fd.federated_max(fd.federated_map(lie, rows)), ROWS)(
            AGES.subset([5])
        )
    assert SECRET not in str(caught.value)


def _by_hand(address, attempt):
    """Drives a worker's executor directly, starting from a handle on its held ages."""

    async def run():
        executor = RemoteExecutor(address)

        async def call(function, *arguments):
            argument = await executor.create_struct(arguments) if arguments else None
            return await executor.create_call(await executor.create_value(function), argument)

        try:
            rows = await call(
                HeldView(
                    "patients", View(Preparation(layout=Single("age"))), fd.to_type("int64[?]")
                )
            )
            return await (await attempt(executor, call, rows)).compute()
        finally:
            await executor.close()

    return background.wait(run())


async def _rows_themselves(executor, call, rows):
    return rows


async def _rows_in_a_struct(executor, call, rows):
    return await executor.create_struct([await executor.create_value(to_value(1)), rows])


async def _rows_through_a_program(executor, call, rows):
    return await call(fd.federated_computation(lambda x: x, f"<{ROWS}>").definition, rows)


async def _values_that_a_stage_keeps(executor, call, rows):
    first = plan_for(clipped_spread.definition).client_stages[0]
    return await executor.create_selection(await call(first, rows), 1)


async def _a_stage_skipped(executor, call, rows):
    second = plan_for(clipped_spread.definition).client_stages[1]
    like_kept = View(Preparation(layout=Group((None,), (Single("age"),))))
    rows = await call(HeldView("patients", like_kept, second.bundles[0].type.member))
    result = await call(second, await executor.create_value(to_value(0, "int64")), rows)
    return await executor.create_selection(result, 0)


async def _state_of_made_up_clients(executor, call, rows):
    recall = Recall(fd.to_type(ROWS), fd.to_type("int32"), None)
    return await call(
        recall, *[await executor.create_value(v) for v in (to_value([[1]], ROWS), to_value(0))]
    )


@pytest.mark.parametrize(
    "attempt",
    [
        _rows_themselves,
        _rows_in_a_struct,
        _rows_through_a_program,
        _values_that_a_stage_keeps,
        _a_stage_skipped,
        _state_of_made_up_clients,
    ],
)
def test_held_rows_cannot_leave_through_the_executor_protocol(west, attempt):
    with pytest.raises(RefusedError, match="only through the stages"):
        _by_hand(west.address, attempt)


def test_the_audit_log_says_who_ran_what_on_which_data(west):
    total_of_rows(AGES.filter("age", "<", 80))
    with pytest.raises(RefusedError):
        fetched(AGES)
    released, refused = map(json.loads, west.audit.read_text().splitlines()[-2:])
    assert (released["event"], released["program"], released["kinds"]) == (
        "released",
        "total_of_rows",
        ["sums"],
    )
    assert released["digest"] == total_of_rows.definition.digest
    assert "127.0.0.1" in released["peer"]
    assert released["data"] == [
        {
            "dataset": "patients",
            "type": "int64[?]",
            "columns": ["age"],
            "filters": [["age", "<", [80]]],
            "clients": 2,
            "rows": 1,
        }
    ]
    assert (refused["event"], refused["kinds"]) == ("refused", ["per-client"])


def test_a_site_sets_what_is_released_the_least_rows_and_the_programs(start_site, tmp_path):
    approvals = []
    for number, computation in enumerate([concatenated, fetched, total_of_rows, clipped_spread]):
        fd.save(computation, tmp_path / str(number))
        approvals += ["--approve", tmp_path / str(number)]
    policy = "--release=custom,per-client,sums", "--min-rows=2"
    with start_site("east", *policy, *approvals) as east, fd.connect(east.address):
        assert concatenated(AGES).tolist() == [30, 40, 50, 61]
        assert fetched(AGES.subset([1])) == [70]
        assert fd.load(tmp_path / "2")(AGES.subset([2, 3])) == 111
        assert total_of_rows(AGES.sample(0)) == 0
        for computation, data, complaint in [
            (fetched, AGES, "fewer than 2"),
            (total_of_rows, AGES.filter("age", "==", 61), "fewer than 2"),
            (total_of_rows, AGES.subset([2]).repeat(5), "fewer than 2"),
            (clipped_spread, AGES, "minima and maxima"),
            (total, [1], "not approved"),
            (
                fd.federated_computation(lambda rows: total_of_rows(rows * 2), ROWS),
                AGES,
                "not approved",
            ),
        ]:
            with pytest.raises(RefusedError, match=complaint):
                computation(data)
        assert total_of_rows(AGES) == 181


def test_a_leaf_of_an_unknown_format_is_refused_with_advice_to_upgrade(west):
    leaf = fd.array_computation(lambda rows: -rows, "int64[?]").definition
    newer = TypedComputation.of_definition(
        attrs.evolve(leaf, format="fedra.array/2"),
        Arguments.of_parameter(leaf.type_signature.parameter),
    )
    program = fd.federated_computation(lambda x: total_of_rows(fd.federated_map(newer, x)), ROWS)
    with pytest.raises(RefusedError, match=r"west.*'fedra\.array/2'.*Upgrade Fedra here"):
        program(AGES)


def test_a_site_chooses_the_columns_that_can_single_out_rows(start_site, tmp_path):
    options = "--filterable=Smoker", "--audit-log", tmp_path / "audit"
    with start_site("east", *options) as east, fd.connect(east.address):
        assert total_of_rows(AGES.filter("smoker", "==", "yes")) == 40
        with pytest.raises(RefusedError, match="--filterable"):
            total_of_rows(AGES.filter("age", "==", 61))
        # Asking for a type looks at no row, so a wrong guess at a value fares as the right one.
        for guess in (60, 61):
            view = AGES.filter("ward", "==", 3).encode("age", [guess])
            assert str(view.type_signature) == ROWS
    events = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert [e["filters"] for e in events if e["event"] == "refused"] == [[["age", "==", [61]]]]
