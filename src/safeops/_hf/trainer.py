"""Where `Trainer` counts the labels by which it divides a step's loss, and where TRL's head picks its positions."""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from safeops._hf import installer, origin
from safeops._hf.installer import Function

LabelsThatCount = Callable[[Any, Any], Mapping[str, Any]]
"""Given the trainer and a batch, returns the batch as it should be counted."""


def correct_label_count(labels_that_count: LabelsThatCount) -> None:
    def count(stock: Function, trainer: Any, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        return stock(trainer, [labels_that_count(trainer, batch) for batch in batch_samples], *args, **kwargs)

    def draw_and_count(stock: Function, trainer: Any, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        drawn = []

        def counted() -> Iterator[Any]:
            for batch in epoch_iterator:
                drawn.append(batch)
                yield labels_that_count(trainer, batch)

        return drawn, stock(trainer, counted(), *args, **kwargs)[1]

    def install(module: ModuleType) -> None:
        if hasattr(module.Trainer, "_get_num_items_in_batch"):
            installer.wrap(module.Trainer, "_get_num_items_in_batch", count)
        else:  # From 4.46 to 4.56. Earlier releases count nothing.
            installer.wrap(module.Trainer, "get_batch_samples", draw_and_count)

    installer.when_imported("transformers.trainer", install)


def computes_loss(trainer: Any) -> bool:
    """Whether the Trainer, or a subclass, may take the labels and make the loss from the model's logits."""
    is_overridden = not origin.is_upstream(type(trainer).compute_loss)
    return (
        is_overridden or trainer.label_smoother is not None or getattr(trainer, "compute_loss_func", None) is not None
    )


def skip_unlabelled_in_trl(also_on: Callable[[Any], bool]) -> None:
    """Make TRL's head leave out positions without a label on more devices than it would by itself."""

    def install(utils: ModuleType) -> None:
        if sys.modules["trl"].__version__.startswith("1.21."):  # Where this is all that the function decides here.
            installer.wrap(utils, "_use_triton", lambda stock, device: stock(device) or also_on(device))

    installer.when_imported("trl.trainer.utils", install)


def logits_tile(arguments: Mapping[str, Any]) -> tuple[int, int] | None:
    """The most tokens and words whose logits are held at once, if a head's call asks for TRL's tiled projection."""
    return (4096, 32768) if arguments.get("fused_lm_head") else None
