"""Whatever is exported is promised for good, so a change here needs a reason."""

import pytest

import fedra as fd

PUBLIC = {
    "fedra": """
        CLIENTS SERVER AbstractType FederatedType FunctionType PlacementType SequenceType StructType
        TensorType Type to_type
        Computation federated_computation from_model jax_computation tf_computation
        federated_aggregate federated_broadcast federated_eval federated_map federated_max
        federated_mean federated_min federated_secure_sum federated_secure_sum_bitwidth
        federated_select federated_sum federated_value federated_zip
        sequence_map sequence_reduce sequence_sum
        Runtime connect launch_workers listen local on_ray
        dumps load load_tff loads save
        ClientData ClientState client_seeds held
        __version__ aggregators backends compiler errors executors graph learning
    """,
    "fedra.compiler": """
        Artifact Calibration Config Partitioning Quantize Scheme calibrate compile partition
    """,
    "fedra.graph": "Filter Graph Node by_dtype by_name by_op by_prefix",
    "fedra.errors": """
        BackendError CohortError DataError ExecutionError FedraError FormatError InvalidValueError
        RefusedError SumOverflowError TooFewWorkersError TypeCheckError
        WorkerError WorkerLostError
    """,
    "fedra.executors": """
        CachingExecutor DeviceExecutor Executor FederatingExecutor Handle RemoteExecutor
        Value to_python to_value
    """,
}


@pytest.mark.parametrize(
    "module",
    [fd, fd.compiler, fd.errors, fd.graph, fd.executors],
    ids=lambda module: module.__name__,
)
def test_exactly_these_names_are_exported(module):
    assert sorted(module.__all__) == sorted(PUBLIC[module.__name__].split())
    assert all(hasattr(module, name) for name in module.__all__)
