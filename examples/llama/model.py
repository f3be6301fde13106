"""A Llama model's arrays on the device, and the order in which its kernels run."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import tilegen

from . import kernels
from .checkpoint import BadInput, Config

#: Gives the weight of a name and a shape, in float32.
Read = Callable[[str, tuple[int, ...]], np.ndarray]


class Llama:
    """Continues one sequence, to at most `capacity` tokens. With no GPU, the simulator runs it."""

    def __init__(self, config: Config, read: Read, capacity: int) -> None:
        self.config, self.read, self.capacity, self.pool = config, read, capacity, tilegen.Pool()
        c, put = config, self.pool.array
        self.layers = [self._load_layer(f"model.layers.{index}.") for index in range(c.layers)]
        self.norm = put(read("model.norm.weight", (c.hidden,)))
        self.embedding = self._load("model.", {"embed_tokens": c.vocabulary}, c.hidden)
        self.head = self.embedding
        if not c.tied:
            self.head = self._load("", {"lm_head": c.vocabulary}, c.hidden)
        turns = np.exp(1j * np.outer(np.arange(capacity), c.frequencies))
        self.angles = put(turns.astype(np.complex64).view(np.float32))
        self.logits = self.pool.empty((1, c.vocabulary), np.float32)

    def generate(
        self, prompt: Sequence[int], progress: Callable[[int], None] = lambda layer: None
    ) -> Iterator[int]:
        """The greedy continuation, until a stop token or until the capacity is reached."""
        tokens = self.pool.array(np.pad(np.int32(prompt), (0, self.capacity - len(prompt))))
        position = self.pool.array(np.int32([0]))
        # Capturing compiles the kernels and runs nothing. On a GPU this is a CUDA graph.
        graph = tilegen.Graph()
        with graph.capture():
            self.forward(tokens, position, 1)
        step = graph.instantiate(upload=True)

        for index in range(len(prompt), self.capacity):
            if index == len(prompt):
                self.forward(tokens, position, len(prompt), progress)
            else:
                step.launch()
            token = int(np.asarray(tokens[index]))
            if token == self.config.vocabulary:
                raise BadInput("the logits are NaN: this model's activations overflow float16")
            if token in self.config.stop_tokens:
                return
            yield token

    def forward(self, tokens, position, count: int, progress=lambda layer: None) -> None:
        """Takes `count` tokens into the cache in one pass, and appends the next one."""
        x = self.pool.empty((count, self.config.hidden), np.float32)
        kernels.embed(tokens, position, self.embedding[0], x)
        for index in range(self.config.layers):
            self.layer(index, x, position)
            progress(index + 1)
        y = kernels.rms_norm(x, self.norm, self.config.epsilon, rows=1)
        kernels.linear(y, *self.head, self.logits, add=False)
        kernels.choose(self.logits, tokens, position, count)

    def layer(self, index: int, x, position) -> None:
        c, n = self.config, x.shape[0]
        attention_norm, qkv, cache, out, mlp_norm, gate_up, down = self.layers[index]
        splits = min(math.ceil(self.capacity / 256), 32) if n == 1 else 1
        y = kernels.rms_norm(x, attention_norm, c.epsilon, rows=n)
        q = kernels.rotary_qkv(y, *qkv, self.angles, position, *cache)
        y = kernels.attend(q, *cache, position, c.heads // c.kv_heads, splits)
        kernels.linear(y, *out, x, add=True)
        y = kernels.rms_norm(x, mlp_norm, c.epsilon, rows=n)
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
            [put(np.zeros((c.kv_heads, self.capacity, c.dim), np.float16)) for _ in "KV"],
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
