"""The Trainer front."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Seq2SeqTrainer, Trainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from safeops._core.checks import Array, require_count
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation._model import UNSERVED_SHARDING, Model
from safeops.evaluation._options import Options
from safeops.evaluation.data import _texts
from safeops.evaluation.data._data import Data
from safeops.evaluation.data._rows import IGNORE, pad
from safeops.evaluation.decode import _processors
from safeops.evaluation.decode._stops import Stops
from safeops.evaluation.fronts import _argmax
from safeops.evaluation.fronts._trainer_data import Reader
from safeops.evaluation.metrics import _metrics
from safeops.evaluation.run import _teacher
from safeops.evaluation.run._ranks import Ranks
from safeops.evaluation.run._runner import Runner

_LIMITS = {"max_length", "max_new_tokens"}


class GenerationTrainer(Trainer):
    """A `transformers.Trainer` that evaluates by generating, in flat memory. It takes the same arguments.

    `compute_metrics` is a function of generated ids and labels, or the `metrics` of `evaluate`. For a
    decoder-only model the prompt is the leading part of a row that is labelled -100. To use it with TRL, derive a
    class from this one and `SFTTrainer`, in that order.

    Args:
        generate_kwargs: Options of `generate()`. `evaluate` and `predict` take more as keywords.
        reference_column: A column with the raw references for named metrics. Without it they are decoded
            from the labels, where what the tokenizer cannot spell becomes a letter that nothing matches.
        token_budget: As in `evaluate`.
        postprocess: As in `evaluate`, for named metrics.
        allow_argmax: Do not refuse a `compute_metrics` function that seems to be written for logits.
    """

    def __init__(
        self,
        *args: Any,
        generate_kwargs: dict[str, Any] | None = None,
        reference_column: str | None = None,
        token_budget: int | None = None,
        postprocess: Callable[[str], str] | None = None,
        allow_argmax: bool = False,
        **kwargs: Any,
    ) -> None:
        if "tokenizer" in kwargs and "tokenizer" not in inspect.signature(Trainer.__init__).parameters:
            kwargs["processing_class"] = kwargs.pop("tokenizer")
        self._num_dropped = 0
        super().__init__(*args, **kwargs)
        self.generate_kwargs, self.reference_column = dict(generate_kwargs or {}), reference_column
        self.token_budget = None if token_budget is None else require_count("token_budget", token_budget, 1)
        self.postprocess, self.allow_argmax = postprocess, allow_argmax
        self._call_options: dict[str, Any] = {}
        self._source: Any = None
        if self.preprocess_logits_for_metrics is not None:
            _argmax.refuse("preprocess_logits_for_metrics is set")
        if self._named_metrics() and self._find_tokenizer() is None:
            raise InputError("Named metrics need a tokenizer. Pass it to the Trainer or to its data collator.")
        if postprocess is not None and not (callable(postprocess) and self._named_metrics()):
            raise InputError(
                "postprocess is a function of the text that named metrics get. Name some, or leave it out."
            )
        if getattr(self, "is_fsdp_enabled", False) and not getattr(self.accelerator, "is_fsdp2", False):
            raise UnsupportedError(UNSERVED_SHARDING)
        self._take_generation_config()
        options = self._options()  # A bad option should not wait for the first evaluation.
        _processors.check(options)
        Stops(options.eos, options.stop_strings, self._find_tokenizer())

    def _take_generation_config(self) -> None:
        """As in Seq2SeqTrainer it replaces the model's, and so is saved with the model."""
        if (given := getattr(self.args, "generation_config", None)) is not None:
            model, config = Model(self.model), Seq2SeqTrainer.load_generation_config(given)
            model.module.generation_config = model.core.generation_config = config
        self._configured = self.model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        strategy = getattr(self.args, "eval_strategy", None) or getattr(self.args, "evaluation_strategy", "no")
        generates = self.compute_metrics is not None and not self.args.prediction_loss_only
        if self.eval_dataset is not None and (generates or strategy != "no"):
            # What cannot be evaluated is refused now. A collator's random draws must not change the training.
            with torch.random.fork_rng([]):
                for dataset in (
                    self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
                ):
                    if not hasattr(dataset, "__next__"):
                        self._read(dataset, self._options(), generates)
        return super().train(*args, **kwargs)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **options: Any,
    ) -> dict[str, float]:
        return self._call(super().evaluate, options, eval_dataset, ignore_keys, metric_key_prefix)  # type: ignore[no-any-return]

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test", **options: Any
    ) -> Any:
        return self._call(super().predict, options, test_dataset, ignore_keys, metric_key_prefix)

    def _call(self, method: Callable[..., Any], options: dict[str, Any], *arguments: Any) -> Any:
        before = self._source, self._call_options, self._num_dropped
        self._call_options = self._call_options | options
        if not isinstance(arguments[0], str | None):
            self._num_dropped = 0
        try:
            return method(*arguments)
        finally:
            self._source, self._call_options, self._num_dropped = before

    # A data loader's own data set has lost the columns that the model does not take.
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        self._source = (
            own[eval_dataset] if isinstance(eval_dataset, str) else own if eval_dataset is None else eval_dataset
        )
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._source = test_dataset
        return super().get_test_dataloader(test_dataset)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's method, which drops a row whose answer lies past `max_length`."""
        prepared = super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]
        if kwargs.get("dataset_name", args[-1] if args else None) != "train" and hasattr(prepared, "__len__"):
            self._num_dropped += max(len(dataset) - len(prepared), 0)
        return prepared

    def _named_metrics(self) -> dict[str, Any]:
        is_named = self.compute_metrics is not None and not callable(self.compute_metrics)
        return _metrics.resolve(self.compute_metrics) if is_named else {}

    def _find_tokenizer(self) -> Any:
        own = self.processing_class if hasattr(self, "processing_class") else getattr(self, "tokenizer", None)
        return _texts.tokenizer_in(own) or _texts.tokenizer_in(self.data_collator)

    def _options(self) -> Options:
        if self.model is not self._configured:  # As after model_init.
            self._take_generation_config()
        arguments = {name: getattr(self.args, f"generation_{name}", None) for name in ("max_length", "num_beams")}
        given: dict[str, Any] = {}
        for layer in (arguments, self.generate_kwargs, self._call_options):
            layer = {name: own for name, own in layer.items() if own is not None or name not in {*arguments, *_LIMITS}}
            given = {
                name: own for name, own in given.items() if not (name in _LIMITS and _LIMITS & layer.keys())
            } | layer
        return Options(Model(self.model), given)

    def _overrides_loss(self) -> bool:
        stock = Trainer.compute_loss, Trainer.prediction_step, Seq2SeqTrainer.prediction_step
        return any(getattr(own, "__func__", None) not in stock for own in (self.compute_loss, self.prediction_step))

    def _has_own_loss(self, runner: Runner) -> bool:
        """Whether the loss may be anything but cross-entropy, which only the Trainer's own loop can follow."""
        model, pad_id = runner.options.model, runner.options.pad
        in_model = not model.is_stock or "_loss_function" in vars(model.core)
        in_model = in_model or getattr(model.config, "output_router_logits", False)
        if in_model or self._overrides_loss() or getattr(self, "compute_loss_func", None):
            return True
        if self.args.label_smoothing_factor:  # The Trainer then computes the loss from the logits.
            return False
        with self.accelerator.autocast():
            return any(runner.ranks.each(lambda: _teacher.differs_from_models(model, runner.data.scored, pad_id)))

    def _read(self, dataset: Any, options: Options, generates: bool) -> Data:
        if generates and self._num_dropped:
            raise InputError(
                f"TRL packed or dropped {self._num_dropped} evaluation rows, so their answers cannot be scored.\n"
                "Pass eval_packing=False, and a max_length that leaves every row some of its answer."
            )
        reader = Reader(
            options=options,
            collate=self._get_collator_with_removed_columns(self.data_collator),
            tokenizer=self._find_tokenizer(),
            reference_column=self.reference_column,
            drops_unknown=options.model.is_stock and self._overrides_loss(),
            reads_raw_text=any(cls.__module__.startswith("trl.") for cls in type(self).__mro__),
        )
        return reader.read(dataset, generates, needs_references=generates and bool(self._named_metrics()))

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        args: Any = self.args
        self._set_up(description)
        self.callback_handler.eval_dataloader = dataloader
        generates = not (args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        options, tokenizer, prefix = self._options(), self._find_tokenizer(), f"{metric_key_prefix}_"
        data = self._read(dataloader.dataset if self._source is None else self._source, options, generates)
        named = self._named_metrics() if data.references and generates else {}
        named = {name: own for name, own in named.items() if data.scored or own not in _metrics.LOSS_METRICS}
        metrics: dict[str, Any] = {}
        runner = Runner(
            options=options,
            data=data,
            tokenizer=tokenizer,
            ranks=Ranks(distributed=True),
            token_budget=self.token_budget,
            seed=args.seed,
            progress=not args.disable_tqdm,
        )
        if data.scored and self._has_own_loss(runner):
            stock = super().evaluation_loop(dataloader, description, True, ignore_keys, metric_key_prefix)
            metrics["loss"] = (stock.metrics or {})[f"{prefix}loss"]
        elif data.scored and args.label_smoothing_factor:
            smoothed = replace(runner, data=replace(data, prompts=[]), label_smoothing=args.label_smoothing_factor)
            with self.accelerator.autocast():
                metrics |= smoothed.score({"loss": "loss"}, smoothed.run()[1]).scores
        if metrics:  # The plain loss is then only for those who ask, as perplexity does.
            named.pop("loss", None)
            if not (_metrics.needs_loss(named) or self._is_included("loss")):
                runner.data = replace(data, scored=[])
        elif data.scored:
            named = {"loss": "loss"} | named
        with self.accelerator.autocast():
            generated, losses = runner.run()

        metrics |= runner.score(named, losses, self.postprocess).scores
        predictions, label_ids = None, pad(data.labels, IGNORE) if data.labels else None
        if generates:
            # The filler must be one that decoding skips.
            special = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
            filler = next((n for n in special if n is not None), options.pad)
            predictions = pad([own.tokens for own in generated if own.tokens is not None], filler)
            metrics["num_hit_limit"] = sum(own.hit_limit for own in generated)
            if label_ids is not None and callable(self.compute_metrics):
                with runner.keeping_predictions():
                    metrics |= self._call_metrics(predictions, label_ids, data, losses, options)
        metrics = {prefix + name.removeprefix(prefix): own for name, own in denumpify_detensorize(metrics).items()}
        return EvalLoopOutput(predictions, label_ids, metrics, len(data.inputs))  # type: ignore[arg-type]

    def _set_up(self, description: str) -> None:
        """What the stock loop does before its first batch."""
        args: Any = self.args
        if self.is_deepspeed_enabled or getattr(self, "is_fsdp_enabled", False):
            # The stock loop, over no rows, sets the engine up if training has not.
            super().evaluation_loop(torch.utils.data.DataLoader([]), description)  # type: ignore[arg-type]
        if not self.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
            model: Any = self.model
            model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
        if callable(getattr(self.optimizer, "eval", None)):  # Schedule-free optimizers swap in their average.
            self.optimizer.eval()  # type: ignore[union-attr]

    def _is_included(self, name: str) -> bool:
        is_old_flag = name == "inputs" and getattr(self.args, "include_inputs_for_metrics", False)
        return bool(is_old_flag or name in getattr(self.args, "include_for_metrics", ()))

    def _call_metrics(
        self, predictions: Array, label_ids: Array, data: Data, losses: list[tuple[float, int]], options: Options
    ) -> dict[str, Any]:
        function: Any = self.compute_metrics
        asked: dict[str, Any] = {}
        if self._is_included("inputs"):
            rows, main = data.scored or data.prompts, options.model.core.main_input_name
            is_media = main in rows[0].shapes
            asked["inputs"] = (
                torch.cat([row.load()[main] for row in rows]).float().numpy(force=True)
                if is_media
                else pad([row.ids for row in rows], options.pad)
            )
        if self._is_included("loss"):
            asked["losses"] = np.array([loss / max(count, 1) for loss, count in losses])
        extra = {"compute_result": True} if getattr(self.args, "batch_eval_metrics", False) else {}

        def call(ids: Array) -> dict[str, Any]:
            return dict(function(EvalPrediction(ids, label_ids.copy(), **asked), **extra))

        ids = predictions.copy()
        return call(ids) if self.allow_argmax else _argmax.call_refusing_argmax(function, call, ids)
