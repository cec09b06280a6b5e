"""Compiled .pte files, as workers and ExecuTorch itself run them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedra as fd
from fedra.backends import ExecuTorch
from fedra.compiler import Config, Quantize, Scheme
from fedra.errors import BackendError
from fedra.graph import by_op, by_prefix
from tests.backends.models import needs
from tests.compiler.networks import assert_within_steps, normal
from tests.compiler.torch.modules import Apply, Residual, eager, relative_error, with_statistics
from tests.support.workers import forked_workers, run_command

pytestmark = needs("executorch")

ROWS, IMAGES = normal(60, 4), normal(40, 2, 8, 8)


def compiled(module, path, x=None, **options):
    data = options.pop("data", None if x is None else fd.ClientData([x]))
    return fd.compiler.compile(module, path, backend="executorch", data=data, **options)


def test_a_module_is_trained_calibrated_and_scored_at_workers_within_a_point(tmp_path):
    x, y = load_digits(return_X_y=True)
    x, y = (x / 16).astype(np.float32).reshape(-1, 1, 8, 8), y.astype(np.int32)
    files = {name: [tmp_path / f"{name}{at}.npz" for at in range(2)] for name in ("train", "test")}
    for at, path in enumerate(files["train"] + files["test"]):
        np.savez(path, x=x[at::4], y=y[at::4], ward=np.arange(len(y[at::4])) % 2 + 2 * at)
    torch.manual_seed(0)
    module = Residual()
    process = fd.learning.fed_avg(
        module, loss=nn.functional.cross_entropy, client_optimizer=fd.learning.sgd(0.1)
    )
    with forked_workers(2, data=files, client_column="ward") as addresses, fd.connect(addresses):
        train = fd.held("train")
        history = fd.learning.fit(process, train.select("x", "y"), rounds=6, batch_size=20)
        module.load_state_dict(process.weights(history.state))
        artifact = compiled(module, tmp_path / "m.pte", data=train.select("x"))
        shipped = fd.from_model(artifact.path)

        @fd.array_computation
        def tally(count, logits, labels):
            xp = logits.__array_namespace__()
            return count + xp.count_nonzero(xp.argmax(logits, axis=1) == labels)

        def at_client(batches):
            return fd.sequence_reduce(
                batches, np.int64(0), lambda n, b: tally(n, shipped(b.x), b.y)
            )

        @fd.federated_computation("{<x=float32[?,1,8,8],y=int32[?]>*}@CLIENTS")
        def count_right(data):
            return fd.federated_sum(fd.federated_map(at_client, data))

        right = count_right(fd.held("test").select(x="x", y="y").batch(112))
    is_test = np.arange(len(y)) % 4 >= 2
    accuracy = (eager(module, x[is_test]).argmax(1) == y[is_test]).mean()
    assert accuracy > 0.9
    assert abs(right / is_test.sum() - accuracy) < 0.01
    (report,) = artifact.subgraphs
    assert (artifact.precision, artifact.is_compared) == ("int8", True)
    assert report.reasons == {"XNNPACK did not take op aten::view_copy": 1}
    step = list(artifact.calibration.ranges.values())[-1].scale
    assert_within_steps(shipped(x[:128]), artifact.calibration.simulation(x[:128]), step, 2, 0.7)
    with pytest.raises(BackendError, match=r"at most \[128, 1, 8, 8\].*max_batch_size"):
        shipped(x[:129])
    with pytest.raises(BackendError, match="cannot run on an empty tensor"):
        shipped(x[:0])


def test_executorch_itself_runs_the_file_whose_weights_take_a_byte_each(tmp_path):
    from executorch.runtime import Runtime

    torch.manual_seed(0)
    module = with_statistics(
        nn.Sequential(nn.Linear(4, 200), nn.BatchNorm1d(200), nn.ReLU6(), nn.Linear(200, 200))
    )
    with torch.no_grad():
        module[1].weight[:2] = torch.tensor([0, 1e-12])  # Dead channels still give their bias.
        module[1].bias[:2] = 5
    artifact = compiled(module, tmp_path / "m.pte", ROWS, input_type="float32[3,4]")
    program = Runtime.get().load_program(artifact.path)
    (result,) = program.load_method("forward").execute([torch.tensor(ROWS[:3])])
    assert relative_error(result.numpy(), eager(module, ROWS[:3])) < 0.02
    assert str(artifact.type_signature) == "(float32[3,4] -> float32[3,200])"
    assert artifact.size < 1.3 * (4 * 200 + 200 * 200)


def test_a_layer_that_is_used_twice_has_its_bias_each_time(tmp_path):
    torch.manual_seed(0)
    layer = nn.Linear(4, 4)
    artifact = compiled(nn.Sequential(layer, layer), tmp_path / "m.pte", 5 * ROWS)
    simulation, grids = artifact.calibration.simulation, artifact.calibration.ranges
    assert_within_steps(artifact.run(ROWS), simulation(ROWS), [*grids.values()][-1].scale, 1, 0.7)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(6, 2)

    def forward(self, user, item):
        joined = torch.cat([self.first(user), self.second(item).relu()], 1)
        return {"score": self.head(joined), "hidden": joined}


def test_named_inputs_and_outputs_survive_in_the_file_with_any_8_bit_scheme(tmp_path):
    torch.manual_seed(0)
    module, rows = Pair(), {"user": ROWS, "item": 3 * ROWS[::-1]}
    config = Config(
        quantize=Quantize(activations=Scheme(signed=False), weight_scales="tensor"),
        transforms={by_prefix("head"): Quantize(activations=Scheme(symmetric=True))},
    )
    artifact = compiled(module, tmp_path / "m.pte", rows, config=config, max_batch_size=60)
    found = fd.from_model(artifact.path)(item=rows["item"], user=ROWS)
    expected = module(**{name: torch.tensor(x) for name, x in rows.items()})
    assert list(found) == ["score", "hidden"]
    assert all(relative_error(found[n], expected[n].detach().numpy()) < 0.03 for n in found)


def test_the_command_compiles_an_exported_program_in_float_or_with_data(tmp_path):
    module, source, output = nn.Linear(4, 2), tmp_path / "m.pt2", tmp_path / "m.pte"
    sizes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=sizes)
    torch.export.save(program, source)
    result = run_command("compile", source, "-o", output, "--backend=executorch")
    assert "bytes, float32, (float32[?,4] -> float32[?,2])" in result.output
    assert relative_error(fd.from_model(output)(ROWS), eager(module, ROWS)) < 1e-6
    np.savez(tmp_path / "rows.npz", x=ROWS)
    data = [f"--data={tmp_path / 'rows.npz'}", "--select=x", "--max-batch-size=60"]
    result = run_command("compile", source, "-o", output, "--backend=executorch", *data)
    assert "bytes, int8" in result.output
    assert relative_error(fd.from_model(output)(ROWS), eager(module, ROWS)) < 0.02


def test_an_op_that_the_capability_table_rules_out_is_told_by_its_submodule(tmp_path):
    (tmp_path / "table.yaml").write_text(
        "format: fedra.capabilities/1\nbackend: executorch\nblocked: ['aten::cumsum']\n"
    )
    module = nn.Sequential(nn.Linear(4, 2), Apply(lambda x: x.cumsum(1)))
    backend = ExecuTorch(capabilities=tmp_path / "table.yaml")
    with pytest.raises(BackendError, match=r"aten::cumsum is blocked .* cumsum in the layer 1\."):
        fd.compiler.compile(module, tmp_path / "m.pte", backend=backend, input_type="float32[1,4]")
    assert not (tmp_path / "m.pte").exists()


def test_an_op_that_executorch_lacks_is_told_by_its_submodule_with_the_log(tmp_path):
    module = nn.Sequential(nn.Linear(4, 2), Apply(torch.lgamma))
    with pytest.raises(BackendError, match=r"the op lgamma in the layer 1\. Write") as caught:
        compiled(module, tmp_path / "m.pte", input_type="float32[1,4]", check=False)
    assert "lgamma" in Path(str(caught.value).split()[-1]).read_text()


def only(**how):
    return {"config": Config(quantize=Quantize(**how))}


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        (only(weight_bits=4), BackendError, "XNNPACK cannot have 4-bit weights for linear"),
        (only(outputs=Scheme()), BackendError, "a range for what linear:0 accumulates"),
        (only(activations=None), BackendError, "activations=None for linear"),
        (only(weight_bits=None), BackendError, "weight_bits=None for linear"),
        ({"config": Config(skip="activation_calibration")}, BackendError, "cannot have skip="),
        ({"config": Config(float_type="float16")}, ValueError, "float_type does not apply"),
        ({"integer_ports": True}, ValueError, "integer_ports does not apply"),
        ({"architecture": "aarch64"}, ValueError, "architecture does not apply"),
        ({"flags": ["--fast"]}, ValueError, "Flags are for iree"),
        ({"max_batch_size": 8}, ValueError, "max_batch_size .* fixed"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused_by_name(options, error, problem, tmp_path):
    # Nothing serves this dataset, so the refusal must come before any client is asked.
    given = {"data": fd.held("nowhere"), "input_type": "float32[1,4]"}
    with pytest.raises(error, match=problem):
        compiled(nn.Linear(4, 2), tmp_path / "m.pte", **given, **options)
    assert not list(tmp_path.iterdir())


def excited(first, gate, last, x):
    y = nn.functional.hardswish(first(x))
    return last(y * gate(y.mean((2, 3), keepdim=True)).sigmoid())


def recurrent(layer, head, x):
    return head(layer(x[:, 0, :3])[0][:, -1])


def separable():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 8, 2, groups=4), nn.ReLU6(), nn.Flatten(), nn.Linear(32, 3)),
    )


def upsampling():
    return nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(4, 2, 2, 2), nn.BatchNorm2d(2))


KINDS = {
    "separable": (separable, None),
    "without cleanup": (separable, Config(skip="cleanup")),
    "partly left alone": (separable, Config(leave_alone=by_op("max_pool2d") | by_prefix("7/"))),
    "gated": (lambda: Apply(excited, nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 1), upsampling()), None),
    "one dimension": (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 4, 3), nn.ReLU()), None),
    "lstm": (lambda: Apply(recurrent, nn.LSTM(8, 5, batch_first=True), nn.Linear(5, 2)), None),
    "gru": (lambda: Apply(recurrent, nn.GRU(8, 5, batch_first=True), nn.Linear(5, 2)), None),
    "transformer": (
        lambda: nn.Sequential(
            nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
        ),
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_module_stay_close_to_float(kind, tmp_path):
    torch.manual_seed(0)
    make, config = KINDS[kind]
    module = with_statistics(make())
    artifact = compiled(module, tmp_path / "m.pte", IMAGES, config=config)
    assert artifact.precision == "int8"
    assert relative_error(artifact.run(IMAGES), eager(module, IMAGES)) < 0.05
