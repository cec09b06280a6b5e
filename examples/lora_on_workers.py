"""Tunes a pretrained language model with LoRA, on text that two workers hold.

    python examples/lora_on_workers.py
    python examples/lora_on_workers.py --model distilbert/distilgpt2 --texts one.txt other.txt

The frozen model goes to each worker once. After that, only the adapter travels. It needs the
packages transformers and peft.

By default, one site has Python's language reference and the other has docstrings of the standard
library. Both come with Python (Python Software Foundation; PSF licence).
"""

import argparse
import importlib
import inspect
import math
import pydoc_data.topics
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import fedra as fd

MODULES = ["argparse", "asyncio", "decimal", "difflib", "email", "logging", "statistics", "typing"]
BATCH_SIZE = 4

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--texts", type=Path, nargs=2, help="a text file for each site")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--blocks", type=int, default=16, help="how many blocks a site trains on")
parser.add_argument("--block-size", type=int, default=64, help="how many tokens a block has")
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--backends", help="the workers' backends, such as torch:device=cuda")
parser.add_argument(
    "--out", type=Path, default=Path("lora_on_workers"), help="a folder for results"
)
options = parser.parse_args()


def python_documentation():
    """Two texts. Each paragraph is there once, so that none is both trained on and held out."""
    members = (x for name in MODULES for x in vars(importlib.import_module(name)).values())
    docstrings = [inspect.getdoc(x) or "" for x in members if callable(x)]
    for texts in (pydoc_data.topics.topics.values(), docstrings):
        yield "\n\n".join(dict.fromkeys(part for text in texts for part in text.split("\n\n")))


def site_files():
    """Stands in for the sites, which would have their files already."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    texts = [x.read_text("utf-8") for x in options.texts or ()] or python_documentation()
    size, wanted = options.block_size, options.blocks + math.ceil(options.blocks / 4)
    files = {"train": [], "held_out": []}
    for site, text in enumerate(texts):
        tokens = np.array(tokenizer(text, verbose=False)["input_ids"])
        if len(tokens) < wanted * size:
            parser.error(f"Each text needs {wanted * size} tokens, but one has {len(tokens)}.")
        blocks = tokens[: len(tokens) // size * size].reshape(-1, size)
        blocks = np.random.default_rng(site).permutation(blocks)[:wanted]
        for name, part in zip(files, np.split(blocks, [options.blocks]), strict=True):
            files[name].append(options.out / f"site-{site}-{name}.npz")
            np.savez(files[name][-1], tokens=part)
    return files


def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)


def next_token_loss(module, batch):
    return module(input_ids=batch["tokens"], labels=batch["tokens"], use_cache=False).loss


@torch.no_grad()
def plain_perplexity(module, paths):
    """The perplexity in plain PyTorch, to compare with what the workers report."""
    blocks = torch.cat([torch.from_numpy(np.load(path)["tokens"]) for path in paths])
    losses = [len(x) * next_token_loss(module, {"tokens": x}) for x in blocks.split(BATCH_SIZE)]
    return math.exp(sum(losses) / len(blocks))


options.out.mkdir(parents=True, exist_ok=True)
files = site_files()
torch.manual_seed(0)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05)
model = peft.get_peft_model(pretrained(), lora).eval()
adapter, whole = (4 * count for count in model.get_nb_trainable_parameters())
print(f"The model has {whole:,} bytes, of which the adapter has {adapter:,}")
print(f"Before: held-out perplexity {plain_perplexity(model, files['held_out']):.3f}")

process = fd.learning.fed_avg(
    fd.learning.from_torch(model, batch_loss=next_token_loss),
    client_optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=options.learning_rate),
)
# A worker keeps the frozen weights only if its cache has room for them.
cache = ["--cache-size", f"{2 * whole // 2**20 + 64}MiB"]
with (
    fd.launch_workers(2, data=files, backends=options.backends, arguments=cache) as addresses,
    fd.connect(addresses) as runtime,
):
    train, held_out = (fd.held(name) for name in files)
    state, started = process.initialize(), time.perf_counter()
    process.computation(train.batch(BATCH_SIZE))  # The first round would do this otherwise.
    print(f"Captured the round in {time.perf_counter() - started:.0f} s")
    for _ in range(options.rounds):
        with runtime.reports() as reports:
            state, _ = process.next(state, train.shuffle(state.round).batch(BATCH_SIZE))
            scores = process.evaluate(state, held_out.batch(BATCH_SIZE))
        shares = [worker for report in reports for worker in report.workers.values()]
        print(
            f"Round {state.round}: held-out perplexity {math.exp(scores['loss']):.3f}, "
            f"{sum(report.seconds for report in reports):.0f} s, for each worker "
            f"{sum(share.bytes_sent for share in shares) // 2:,} bytes sent and "
            f"{sum(share.bytes_received for share in shares) // 2:,} received"
        )

model.load_state_dict(process.weights(state))
model.save_pretrained(options.out / "adapter")
loaded = peft.PeftModel.from_pretrained(pretrained(), options.out / "adapter")
print(f"Loaded with peft: held-out perplexity {plain_perplexity(loaded, files['held_out']):.3f}")
