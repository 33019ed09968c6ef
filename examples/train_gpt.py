"""Trains a small GPT on the bytes of a text file, from scratch, and then lets it write.

python train_gpt.py book.txt [--steps 1000]
"""

import argparse
from pathlib import Path

from tqdm import trange

import taper as torch
import taper.nn.functional as F
from taper import Tensor, nn

CONTEXT, WIDTH, HEADS, DEPTH, BATCH = 64, 128, 4, 4, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH))
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        return F.linear(self.blocks(x), self.tokens.weight)


def train(model: nn.Module, text: Tensor, steps: int) -> float:
    """Returns the last loss, in nats a byte."""
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in (progress := trange(steps)):
        windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        loss = F.cross_entropy(compiled(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    return float(loss.item())


@torch.no_grad()
def write(model: nn.Module, ids: Tensor, count: int) -> str:
    for _ in range(count):
        chances = (model(ids[None, -CONTEXT:])[0, -1] / 0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1)])
    return bytes(ids.tolist()).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    text = torch.tensor(list(options.file.read_bytes()))
    if len(text) <= CONTEXT or options.steps < 10:
        parser.error(f"it takes more than {CONTEXT} bytes of text, and at least 10 steps")
    torch.manual_seed(0)
    model = GPT()
    print(f"Loss: {train(model, text, options.steps):.2f}")
    print(write(model.eval(), text[:16], 300))


if __name__ == "__main__":
    main()
