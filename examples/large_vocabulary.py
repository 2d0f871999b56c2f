"""Check memory, then train a 3+3-layer translation model with three large tables and a tiled loss.

The task is to copy a sentence of Zipf-distributed words. The default vocabulary needs 14.7 GiB.
"""

import argparse
import sys
import time

import torch
from torch import Tensor, nn

from safeops import InsufficientMemoryError
from safeops.diagnostics import estimate_memory
from safeops.loss import linear_cross_entropy

WIDTH, LENGTH = 512, 32


class Translator(nn.Module):
    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.source_embedding, self.target_embedding = nn.Embedding(vocab, WIDTH), nn.Embedding(vocab, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.transformer = nn.Transformer(WIDTH, num_encoder_layers=3, num_decoder_layers=3, batch_first=True)
        self.output = nn.Linear(WIDTH, vocab)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        shifted = nn.functional.pad(target[:, :-1], (1, 0))
        hidden = self.transformer(
            self.source_embedding(source) + self.positions,
            self.target_embedding(shifted) + self.positions,
            tgt_mask=self.transformer.generate_square_subsequent_mask(LENGTH, source.device),
        )
        # In place of F.cross_entropy(self.output(hidden).mT, target, label_smoothing=0.1).
        return linear_cross_entropy(
            hidden, self.output.weight, target, linear_bias=self.output.bias, label_smoothing=0.1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=500_000)
    parser.add_argument("--tokens", type=int, default=1024, help=f"in a batch, rounded down to sentences of {LENGTH}")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if options.vocab < 2 or options.tokens < LENGTH:
        parser.error(f"--vocab must be at least 2 and --tokens at least {LENGTH}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    with torch.device("meta"):
        report = estimate_memory(Translator(options.vocab), optimizer="adam", ema=True)  # No logits to count.
    try:
        report.require(device)
    except InsufficientMemoryError as error:
        sys.exit(str(error))
    print(report, end="\n\n")

    torch.manual_seed(0)
    with device:
        model = Translator(options.vocab)
    average = [parameter.detach().clone() for parameter in model.parameters()]
    # The fused step makes no temporary copy of a table.
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, fused=torch.__version__ >= "2.4")
    for step in range(1, options.steps + 1):
        words = (options.vocab ** torch.rand(options.tokens // LENGTH, LENGTH, device=device)).long() % options.vocab
        start = time.perf_counter()
        loss = model(words, words)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for mean, parameter in zip(average, model.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 0.001)
        print(f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
