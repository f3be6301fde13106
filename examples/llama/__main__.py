"""Prints a Llama model's greedy continuation of a prompt, computed by tilegen's kernels alone."""

import argparse
import sys
import time

import tilegen

try:
    from .checkpoint import BadInput, Weights, find, read_config, read_tokenizer
    from .model import Llama
except ModuleNotFoundError as missing:
    sys.exit(f"llama: {missing}. Run `pip install -e '.[llama]'`, or `make llama`.")


def continuation(name: str, prompt: str, count: int) -> str:
    if not prompt or count < 1:
        raise BadInput("give a --prompt that is not empty, and --tokens of 1 or more")
    if prompt.encode(errors="replace").decode() != prompt:
        raise BadInput(f"the prompt {prompt!r} is not valid text")
    folder = find(name)
    config, tokenizer = read_config(folder), read_tokenizer(folder)
    tokens = tokenizer.encode(prompt).ids
    given = len(tokens)
    if not tokens or max(tokens) >= config.vocabulary:
        raise BadInput(f"the prompt's tokens {tokens} are not of the model's {config.vocabulary}")
    if given + count > config.context:
        raise BadInput(
            f"{given} tokens of prompt and {count} new ones exceed the model's context of "
            f"{config.context}; shorten the prompt, or ask for fewer"
        )
    weights = Weights(folder)
    model = Llama(config, weights.read, given + count)
    weights.check_all_used()
    simulated, times = model.pool.device is None, [time.perf_counter()]

    def progress(text: str) -> None:
        if simulated:
            print(f"[{time.perf_counter() - times[0]:4.0f} s] {text}", file=sys.stderr)

    def new_text() -> str:
        # A token's text can depend on the one before it, as for a leading space.
        old, whole = tokenizer.decode(tokens[:given]), tokenizer.decode(tokens)
        return whole[len(old) :] if whole.startswith(old) else tokenizer.decode(tokens[given:])

    steps = model.generate(tokens[:], lambda n: progress(f"prompt: layer {n} of {config.layers}"))
    for token in steps:
        tokens.append(token)
        times.append(time.perf_counter())
        if simulated:
            progress(f"token {len(tokens) - given} of {count}: {new_text()!r}")
    if len(tokens) < given + count:
        print("the model ended the sequence", file=sys.stderr)
    if len(times) > 2:  # The first token's time is the prompt's and the compiler's.
        rate = (len(times) - 2) / (times[-1] - times[1])
        if simulated:
            progress(f"{1 / rate:.1f} s a token in the simulator")
        else:
            print(f"{rate:.1f} tokens per second on GPU {model.pool.device}", file=sys.stderr)
    return new_text()


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.llama", description=__doc__)
    parser.add_argument("--prompt", required=True, help="used as it is, with no chat template")
    parser.add_argument("--tokens", type=int, default=8, help="the most new tokens (default: 8)")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on Hugging Face, or a folder (default: %(default)s)",
    )
    options = parser.parse_args()
    try:
        print(continuation(options.model, options.prompt, options.tokens))
    except (BadInput, tilegen.Error) as error:
        sys.exit(f"llama: {error}")


if __name__ == "__main__":
    main()
