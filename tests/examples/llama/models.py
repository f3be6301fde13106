"""Tiny Llama checkpoints with random weights, saved as Hugging Face saves them."""

import json

import numpy as np
from safetensors.numpy import save_file

from benchmarks.llama import decode, reference_logits
from tilegen.hardware.dtypes import DTYPES

TINY = {
    "model_type": "llama",
    "vocab_size": 150,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 0.01,
    "rope_theta": 50,
    "tie_word_embeddings": False,
}


def random_weights(config):
    random, weights = np.random.default_rng(0), {}
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    dim = config.get("head_dim") or hidden // heads
    keys = dim * (config.get("num_key_value_heads") or heads)

    def norm(name):
        weights[f"{name}.weight"] = random.uniform(0.5, 1.5, hidden)

    def linear(name, rows, columns, biased=False):
        weights[f"{name}.weight"] = random.normal(0, columns**-0.5, (rows, columns))
        if biased:
            weights[f"{name}.bias"] = random.normal(0, 0.5, rows)

    linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        shapes = (heads * dim, hidden), (keys, hidden), (keys, hidden), (hidden, heads * dim)
        for name, shape in zip("qkvo", shapes, strict=True):
            linear(f"{layer}.self_attn.{name}_proj", *shape, config.get("attention_bias"))
        for name in ("gate", "up", "down"):
            shape = (hidden, inner) if name == "down" else (inner, hidden)
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
    norm("model.norm")
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
    return weights


def save(folder, dtype="bfloat16", shards=1, edit=lambda weights: None, **changes):
    """A model whose tokenizer spells token 7 as " w7". `edit` may change its weights first."""
    config = TINY | changes
    weights = {k: v.astype(DTYPES[dtype].numpy) for k, v in random_weights(config).items()}
    edit(weights)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    homes = {name: files[n % shards] for n, name in enumerate(weights)}
    for file in files:
        save_file({k: v for k, v in weights.items() if homes[k] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    words = {f"▁w{n}": n for n in range(config["vocab_size"])}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "▁w0"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": spaces, "decoder": spaces}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def greedy(folder, prompt, count):
    """The reference's continuation."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(folder, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def assert_decodes(folder, prompts, count):
    for prompt, steps in zip(prompts, decode(folder, prompts, count), strict=True):
        tokens, logits, _ = zip(*steps, strict=True)
        assert list(tokens) == [row.argmax() for row in logits] and len(tokens) == count
        expected = reference_logits(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
        # A value is rounded to float16 about 16 times on its way, by 2**-12 of its size on average,
        # and with random signs. The worst of these logits may be 8 deviations out.
        np.testing.assert_allclose(logits, expected, rtol=0, atol=2.0**-7 * expected.std())
