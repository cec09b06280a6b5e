"""Nested selections, `take`, `split`, `pad` and `map`, in one process and on held data."""

import json

import duckdb
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fedra as fd
from fedra.errors import DataError, RefusedError, TypeCheckError
from tests.support.workers import Worker

WARDS = np.repeat([1, 2, 3], [10, 5, 1])
COLUMNS = {"ward": WARDS, "n": np.arange(16), "age": np.arange(16) * 5.0}
DATA = fd.ClientData.from_columns(COLUMNS, client_column="ward")
SENTENCES = {"a": [[1, 2, 3], [4], list(range(1, 12))], "b": [[7, 7]], "c": [[], [5]]}


def listed(view):
    return [own.tolist() for own in view]


def values_of(view):
    return fd.federated_computation(lambda x: x, view.type_signature)(view)


def test_select_nests():
    view = DATA.select(x={"one": "n", "both": ["n", "age"]}, y=(["age"], "n")).subset([3])
    assert str(view.type_signature) == (
        "{<x=<one=int64[?],both=float64[?,2]>,y=<float64[?,1],int64[?]>>}@CLIENTS"
    )
    (client,) = view
    assert (client["x"]["both"].tolist(), client["y"][1].tolist()) == ([[15, 75]], [15])


def test_a_model_with_named_inputs_and_outputs_trains_on_a_nested_selection():
    inputs = {name: keras.Input([1], name=name) for name in ("n", "age")}
    joined = keras.layers.Concatenate()([inputs["n"], inputs["age"]])
    model = keras.Model(inputs, {name: keras.layers.Dense(1)(joined) for name in ("u", "v")})
    model.compile(loss={"u": "mse", "v": "mae"})
    view = DATA.select(x={"age": ["age"], "n": ["n"]}, y={"v": ["n"], "u": ["age"]})
    n, age = COLUMNS["n"][:, None], COLUMNS["age"][:, None]
    expected = model.test_on_batch({"n": n, "age": age}, {"u": age, "v": n}, return_dict=True)
    found = fd.learning.fed_eval(model)(model.get_weights(), view.batch(4))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_take_keeps_the_first_rows_that_are_left_at_that_point():
    numbers = DATA.select("n")
    assert listed(numbers.take(2)) == [[0, 1], [10, 11], [15]]
    assert listed(numbers.filter("n", ">", 6).take(2)) == [[7, 8], [10, 11], [15]]
    assert listed(numbers.take(2).filter("n", ">", 0)) == [[1], [10, 11], [15]]
    assert listed(numbers.take(0)) == [[], [], []]
    shuffled = listed(numbers.shuffle(4))
    assert list(map(sorted, listed(numbers.shuffle(4).take(3)))) == [
        sorted(x[:3]) for x in shuffled
    ]


def test_split_gives_each_client_its_share_whoever_else_there_is():
    first, second = DATA.select("n").split(0.7, seed=1)
    assert list(map(len, first)) == [7, 4, 1]
    assert [sorted([*a, *b]) for a, b in zip(first, second, strict=True)] == listed(
        DATA.select("n")
    )
    alone = fd.ClientData({2: np.arange(10, 15)}).split(0.7, seed=1)[0]
    assert listed(alone) == listed(first.subset([2]))
    assert listed(DATA.select("n").split(0.7, seed=2)[0]) != listed(first)
    assert list(map(len, first.split(0.5, seed=1)[1])) == [3, 2, 0]


def test_no_later_step_puts_a_row_into_both_halves():
    first, second = DATA.filter("n", "!=", 3).split(0.5, seed=0)
    ours = np.concatenate(list(first.filter("age", ">", 10).select("n")))
    theirs = np.concatenate(list(second.filter("age", "<", 60).select("n")))
    assert sorted([*ours, *theirs]) == sorted({*ours, *theirs})
    assert {*ours, *theirs} >= {4, 5, 6, 7, 8, 9, 10, 11}


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: DATA.batch(2).take(1), "before batch"),
        (lambda: DATA.repeat(2).split(0.5), "before batch"),
        (lambda: DATA.split(70), "from 0 to 1"),
        (lambda: DATA.drop_missing().split(0.5), "Name its columns"),
        (lambda: DATA.repeat(2).batch(2, steps=3), "only one of the two"),
        (lambda: DATA.map(lambda rows: rows), "Decorate the function"),
        (lambda: DATA.map(fd.array_computation(lambda rows: rows)).select("n"), "before map"),
        (lambda: list(fd.ClientData(SENTENCES)), r"Call pad\('0'\)"),
        (lambda: list(fd.ClientData(SENTENCES).pad(0, length=4)), "longer than 4"),
        (lambda: list(DATA.pad("n").select("n")), "cannot be padded"),
        (lambda: list(fd.ClientData(SENTENCES).pad(0).filter(0, ">", 1)), "cannot be compared"),
    ],
)
def test_a_view_that_could_mislead_is_refused(make, complaint):
    with pytest.raises(DataError, match=complaint):
        make()


def test_steps_go_through_the_epochs_in_a_new_order_each():
    by_steps = DATA.select("n").shuffle(0).batch(4, steps=7)
    by_epochs = DATA.select("n").shuffle(0).repeat(7).batch(4)
    assert list(map(listed, by_steps)) == [listed(own[:7]) for own in by_epochs]
    assert list(map(len, DATA.batch(4, drop_remainder=True, steps=3))) == [3, 3, 0]


def test_each_batch_is_padded_to_its_own_length_with_a_mask(anywhere):
    view = fd.ClientData(SENTENCES).pad(0, -1, mask="mask").batch(2)
    assert str(view.type_signature) == "{<int64[?,?],bool[?,?]>*}@CLIENTS"
    clients = values_of(view)
    assert [[rows.shape for rows, _ in own] for own in clients] == [
        [(2, 8), (1, 16)],
        [(1, 8)],
        [(2, 8)],
    ]
    for own, sentences in zip(clients, SENTENCES.values(), strict=True):
        pairs = [pair for batch in own for pair in zip(*batch, strict=True)]
        assert [row[mask].tolist() for row, mask in pairs] == sentences
        assert all((row[~mask] == -1).all() for row, mask in pairs)


def test_a_thousand_lengths_are_padded_to_a_few():
    (batches,) = fd.ClientData([[np.ones(n) for n in range(1, 1001)]]).pad(0).batch(1)
    widths = np.array([batch.shape[1] for batch in batches])
    assert sorted(set(widths)) == [8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert [batch.sum() for batch in batches] == list(range(1, 1001))


def test_rows_can_have_a_fixed_length_or_come_one_by_one():
    data = fd.ClientData([SENTENCES["b"], SENTENCES["c"]])
    assert listed(data.pad(0, 9, length=3)) == [[[7, 7, 9]], [[9, 9, 9], [5, 9, 9]]]
    same = fd.federated_computation(lambda x: x, "{int32[?]*}@CLIENTS")
    assert list(map(listed, same(data.pad(0)))) == [[[7, 7]], [[], [5]]]


def test_a_map_is_applied_to_each_batch_and_its_floats_get_the_declared_precision(anywhere):
    @fd.array_computation
    def centred(age, n):
        return age - age.mean() + 0 * n.astype(age.dtype)

    doubled = fd.array_computation(lambda x: 2 * x)
    same = fd.federated_computation(lambda x, k: x, "{float32[?]*}@CLIENTS", "int32")
    view = DATA.select(age="age", n="n").subset([2]).map(centred).map(doubled)
    assert listed(same(view.batch(3), 1)[0]) == [[-10, 0, 10], [-5, 5]]
    assert listed(view) == [[-20, -10, 0, 10, 20]]
    with pytest.raises(TypeCheckError, match="result of map"):
        fd.federated_computation(lambda x: x, "{int32[?]}@CLIENTS")(view)


@pytest.mark.parametrize(
    "noisy",
    [
        fd.torch_computation(lambda x: torch.rand_like(x)),
        fd.tf_computation(lambda x: tf.random.uniform(tf.shape(x))),
        fd.jax_computation(lambda x, seed: jax.random.uniform(seed, x.shape)),
    ],
    ids=["torch", "tensorflow", "jax"],
)
def test_the_draws_of_a_map_differ_by_client_and_batch_and_repeat(noisy):
    view = fd.ClientData([np.zeros(4, "f")] * 3).map(noisy).repeat(2).batch(2)
    draws = np.array(list(view))
    assert len(np.unique(draws)) == 3 * 2 * 4
    assert np.array_equal(list(view.subset([2])), draws[2:])


def test_augmentation_is_new_in_each_round_and_part_of_the_approved_program(tmp_path):
    jitter = fd.torch_computation(lambda x, y: (x + torch.rand_like(x), y))
    np.savez(tmp_path / "site.npz", x=np.zeros((9, 1)), y=np.zeros((9, 1)))
    process = fd.learning.fed_avg(
        torch.nn.Linear(1, 1), loss=torch.nn.MSELoss(), client_optimizer=fd.learning.sgd(0)
    )
    here = fd.ClientData.from_file(tmp_path / "site.npz").select("x", "y").map(jitter)
    approved = [f"--approve={path}" for path in process.save(tmp_path, here.batch(4))]
    options = {"rounds": 3, "batch_size": 4, "shuffle": False, "progress": False}
    expected = fd.learning.fit(process, here, checkpoint_dir=tmp_path / "run", **options)["loss"]
    assert len(set(expected)) == 3
    with Worker(f"--data=rows={tmp_path}/site.npz", *approved) as site, fd.connect(site.address):
        held = fd.held("rows").select("x", "y")
        assert fd.learning.fit(process, held.map(jitter), **options)["loss"] == pytest.approx(
            expected
        )
        with pytest.raises(RefusedError, match="not approved"):
            fd.learning.fit(process, held.map(fd.array_computation(lambda rows: rows)), **options)


def test_held_data_has_the_same_views_within_the_policy(tmp_path):
    file, log = tmp_path / "site.parquet", tmp_path / "audit.jsonl"
    duckdb.sql(
        f"COPY (SELECT i % 2 AS ward, i AS n, range(i) AS words FROM range(12) t(i)) TO '{file}'"
    )
    served = [f"--data=rows={file}", "--client-column=ward", "--release=all", "--filterable=ward"]
    free = Worker(*served, "--allow-row-choices", "--min-rows=2", f"--audit-log={log}")

    def view_of(data):
        chosen = data.split(0.7, seed=5)[0].take(3).pad("words", mask="mask")
        return chosen.select("words", "mask").shuffle(1).batch(2, steps=3)

    expected = list(view_of(fd.ClientData.from_file(file, client_column="ward")))
    held = fd.held("rows")
    with free, Worker(*served) as strict:
        with fd.connect(free.address):
            np.testing.assert_equal(values_of(view_of(held)), expected)
            for few in (held.select("n").take(1), held.select("n").batch(1, steps=1)):
                with pytest.raises(RefusedError, match="--min-rows"):
                    values_of(few)
            with pytest.raises(RefusedError, match="--filterable"):
                values_of(held.filter("n", ">", 3).take(4).select("n"))
        with fd.connect(strict.address):
            for view in (held.take(3), held.split(0.5)[1], held.batch(2, steps=2)):
                with pytest.raises(RefusedError, match="--allow-row-choices"):
                    values_of(view.select("n"))
    assert '"count": 3' in json.dumps(list(map(json.loads, log.read_text().splitlines())))
