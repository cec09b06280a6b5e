import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import InvalidValueError


def applied(operator, *members):
    types = [fd.FederatedType(member, fd.CLIENTS) for member in members]
    return fd.federated_computation(lambda *values: operator(*values), *types)


def test_the_client_count_must_come_from_somewhere(anywhere):
    fives = fd.federated_computation(lambda: fd.federated_sum(fd.federated_broadcast(5)))
    with pytest.raises(ValueError, match="num_clients"):
        fives()
    with anywhere.with_options(num_clients=3):
        assert fives() == 15


def test_arguments_must_agree_on_the_clients():
    with pytest.raises(ValueError, match="2 and 3 clients"):
        applied(fd.federated_mean, "float32", "float32")([1, 2], [1, 2, 3])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integer_sums_are_exact_or_an_error(anywhere, dtype):
    add, (least, most) = (
        applied(fd.federated_sum, dtype),
        (np.iinfo(dtype).min, np.iinfo(dtype).max),
    )
    assert add([most - 1, 0, 1]) == most
    with pytest.raises(OverflowError, match=dtype):
        add([most, 0, 1])
    if least:
        assert add([most, most, least, least, 5]) == 3
        with pytest.raises(OverflowError):
            add([least, -1])


def test_sequence_sums_overflow_loudly(anywhere):
    with pytest.raises(OverflowError, match="client 1"):
        applied(fd.sequence_sum, "int8*")([[1], [127, 1]])


def test_floats_do_not_overflow_on_the_way(anywhere):
    assert applied(fd.federated_sum, "float16")([60000, 60000, 60000, -60000, -60000]) == 60000
    assert applied(fd.federated_sum, "float16")([1] * 4096) == 4096
    assert applied(fd.federated_mean, "float32")([3e38, 3e38]) == np.float32(3e38)
    assert applied(fd.federated_mean, "float64")([1.7e308] * 4) == 1.7e308
    assert applied(fd.federated_mean, "float32", "float32")(
        [3e38, 3e38], [3e38, 3e38]
    ) == np.float32(3e38)


@pytest.mark.parametrize(
    ("values", "weights", "cause"),
    [
        ([], [], "no clients"),
        ([1, 2], [0, 0], "total weight is zero"),
        ([1, 2], [3, -1], "client 1.*negative"),
        ([1, 2], [np.nan, 1], "client 0.*NaN"),
    ],
)
def test_an_undefined_mean_names_its_cause(anywhere, values, weights, cause):
    with pytest.raises(InvalidValueError, match=cause):
        applied(fd.federated_mean, "float32", "float32")(values, weights)


def test_a_client_without_weight_has_no_effect(anywhere):
    assert applied(fd.federated_mean, "float32", "int32")([np.nan, 4, np.inf], [0, 2, 0]) == 4


def test_aggregations_of_no_clients(anywhere):
    assert applied(fd.federated_sum, "int32[2]")([]).tolist() == [0, 0]
    for operator in (fd.federated_mean, fd.federated_min, fd.federated_max):
        with pytest.raises(InvalidValueError, match="no clients"):
            applied(operator, "float32")([])


@pytest.mark.parametrize("operator", [fd.federated_sum, fd.federated_min, fd.federated_max])
def test_nan_is_never_lost(anywhere, operator):
    aggregate = applied(operator, "float32")
    for position in range(4):
        assert np.isnan(aggregate([np.nan if index == position else index for index in range(4)]))


@pytest.mark.parametrize("key", [-1, 3])
def test_a_key_out_of_range_names_the_client(anywhere, key):
    @fd.federated_computation("{int32[2]}@CLIENTS", "float32[5]@SERVER")
    def select(keys, table):
        return fd.federated_select(keys, 3, table, lambda values, key: values[key])

    assert select([[2, 0], [1, 1]], [10, 11, 12, 13, 14]) == [[12, 10], [11, 11]]
    with pytest.raises(InvalidValueError, match=r"client 1.*max_key"):
        select([[0, 0], [1, key]], np.zeros(5))


@pytest.mark.parametrize(
    ("operator", "bound"), [(fd.federated_secure_sum, 7), (fd.federated_secure_sum_bitwidth, 3)]
)
def test_secure_sums_check_their_range(operator, bound):
    add = applied(lambda x: operator(x, bound), "int32")
    assert add([7, 7, 0]) == 14
    for wrong, cause in [(-1, "negative"), (8, "above the bound")]:
        with pytest.raises(InvalidValueError, match=f"client 2.*{cause}"):
            add([1, 1, wrong])


def test_secure_sums_run_on_two_workers(remote):
    assert applied(lambda x: fd.federated_secure_sum(x, 7), "int32")([1, 2]) == 3


def test_sequence_reduce_takes_an_all_equal_zero(anywhere):
    @fd.federated_computation("{int32*}@CLIENTS", "int32@SERVER")
    def fold(numbers, zero):
        return fd.sequence_reduce(numbers, fd.federated_broadcast(zero), lambda a, b: a * 10 + b)

    assert fold([[1, 2], []], 7) == [712, 7]


def test_a_mapped_sequence_can_be_returned(anywhere):
    assert applied(lambda x: fd.sequence_map(lambda n: n + 1, x), "int32*")([[1, 2], []]) == [
        [2, 3],
        [],
    ]
    assert fd.federated_computation(lambda x: fd.sequence_map(lambda n: n + 1, x), "int32*")(
        [1]
    ) == [2]


def test_a_partly_named_struct(anywhere):
    swap = applied(
        lambda x: (x, fd.federated_map(lambda v: tf.stack([v[1], v.a]), x)), "<a=int32,int32>"
    )
    same, swapped = swap([(1, 2)])
    assert (same, swapped[0].tolist()) == ([(1, 2)], [2, 1])


def test_federated_eval_runs_once_at_each_place(anywhere):
    def draw():
        return tf.random.uniform([], dtype=tf.float64)

    @fd.federated_computation
    def draws():
        return fd.federated_eval(draw, fd.CLIENTS), fd.federated_map(
            lambda x: x, fd.federated_broadcast(fd.federated_eval(draw, fd.SERVER))
        )

    with anywhere.with_options(num_clients=4):
        own, shared = draws()
    assert (len(set(own)), len(shared), len(set(shared))) == (4, 4, 1)


def test_a_draw_that_two_stages_use_is_drawn_once(anywhere):
    @fd.federated_computation("{float64}@CLIENTS")
    def centred(x):
        noisy = fd.federated_map(lambda v: v + tf.random.normal([], dtype=tf.float64), x)
        return fd.federated_sum(noisy - fd.federated_broadcast(fd.federated_mean(noisy)))

    assert centred([0] * 10) == pytest.approx(0, abs=1e-12)


def test_an_aggregate_with_a_growing_state_keeps_the_clients_in_order(anywhere):
    def gather(x):
        return fd.federated_aggregate(
            x,
            np.zeros(0, np.int32),
            lambda s, v: tf.concat([s, [v]], 0),
            lambda a, b: tf.concat([a, b], 0),
            lambda s: s,
        )

    assert applied(gather, "int32")(range(9)).tolist() == list(range(9))
