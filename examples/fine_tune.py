"""Fine-tunes a small transformer with a learnable position bias, through flexattn and through plain
PyTorch attention, and exits with 1 if the two losses part.

The task is to repeat the token that came a fixed number of places earlier. The model has no other
sense of position than its bias. It is first trained for one distance, and then tuned for another.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flexattn.torch import create_block_mask, flex_attention

TOKENS, WIDTH, HEADS, LAYERS = 16, 64, 4, 2
BATCH, LENGTH, WINDOW = 4, 96, 24
FIRST_DISTANCE, NEW_DISTANCE = 2, 7
FIRST_STEPS = 20
TOLERANCE = 1e-3

# Takes q, k, v, and the bias for each head and distance.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def in_window(b: object, h: object, q: Tensor, kv: Tensor) -> Tensor:
    return (q >= kv) & (q - kv < WINDOW)


MASK = create_block_mask(in_window, None, None, LENGTH, LENGTH, "cpu", 32)


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    out: Tensor = flex_attention(q, k, v, lambda s, b, h, q, kv: s + bias[h, q - kv], MASK)
    return out


def plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    keys = torch.arange(LENGTH)
    queries = keys[:, None]
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + bias[:, (queries - keys).clamp(0, WINDOW - 1)]
    return scores.masked_fill(~in_window(0, 0, queries, keys), -math.inf).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.position_bias = nn.Parameter(torch.zeros(HEADS, WINDOW))

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = attention(q, k, v, self.position_bias).transpose(1, 2).flatten(2)
        update: Tensor = self.output(mixed)
        return x + update


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, attention)
        logits: Tensor = self.head(x)
        return logits


def train(model: Model, attention: Attention, distance: int, steps: int) -> list[float]:
    """The loss at each step."""
    biases = [p for name, p in model.named_parameters() if name.endswith("position_bias")]
    weights = [p for name, p in model.named_parameters() if not name.endswith("position_bias")]
    optimizer = torch.optim.SGD([{"params": weights}, {"params": biases, "lr": 100.0}], lr=0.3)
    data = torch.Generator().manual_seed(distance)
    losses = []
    for _ in range(steps):
        tokens = torch.randint(TOKENS, (BATCH, LENGTH), generator=data)
        logits = model(tokens, attention)[:, distance:]
        loss = nn.functional.cross_entropy(logits.mT, tokens[:, :-distance])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="of fine-tuning (default: 60)")
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be positive")

    torch.manual_seed(0)
    model = Model()
    train(model, plain, FIRST_DISTANCE, FIRST_STEPS)
    ours, theirs = (train(copy.deepcopy(model), way, NEW_DISTANCE, steps) for way in (fused, plain))

    print("step  flexattn   PyTorch")
    for step in sorted({*range(0, steps, 10), steps - 1}):
        print(f"{step + 1:4}  {ours[step]:8.5f}  {theirs[step]:8.5f}")
    gap = (torch.tensor(ours) - torch.tensor(theirs)).abs().max().item()
    print(f"largest difference: {gap:.1e} (limit {TOLERANCE:.0e})")
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
