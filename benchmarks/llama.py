"""The Llama example's logits beside those of a float32 reference in NumPy.

    python -m benchmarks.llama [--model NAME] [--prompt TEXT] [--tokens 8]

The reference reads the checkpoint for itself, keeps no cache, and shares no code with the example.
It is given the tokens that the example chose, so each row compares logits for the same input.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from examples.llama import checkpoint
from examples.llama.model import Llama
from tilegen.runtime import default_target


def rotary_frequencies(config: dict[str, Any], dim: int) -> np.ndarray:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10000))
    frequencies = 1 / theta ** (np.arange(0, dim, 2) / dim)
    kind = rope.get("rope_type", rope.get("type"))
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        periods = rope["original_max_position_embeddings"] / (2 * np.pi / frequencies)
        kept = np.clip((periods - low) / (high - low), 0, 1)
        return kept * frequencies + (1 - kept) * frequencies / rope["factor"]
    return frequencies


def reference_logits(folder: Path, tokens: list[int]) -> np.ndarray:
    """The logits that follow each of the tokens."""
    config = json.loads((folder / "config.json").read_bytes())
    weights = {
        name: value.astype(np.float32)
        for file in folder.glob("*.safetensors")
        for name, value in load_file(file).items()
    }
    heads, count = config["num_attention_heads"], len(tokens)
    dim = config.get("head_dim") or config["hidden_size"] // heads
    angles = np.tile(np.outer(np.arange(count), rotary_frequencies(config, dim)), 2)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        mean = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean + config.get("rms_norm_eps", 1e-6)) * weights[f"{name}.weight"]

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def by_head(x: np.ndarray) -> np.ndarray:
        x = x.reshape(count, -1, dim).swapaxes(0, 1)
        return x.repeat(heads // len(x), axis=0)

    def rotate(x: np.ndarray) -> np.ndarray:
        return x * cos + np.concatenate([-x[..., dim // 2 :], x[..., : dim // 2]], -1) * sin

    x = weights["model.embed_tokens.weight"][tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(linear(y, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
        scores = np.where(np.tri(count), rotate(q) @ rotate(k).mT / dim**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        y = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + linear(y, f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(y, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return linear(norm(x, "model.norm"), head)


def decode(
    folder: Path, prompts: list[list[int]], count: int
) -> list[list[tuple[int, np.ndarray, float]]]:
    """For each prompt, the example's new tokens, with their logits and their step's seconds."""
    model = Llama(checkpoint.read_config(folder), checkpoint.Weights(folder).read)
    sequences, started = [[] for _ in prompts], time.perf_counter()
    for tokens in model.generate(prompts, count):
        seconds, logits = time.perf_counter() - started, np.array(model.batch.logits)
        for index, token in tokens.items():
            sequences[index].append((token, logits[index], seconds))
        started = time.perf_counter()
    return sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8)
    options = parser.parse_args()
    folder = checkpoint.find(options.model)
    tokenizer = checkpoint.read_tokenizer(folder)
    prompt = tokenizer.encode(options.prompt).ids
    (steps,) = decode(folder, [prompt], options.tokens)
    expected = reference_logits(folder, prompt + [token for token, _, _ in steps])
    print(f"{options.model} for {default_target()}, after {len(prompt)} tokens of prompt\n")
    print(
        "| Token | Reference's | Its lead | Largest logit | Largest error | RMS error | Seconds |"
    )
    print("|---" * 7 + "|")
    for (token, logits, seconds), truth in zip(steps, expected[len(prompt) - 1 :], strict=False):
        ours, theirs = (tokenizer.decode([choice]) for choice in (token, int(truth.argmax())))
        second, first = np.sort(truth)[-2:]
        errors = np.abs(logits - truth)
        print(
            f"| `{ours!r}` | `{theirs!r}` | {first - second:.2f} | {first:.1f} | "
            f"{errors.max():.3f} | {np.sqrt((errors**2).mean()):.4f} | {seconds:.3g} |"
        )


if __name__ == "__main__":
    main()
