"""Chooses each sequence's next token on the device: the likeliest one, or a sample.

A sample is the largest of `logit / temperature` plus Gumbel noise. A token's noise depends only on
the seed, the prompt and the position, so rounding changes a choice only where two all but tie.
"""

import math
from typing import NamedTuple

import tilegen
import tilegen.language as T

#: The logits that a block holds at once.
WIDTH = 4096
#: A block sorts about `sqrt(vocabulary * top_k)` logits in its registers.
MOST_K = 1024
#: Below this a temperature counts as 0, so that dividing by it cannot overflow.
COLDEST = 1e-5


class Sampling(NamedTuple):
    """As in Hugging Face: the temperature first, then top-k with any ties, then top-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


def choose(logits, streams, stops, tokens, lengths, sampling: Sampling) -> None:
    """Puts each running sequence's next token in `tokens`. Its length grows, or at a stop is 0.

    Where no logit is a number, the token is the vocabulary's size, which is no token.
    """
    temperature, top_k, top_p, seed = sampling
    samples = temperature >= COLDEST
    top_k = top_k if samples and top_k < logits.shape[1] else 0
    numbers = 1 / temperature if samples else 0.0, top_p, seed
    next_tokens(logits, streams, stops, tokens, lengths, *numbers, samples, top_k)


@T.macro
def largest(score, vocabulary):
    """The largest `score(token)`, and the first token that has it."""
    scores = T.alloc_fragment((min(T.align_up(vocabulary, 256), WIDTH),), T.float32)
    top, place = T.alloc_fragment((1,), T.float32), T.alloc_fragment((1,), T.int32)
    best, token = T.alloc_var(T.float32, -math.inf), T.alloc_var(T.int32, vocabulary)
    for start in T.serial(0, vocabulary, scores.shape[0]):
        for j in T.Parallel(*scores.shape):
            scores[j] = score(start + j)
        T.reduce_max(scores, top)
        T.argmax(scores, place)
        if top[0] > best:
            best, token = top[0], start + place[0]
    return best, token


@T.macro
def total(term, vocabulary):
    sums = T.alloc_fragment((min(T.align_up(vocabulary, 256), WIDTH),), T.float32)
    result = T.alloc_fragment((1,), T.float32)
    T.clear(sums)
    for start in T.serial(0, vocabulary, sums.shape[0]):
        for j in T.Parallel(*sums.shape):
            sums[j] += term(start + j)
    T.reduce_sum(sums, result)
    return result[0]


@T.macro
def kth_largest(logit, vocabulary, k):
    """With the logits laid out in rows, the k largest lie in the k columns of largest maxima."""
    columns = tilegen.next_power_of_2(math.isqrt(vocabulary * k))
    rows = T.ceildiv(vocabulary, columns)
    maxima, picked = T.alloc_fragment((columns,), T.float32), T.alloc_shared((k,), T.int32)
    candidates, values = T.alloc_fragment((k * rows,), T.float32), T.alloc_shared((k,), T.float32)
    T.fill(maxima, -math.inf)
    for row in T.serial(rows):
        for j in T.Parallel(columns):
            maxima[j] = T.max(maxima[j], logit(row * columns + j))
    T.topk(maxima, k, indices=picked)
    for n in T.Parallel(k * rows):
        candidates[n] = logit(n // k * columns + picked[n % k])
    T.topk(candidates, k, values)
    return values[k - 1]


@tilegen.jit
def next_tokens(
    Logits, Streams, Stops, Tokens, Lengths,
    coldness: T.float32, top_p: T.float32, seed: T.int64, samples, top_k,
):  # fmt: skip
    batch, vocabulary = T.dynamic("batch"), T.const("vocabulary")
    Logits: T.Tensor((batch, vocabulary), T.float32)
    Streams: T.Tensor((batch,), T.uint32)
    Stops: T.Tensor((T.dynamic("stops"),), T.int32)
    Tokens: T.Tensor((batch,), T.int32)
    Lengths: T.Tensor((batch,), T.int32)
    with T.Kernel(batch, threads=min(T.align_up(vocabulary, 256), WIDTH) // 8) as b:
        length = Lengths[b]

        def logit(token):
            # T.max turns NaN into minus infinity too.
            return T.max(Logits[b, token], -math.inf) if token < vocabulary else -math.inf

        peak, likeliest = largest(logit, vocabulary)
        chosen = T.alloc_var(T.int32, likeliest)
        if samples:
            lowest = kth_largest(logit, vocabulary, top_k) if top_k else -math.inf
            rejected = T.alloc_var(T.float32, -math.inf)

            def weight(token):
                x = logit(token)
                return T.exp((x - peak) * coldness) if x >= lowest and x > rejected else 0.0

            def score(token):
                x, index = logit(token), T.cast(length, T.int64) * vocabulary + token
                noise = -T.log(-T.log(T.random_uniform(seed, index, Streams[b])))
                return x * coldness + noise if x >= lowest and x > rejected else -math.inf

            mass = total(weight, vocabulary)
            # Top-p needs no sort. A winner that lies outside it rules out all that are no likelier,
            # and with the same noise the search ends at the winner of those inside.
            while rejected < peak:
                chosen = largest(score, vocabulary)[1]
                rejected = logit(chosen)
                likelier = total(weight, vocabulary)
                if top_p >= 1 or likelier < top_p * mass:
                    break

        has_ended = T.alloc_var(T.bool, False)
        for stop in T.serial(Stops.shape[0]):
            has_ended = has_ended or chosen == Stops[stop]
        for _ in T.Parallel(1):
            if length > 0:
                Tokens[b], Lengths[b] = chosen, 0 if has_ended else length + 1
