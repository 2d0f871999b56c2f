"""From this, on a GPU, to an error that says what to fix:

    indexSelectLargeIndex: block: [0,0,0], thread: [0,0,0] Assertion `srcIndex < srcSelectDimSize` failed.
    RuntimeError: CUDA error: device-side assert triggered

It runs on a CPU, where the same faults raise a bare IndexError or pass in silence.
"""

from collections.abc import Callable

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from safeops.guard import guard_indices
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb


def attempt(label: str, call: Callable[[], object]) -> None:
    try:
        call()
    except (IndexError, ValueError) as error:
        print(f"  {label}: {type(error).__name__}: {error}".replace("\n", "\n    "))
    else:
        print(f"  {label}: no error")


def main() -> None:
    model = GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=32, n_layer=1, n_head=2))
    for title, ids in (
        ("A pad token that was added to the tokenizer only", torch.tensor([[464, 7850, 50257]])),
        ("An input longer than the position table", torch.ones(1, 20, dtype=torch.long)),
    ):
        print(title)
        attempt("stock", lambda ids=ids: model(ids))
        with guard_indices(model):
            attempt("guarded", lambda ids=ids: model(ids))

    rope, q = RotaryEmbedding(8), torch.randn(1, 2, 4, 8)
    cos, sin = (angles[0] for angles in rope(q, torch.arange(4)[None]))
    for title, ids in (
        ("Ids at an offset, in a table cut to the key length", torch.tensor([[100, 101, 102, 103]])),
        ("The -1 that cumsum(mask) - 1 leaves", torch.tensor([[-1, 0, 1, 2]])),
    ):
        print(title)
        attempt("cos[position_ids]", lambda ids=ids: cos[ids])
        attempt("checked lookup", lambda ids=ids: apply_rotary_pos_emb(q, q, cos, sin, ids))
        attempt("computed angles", lambda ids=ids: rope(q, ids, mask=ids >= 0))


if __name__ == "__main__":
    main()
