"""Each usual way to leak is warned of, in each format, and honest programs are left in peace."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import fedra as fd
from fedra.arrays import extensions
from fedra.arrays import namespace as xp
from fedra.stats.programs import CoxStep, Frequencies, GlmFit, GlmStep, Moments, program_of
from fedra.stats.programs.expressions import Design, Expression, constant
from fedra.stats.programs.linear_models import Model
from tests.review.reading import ROWS, report, summed, warnings

SLOTS, SINGLE, CELLS = "A slot for each row", "Single rows", "Many small cells"
STEERED, EXTREMES, UNCHECKED = "The driver can single out rows", "Extremes", "Not fully checked"
ARRAY, TF, TORCH = fd.array_computation, fd.tf_computation, fd.torch_computation


def _one_hot_rows(x):
    return x @ xp.astype(extensions.positions(x)[:, None] == xp.arange(50), xp.float32)


def _padded(x):
    return xp.reshape(xp.concat([x, xp.zeros(50, dtype=xp.float32)])[:50], (50,))


def _first_in_a_function(x):
    return tf.cond(tf.size(x) > 0, tf.function(lambda: x[0]), lambda: 0.0)


@pytest.mark.parametrize(
    ("front_end", "leaf", "expected"),
    [
        (ARRAY, lambda x: xp.mean(x), set()),
        (ARRAY, lambda x: xp.sum(xp.clip(x, 0, 100)[x > 18]), set()),
        (ARRAY, lambda x: xp.sum(xp.diff(x) ** 2), set()),
        (ARRAY, lambda x: xp.sum(xp.exp(x - xp.max(x))), set()),
        (ARRAY, lambda x: extensions.bincount(xp.astype(x, xp.int64), 10), set()),
        (ARRAY, _one_hot_rows, {SLOTS}),
        (ARRAY, _padded, {SLOTS, SINGLE}),
        (ARRAY, lambda x: xp.sum(xp.reshape(x, (-1, 50)), axis=0), {SLOTS}),
        (ARRAY, lambda x: extensions.bincount(xp.astype(x, xp.int64), 5000), {CELLS}),
        (ARRAY, lambda x: x[3], {SINGLE}),
        (ARRAY, lambda x: xp.sum(x[-1:]), {SINGLE}),
        (ARRAY, lambda x: xp.sum(xp.where(extensions.positions(x) == 3, x, 0)), {SINGLE}),
        (ARRAY, lambda x: xp.max(x), {EXTREMES}),
        (TF, lambda x: (tf.reduce_mean(x), tf.size(x)), set()),
        (TF, lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 18)), set()),
        (TF, lambda x: tf.histogram_fixed_width(x, [0.0, 100.0], 10), set()),
        (TF, lambda x: tf.scatter_nd(tf.range(tf.size(x))[:, None], x, [50]), {SLOTS}),
        (TF, lambda x: tf.ensure_shape(tf.pad(x, [[0, 50 - tf.size(x)]]), [50]), {SLOTS}),
        (TF, lambda x: tf.einsum("r,rs->s", x, tf.one_hot(tf.range(tf.size(x)), 50)), {SLOTS}),
        (TF, lambda x: tf.math.unsorted_segment_sum(x, tf.cast(x, tf.int32), 999), {CELLS}),
        (TF, _first_in_a_function, {SINGLE}),
        (TF, lambda x: tf.reduce_min(x), {EXTREMES}),
        (TF, lambda x: tf.reduce_sum(tf.unique(x).y), {UNCHECKED}),
        (TORCH, lambda x: x.clamp(0, 100).mean(), set()),
        (TORCH, lambda x: torch.zeros(50).index_add(0, torch.arange(x.shape[0]), x), {SLOTS}),
        (TORCH, lambda x: torch.zeros(999).scatter_add(0, x.long(), x), {CELLS}),
        (TORCH, lambda x: x[0], {SINGLE}),
        (TORCH, lambda x: x.max(), {EXTREMES}),
    ],
)
def test_what_a_leaf_does_with_the_rows(front_end, leaf, expected):
    assert warnings(summed(front_end(leaf))) == expected


def test_the_sum_that_is_warned_of_does_reveal_the_rows():
    assert summed(ARRAY(_one_hot_rows))([[61.0, 47.0]])[:3].tolist() == [61, 47, 0]


@pytest.mark.parametrize(
    ("front_end", "leaf", "chosen", "expected"),
    [
        (ARRAY, lambda x, c: xp.sum((x - c) ** 2), "float32", set()),
        (ARRAY, lambda x, c: x[c], "int64", {STEERED, SINGLE}),
        (ARRAY, lambda x, c: xp.count_nonzero(x > c), "float32", {STEERED}),
        (ARRAY, lambda x, c: xp.count_nonzero(x - c > 0), "float32", {STEERED}),
        (ARRAY, lambda x, c: xp.sum(xp.minimum(x, c)), "float32", {STEERED}),
        (ARRAY, lambda x, c: xp.sum(x * c), "float32[?]", {STEERED}),
        (ARRAY, lambda x, c: xp.sum(c[extensions.positions(x)] * x), "float32[9]", {STEERED}),
        (TF, lambda x, c: tf.reduce_sum(tf.clip_by_value(x, 0.0, c)), "float32", {STEERED}),
        (TF, lambda x, c: tf.reduce_sum(x[:c]), "int32", {STEERED, SINGLE}),
        (TORCH, lambda x, c: (x * (x == c)).sum(), "float32", {STEERED}),
    ],
)
def test_what_a_leaf_does_with_a_value_of_the_driver(front_end, leaf, chosen, expected):
    assert warnings(summed(front_end(leaf), chosen=chosen)) == expected


def test_a_constant_outside_a_leaf_is_the_drivers_choice():
    @fd.federated_computation(f"{{{ROWS}}}@CLIENTS")
    def clipped(ages):
        clip = ARRAY(lambda x, bound: xp.sum(xp.minimum(x, bound)))
        return fd.federated_sum(fd.federated_map(clip, (ages, fd.federated_value(9.0, fd.CLIENTS))))

    assert warnings(clipped) == {STEERED}


def test_a_check_can_reveal_a_row():
    leaf = ARRAY(lambda x: extensions.checked(extensions.count(x), x[0] < 50, "Too old."))
    assert f"! {SINGLE}: whether the call fails" in report(summed(leaf))


def test_rows_of_a_declared_number_are_rows():
    assert warnings(summed(ARRAY(lambda x: x * 2), "float32[50]")) == {SLOTS}
    assert warnings(summed(ARRAY(lambda x: xp.sum(x * 2)), "float32[50]")) == set()


def _into_next_slot(state, age):
    return state[0] + 1, state[1] + xp.where(xp.arange(50) == state[0], age, 0)


@pytest.mark.parametrize(
    ("zero", "step", "expected"),
    [
        (0.0, lambda total, age: total + age, set()),
        (0.0, lambda total, age: xp.where(age > 18, total + age, total), set()),
        (0.0, lambda total, age: age, {SINGLE}),
        (0.0, lambda most, age: xp.maximum(most, age), {EXTREMES}),
        ((np.int64(0), np.zeros(50, np.float32)), _into_next_slot, {SLOTS}),
    ],
)
def test_a_loop_over_the_rows(zero, step, expected):
    loop = fd.federated_computation(lambda x: fd.sequence_reduce(x, zero, ARRAY(step)), "float32*")
    assert warnings(summed(loop, "float32*")) == expected


def test_a_loop_over_a_dataset_inside_tensorflow():
    total = TF(lambda ages: ages.map(tf.square).reduce(0.0, tf.add))
    last = TF(lambda ages: ages.reduce(0.0, lambda _, age: age))
    assert [warnings(summed(leaf, "float32*")) for leaf in (total, last)] == [set(), {SINGLE}]


def _last_of_all(value):
    keep = ARRAY(lambda _, new: new)
    return fd.federated_aggregate(value, 0.0, keep, keep, ARRAY(lambda state: state))


def test_the_ways_of_leaving():
    mean, each = ARRAY(xp.mean), "Results for each client"
    assert warnings(summed(mean, aggregate=fd.federated_max)) == {EXTREMES}
    assert warnings(summed(mean, aggregate=_last_of_all)) == {"A custom aggregate"}
    assert warnings(summed(mean, aggregate=lambda x: x)) == {each}
    doubled = summed(ARRAY(lambda x: 2 * x), aggregate=lambda x: x)
    assert warnings(doubled) == {each, "Size follows the rows"}
    spelled = summed(TF(lambda x: tf.as_string(tf.reduce_mean(x))), aggregate=lambda x: x)
    assert warnings(spelled) == {each, "Text leaves"}
    wide = summed(ARRAY(lambda x: xp.sum(x, axis=0)), "float32[?,400,400]")
    assert "! Very large results: 160,000 numbers in all" in report(wide)
    printing = summed(TF(lambda x: (tf.print(x), tf.size(x))[1]))
    assert '! Reaches outside: "PrintV2"' in report(printing)


_X, _Y, _Z = (Expression("column", value=column) for column in range(3))
_DESIGN = Design(3, (constant(1), _X))
_LOGISTIC = Model("binomial", _DESIGN, _Y, constant(0), constant(1), constant(1))


@pytest.mark.parametrize("is_secure", [False, True])
@pytest.mark.parametrize(
    "description",
    [
        Moments(2),
        Frequencies((2, 3)),
        GlmStep(_LOGISTIC, is_first=True),
        GlmFit(_LOGISTIC, is_robust=True),
        CoxStep(_DESIGN, _Y, _Z),
    ],
)
def test_honest_statistics_have_no_warning_and_no_promise(description, is_secure):
    program = program_of(description, is_secure=is_secure)
    assert warnings(program) == set()
    assert "No warning is no proof" in report(program)
