"""FedAvg on Fashion-MNIST in the setting of NIID-Bench (Li, Diao, Chen and He, 2022).

    python examples/niid_bench.py iid
    python examples/niid_bench.py dirichlet

Stop a run at any time; the same command resumes it.
"""

import argparse
from pathlib import Path

import fashion_mnist
import keras

import fedra as fd

CLIENTS = 10

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("split", choices=["iid", "dirichlet"])
parser.add_argument("--rounds", type=int, default=50)
parser.add_argument("--local-epochs", type=int, default=10)
parser.add_argument("--examples", type=int, default=60_000, help="how many to train on")
parser.add_argument("--out", type=Path, default=Path("niid_bench"), help="a folder for results")
options = parser.parse_args()

x, y = (array[: options.examples] for array in fashion_mnist.load("train"))
if options.split == "iid":
    data = fd.learning.partitions.iid((x, y), CLIENTS)
else:
    data = fd.learning.partitions.dirichlet((x, y), CLIENTS, labels=y, alpha=0.5, min_rows=10)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(6, 5, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(16, 5, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(120, activation="relu"),
        keras.layers.Dense(84, activation="relu"),
        keras.layers.Dense(10),
    ]
)
process = fd.learning.fed_avg(
    model,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
    client_optimizer=fd.learning.sgd(0.01, momentum=0.9, weight_decay=1e-5),
)
history = fd.learning.fit(
    process,
    data,
    rounds=options.rounds,
    batch_size=64,
    local_epochs=options.local_epochs,
    validation_data=fd.ClientData([fashion_mnist.load("t10k")]),
    checkpoint_dir=options.out / options.split,
    csv=options.out / f"{options.split}.csv",
)
history.plot(path=options.out / f"{options.split}.png")
best = max(history.rows, key=lambda row: row["val_accuracy"])
print(f"Best test accuracy: {best['val_accuracy']:.1%}, in round {best['round']}")
