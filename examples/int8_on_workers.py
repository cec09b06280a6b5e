"""From federated training to an int8 file, on Fashion-MNIST that two workers hold.

    python examples/int8_on_workers.py

It trains a small convolutional network, calibrates it where the data is, compiles it for LiteRT,
and has the workers score that very file on rows that were in neither step.
"""

import argparse
from pathlib import Path

import fashion_sites
import keras

import fedra as fd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--examples", type=int, default=60_000, help="the most to take of each split")
parser.add_argument(
    "--out", type=Path, default=Path("int8_on_workers"), help="a folder for results"
)
options = parser.parse_args()

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((784,)),
        keras.layers.Reshape((28, 28, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10),
    ],
    name="cnn",
)
process = fd.learning.fed_avg(
    model,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    client_optimizer=fd.learning.sgd(0.05),
)

with fashion_sites.connect(options.out, options.examples, shape=(784,)) as runtime:
    train, test = fd.held("train"), fd.held("test").select(x="x", y="y").batch(100)
    history = fd.learning.fit(
        process, train.select("x", "y"), rounds=options.rounds, batch_size=20, clients_per_round=10
    )
    model.set_weights(process.weights(history.state))

    exact = fd.compiler.compile(model, options.out / "float32.tflite")
    small = fd.compiler.compile(
        model,
        options.out / "int8.tflite",
        data=train.select("x").sample(10, seed=0),
        config=fd.compiler.Config(debug_dir=options.out / "debug"),
    )
    for name, computation, size in [
        ("float32", fd.from_model(model), exact.size),
        ("int8", fd.from_model(small.path), small.size),
    ]:
        accuracy, backends = fashion_sites.score(runtime, computation, test)
        print(f"{name}: {size} bytes, accuracy {accuracy:.2%}, with {backends}")
print(f"The calibration report is {options.out / 'debug' / 'report.html'}")
