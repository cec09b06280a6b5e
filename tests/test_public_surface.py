"""Whatever is exported is promised for good, so a change here needs a reason."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import fedra as fd

OPERATORS = """
    federated_aggregate federated_broadcast federated_eval federated_map federated_max
    federated_mean federated_min federated_secure_sum federated_secure_sum_bitwidth
    federated_select federated_sum federated_value federated_zip
    sequence_map sequence_reduce sequence_sum
"""
TYPES = """
    CLIENTS SERVER AbstractType FederatedType FunctionType PlacementType SequenceType StructType
    TensorType Type to_type
"""
PUBLIC = {
    "fedra": f"""
        {TYPES} {OPERATORS}
        Computation array_computation federated_computation from_model jax_computation
        tf_computation torch_computation
        Runtime connect launch_workers listen local on_ray
        dumps load load_tff loads save
        ClientData ClientState client_seeds held
        __version__ aggregators backends compiler errors executors graph learning stats
    """,
    "fedra.aggregators": """
        Aggregate Aggregator Inputs Sampling Wrapper
        adaptive_clipping clipping differentially_private drop_non_finite krum mean median quantized
        secure_mean sum top_k trimmed_mean
    """,
    "fedra.backends": """
        ArmNN ExecuTorch IREE LiteRT NumPy TensorFlow Torch XLA
        Backend BackendWarning Cancellation Executable Leaf quantization_of
    """,
    "fedra.cli": "main",
    "fedra.review": "comparison report",
    "fedra.compiler": """
        Artifact Calibration Config Partitioning Quantize Scheme calibrate compile partition
    """,
    "fedra.errors": """
        ApprovalPendingError BackendError CohortError DataError ExecutionError FedraError
        FormatError InvalidValueError MetricError RefusedError SumOverflowError TooFewWorkersError
        TypeCheckError WorkerError WorkerLostError
    """,
    "fedra.executors": """
        CachingExecutor DeviceExecutor Executor FederatingExecutor Handle RemoteExecutor
        Value to_python to_value
    """,
    "fedra.graph": "Filter Graph Node by_dtype by_name by_op by_prefix",
    "fedra.learning": """
        Evaluation History Optimizer Process State Trainer Update Weights
        fed_avg fed_eval fed_prox fed_sgd scaffold fit proximal
        from_function from_jax from_keras from_torch
        adagrad adam adamw sgd yogi chain clip_by_norm clip_by_value
        buffered counted dp_sgd analytics partitions
    """,
    "fedra.learning.analytics": "count histogram mean_and_variance quantiles",
    "fedra.learning.partitions": "by_column dirichlet iid label_shards",
    "fedra.stats": "correlation cox crosstab describe glm kaplan_meier logrank t_test table1",
    "fedra.types": f"{TYPES} Placement",
    "fedra.compat.tff": f"""
        {OPERATORS} federated_secure_select
        CLIENTS SERVER FederatedType FunctionType SequenceType StructType StructWithPythonType
        TensorType Type to_type type_at_clients type_at_server
        Computation Value federated_computation tf_computation to_value
        aggregators backends framework jax learning simulation structure templates tensorflow types
    """,
    "fedra.compat.tff.aggregators": """
        AggregationFactory UnweightedAggregationFactory WeightedAggregationFactory
        SumFactory MeanFactory UnweightedMeanFactory as_weighted_aggregator
        clipping_factory zeroing_factory DifferentiallyPrivateFactory
        PrivateQuantileEstimationProcess
    """,
    "fedra.compat.tff.backends": "native test",
    "fedra.compat.tff.backends.native": "set_sync_local_cpp_execution_context",
    "fedra.compat.tff.backends.test": "set_sync_test_cpp_execution_context",
    "fedra.compat.tff.framework": "deserialize_computation",
    "fedra.compat.tff.jax": "computation",
    "fedra.compat.tff.learning": """
        ClientWeighting LoopImplementation dp_aggregator robust_aggregator
        algorithms metrics models optimizers templates
    """,
    "fedra.compat.tff.learning.algorithms": """
        build_fed_eval build_fed_sgd build_unweighted_fed_avg build_unweighted_fed_prox
        build_weighted_fed_avg build_weighted_fed_prox
    """,
    "fedra.compat.tff.learning.metrics": """
        NumBatchesCounter NumExamplesCounter SumThenFinalizeFactory create_functional_metric_fns
        create_keras_metric_finalizer sum_then_finalize
    """,
    "fedra.compat.tff.learning.models": """
        BatchOutput FunctionalModel ModelWeights VariableModel from_keras_model
        functional_model_from_keras model_from_functional weights_type_from_model
    """,
    "fedra.compat.tff.learning.optimizers": """
        LEARNING_RATE_KEY Optimizer build_adagrad build_adam build_adamw build_rmsprop build_sgdm
        build_yogi check_weights_gradients_match handle_indexed_slices_gradients
        schedule_learning_rate
    """,
    "fedra.compat.tff.learning.templates": """
        ClientResult ClientWorkProcess DistributionProcess FinalizerProcess LearningAlgorithmState
        LearningProcess LearningProcessOutput build_apply_optimizer_finalizer
        build_broadcast_process build_functional_model_delta_client_work
        build_model_delta_client_work compose_learning_process reject_non_finite_update
    """,
    "fedra.compat.tff.simulation": """
        EVALUATION_METRICS_PREFIX EVALUATION_TIME_KEY ROUND_NUMBER_KEY TRAINING_TIME_KEY
        build_uniform_sampling_fn compose_dataset_computation_with_computation
        compose_dataset_computation_with_iterative_process
        compose_dataset_computation_with_learning_process datasets run_training_process
    """,
    "fedra.compat.tff.simulation.datasets": """
        ClientData SqlClientData TestClientData load_and_parse_sql_client_data
        cifar100 emnist shakespeare
    """,
    "fedra.compat.tff.simulation.datasets.cifar100": "load_data",
    "fedra.compat.tff.simulation.datasets.emnist": "load_data",
    "fedra.compat.tff.simulation.datasets.shakespeare": "load_data",
    "fedra.compat.tff.structure": "update_struct",
    "fedra.compat.tff.templates": """
        AggregationProcess EstimationProcess IterativeProcess MeasuredProcess MeasuredProcessOutput
        chain_measured_processes concatenate_measured_processes
    """,
    "fedra.compat.tff.tensorflow": "computation",
    "fedra.compat.tff.types": """
        AbstractType ArrayShape FederatedType FunctionType PlacementType SequenceType StructType
        StructWithPythonType TensorType Type
        TypeNotAssignableError TypesNotEquivalentError TypesNotIdenticalError UnexpectedTypeError
        at_clients at_server contains contains_only count is_shape_fully_defined
        is_structure_of_floats is_structure_of_integers is_structure_of_tensors
        is_tensorflow_compatible_type num_elements_in_shape structure_from_tensor_type_tree
        tensorflow_to_type to_type type_to_py_container type_to_tf_tensor_specs
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_exactly_these_names_are_exported(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    exports = [getattr(module, export) for export in module.__all__]
    assert {export.__name__ for export in exports if inspect.ismodule(export)} <= PUBLIC.keys()


def test_every_package_that_exports_names_is_listed():
    root = Path(fd.__file__).parent
    exporting = {
        ".".join(file.parent.relative_to(root.parent).parts)
        for file in root.rglob("__init__.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Name) and node.id == "__all__"
    }
    assert {"fedra", "fedra.learning"} <= exporting <= PUBLIC.keys()
