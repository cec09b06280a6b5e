"""Which backend gets a leaf, what happens when it fails, and what is said about it."""

import re

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import IREE, XLA, ArmNN, BackendWarning, LiteRT, TensorFlow
from fedra.errors import BackendError, ExecutionError
from tests.backends import models
from tests.backends.models import COMPILERS, at_clients, backends_in, run, run_on
from tests.support.workers import run_python

double = fd.tf_computation(lambda x: x * 2, "float32")
double_wide = fd.tf_computation(lambda x: x * 2, "float64")


@attrs.define(eq=False)
class Flaky:
    """Runs leaves on TensorFlow, except that the calls with certain numbers fail."""

    failing: tuple[int, ...] = ()
    name: str = "flaky"
    compiles: int = 0
    calls: int = 0

    def why_not(self, leaf):
        return None

    def compile(self, leaf):
        self.compiles += 1
        executable = TensorFlow().compile(leaf)

        def call(arguments, cancellation):
            self.calls += 1
            if self.calls in self.failing:
                raise OSError(f"lost the device at {arguments[0]}")
            return executable(arguments, cancellation)

        return call


def test_each_leaf_goes_to_the_first_backend_that_can_run_it():
    @fd.federated_computation("{float32}@CLIENTS", "{float64}@CLIENTS")
    def both(x, y):
        return fd.federated_map(double, x), fd.federated_map(double_wide, y)

    with fd.local(backends=["litert", "tensorflow"]) as runtime:
        explanation = runtime.explain(both)
        value, report = run_on(runtime, both, [1, 2], [3, 4])
    assert value == ([2, 4], [6, 8])
    assert [(s.path, s.backends) for s in report.stages] == [("general", ("litert", "tensorflow"))]
    assert explanation.can_run
    assert str(explanation).splitlines() == [
        "stage 1 at local: general path (its leaves are on different backends)",
        "  lambda on litert",
        "  lambda on tensorflow",
        "    not litert: op Mul has no float64 on litert",
    ]


def test_explain_shows_the_server_and_the_fused_path_and_compiles_nothing():
    @fd.federated_computation("{float32}@CLIENTS")
    def total(x):
        return fd.federated_map(double, fd.federated_sum(fd.federated_map(double, x)))

    flaky = Flaky()
    with fd.local(backends=[XLA(), flaky]) as runtime:
        stages = runtime.explain(total).stages
        assert [(s.worker, s.path, s.backends) for s in stages] == [
            ("local", "fused", ("xla",)),
            ("server", "general", ("xla",)),
        ]
        stage = runtime.with_options(backends=flaky).explain(total).stages[0]
    assert (stage.why, flaky.compiles) == ("flaky: it runs one leaf at a time", 0)


def test_missing_backends_are_skipped_with_one_warning_each():
    absent = ArmNN(python="/no/such/python")
    with pytest.warns(BackendWarning) as caught, fd.local(backends=["tpu9", absent, "tensorflow"]):
        assert [double(1), double(2), double_wide(3)] == [2, 4, 6]
    unknown, unavailable = (str(w.message) for w in caught if w.category is BackendWarning)
    assert "tpu9: there is no backend of that name" in unknown
    assert "Use one of numpy, tensorflow, torch, xla" in unknown
    assert "apt-get install python3-pyarmnn" in unavailable


def test_a_missing_extra_gives_its_install_command():
    output = run_python("""
        import sys, warnings
        sys.modules["jax"] = sys.modules["ai_edge_litert"] = None
        import fedra as fd
        with warnings.catch_warnings(record=True) as caught:
            fd.local(), fd.local(backends="litert")
        print(*(warning.message for warning in caught), sep="\\n")
        try:
            fd.jax_computation(lambda: 1)
        except ModuleNotFoundError as error:
            print(error)
    """)
    litert, xla = output.splitlines()
    assert "pip install 'ai-edge-litert>=" in litert
    assert re.search(r"fedra\[xla\] with: pip install 'jax[<>]", xla)


def test_if_none_can_run_a_leaf_the_error_lists_every_reason():
    tanh = fd.tf_computation(lambda x: tf.tanh(x), "float64")
    with pytest.warns(BackendWarning), fd.local(backends=["tpu9", "litert", "iree"]) as runtime:  # noqa: PT031
        assert not runtime.explain(tanh).can_run
        with pytest.raises(BackendError) as caught:
            tanh(1)
    lines = str(caught.value).splitlines()
    assert lines[1].startswith("  tpu9: there is no backend")
    assert lines[2:] == [f"  {b}: op Tanh has no float64 on {b}" for b in ("litert", "iree")]


def test_a_backend_that_fails_is_dropped_and_the_next_takes_over():
    flaky = Flaky(failing=(2,))
    with fd.local(backends=[flaky, "tensorflow"], threads=1) as runtime:
        value, report = run_on(runtime, at_clients(double), [1, 2, 3])
        assert (value, backends_in(report), flaky.compiles) == ([2, 4, 6], {"tensorflow"}, 1)
        assert report.stages[0].fallbacks == ("flaky could not run lambda: it failed",)
        value, report = run_on(runtime, at_clients(double), [1, 2, 3])
        assert (value, backends_in(report), flaky.compiles) == ([2, 4, 6], {"flaky"}, 2)


def test_what_a_failing_backend_says_about_data_is_only_a_detail():
    with pytest.raises(BackendError) as caught:
        run(Flaky(failing=(1,)), double, 1234)
    assert "flaky: it failed" in caught.value.message
    assert "1234" in caught.value.detail
    assert "1234" not in caught.value.message


def test_a_failure_of_the_code_itself_is_not_tried_elsewhere():
    flaky = Flaky()
    with pytest.raises(ExecutionError):
        run(["tensorflow", flaky], fd.tf_computation(lambda x: 1 // x, "int32"), 0)
    assert flaky.compiles == 0


def test_what_does_not_compile_is_tried_only_once(monkeypatch):
    from fedra.backends.edge.litert import conversion

    attempts, convert = [], conversion.model_of
    monkeypatch.setattr(conversion, "model_of", lambda *a: attempts.append(a) or convert(*a))
    invert = fd.tf_computation(lambda x: tf.linalg.inv(x), "float32[1,1]")
    with fd.local(backends=["litert", "tensorflow"]) as runtime:
        for _ in range(3):
            value, report = run_on(runtime, invert, [[4]])
            assert (value, backends_in(report)) == ([[0.25]], {"tensorflow"})
    assert len(attempts) == 1


@pytest.mark.parametrize("backend", COMPILERS)
class TestMeaningIsKept:
    def test_seeded_draws_stay_on_tensorflow(self, backend):
        draw = fd.tf_computation(lambda seed: tf.random.stateless_uniform([3], seed), "int32[2]")
        value, report = run([backend, "tensorflow"], draw, [1, 2])
        assert value.tolist() == tf.random.stateless_uniform([3], [1, 2]).numpy().tolist()
        assert backends_in(report) == {"tensorflow"}

    def test_unseeded_draws_never_move(self, backend):
        with pytest.raises(BackendError, match="RandomUniform has no seed"):
            run(f"{backend}:allow=random", fd.tf_computation(lambda: tf.random.uniform([])))

    def test_assertions_fail_unless_the_user_gives_them_up(self, backend):
        @fd.tf_computation("float32")
        def positive(x):
            tf.debugging.assert_positive(x)
            return x + 1

        with pytest.raises(ExecutionError, match="x > 0"):
            run([backend, "tensorflow"], positive, -3)
        assert run(f"{backend}:allow=assertions", positive, -3)[0] == -2

    def test_float64_keeps_its_digits(self, backend):
        nudge = fd.tf_computation(lambda x: x + 1e-12, "float64")
        assert run([backend, "tensorflow"], nudge, 1)[0] == 1 + 1e-12

    def test_a_shape_that_depends_on_values_is_not_padded(self, backend):
        positives = fd.tf_computation(lambda x: tf.boolean_mask(x, x > 0), "float32[4]")
        assert run([backend, "tensorflow"], positives, [1, -1, 2, -3])[0].tolist() == [1, 2]

    def test_strings_sequences_and_variables_stay_on_tensorflow(self, backend):
        def count(x):
            return tf.Variable(1).assign_add(x)

        with fd.local(backends=backend) as runtime:
            for leaf, reason in [
                (fd.tf_computation(lambda x: x, "str"), "not on str"),
                (fd.tf_computation(lambda x: x.cardinality(), "int32*"), "not on int32*"),
                (fd.tf_computation(count, "int32"), "needs variables"),
            ]:
                assert reason in str(runtime.explain(leaf))


def test_the_user_may_accept_other_draws():
    draw = fd.tf_computation(lambda seed: tf.random.stateless_uniform([3], seed), "int32[2]")
    first, again, other = (run(XLA(allow="random"), draw, s)[0] for s in ([1, 2], [1, 2], [1, 3]))
    assert first.tolist() == again.tolist() != other.tolist()


def test_the_user_may_accept_float32_for_float64():
    tanh = fd.tf_computation(lambda x: tf.tanh(x), "float64")
    value, _ = run(IREE(allow="float64"), tanh, 0.5)
    assert value.dtype == np.float64
    assert 0 < abs(value - np.tanh(0.5)) < 1e-6


def test_a_training_step_with_convolutions_is_known_not_to_suit_litert():
    @fd.tf_computation("float32[3,3,1,4]")
    def gradient(kernel):
        return tf.gradients(tf.nn.conv2d(models.IMAGES, kernel, 1, "VALID"), kernel)[0]

    with pytest.raises(BackendError, match="op Conv2DBackpropFilter has no float32 on litert"):
        run(LiteRT(), gradient, models.KERNEL)


@models.needs("armnn")
class TestArmNN:
    def test_an_abort_takes_down_only_its_own_process(self):
        # Without a last bias, Arm NN would refuse the model before it got as far as aborting.
        bias = np.arange(5, dtype=np.float32) / 10
        quantized = fd.from_model(models.int8_of(lambda x: models.conv_net(x) + bias, tf.float32))
        with fd.local(backends=["armnn", "litert"]) as runtime:
            value, report = run_on(runtime, quantized, models.IMAGES)
            models.assert_close(value, models.conv_net_in_numpy(models.IMAGES) + bias, 0.05)
            assert "its process ended by SIGABRT" in report.stages[0].fallbacks[0]
            assert backends_in(run_on(runtime, models.mlp, models.ROWS)[1]) == {"armnn"}

    def test_an_option_of_an_op_that_it_passes_over_is_noticed(self):
        resize = fd.tf_computation(lambda x: tf.image.resize(x, [5, 5]), "float32[3,8,8,1]")
        value, report = run(["armnn", "tensorflow"], resize, models.IMAGES)
        models.assert_close(value, tf.image.resize(models.IMAGES, [5, 5]))
        assert "differ from LiteRT's" in report.stages[0].fallbacks[0]

    def test_a_device_that_is_not_there_is_a_failure(self):
        with pytest.raises(BackendError, match="armnn: it cannot load the model"):
            run(ArmNN(device="GpuAcc"), models.mlp, models.ROWS)

    def test_inputs_and_outputs_keep_their_places(self):
        pair = fd.tf_computation(lambda z, a: (z - a, z / a), "float32[2,2]", "float32[2]")
        value, _ = run("armnn", pair, [[8, 6], [4, 3]], [2, 3])
        assert [part.tolist() for part in value] == [[[6, 3], [2, 0]], [[4, 2], [2, 1]]]


def test_shards_spread_over_devices():
    output = run_python("""
        import asyncio, os
        os.environ["JAX_NUM_CPU_DEVICES"] = "3"
        import fedra as fd, tensorflow as tf
        from fedra.backends.tensorflow import fusion
        from fedra.backends.xla import engine
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, halves)
        used, run_graph, run_program = set(), fusion.GraphRunner.run, engine.Program.run
        def spy_on_graph(self, *call):
            used.update(op.device for op in self._graph.get_operations() if op.type == "Square")
            return run_graph(self, *call)
        def spy_on_program(self, buffers):
            used.update(map(str, (device.id for device in self._executable.local_devices())))
            return run_program(self, buffers)
        fusion.GraphRunner.run, engine.Program.run = spy_on_graph, spy_on_program
        square = fd.tf_computation(lambda x: tf.square(x), "int32")
        total = fd.federated_computation(
            lambda x: fd.federated_sum(fd.federated_map(square, x)), "{int32}@CLIENTS"
        )
        for backend in ["tensorflow:fuse=false", "xla", "xla:device=CPU:2"]:
            used.clear()
            result = asyncio.run(fd.local(backends=backend, threads=3).run(total, range(7)))
            print(result.value, *result.report.stages[0].devices, "|", *sorted(used))
    """)
    assert output.splitlines() == [
        "91 CPU:0 CPU:1 | /device:CPU:0 /device:CPU:1",
        "91 CPU:0 CPU:1 CPU:2 | 0 1 2",
        "91 CPU:2 | 2",
    ]


def test_a_worker_without_pytorch_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text('import sys\nsys.modules["torch"] = None\n')
    monkeypatch.syspath_prepend(tmp_path)
    double = fd.torch_computation(lambda x: x * 2, "float32")
    doubles = fd.federated_computation(lambda x: fd.federated_map(double, x), "{float32}@CLIENTS")
    with fd.launch_workers(1) as addresses, fd.connect(addresses):
        with pytest.raises(BackendError, match=r"fedra\[torch\] with: pip install 'torch[<>]"):
            doubles([1.0])
        assert fd.federated_computation(fd.federated_sum, "{int32}@CLIENTS")([1, 2]) == 3
