"""The examples for PyTorch and JAX do what they say, with tiny models and no download."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.docs.test_examples import EXAMPLES, FASHION_MNIST

needs_images = pytest.mark.skipif(
    not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist"
)


def printed_without_tensorflow(name, *arguments, cwd, monkeypatch):
    """Runs an example, and fails if it or any of its workers imports TensorFlow or Keras."""
    traps = cwd / "traps"
    traps.mkdir()
    for package in ("tensorflow", "keras"):
        (traps / f"{package}.py").write_text(f"open({str(traps / 'sprung')!r}, 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(traps), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Threads only slow such small models down.
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert not (traps / "sprung").exists()
    assert done.returncode == 0, done.stderr
    return done.stdout


def numbers(pattern, printed):
    return [float(x.replace(",", "")) for x in re.findall(pattern.format(r"(\d[\d,.]*)"), printed)]


@needs_images
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("torch_resnet.py", ["--width=8", "--clients=2", "--examples=1024"]),
        ("flax_mlp.py", ["--width=32", "--examples=6000"]),
    ],
)
def test_a_classifier_learns_and_is_as_accurate_outside_fedra(
    name, arguments, tmp_path, monkeypatch
):
    printed = printed_without_tensorflow(
        name, "--rounds=3", *arguments, cwd=tmp_path, monkeypatch=monkeypatch
    )
    first, second, third = numbers("loss {}", printed)
    assert first > second > third
    *_, in_fedra, outside = numbers("test accuracy {}%", printed)
    assert in_fedra > 40  # Guessing gives 10%.
    assert in_fedra == pytest.approx(outside, abs=0.21)  # Rounding may change one image's class.


def save_tiny_llama(folder):
    """A model of the default's class with random weights, whose tokens are characters."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {chr(code): code for code in range(128)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(folder)
    torch.manual_seed(0)
    # The vocabulary is large enough for the frozen weights to be sent as those of a real model are.
    sizes = {"vocab_size": 8192, "hidden_size": 64, "intermediate_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, tie_word_embeddings=True, **sizes, **heads
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_lora_sends_the_model_once_and_saves_a_better_one(tmp_path, monkeypatch):
    import peft
    import torch
    import transformers

    save_tiny_llama(tmp_path / "tiny")
    options = ["--model=tiny", "--block-size=16", "--learning-rate=0.01", "--out=out"]
    printed = printed_without_tensorflow(
        "lora_on_workers.py", *options, cwd=tmp_path, monkeypatch=monkeypatch
    )

    adapter, embedding = 4 * 8 * (64 + 64 + 64 + 32), 4 * 8192 * 64
    first, *later = numbers("{} bytes sent", printed)
    assert embedding < first < 1.5 * embedding
    assert [adapter < sent < 1.5 * adapter for sent in later] == [True, True]
    # An update comes back as a sum in float64.
    assert [adapter < size < 3 * adapter for size in numbers("{} received", printed)] == [True] * 3

    before, one, two, three, loaded = numbers("perplexity {}", printed)
    assert before > one > two > three
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "out" / "adapter")
    blocks = [np.load(tmp_path / "out" / f"site-{site}-held_out.npz")["tokens"] for site in (0, 1)]
    tokens = torch.from_numpy(np.concatenate(blocks))
    likelihoods = model(tokens).logits.log_softmax(-1)[:, :-1].gather(-1, tokens[:, 1:, None])
    assert [three, loaded] == pytest.approx([math.exp(-likelihoods.mean().item())] * 2, rel=1e-5)
