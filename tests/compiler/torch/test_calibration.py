"""The compiler's stages on a PyTorch module. They need PyTorch, but not ExecuTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedra as fd
from fedra.compiler import Config, Quantize, Scheme, calibrate
from fedra.errors import BackendError, TypeCheckError
from fedra.graph import by_name, by_op, by_prefix
from tests.compiler import networks
from tests.compiler.networks import B1, DATA, POOLED, W1, W2, assert_within_steps, normal, on_grid
from tests.compiler.torch.modules import Apply, Residual, eager, relative_error, with_statistics
from tests.support.workers import run_command
from tests.test_without_frameworks import site

IMAGES = normal(20, 1, 8, 8)


def mlp(w1=W1, b1=B1, w2=W2):
    module = nn.Sequential(nn.Linear(*w1.shape), nn.ReLU(), nn.Linear(*w2.shape, bias=False))
    weights = {"0.weight": w1.T, "0.bias": b1, "2.weight": w2.T}
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return module


def test_a_worker_without_tensorflow_gives_the_histograms_of_the_pooled_rows(tmp_path):
    # With eighths, all arithmetic is exact, so NumPy's activations are PyTorch's to the bit.
    w1, b1, w2, x = (np.rint(8 * each) / 8 for each in (W1, B1, W2, POOLED))
    np.savez(tmp_path / "site.npz", x=x, ward=np.arange(len(x)) % 3)
    with site(tmp_path / "site.npz") as worker:
        with fd.connect([worker.stdout.readline().split()[-1]]):
            config = Config(bins=64, debug_dir=tmp_path)
            calibration = calibrate(mlp(w1, b1, w2), fd.held("visits").select("x"), config)
        print(file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "['torch']\n"
    hidden = np.maximum(x @ w1 + b1, 0)
    pooled = {"input_0:0": x, "1/relu:0": hidden, "2/linear:0": hidden @ w2}
    assert calibration.histograms.keys() == pooled.keys()
    for tensor, values in pooled.items():
        counts, edges = np.histogram(values.astype(np.float64), 64)
        np.testing.assert_array_equal(calibration.histograms[tensor].counts, counts)
        np.testing.assert_array_equal(calibration.histograms[tensor].edges, edges)
    shown = run_command("inspect", tmp_path / "activation_calibration.fedra").output
    assert shown.endswith("On held data it needs: --release sums,extremes\n")
    assert "2/linear" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_simulation_rounds_as_the_scheme_says_and_errors_are_those_of_the_rows():
    scheme = Quantize(activations=Scheme(bits=6), weight_bits=4, weight_scales="tile", tile=(4, 8))
    calibration = calibrate(mlp(), DATA, Config(quantize=scheme))
    first, hidden, last = calibration.ranges.values()
    w1, w2 = (networks.rounded(each, (4, 8), bits=4)[0] for each in (W1, W2))
    middle = on_grid(np.maximum(on_grid(POOLED, first) @ w1 + B1, 0), hidden)
    expected, exact = on_grid(middle @ w2, last), networks.mlp_in_numpy(POOLED)
    assert_within_steps(calibration.simulation(POOLED), expected, last.scale)
    error = np.linalg.norm(expected - exact) / np.linalg.norm(exact)
    assert calibration.errors(DATA)["2/linear"] == pytest.approx(error, 0.01)


def test_cleanup_changes_no_result_and_the_module_stays_as_it_was():
    torch.manual_seed(0)
    matrix = torch.randn(10, 4)
    tail = [Apply(lambda x: x @ matrix), nn.BatchNorm1d(4), nn.Unflatten(1, (4, 1, 1))]
    tail += [nn.ConvTranspose2d(4, 3, 2), nn.BatchNorm2d(3), nn.Flatten(2)]
    # This normalization is over the steps, not over the outputs of the layer before it.
    module = with_statistics(nn.Sequential(Residual(), *tail, nn.Linear(4, 3), nn.BatchNorm1d(3)))
    before = {name: value.clone() for name, value in module.state_dict().items()}
    calibration = calibrate(module, None, Config(quantize=None), input_type="float32[?,1,8,8]")
    assert module.training
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert relative_error(calibration.simulation(IMAGES), eager(module, IMAGES)) < 1e-5
    assert calibration.simulation.definition.payload.count(b"fedra.batch_norm") == 1


def test_filters_go_by_the_paths_of_submodules_and_by_their_ops():
    config = Config(
        transforms={by_op("linear"): Quantize(weight_scales="tensor")},
        leave_alone=by_prefix("branch"),
    )
    calibration = calibrate(Residual(), fd.ClientData([IMAGES.astype(np.float64)]), config)
    shapes = {name: scales.shape for name, scales in calibration.weight_scales.items()}
    assert shapes == {"stem.0/conv2d": (8,), "head.3/linear": ()}


@pytest.mark.parametrize(
    ("config", "error", "problem"),
    [
        (Config(leave_alone=by_name("2")), KeyError, "no node '2'. Did you mean .*2/linear"),
        (Config(leave_alone=by_op("MatMul")), KeyError, "PyTorch has no op 'MatMul'"),
        (Config(transforms={by_op("relu"): min}), TypeCheckError, "The transform min .* only in"),
    ],
)
def test_a_filter_or_transform_for_another_model_is_refused(config, error, problem):
    with pytest.raises(error, match=problem):
        calibrate(mlp(), DATA, config)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"in the layer 1 \(Apply\)\. .*torch.where"),
        (lambda x: x.view(len(x), 2, 6), r"layer 1 \(Apply\)\. .* Write x.shape\[0\]"),
        (torch.special.i0, "the op special_i0 in the layer 1. The code uses the op aten.i0"),
    ],
    ids=["contents", "size", "op"],
)
def test_a_failure_is_told_by_its_submodule_with_the_log(function, problem, tmp_path):
    module = nn.Sequential(nn.Identity(), Apply(function), nn.Flatten(), nn.Linear(12, 2))
    with pytest.raises(BackendError, match=problem) as caught:
        calibrate(module, DATA, Config(debug_dir=tmp_path))
    assert len(str(caught.value).splitlines()) <= 4
    assert "Traceback" in Path(str(caught.value).split()[-1]).read_text()


@pytest.mark.parametrize(
    ("module", "problem"),
    [
        (Apply(lambda x: x if x.shape[0] == 1 else x - x.mean(0)), "for a batch of 1"),
        (Apply(lambda x: x if x.shape[0] > 50 else -x), "another path for a batch of more than 50"),
        (Apply(lambda x: 2 * x if x.shape[0] == 32 else x), "for a batch of 32"),
        (Apply(lambda x: 2 * x if x.shape[0] % 4 == 0 else x), "for a batch of 4"),
        (Apply(lambda x: nn.functional.dropout(x)), "draw random numbers"),
        (Apply(lambda x: (x, None)), "returns a NoneType"),
        (nn.Linear(12, 2).double(), r"Pass module.float\(\)"),
    ],
)
def test_a_module_that_one_graph_cannot_stand_for_is_refused(module, problem):
    with pytest.raises(TypeCheckError, match=problem):
        calibrate(module, DATA)


def test_a_module_that_is_refused_keeps_its_statistics():
    module = nn.Sequential(nn.Linear(12, 4), nn.BatchNorm1d(4))
    rows = ({0: torch.export.Dim.DYNAMIC},)
    in_training = torch.export.export(module, (torch.zeros(5, 12),), dynamic_shapes=rows)
    with pytest.raises(TypeCheckError, match=r"call eval\(\) before"):
        calibrate(in_training, DATA)
    assert not module[1].running_mean.any()
    assert not module[1].num_batches_tracked


def test_a_module_needs_a_type_and_its_own_backend(tmp_path):
    with pytest.raises(TypeCheckError, match="Pass data, or an input_type"):
        calibrate(mlp())
    with pytest.raises(TypeCheckError, match="only the first size may be unknown"):
        calibrate(mlp(), input_type="float32[?,?]")
    with pytest.raises(BackendError, match="needs backend='executorch'"):
        fd.compiler.compile(mlp(), tmp_path / "m.pte", data=DATA)
