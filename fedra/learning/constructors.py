"""Makes models and optimizers from each framework's own, on the driver.

A framework is imported only when something of it is given.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fedra.extras import require
from fedra.language.front_ends import JAX, TENSORFLOW, TORCH, framework_of
from fedra.learning.model import Model
from fedra.learning.optimizers import Optimizer
from fedra.learning.transforms import Chain


def from_torch(
    module: Any,
    *,
    loss: Callable[..., Any] | None = None,
    metrics: Any = None,
    batch_loss: Callable[[Any, Any], Any] | None = None,
) -> Model:
    """A PyTorch module with a loss and metrics. The module itself is never changed.

    Parameters with `requires_grad` are trained. Buffers that the module changes are averaged. If
    the module is in training mode, its submodules train in the modes that they have.

    Args:
        loss: `loss(module(x), y)` gives the mean loss of a batch `(x, y)`. If `x` is a tuple or a
            dict, it holds the module's arguments.
        metrics: A list or a dict of `"accuracy"`, `"mae"`, `"mse"`, or functions like `loss`, each
            of which gives a mean over the batch's rows.
        batch_loss: In place of both, for any other batch. `batch_loss(module, batch)` gives the
            mean loss, or that and a dict of metrics. A third result is what a penalty gets as the
            `outputs`, in place of the module's.
    """
    require("torch", extra="torch", purpose="from_torch")
    from fedra.learning.torch import losses, model

    return model.TorchModel(module, losses.to_batch_loss(loss, metrics, batch_loss))


def from_jax(loss: Callable[..., Any], weights: Any) -> Model:
    """Like `from_function`, but `loss` is JAX code, and `weights` is any pytree of arrays.

    If the function has a parameter `seed`, that is a key for `jax.random` in training, and None in
    evaluation.
    """
    require("jax", extra="xla", purpose="from_jax")
    from fedra.learning.jax.model import JaxModel

    return JaxModel(loss, weights)


def from_function(loss: Callable[..., Any], weights: Any) -> Model:
    """Makes a model from TensorFlow code, `loss(weights, batch)`, and arrays in any containers.

    The function gives the batch's mean loss, or that and a dict of metrics, each a mean over the
    batch's rows. A third result is what a penalty gets as the `outputs`. If the function has a
    parameter `seed`, that is an `int64[2]` for `tf.random.stateless_*` in training, and None in
    evaluation.
    """
    from fedra.learning.tensorflow.function_model import FunctionModel

    return FunctionModel(loss, weights)


def from_keras(
    model: Any,
    *,
    loss: Any = None,
    metrics: Any = None,
    loss_weights: Any = None,
    weighted_metrics: Any = None,
    class_weight: Mapping[int, float] | None = None,
) -> Model:
    """A Keras model with a loss and metrics, which are given as to `model.compile`.

    Without `loss`, the model's own loss is used: that of its `compile` or its `compute_loss`. A
    batch is `(x, y)` or `(x, y, sample_weight)`, by position or by those names, or just `x`.

    `class_weight` maps classes to the weights of their rows, as for `model.fit`. It weights
    training and not evaluation.
    """
    from fedra.learning.tensorflow.keras_model import KerasModel

    weighting = {"loss_weights": loss_weights, "weighted_metrics": weighted_metrics}
    return KerasModel(model, {"loss": loss, "metrics": metrics, **weighting}, class_weight)


def to_model(
    model: Any, loss: Any, metrics: Any, class_weight: Mapping[int, float] | None = None
) -> Model:
    """Accepts a module or a Keras model with its loss and metrics, or a `Model`, which has them."""
    if not isinstance(model, Model) and framework_of(model) != TORCH:
        return from_keras(model, loss=loss, metrics=metrics, class_weight=class_weight)
    if class_weight is not None:
        raise TypeError(
            "This model has its loss already. Give class_weight to from_keras, or for another "
            "model, weight the classes in its loss."
        )
    if not isinstance(model, Model):
        return from_torch(model, loss=loss, metrics=metrics)
    if loss is not None or metrics is not None:
        raise TypeError("This model has its loss and metrics already. Leave out loss and metrics.")
    return model


def to_optimizer(optimizer: Any, model: Model) -> Optimizer:
    """Accepts an `Optimizer`, or one of the model's own framework."""
    if isinstance(optimizer, Chain):
        inner = to_optimizer(optimizer.inner, model)
        return Chain(inner.learning_rate, optimizer.transforms, inner)
    if isinstance(optimizer, Optimizer):
        return optimizer
    converted = None
    if framework_of(optimizer) == TENSORFLOW:
        from fedra.learning.tensorflow import keras_optimizers

        converted = keras_optimizers.equivalent_of(optimizer, model)
    elif model.framework == JAX and hasattr(optimizer, "init") and hasattr(optimizer, "update"):
        from fedra.learning.jax.optimizer import OptaxOptimizer

        converted = OptaxOptimizer(optimizer, model)
    elif model.framework == TORCH and callable(optimizer):
        from fedra.learning.torch.optimizer import TorchOptimizer

        converted = TorchOptimizer(optimizer, model)
    if converted is None:
        raise TypeError(
            f"Cannot use {optimizer!r:.80} as an optimizer. Pass fd.learning.sgd(...), adam(...), "
            "yogi(...) or adagrad(...), or subclass fd.learning.Optimizer. A JAX model also takes "
            "an Optax optimizer, and a PyTorch module a function such as "
            "`lambda parameters: torch.optim.AdamW(parameters)`."
        )
    return converted
