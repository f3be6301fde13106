"""A Llama model's arrays on the device, and the order in which its kernels run."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilegen
from tilegen import ops

from . import kernels
from .checkpoint import BadInput, Config
from .sampling import GREEDY, Sampling, choose

#: Gives the weight of a name and a shape, in float32.
Read = Callable[[str, tuple[int, ...]], np.ndarray]


class Step(NamedTuple):
    """The tokens of one pass, end to end."""

    tokens: Any
    #: Each token's sequence, and its own number.
    owners: Any
    rows: Any
    #: Where each sequence's tokens start, as FlashAttention's `cu_seqlens`; and its last one.
    starts: Any
    lasts: Any

    @classmethod
    def of(cls, pool: tilegen.Pool, runs: Sequence[Sequence[int]]) -> "Step":
        counts = [len(run) for run in runs]
        starts, owners = np.cumsum([0, *counts]), np.repeat(range(len(runs)), counts)
        arrays = np.concatenate(runs), owners, np.arange(len(owners)), starts, starts[1:] - 1
        return cls(*(pool.array(array.astype(np.int32)) for array in arrays))


class Batch:
    """The state of some sequences, each with pages for its prompt and `count` more tokens."""

    def __init__(self, model: "Llama", prompts: Sequence[Sequence[int]], count: int) -> None:
        c, put, lengths = model.config, model.pool.array, np.int32([len(p) for p in prompts])
        needs = [math.ceil((length + count) / kernels.PAGE) for length in lengths]
        # Pages are handed out in the order in which growing sequences would ask for them.
        is_needed = np.arange(max(needs))[:, None] < needs
        table = np.where(is_needed, is_needed.cumsum().reshape(is_needed.shape) - 1, -1)
        self.lengths, self.pages = put(lengths), put(table.T.astype(np.int32, order="C"))
        empty = np.zeros((sum(needs), c.kv_heads, kernels.PAGE, c.dim), np.float16)
        self.caches = [(put(empty), put(empty)) for _ in range(c.layers)]
        turns = np.exp(1j * np.outer(np.arange(max(lengths) + count), c.frequencies))
        self.angles = put(turns.astype(np.complex64).view(np.float32))
        # A sequence's random numbers follow from its prompt, and not from its place in the batch.
        self.streams = put(np.uint32([zlib.crc32(np.array(p, "<i4")) for p in prompts]))
        self.prefill = Step.of(model.pool, prompts)
        self.decoding = Step.of(model.pool, [[0]] * len(prompts))
        self.logits = model.pool.empty((len(prompts), c.vocabulary), np.float32)


class Llama:
    """Continues several sequences at once. With no GPU, the simulator runs it."""

    def __init__(self, config: Config, read: Read) -> None:
        self.config, self.read, self.pool = config, read, tilegen.Pool()
        c, put = config, self.pool.array
        self.layers = [self._load_layer(f"model.layers.{index}.") for index in range(c.layers)]
        self.norm = put(read("model.norm.weight", (c.hidden,)))
        self.embedding = self._load("model.", {"embed_tokens": c.vocabulary}, c.hidden)
        self.head = self.embedding
        if not c.tied:
            self.head = self._load("", {"lm_head": c.vocabulary}, c.hidden)
        stops = [token for token in c.stop_tokens if token in range(c.vocabulary)]
        self.stops = put(np.int32([c.vocabulary, *stops]))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling = GREEDY,
        progress: Callable[[int], None] = lambda layer: None,
    ) -> Iterator[dict[int, int]]:
        """For each of up to `count` steps, the new token of each sequence that has not ended."""
        batch = self.batch = Batch(self, prompts, count)
        # Capturing compiles the kernels and runs nothing. On a GPU this is a CUDA graph.
        graph = tilegen.Graph()
        with graph.capture():
            self.forward(batch, batch.decoding, sampling)
        step, running = graph.instantiate(upload=True), list(range(len(prompts)))

        for index in range(count):
            if index == 0:
                self.forward(batch, batch.prefill, sampling, progress)
            else:
                step.launch()
            tokens = np.asarray(batch.decoding.tokens).tolist()
            if any(tokens[b] == self.config.vocabulary for b in running):
                raise BadInput("the logits are NaN: this model's activations overflow float16")
            if not (running := [b for b in running if tokens[b] not in self.config.stop_tokens]):
                return
            yield {b: tokens[b] for b in running}

    def forward(self, batch: Batch, step: Step, sampling=GREEDY, progress=lambda layer: None):
        """Takes a step's tokens into the cache in one pass, and chooses those of the next."""
        x, places = self.embed(batch, step)
        for index in range(self.config.layers):
            self.layer(index, x, places, batch, step)
            progress(index + 1)
        y = kernels.rms_norm(x, step.lasts, self.norm, self.config.epsilon)
        kernels.linear(y, *self.head, batch.logits, add=False)
        state = batch.streams, self.stops, batch.decoding.tokens, batch.lengths
        choose(batch.logits, *state, sampling)

    def embed(self, batch: Batch, step: Step):
        tables = step.owners, step.starts, batch.lengths, batch.pages
        return kernels.embed(step.tokens, *tables, self.embedding[0])

    def layer(self, index: int, x, places, batch: Batch, step: Step) -> None:
        attention_norm, qkv, out, mlp_norm, gate_up, down = self.layers[index]
        cache, epsilon = batch.caches[index], self.config.epsilon
        y = kernels.rms_norm(x, step.rows, attention_norm, epsilon)
        q = kernels.rotary_qkv(y, *qkv, batch.angles, places, *cache)
        paged = {"key_lengths": batch.lengths, "block_table": batch.pages}
        y = ops.attention(q, *cache, causal=True, cu_seqlens_q=step.starts, **paged)
        kernels.linear(y, *out, x, add=True)
        y = kernels.rms_norm(x, step.rows, mlp_norm, epsilon)
        y = kernels.swiglu(y, *gate_up)
        kernels.linear(y, *down, x, add=True)

    def _load_layer(self, name: str) -> tuple:
        c, put = self.config, self.pool.array
        q, kv = c.heads * c.dim, c.kv_heads * c.dim
        qkv = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        gate_up = {"gate_proj": c.intermediate, "up_proj": c.intermediate}
        # A checkpoint rotates feature d with d + dim / 2. The kernels want pairs side by side.
        pairs = np.r_[np.arange(q + kv).reshape(-1, 2, c.dim // 2).mT.ravel(), q + kv : q + 2 * kv]
        in_turn = np.arange(2 * c.intermediate).reshape(2, -1).T.ravel()
        return (
            put(self.read(name + "input_layernorm.weight", (c.hidden,))),
            self._load(name + "self_attn.", qkv, c.hidden, c.attention_bias, pairs),
            self._load(name + "self_attn.", {"o_proj": c.hidden}, q, c.attention_bias),
            put(self.read(name + "post_attention_layernorm.weight", (c.hidden,))),
            self._load(name + "mlp.", gate_up, c.hidden, c.mlp_bias, in_turn),
            self._load(name + "mlp.", {"down_proj": c.hidden}, c.intermediate, c.mlp_bias),
        )

    def _load(self, prefix: str, parts: dict[str, int], inputs: int, biased=False, order=...):
        """The weight and the bias of several projections as one, with its rows in `order`."""
        weights, biases = [], []
        for name, rows in parts.items():
            weights.append(self.read(f"{prefix}{name}.weight", (rows, inputs)).astype(np.float16))
            bias = self.read(f"{prefix}{name}.bias", (rows,)) if biased else np.zeros(rows)
            biases.append(bias.astype(np.float32))
        return [self.pool.array(np.concatenate(arrays)[order]) for arrays in (weights, biases)]
