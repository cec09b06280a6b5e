"""`fedra inspect A B` says how two programs differ."""

import pytest
import tensorflow as tf
import torch

import fedra as fd
from fedra.arrays import namespace as xp
from tests.review.reading import ROWS, summed
from tests.support.workers import run_command


@pytest.fixture
def compare(tmp_path):
    def run(a, b):
        fd.save(a, tmp_path / "a")
        fd.save(b, tmp_path / "b")
        return run_command("inspect", tmp_path / "a", tmp_path / "b").output

    return run


def _clipped(bound):
    return summed(fd.array_computation(lambda x: xp.sum(xp.minimum(x, bound))))


def test_the_same_program(compare):
    assert compare(_clipped(90), _clipped(90)).endswith("A and B are the same program.\n")


def test_only_names_differ(compare):
    def named(column, scope):
        def leaf(rows):
            with tf.name_scope(scope):
                x = rows[column]
                return {scope: tf.cond(x[0] > 0, lambda: tf.reduce_sum(x), lambda: 1.0)}

        leaf.__name__ = scope
        return summed(fd.tf_computation(leaf), f"<{column}={ROWS}>")

    shown = compare(named("age", "total"), named("age", "harmless"))
    assert shown.endswith("Only names differ. Given the same data, A and B compute the same.\n")
    assert compare(named("age", "total"), named("income", "total")).splitlines()[-3:] == [
        "The data has other names, so B may be meant for other columns:",
        '  only in A: "age"',
        '  only in B: "income"',
    ]


def test_a_constant_that_differs_in_its_last_digit(compare):
    program = lambda c: summed(fd.array_computation(lambda x: xp.sum(x * c)), "float64[?]")  # noqa: E731
    shown = compare(program(0.5), program(0.500000000001))
    assert "What leaves the site: the same" in shown
    assert "only in A: y0 = sum(x0 * 0.5, axes=(0,))" in shown
    assert "only in B: y0 = sum(x0 * 0.500000000001, axes=(0,))" in shown


def test_a_new_result_with_its_warning(compare):
    shown = compare(_clipped(90), summed(fd.array_computation(lambda x: (xp.sum(x), x[:1][0]))))
    assert "Warnings:\n  only in B: Single rows: result 2\n" in shown
    assert (
        "site:\n  only in B: 1 number, added up over the site's clients, from the data\n" in shown
    )


def test_other_layers_and_inputs(compare):
    def model(width):
        leaf = fd.torch_computation(lambda x, weights: (x @ weights).relu().sum())
        return summed(leaf, "float32[?,4]", f"float32[4,{width}]")

    shown = compare(model(2), model(5))
    assert '  only in B: "choice": 20 numbers (4 x 5) that the driver chooses\n' in shown
    assert (
        "  only in A: dense, from 4 values to 2\n  only in B: dense, from 4 values to 5\n" in shown
    )


def test_the_same_parts_in_another_wiring(compare):
    def program(subtract):
        return summed(fd.torch_computation(lambda x: subtract(x.sum(), x.mean())))

    shown = compare(program(torch.sub), program(lambda a, b: torch.sub(b, a)))
    assert "differ in more than their names" in shown
    assert "connect or set them differently" in shown


def test_only_programs_can_be_compared(compare):
    assert "Only programs can be compared" in compare(_clipped(90), 1.5)
