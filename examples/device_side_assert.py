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
    for title, call in (
        ("A pad token that was added to the tokenizer only", lambda: model(torch.tensor([[464, 7850, 50257]]))),
        ("An input longer than the position table", lambda: model(torch.ones(1, 20, dtype=torch.long))),
        ("Labels that mark padding with -1", lambda: model(torch.tensor([[464, 0]]), labels=torch.tensor([[464, -1]]))),
    ):
        print(title)
        attempt("stock", call)
        with guard_indices(model):
            attempt("guarded", call)

    print("Sampling from a model that has diverged")
    model.lm_head.weight.data[0] = torch.nan
    with guard_indices():  # What `safeops run` does to a whole program.
        attempt("guarded", lambda: model.generate(torch.tensor([[464]]), do_sample=True, max_new_tokens=1))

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
