"""`local(debug=True)` runs users' own functions on values, and gives the usual results."""

import gc
import sys

import numpy as np
import pytest
import tensorflow as tf
import torch

import fedra as fd
from tests.learning import alike


@pytest.mark.parametrize("framework", alike.FRAMEWORKS)
def test_training_gives_the_usual_results(framework):
    model, listed = alike.FRAMEWORKS[framework]()
    process = fd.learning.fed_prox(model, client_optimizer=fd.learning.sgd(0.1), mu=0.5)
    data = alike.DATA.subset([1, 3])
    expected, metrics = alike.after_a_round(process, data)
    with fd.local(debug=True) as runtime, runtime.reports() as reports:
        found, own = alike.after_a_round(process, data)
    alike.assert_close(listed(found), listed(expected), 1e-6)
    assert own == pytest.approx(metrics)
    assert {stage.backends for stage in reports[0].stages} == {("python",)}


def test_a_module_sees_each_real_batch_in_turn_with_the_usual_dropout(monkeypatch):
    seen = []

    class Watched(torch.nn.Linear):
        def forward(self, x):
            breakpoint()
            return super().forward(torch.nn.functional.dropout(x, 0.5))

    process = fd.learning.fed_avg(
        Watched(4, 3), loss=torch.nn.functional.cross_entropy, client_optimizer=fd.learning.sgd(0.1)
    )
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    expected, _ = alike.after_a_round(process)
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["x"]))
    with fd.local(debug=True):
        found, _ = alike.after_a_round(process)
    assert np.array_equal(torch.cat(seen), np.concatenate([x for x, _ in alike.CLIENTS]))
    torch.testing.assert_close(found, expected)


def test_print_shows_values_even_of_a_program_that_ran_before_without_it(capsys):
    def mean_square(shows):
        @fd.federated_computation("{float32}@CLIENTS", "float32@SERVER")
        def mean_square(values, shift):
            sent = fd.federated_broadcast(shift)

            def square(x):
                if shows:
                    print(x + sent)  # noqa: T201
                return (x + sent) ** 2

            return fd.federated_mean(fd.federated_map(square, values))

        return mean_square

    quiet, loud = mean_square(False), mean_square(True)
    capsys.readouterr()
    with fd.local(debug=True):
        assert quiet([1, 2], 1) == loud([1, 2], 1) == 6.5
    assert capsys.readouterr().out == "<array float32: 2.0>\n<array float32: 3.0>\n"


def test_datasets_and_text_go_in_and_out_and_a_loaded_leaf_still_runs():
    seen = []

    @fd.tf_computation("str*")
    def shout(words):
        if tf.executing_eagerly():
            gc.collect()  # The argument must outlast this.
            seen.extend(word.numpy() for word in words)
        return words.map(tf.strings.upper)

    with fd.local(debug=True):
        assert shout(["a", "b"]) == fd.loads(fd.dumps(shout))(["a", "b"]) == [b"A", b"B"]
    assert seen == [b"a", b"b"]


def test_an_error_comes_out_as_it_is_with_the_users_line_and_the_client():
    lookup = fd.torch_computation(lambda at: torch.arange(3).index_select(0, at[None]))
    program = fd.federated_computation(lambda x: fd.federated_map(lookup, x), "{int64}@CLIENTS")
    with fd.local(debug=True), pytest.raises(IndexError) as caught:
        program([1, 7])
    assert any("index_select" in str(entry.statement) for entry in caught.traceback)
    assert caught.value.__notes__ == ["The client was 1."]
