"""Trains a small transformer block on tilegen's GEMM and attention, beside PyTorch's own.

Both copies start from the same weights and learn to continue sequences that count upwards. The
weights are float32; tilegen's products take float16, and the reference keeps to float32 throughout.
With no GPU, the simulator runs the kernels.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tilegen import ops

VOCABULARY, TOKENS, BATCH, WIDTH, HEADS, STEPS = 64, 32, 2, 64, 2, 3
#: Keeps small gradients above float16's smallest normal number.
LOSS_SCALE = 1024


class Tilegen:
    @staticmethod
    def linear(x, layer, activation=None):
        return ops.gemm(x.half(), layer.weight.half().T, bias=layer.bias, activation=activation)

    @staticmethod
    def attention(q, k, v):
        return ops.attention(q, k, v, causal=True)


class Reference:
    @staticmethod
    def linear(x, layer, activation=None):
        return F.gelu(layer(x)) if activation else layer(x)

    @staticmethod
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    """All its matrices are square, so that few kernels need compiling."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.mix, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, kernels):
        x = self.embed(tokens).flatten(0, 1)
        normed = self.norms[0](x)
        q, k, v = (
            kernels.linear(normed, layer).view(BATCH, TOKENS, HEADS, -1).transpose(1, 2)
            for layer in self.qkv
        )
        attended = kernels.attention(q, k, v).transpose(1, 2).reshape(-1, WIDTH)
        x = x + kernels.linear(attended, self.mix)
        x = x + kernels.linear(kernels.linear(self.norms[1](x), self.up, "gelu"), self.down)
        return kernels.linear(x, self.head).float()


def train(model, kernels, text):
    """Each step's loss, and its gradients by parameter."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / LOSS_SCALE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(text[:, :-1], kernels), text[:, 1:].flatten())
        (LOSS_SCALE * loss).backward()
        optimizer.step()
        yield loss.item(), {name: p.grad / LOSS_SCALE for name, p in model.named_parameters()}


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Block().to(device)
    text = ((torch.arange(TOKENS + 1) + 29 * torch.arange(BATCH)[:, None]) % VOCABULARY).to(device)
    ours, theirs = train(copy.deepcopy(model), Tilegen, text), train(model, Reference, text)
    losses = []
    for (loss, gradients), (expected, references) in zip(ours, theirs, strict=True):
        # The floor is for the keys' bias, whose true gradient is zero: softmax ignores it.
        error = max(
            (gradients[name] - reference).norm() / reference.norm().clamp(min=1e-3)
            for name, reference in references.items()
        )
        print(f"loss {loss:.4f}, PyTorch's {expected:.4f}; gradients differ by at most {error:.2%}")
        assert abs(loss - expected) < 1e-3 * expected and error < 0.01
        losses.append(loss)
    assert losses[-1] < losses[0]
    print("The losses and gradients agree with PyTorch's.")


if __name__ == "__main__":
    main()
