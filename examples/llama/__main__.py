"""Prints a Llama model's continuation of each prompt, computed by tilegen's kernels alone."""

import argparse
import math
import sys
import time

import tilegen

try:
    from .checkpoint import BadInput, Weights, find, read_config, read_tokenizer
    from .model import Llama
    from .sampling import GREEDY, MOST_K, Sampling
except ModuleNotFoundError as missing:
    sys.exit(f"llama: {missing}. Run `pip install -e '.[llama]'`, or `make llama`.")


def encode(folder, prompts: list[str], count: int):
    config, tokenizer = read_config(folder), read_tokenizer(folder)
    encoded = [tokenizer.encode(prompt).ids for prompt in prompts]
    for tokens in encoded:
        if not tokens or max(tokens) >= config.vocabulary:
            raise BadInput(
                f"the prompt's tokens {tokens} are not of the model's {config.vocabulary}"
            )
        if len(tokens) + count > config.context:
            raise BadInput(
                f"{len(tokens)} tokens of prompt and {count} new ones exceed the model's context "
                f"of {config.context}; shorten the prompt, or ask for fewer"
            )
    return config, tokenizer, encoded


def continuations(name: str, prompts: list[str], count: int, sampling=GREEDY) -> list[str]:
    if not all(prompts) or count < 1:
        raise BadInput("give a --prompt that is not empty, and --tokens of 1 or more")
    for prompt in prompts:
        if prompt.encode(errors="replace").decode() != prompt:
            raise BadInput(f"the prompt {prompt!r} is not valid text")
    config, tokenizer, given = encode(folder := find(name), prompts, count)
    weights = Weights(folder)
    model = Llama(config, weights.read)
    weights.check_all_used()
    simulated, times = model.pool.device is None, [time.perf_counter()]
    new: list[list[int]] = [[] for _ in prompts]

    def progress(text: str) -> None:
        if simulated:
            print(f"[{time.perf_counter() - times[0]:4.0f} s] {text}", file=sys.stderr)

    def text_of(before: list[int], tokens: list[int]) -> str:
        # A token's text can depend on the one before it, as for a leading space.
        old, whole = tokenizer.decode(before), tokenizer.decode(before + tokens)
        return whole[len(old) :] if whole.startswith(old) else tokenizer.decode(tokens)

    for step in model.generate(
        given, count, sampling, lambda n: progress(f"prompt: layer {n} of {config.layers}")
    ):
        for index, token in step.items():
            new[index].append(token)
        times.append(time.perf_counter())
        if simulated:
            texts = ", ".join(map(repr, map(text_of, given, new)))
            progress(f"token {len(times) - 1} of {count}: {texts}")
    for number, tokens in enumerate(new, 1):
        if len(tokens) < count:
            which = f"sequence {number}" if len(new) > 1 else "the sequence"
            print(f"the model ended {which}", file=sys.stderr)
    if len(times) > 2:  # The first token's time is the prompts' and the compiler's.
        seconds = times[-1] - times[1]
        if simulated:
            progress(f"{seconds / (len(times) - 2):.1f} s a token in the simulator")
        else:
            rate = sum(len(tokens[1:]) for tokens in new) / seconds
            print(f"{rate:.1f} tokens per second on GPU {model.pool.device}", file=sys.stderr)
    return list(map(text_of, given, new))


def sampling_of(options: argparse.Namespace) -> Sampling:
    temperature, top_k, top_p = options.temperature, options.top_k, options.top_p
    if temperature is None:
        temperature = 0.0 if top_k is top_p is None else 1.0
    sampling = Sampling(temperature, top_k or 0, 1.0 if top_p is None else top_p, options.seed)
    for flag, is_right, rule in [
        ("temperature", 0 <= temperature < math.inf, "0 or more, and finite"),
        ("top-k", 0 <= sampling.top_k <= MOST_K, f"1 to {MOST_K}, or 0 for no limit"),
        ("top-p", 0 < sampling.top_p <= 1, "above 0 and at most 1"),
        ("seed", 0 <= sampling.seed < 2**63, "from 0 to 2**63 - 1"),
    ]:
        if not is_right:
            raise BadInput(f"--{flag} must be {rule}")
    return sampling


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.llama", description=__doc__)
    parser.add_argument(
        "--prompt",
        required=True,
        action="append",
        help="used as it is, with no chat template; repeat it for several",
    )
    parser.add_argument("--tokens", type=int, default=8, help="the most new tokens (default: 8)")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on Hugging Face, or a folder (default: %(default)s)",
    )
    add = parser.add_argument
    add("--temperature", type=float, help="default: 0, which is greedy; 1 with --top-k or --top-p")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="and among the fewest whose probability reaches P")
    add("--seed", type=int, default=0, help="of the random numbers (default: 0)")
    options = parser.parse_args()
    try:
        texts = continuations(options.model, options.prompt, options.tokens, sampling_of(options))
    except (BadInput, tilegen.Error) as error:
        sys.exit(f"llama: {error}")
    one_line = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    for text in texts:
        print(text.translate(one_line) if len(texts) > 1 else text)


if __name__ == "__main__":
    main()
