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
from examples.llama import checkpoint  # noqa: E402
from examples.llama.model import Llama  # noqa: E402
from examples.llama.sampling import GREEDY, Sampling, choose  # noqa: E402
from tests.examples.llama.models import assert_decodes, greedy, save  # noqa: E402
from tests.kernels.harness import call, on, on_gpu  # noqa: E402
from tests.runtime import standin  # noqa: E402
from tests.runtime.cuda.test_cuda import python  # noqa: E402
from tilegen.toolkit import nvrtc  # noqa: E402

PROMPT = [3, 141, 59, 26, 5]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
MODELS = {
    "sm_90a": ([PROMPT[:1], PROMPT[1:]], {}),
    "sm_100a": ([[7]], {"tie_word_embeddings": True, "dtype": "float16", "rope_scaling": LLAMA3}),
    # No size is a multiple of anything, a prompt is longer than a tile, and one crosses a page.
    "sm_80": (
        [list(range(67)), [9] * 15],
        {"hidden_size": 50, "intermediate_size": 27, "head_dim": 6, "num_key_value_heads": 1}
        | {"attention_bias": True, "mlp_bias": True, "dtype": "float32", "shards": 3}
        | {"num_hidden_layers": 1, "num_attention_heads": 3},
    ),
}


def text(tokens):
    return "".join(f" w{token}" for token in tokens)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(folder, prompt="w3 w141 w59 w26 w5", tokens=4, *more):
        words = ["llama", "--model", str(folder), "--prompt", prompt, "--tokens", str(tokens)]
        monkeypatch.setattr(sys, "argv", [*words, *more])
        runpy.run_module("examples.llama", run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.mark.numeric
@on(*MODELS)
def test_the_logits_are_numpys(target, tmp_path):
    prompts, changes = MODELS[target]
    call(assert_decodes, save(tmp_path, **changes), prompts, 3)


@pytest.mark.numeric
@pytest.mark.skipif(not on_gpu() or "STANDIN_GPUS" in os.environ, reason="needs a real GPU")
@on("sm_90a", "sm_100a", "sm_80")
def test_layers_of_a_real_size_and_a_long_prompt(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 8000}
    folder = save(tmp_path, **sizes, num_attention_heads=32, num_key_value_heads=4)
    assert_decodes(folder, [list(range(600)), [5] * 70], 16)


def chosen(logits, sampling, lengths=1, stops=(-1,)):
    """Each row has a stream of its own."""
    tokens, lengths = np.full(len(logits), -1, "i4"), np.full(len(logits), lengths, "i4")
    streams = np.arange(len(logits), dtype="u4")
    call(choose, logits, streams, np.int32(stops), tokens, lengths, sampling)
    return tokens.tolist(), lengths.tolist()


@pytest.mark.numeric
def test_the_first_of_equal_logits_wins_and_an_ended_sequence_stays_so():
    logits = np.full((3, 5000), -9, "f4")
    logits[:, [4999, 4097, 4200]], logits[1, 7], logits[:, 3] = -2, -2, np.nan
    assert chosen(logits, GREEDY, [3, 3, 0], [1, 7]) == ([4097, 7, -1], [4, 0, 0])


@pytest.mark.numeric
def test_samples_follow_the_distribution():
    logits = np.random.default_rng(1).normal(0, 1, 150).astype("f4")
    kept = np.argsort(-logits)[:8]
    shares = np.exp(logits[kept] / 0.7)
    kept = kept[np.cumsum(shares) - shares < 0.8 * shares.sum()]
    expected = 300 * shares[: len(kept)] / shares[: len(kept)].sum()
    tokens, _ = chosen(np.tile(logits, (300, 1)), Sampling(0.7, 8, 0.8, seed=5))
    assert set(tokens) == set(kept) and len(kept) == 5
    # Chi-squared with four degrees of freedom passes this once in a thousand.
    assert ((np.bincount(tokens)[kept] - expected) ** 2 / expected).sum() < 18.5


def test_each_prompt_has_its_own_line_its_own_end_and_its_own_random_numbers(tmp_path, command):
    def lines(first, second, *options):
        return command(tmp_path, first, 3, "--prompt", second, *options).out.splitlines()

    short, long = (greedy(save(tmp_path), prompt, 3) for prompt in (PROMPT[:1], PROMPT[1:]))
    prompts, sampled = ("w3", "w141 w59 w26 w5"), ("--top-k", "8", "--top-p", "0.8", "--seed")
    texts = lines(*prompts, *sampled, "1")
    assert texts == lines(*prompts[::-1], *sampled, "1")[::-1] != [text(short), text(long)]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": short[1]}))
    assert lines(*prompts) == [text(short[:1]), text(long)]


def test_only_the_continuation_is_printed_and_a_stop_token_ends_it(tmp_path, command):
    expected = greedy(save(tmp_path), PROMPT, 4)
    printed = command(tmp_path)
    assert printed.out == text(expected) + "\n"
    assert "token 4 of 4" in printed.err and "per second" not in printed.err
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, expected[1]]}))
    assert command(tmp_path).out == text(expected[:1]) + "\n"


def test_nothing_is_compiled_after_the_first_token(tmp_path, monkeypatch):
    config = checkpoint.read_config(save(tmp_path))
    steps = Llama(config, checkpoint.Weights(tmp_path).read).generate([PROMPT], 3)
    first = next(steps)
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    monkeypatch.setattr(nvrtc, "_nvrtc", None)
    assert [step[0] for step in (first, *steps)] == greedy(tmp_path, PROMPT, 3)


def test_on_a_gpu_each_later_token_is_one_launch_of_a_graph(tmp_path):
    script = f"""
import runpy, sys
from tests.runtime.standin import driver
sys.argv[1:] = ["--model", {str(save(tmp_path))!r}, "--prompt", "w7", "--tokens", "4"]
runpy.run_module("examples.llama", run_name="__main__")
print(*(driver.calls["cu" + name] for name in ["GraphLaunch", "LaunchKernelEx", "MemcpyDtoH"]))
"""
    done = python(standin.build(tmp_path), "-c", script)
    # 22 launches take the prompt, and 22 are captured. Only the tokens come back to the host.
    assert done.stdout == text(greedy(tmp_path, [7], 4)) + "\n3 44 4\n", done.stderr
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
        ((tmp_path, "w1", 1, "--prompt", ""), "not empty"),
        ((tmp_path, "w1", 1, "--temperature", "nan"), "--temperature must be"),
        ((tmp_path, "w1", 1, "--top-k", "-1"), "--top-k must be"),
        ((tmp_path, "w1", 1, "--top-p", "0"), "--top-p must be"),
        ((tmp_path, "w1", 1, "--seed", "-1"), "--seed must be"),
        ((tmp_path / "absent",), "absent is no folder"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command(*options)
    monkeypatch.delitem(sys.modules, "examples.llama.checkpoint")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match=r"tokenizers.*\.\[llama\]"):
        command(tmp_path)
