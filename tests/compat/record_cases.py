"""Writes `recorded/` with TensorFlow Federated 0.87. Run it where that is installed.

With arguments, it writes only those: cases of `cases.py`, `packing`, `database` or `example`.
"""

import contextlib
import json
import sys
from pathlib import Path

import cases
import numpy as np
import packing
import tensorflow as tf
import tensorflow_federated as tff

FOLDER = Path(__file__).parent / "recorded"
EXAMPLE = Path(__file__).parents[2] / "examples" / "tff_image_classification.py"


def database():
    def dataset_of(client):
        rows = len(client)
        return tf.data.Dataset.from_tensor_slices(
            cases.Named(
                word=[f"{client} {n}" for n in range(rows)],
                grid=cases.numbers(rows, rows, 2, 2).astype(np.float64),
                count=np.arange(rows, dtype=np.int16),
            )
        )

    splits = {"c": "train", "bo": "test", "ada": "train"}
    save = tff.simulation.datasets.save_to_sql_client_data
    save(list(splits), dataset_of, str(cases.DATABASE.absolute()), True, splits)


def example():
    """Runs the example with only its import changed, and stores what it prints and learns."""
    sys.path.append(str(EXAMPLE.parent))
    source = EXAMPLE.read_text().replace(
        "from fedra.compat import", "import tensorflow_federated as"
    )
    names = {"__name__": "example"}
    exec(compile(source, EXAMPLE, "exec"), names)
    with (FOLDER / "example.txt").open("w") as file, contextlib.redirect_stdout(file):
        np.savez_compressed(FOLDER / "example.npz", *names["main"]().get_weights())


def packing_rules():
    (FOLDER / "packing.json").write_text(json.dumps(packing.outcomes(tff), indent=1) + "\n")


others = {"database": database, "example": example, "packing": packing_rules}
for name in sys.argv[1:] or [*others, *cases.CASES]:
    if name in others:
        others[name]()
    else:
        result = cases.plain(cases.CASES[name](tff))
        (FOLDER / f"{name}.json").write_text(json.dumps(result, separators=",:") + "\n")
