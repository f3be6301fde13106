"""The Llama example on tiny models with random weights, against NumPy. Nothing is downloaded."""

import json
import os
import re
import runpy
import sys

import numpy as np
import pytest

for name in ("huggingface_hub", "safetensors", "tokenizers"):
    pytest.importorskip(name, reason="needs the extra `llama`")

from benchmarks.llama import rotary_frequencies  # noqa: E402
from examples.llama import checkpoint, kernels  # noqa: E402
from examples.llama.model import Llama  # noqa: E402
from tests.examples.llama.models import assert_decodes, greedy, save  # noqa: E402
from tests.kernels.harness import assert_rounded, call, on, on_gpu  # noqa: E402
from tests.runtime import standin  # noqa: E402
from tests.runtime.cuda.test_cuda import python  # noqa: E402
from tilegen.toolkit import nvrtc  # noqa: E402

PROMPT = [3, 141, 59, 26, 5]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
MODELS = {
    "sm_90a": (PROMPT, {}),
    "sm_100a": ([7], {"tie_word_embeddings": True, "dtype": "float16", "rope_scaling": LLAMA3}),
    # No size is a multiple of anything, and the prompt is longer than a tile of tokens or keys.
    "sm_80": (
        list(range(67)),
        {"hidden_size": 50, "intermediate_size": 27, "head_dim": 6, "num_key_value_heads": 1}
        | {"attention_bias": True, "mlp_bias": True, "dtype": "float32", "shards": 3}
        | {"num_hidden_layers": 1, "num_attention_heads": 3},
    ),
}


def text(tokens):
    return "".join(f" w{token}" for token in tokens)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(folder, prompt="w3 w141 w59 w26 w5", tokens=4):
        words = ["llama", "--model", str(folder), "--prompt", prompt, "--tokens", str(tokens)]
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_module("examples.llama", run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.mark.numeric
@on(*MODELS)
def test_the_logits_are_numpys(target, tmp_path):
    prompt, changes = MODELS[target]
    call(assert_decodes, save(tmp_path, **changes), prompt, 3)


@pytest.mark.numeric
@pytest.mark.skipif(not on_gpu() or "STANDIN_GPUS" in os.environ, reason="needs a real GPU")
@on("sm_90a", "sm_100a", "sm_80")
def test_layers_of_a_real_size_and_a_long_prompt(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 8000}
    folder = save(tmp_path, **sizes, num_attention_heads=32, num_key_value_heads=4)
    assert_decodes(folder, list(range(600)), 16)


@pytest.mark.numeric
def test_attention_merges_runs_of_keys_some_of_them_empty():
    random = np.random.default_rng(0)
    q = random.normal(0, 2, (2, 3, 16)).astype(np.float16)
    k, v = random.uniform(-1, 1, (2, 2, 300, 16)).astype(np.float16)
    for seen in (1, 65, 300):
        weights = np.exp(q.astype(float) @ k[:, :seen].mT / 4)
        expected = weights / weights.sum(2, keepdims=True) @ v[:, :seen]
        out = call(kernels.attend, q, k, v, np.int32([seen - 1]), 3, 3)
        assert_rounded(out, expected.reshape(1, -1), 2.0**-11 + 2.0**-17)


@pytest.mark.numeric
def test_the_first_of_equal_logits_wins_and_padding_never_does():
    logits, tokens, position = np.full((1, 5000), -9, "f4"), np.zeros(4, "i4"), np.int32([1])
    logits[0, [4999, 4097, 4200]] = -2
    call(kernels.choose, logits, tokens, position, 2)
    assert (tokens.tolist(), position[0]) == ([0, 0, 0, 4097], 3)


def test_only_the_continuation_is_printed_and_a_stop_token_ends_it(tmp_path, command):
    expected = greedy(save(tmp_path), PROMPT, 4)
    printed = command(tmp_path)
    assert printed.out == text(expected) + "\n"
    assert "token 4 of 4" in printed.err and "per second" not in printed.err
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, expected[1]]}))
    assert command(tmp_path).out == text(expected[:1]) + "\n"


def test_nothing_is_compiled_after_the_first_token(tmp_path, monkeypatch):
    config = checkpoint.read_config(save(tmp_path))
    steps = Llama(config, checkpoint.Weights(tmp_path).read, 8).generate(PROMPT)
    first = next(steps)
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    monkeypatch.setattr(nvrtc, "_nvrtc", None)
    assert [first, *steps] == greedy(tmp_path, PROMPT, 3)


def test_on_a_gpu_each_later_token_is_one_launch_of_a_graph(tmp_path):
    script = f"""
import runpy, sys
from tests.runtime.standin import driver
sys.argv[1:] = ["--model", {str(save(tmp_path))!r}, "--prompt", "w7", "--tokens", "4"]
runpy.run_module("examples.llama", run_name="__main__")
print(*(driver.calls["cu" + name] for name in ["GraphLaunch", "LaunchKernelEx", "MemcpyDtoH"]))
"""
    done = python(standin.build(tmp_path), "-c", script)
    # 20 launches take the prompt, and 20 are captured. Only the tokens come back to the host.
    assert done.stdout == text(greedy(tmp_path, [7], 4)) + "\n3 40 4\n", done.stderr
    assert re.search(r"\d tokens per second on GPU 0", done.stderr)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
        {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 300}},
        {"rope_scaling": {"type": "linear", "factor": 4}},
    ],
)
def test_every_spelling_of_the_rotary_settings(tmp_path, changes):
    found = checkpoint.read_config(save(tmp_path, **changes)).frequencies
    settings = json.loads((tmp_path / "config.json").read_text())
    np.testing.assert_allclose(found, rotary_frequencies(settings, 16), rtol=1e-12)


def scale(name, factor):
    return lambda weights: weights.update({name: weights[name] * factor})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope scaling 'yarn'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "positive float for factor"),
        ({"rope_scaling": "linear"}, "cannot read .*config.json"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"num_key_value_heads": 4}, "6 heads of size 16 over 4"),
        ({"max_position_embeddings": 8}, "5 tokens of prompt and 4 new ones exceed .* 8"),
        ({"edit": lambda weights: weights.pop("lm_head.weight")}, "lack lm_head.weight"),
        ({"edit": lambda w: w.update({"model.norm.weight": np.ones(5, "f4")})}, r"\[5\].*\[96\]"),
        ({"edit": lambda w: w.update({"lm_head.bias": np.ones(150, "f4")})}, "lm_head.bias"),
        ({"edit": scale("lm_head.weight", 2**20)}, "too large for float16"),
        ({"edit": scale("model.layers.0.post_attention_layernorm.weight", 2**10)}, "overflow"),
    ],
)
def test_a_model_that_would_come_out_wrong_is_refused(tmp_path, command, changes, message):
    with pytest.raises(SystemExit, match=message):
        command(save(tmp_path, **changes))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damaged_and_missing_files_are_named(tmp_path, command, name):
    file = save(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(SystemExit, match=f"cannot read .*{name}"):
        command(tmp_path)
    file.unlink()
    with pytest.raises(SystemExit, match=f"there is no .*{name}"):
        command(tmp_path)


def test_bad_options_and_a_missing_extra(tmp_path, command, monkeypatch):
    for options, message in [
        ((tmp_path, ""), "not empty"),
        ((tmp_path, "w1", 0), "1 or more"),
        ((tmp_path, "w\udcff"), "not valid text"),
        ((tmp_path / "absent",), "absent is no folder"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(*options)
    monkeypatch.delitem(sys.modules, "examples.llama.checkpoint")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match=r"tokenizers.*\.\[llama\]"):
        command(tmp_path)
