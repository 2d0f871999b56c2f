"""The Trainer front."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from safeops._core.checks import Array
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation import _argmax, _metrics, _tasks, _texts
from safeops.evaluation._model import UNSERVED_SHARDING, Model
from safeops.evaluation._options import Options
from safeops.evaluation._ranks import Ranks
from safeops.evaluation._teacher import IGNORE


class GenerationTrainer(Trainer):
    """A `transformers.Trainer` that evaluates by generating, in flat memory. It takes the same arguments.

    `compute_metrics` is a function of generated ids and labels, or the `metrics` of `evaluate`. For a
    decoder-only model the prompt is the leading part of a row that is labelled -100.

    Args:
        generate_kwargs: Options of `generate()`. `evaluate` and `predict` take more as keywords.
        reference_column: A column with the raw references for named metrics. Without it they are decoded
            from the labels, which loses whatever the tokenizer cannot spell.
        token_budget: As in `evaluate`.
    """

    def __init__(
        self,
        *args: Any,
        generate_kwargs: dict[str, Any] | None = None,
        reference_column: str | None = None,
        token_budget: int | None = None,
        **kwargs: Any,
    ) -> None:
        if "tokenizer" in kwargs and "tokenizer" not in inspect.signature(Trainer.__init__).parameters:
            kwargs["processing_class"] = kwargs.pop("tokenizer")
        super().__init__(*args, **kwargs)
        self.generate_kwargs = dict(generate_kwargs or {})
        self.reference_column, self.token_budget = reference_column, token_budget
        self._call_options: dict[str, Any] = {}
        self._source: Any = None
        if self.preprocess_logits_for_metrics is not None:
            _argmax.refuse("preprocess_logits_for_metrics is set")
        if self._named_metrics() and self._find_tokenizer() is None:
            raise InputError("Named metrics need a tokenizer. Pass it to the Trainer or to its data collator.")
        if getattr(self, "is_fsdp_enabled", False) and not getattr(self.accelerator, "is_fsdp2", False):
            raise UnsupportedError(UNSERVED_SHARDING)
        self._options()  # A misspelt option should not wait for the first evaluation.

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **options: Any,
    ) -> dict[str, float]:
        source = self.eval_dataset if eval_dataset is None else eval_dataset
        named: Any = self.eval_dataset
        with self._calling(named[source] if isinstance(source, str) else source, options):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test", **options: Any
    ) -> Any:
        with self._calling(test_dataset, options):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    @contextlib.contextmanager
    def _calling(self, source: Any, options: dict[str, Any]) -> Iterator[None]:
        before = self._source, self._call_options
        self._source, self._call_options = source, self._call_options | options
        try:
            yield
        finally:
            self._source, self._call_options = before

    def _named_metrics(self) -> dict[str, Any]:
        return (
            {}
            if self.compute_metrics is None or callable(self.compute_metrics)
            else _metrics.resolve(self.compute_metrics)
        )

    def _find_tokenizer(self) -> Any:
        own = self.processing_class if hasattr(self, "processing_class") else getattr(self, "tokenizer", None)
        return getattr(self.data_collator, "tokenizer", None) if own is None else own

    def _options(self) -> Options:
        names = {
            "generation_config": "generation_config",
            "generation_max_length": "max_length",
            "generation_num_beams": "num_beams",
        }
        given = {
            ours: value for theirs, ours in names.items() if (value := getattr(self.args, theirs, None)) is not None
        }
        return Options(Model(self.model), given | self.generate_kwargs | self._call_options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        args: Any = self.args
        if self.is_deepspeed_enabled or getattr(self, "is_fsdp_enabled", False):
            # The stock loop, over no rows, sets the engine up if training has not.
            super().evaluation_loop(torch.utils.data.DataLoader([]), description)  # type: ignore[arg-type]
        if not self.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
            model: Any = self.model
            model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
        if callable(getattr(self.optimizer, "eval", None)):  # Schedule-free optimizers swap in their average.
            self.optimizer.eval()  # type: ignore[union-attr]
        self.callback_handler.eval_dataloader = dataloader
        options, ranks, progress = self._options(), Ranks(distributed=True), not args.disable_tqdm
        inputs, labels, references = self._read(dataloader, options)
        rows = range(len(inputs))
        metrics: dict[str, Any] = {}
        generates = not (args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        prompts = [
            self._prompt(options, row, inputs[row], labels[row] if labels else None) for row in rows if generates
        ]
        losses: dict[int, tuple[float, int]] = {}
        generated: dict[int, _tasks.Generated] = {}
        tokenizer = self._find_tokenizer()
        with self.accelerator.autocast(), ranks.evaluating(options.model):
            if labels:
                ranks.run(_tasks.scoring(options, inputs, labels, rows, self.token_budget), losses, progress)
            if generates:
                ranks.run(
                    _tasks.generation(options, prompts, rows, tokenizer, args.seed, self.token_budget),
                    generated,
                    progress,
                )

        predictions = None
        if generates:
            # The filler must be one that decoding skips.
            special = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
            predictions = _stack(
                [generated[row].tokens for row in rows], next((n for n in special if n is not None), options.pad)
            )
            metrics["num_hit_limit"] = sum(own.hit_limit for own in generated.values())
        label_ids = _stack(labels, IGNORE) if labels else None
        summed = [losses[row] for row in sorted(losses)]
        if labels:
            metrics |= _metrics.score(
                {"loss": "loss"}, _metrics.Corpus(predictions=(), references=(), losses=summed)
            ).scores
        if predictions is not None and (named := self._named_metrics()) and (labels or references):
            texts = tokenizer.batch_decode(predictions, skip_special_tokens=True)
            references = references or [
                tokenizer.decode(own[own != IGNORE].tolist(), skip_special_tokens=True) for own in labels
            ]
            named = {name: own for name, own in named.items() if labels or own not in _metrics.LOSS_METRICS}
            metrics |= _metrics.score(
                named, _metrics.Corpus(predictions=texts, references=references, losses=summed, inputs=inputs)
            ).scores
        elif predictions is not None and label_ids is not None and callable(self.compute_metrics):
            metrics |= self._call_metrics(predictions, label_ids, _stack(inputs, options.pad))
        prefix = f"{metric_key_prefix}_"
        named_metrics = {
            prefix + name.removeprefix(prefix): value for name, value in denumpify_detensorize(metrics).items()
        }
        return EvalLoopOutput(predictions, label_ids, named_metrics, len(inputs))  # type: ignore[arg-type]

    def _read(self, dataloader: Any, options: Options) -> tuple[list[Array], list[Array], list[Any]]:
        """Every row's ids and labels, without padding, and its raw reference. Each rank reads them all."""
        source, inputs, labels, references = self._source or dataloader.dataset, [], [], []
        collate = self._get_collator_with_removed_columns(self.data_collator)
        is_stream = isinstance(source, torch.utils.data.IterableDataset) or not hasattr(source, "__len__")
        for row, features in enumerate(source if is_stream else (source[n] for n in range(len(source)))):
            if self.reference_column is not None:
                if self.reference_column not in features:
                    raise InputError(f"Row {row} has no column {self.reference_column!r}, only {', '.join(features)}.")
                references.append(features[self.reference_column])
            # Through the collator, which may be what tokenises or makes the labels.
            batch = collate([features])
            ids, own = np.asarray(batch["input_ids"][0]), batch.get("labels")
            real = np.asarray(batch["attention_mask"][0]) != 0 if "attention_mask" in batch else np.ones(len(ids), bool)
            inputs.append(ids[real].astype(np.int32))
            if own is not None:
                own = np.asarray(own[0]).astype(np.int32)
                if not options.model.is_seq2seq and own.shape != ids.shape:
                    raise InputError(
                        f"Row {row} has {len(ids)} input_ids but {own.size} labels.\nFor a decoder-only model, put "
                        "prompt and answer in input_ids, and the same in labels with -100 over the prompt."
                    )
                labels.append(own if options.model.is_seq2seq else own[real])
                _tasks.check_scored(options, row, inputs[-1], labels[-1])
        if not inputs or len(labels) not in (0, len(inputs)):
            raise InputError(
                f"The data has {len(inputs)} rows, {len(labels)} with labels. Pass rows with labels on all or none."
            )
        return inputs, labels, _texts.read_references(references, len(inputs)) if references else []

    @staticmethod
    def _prompt(options: Options, row: int, ids: Array, labels: Array | None) -> Array:
        model = options.model
        if labels is not None and not model.is_seq2seq and (labels != IGNORE).any():
            answer = np.flatnonzero(labels != IGNORE)
            if answer[-1] - answer[0] >= len(answer):
                raise InputError(
                    f"Row {row} has several labelled spans, but one prompt gives one answer.\n"
                    "For evaluation, label the last turn alone, or give each turn a row."
                )
            ids = ids[: answer[0]]
            if len(ids) == 0:
                raise InputError(
                    f"Row {row} has a label on its first token, so it has no prompt.\nLabel the prompt -100."
                )
        longest = model.input_context if model.has_position_table else None
        _tasks.check_prompt(options, row, ids, longest, "Truncate it when tokenising.")
        return ids

    def _call_metrics(self, predictions: Array, label_ids: Array, inputs: Array) -> dict[str, Any]:
        function: Any = self.compute_metrics
        wanted = "inputs" in getattr(self.args, "include_for_metrics", ()) or getattr(
            self.args, "include_inputs_for_metrics", False
        )
        extra = {"compute_result": True} if getattr(self.args, "batch_eval_metrics", False) else {}
        with _argmax.refused(predictions):
            return dict(
                function(EvalPrediction(predictions.copy(), label_ids.copy(), inputs if wanted else None), **extra)
            )


def _stack(rows: Sequence[Any], filler: int) -> Array:
    table = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
