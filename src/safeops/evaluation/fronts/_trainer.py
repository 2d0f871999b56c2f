"""The Trainer front."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Seq2SeqTrainer, Trainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from safeops._core.checks import Array, require_count
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation import _threads
from safeops.evaluation._model import UNSERVED_SHARDING, Model
from safeops.evaluation._options import Options
from safeops.evaluation.data import _texts
from safeops.evaluation.data._data import Data
from safeops.evaluation.data._rows import IGNORE, pad
from safeops.evaluation.decode import _processors
from safeops.evaluation.decode._stops import Stops
from safeops.evaluation.fronts import _argmax, _probe, _trainer_loss
from safeops.evaluation.fronts._trainer_data import Reader
from safeops.evaluation.metrics import _metrics, _normalize
from safeops.evaluation.run import _teacher
from safeops.evaluation.run._ranks import Ranks
from safeops.evaluation.run._runner import Runner
from safeops.evaluation.run._teacher import Loss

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
        normalize: As in `evaluate`, for named metrics.
        allow_argmax: Do not check whether a `compute_metrics` function was written for logits. The check calls it
            beforehand on a tiny made-up input, as ids and as one-hot logits.
    """

    def __init__(
        self,
        *args: Any,
        generate_kwargs: dict[str, Any] | None = None,
        reference_column: str | None = None,
        token_budget: int | None = None,
        postprocess: Callable[[str], str] | None = None,
        normalize: str | Callable[[str], str] | None = None,
        allow_argmax: bool = False,
        **kwargs: Any,
    ) -> None:
        if "tokenizer" in kwargs and "tokenizer" not in inspect.signature(Trainer.__init__).parameters:
            kwargs["processing_class"] = kwargs.pop("tokenizer")
        self._num_dropped = 0
        super().__init__(*args, **kwargs)
        self.generate_kwargs, self.reference_column = dict(generate_kwargs or {}), reference_column
        self.token_budget = None if token_budget is None else require_count("token_budget", token_budget, 1)
        self.postprocess, self.normalize, self.allow_argmax = postprocess, normalize, allow_argmax
        self._probed: Any = None
        self._predicts = False
        self._call_options: dict[str, Any] = {}
        self._source: Any = None
        if self.preprocess_logits_for_metrics is not None:
            _argmax.refuse("preprocess_logits_for_metrics is set")
        if _metrics.needs_text(self._named_metrics()) and self._find_tokenizer() is None:
            raise InputError("Named metrics need a tokenizer. Pass it to the Trainer or to its data collator.")
        if postprocess is not None and not (callable(postprocess) and self._named_metrics()):
            raise InputError(
                "postprocess is a function of the text that named metrics get. Name some, or leave it out."
            )
        if _normalize.resolve(normalize) and not _metrics.needs_text(self._named_metrics()):
            raise InputError("normalize is for named metrics of text. Name some, or leave it out.")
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
        scores = self.compute_metrics is not None and not self.args.prediction_loss_only
        generates = scores and self._needs_text()
        if self.eval_dataset is not None and (scores or strategy != "no"):
            # What cannot be evaluated is refused now. A collator's random draws must not change the training.
            with _threads.RANDOM_STATE, torch.random.fork_rng([]):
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
        return self._call(super().evaluate, False, options, eval_dataset, ignore_keys, metric_key_prefix)  # type: ignore[no-any-return]

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test", **options: Any
    ) -> Any:
        return self._call(super().predict, True, options, test_dataset, ignore_keys, metric_key_prefix)

    def _call(self, method: Callable[..., Any], predicts: bool, options: dict[str, Any], *arguments: Any) -> Any:
        model: Any = self.model
        with _threads.exclusive(model):
            before = self._source, self._call_options, self._num_dropped, self._predicts
            self._call_options, self._predicts = self._call_options | options, predicts
            if not isinstance(arguments[0], str | None):
                self._num_dropped = 0
            try:
                return method(*arguments)
            finally:
                self._source, self._call_options, self._num_dropped, self._predicts = before

    # A data loader's own data set has lost the columns that the model does not take.
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        stored: Any = self.eval_dataset
        self._source = (
            stored[eval_dataset] if isinstance(eval_dataset, str) else stored if eval_dataset is None else eval_dataset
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

    def _needs_text(self) -> bool:
        named = self._named_metrics()
        return self._predicts or not named or _metrics.needs_text(named)

    def _find_tokenizer(self) -> Any:
        holder = self.processing_class if hasattr(self, "processing_class") else getattr(self, "tokenizer", None)
        return _texts.tokenizer_in(holder) or _texts.tokenizer_in(self.data_collator)

    def _options(self) -> Options:
        if self.model is not self._configured:  # As after model_init.
            self._take_generation_config()
        arguments = {name: getattr(self.args, f"generation_{name}", None) for name in ("max_length", "num_beams")}
        given: dict[str, Any] = {}
        for layer in (arguments, self.generate_kwargs, self._call_options):
            layer = {
                name: value for name, value in layer.items() if value is not None or name not in {*arguments, *_LIMITS}
            }
            given = {
                name: value for name, value in given.items() if not (name in _LIMITS and _LIMITS & layer.keys())
            } | layer
        return Options(Model(self.model), given)

    def _overrides_loss(self) -> bool:
        stock = Trainer.compute_loss, Trainer.prediction_step, Seq2SeqTrainer.prediction_step
        return any(
            getattr(method, "__func__", None) not in stock for method in (self.compute_loss, self.prediction_step)
        )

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
        data = reader.read(dataset, generates, generates and _metrics.needs_text(self._named_metrics()))
        is_new = callable(self.compute_metrics) and self.compute_metrics != self._probed
        if generates and data.labels and is_new and not self.allow_argmax:
            self._probe(data, options)
        return data

    def _probe(self, data: Data, options: Options) -> None:
        tokenizer, vocabulary = self._find_tokenizer(), options.model.vocabulary
        known = np.unique(np.concatenate(data.labels[:64])).tolist()
        # Words, since a metric may drop special tokens and punctuation.
        words = (n for n in known if n >= 0 and (tokenizer.decode([n]).strip().isalnum() if tokenizer else n > 2))
        tokens = list(dict.fromkeys([*itertools.islice(words, 2), 3, 4]))[:2]

        def call(predictions: Array, labels: Array) -> Any:
            asked = {"inputs": labels.copy(), "losses": np.ones(len(labels))}
            return self._compute(predictions, labels, {name: asked[name] for name in self._included()})

        answers, labels = self._tables([row[row != IGNORE] for row in data.labels], data.labels, options)
        assert labels is not None
        if _probe.reads_logits(call, tokens, max(vocabulary or 0, max(tokens) + 1), answers, labels):
            _argmax.refuse("compute_metrics was written for logits, as a trial call shows")
        self._probed = self.compute_metrics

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
        scores = not (args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        generates = scores and self._needs_text()
        options, tokenizer, prefix = self._options(), self._find_tokenizer(), f"{metric_key_prefix}_"
        data = self._read(dataloader.dataset if self._source is None else self._source, options, generates)
        named = {
            name: metric
            for name, metric in (self._named_metrics() if scores else {}).items()
            if (data.scored if metric in _metrics.LOSS_METRICS else data.references)
        }
        runner = Runner(
            options=options,
            data=data,
            tokenizer=tokenizer,
            ranks=Ranks(distributed=True),
            token_budget=self.token_budget,
            seed=args.seed,
            progress=not args.disable_tqdm,
        )

        def stock_loss() -> float:
            stock = super(GenerationTrainer, self).evaluation_loop(
                dataloader, description, True, ignore_keys, metric_key_prefix
            )
            return (stock.metrics or {})[f"{prefix}loss"]

        needs_rows = _metrics.needs_loss({name: metric for name, metric in named.items() if name != "loss"})
        metrics, losses = self._loss(runner, stock_loss, needs_rows or "losses" in self._included())
        with self.accelerator.autocast():
            runner.data = replace(data, scored=[])
            generated = runner.run()[0]

        named = {name: metric for name, metric in named.items() if (name, metric) != ("loss", "loss")}
        metrics |= runner.score(named, losses, self.postprocess, _normalize.resolve(self.normalize, tokenizer)).scores
        predictions, label_ids = None, pad(data.labels, IGNORE) if data.labels else None
        if generates:
            predictions, label_ids = self._tables([row.tokens for row in generated], data.labels, options)
            metrics["num_hit_limit"] = sum(row.hit_limit for row in generated)
            if label_ids is not None and callable(self.compute_metrics):
                with runner.keeping_predictions():
                    metrics |= self._call_metrics(predictions, label_ids, data, losses, options)
        metrics = {prefix + name.removeprefix(prefix): value for name, value in denumpify_detensorize(metrics).items()}
        return EvalLoopOutput(predictions, label_ids, metrics, len(data.inputs))  # type: ignore[arg-type]

    def _loss(
        self, runner: Runner, stock_loss: Callable[[], float], needs_rows: bool
    ) -> tuple[dict[str, Any], list[Loss]]:
        """`eval_loss`, and each row's plain cross-entropy if that is needed or was made on the way."""
        if not runner.data.scored:
            return {}, []
        plain = replace(runner, data=replace(runner.data, prompts=[]))
        ours = replace(plain, label_smoothing=self.args.label_smoothing_factor)
        watched = _trainer_loss.watched(self, stock_loss, runner) if self._has_own_loss(runner) else None
        with self.accelerator.autocast():
            if watched is None:
                losses = ours.run()[1]
                loss = _teacher.mean(runner.options.model, losses, with_balancing=False)
            else:
                loss, losses = _trainer_loss.over_all_rows(ours, watched[1]) or (watched[0], [])
            if needs_rows and (ours.label_smoothing or not losses):
                losses = plain.run()[1]
        return {"loss": loss}, losses

    def _tables(self, generated: list[Any], labels: list[Array], options: Options) -> tuple[Array, Array | None]:
        """Predictions and labels in one width, which for an encoder-decoder is at least Seq2SeqTrainer's."""
        width = max(map(len, [*generated, *labels]))
        if options.model.is_seq2seq:
            config = options.model.module.generation_config
            longest = 1 + max(map(len, generated))  # With the start token, which Seq2SeqTrainer keeps.
            width = max(width, longest, config.max_length or 20, (config.max_new_tokens or 0) + 1)
        # The filler must be one that decoding skips.
        special = (getattr(self._find_tokenizer(), name, None) for name in ("pad_token_id", "eos_token_id"))
        filler = next((n for n in special if n is not None), options.pad)
        return pad(generated, filler, width=width), pad(labels, IGNORE, width=width) if labels else None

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

    def _included(self) -> list[str]:
        """The optional fields of `EvalPrediction` that the arguments ask for."""
        asked = {*getattr(self.args, "include_for_metrics", ())}
        asked |= {"inputs"} if getattr(self.args, "include_inputs_for_metrics", False) else set()
        return [field for name, field in (("inputs", "inputs"), ("loss", "losses")) if name in asked]

    def _compute(self, predictions: Array, label_ids: Array, asked: dict[str, Any]) -> Any:
        function: Any = self.compute_metrics
        extra = {"compute_result": True} if getattr(self.args, "batch_eval_metrics", False) else {}
        return function(EvalPrediction(predictions, label_ids, **asked), **extra)

    def _call_metrics(
        self, predictions: Array, label_ids: Array, data: Data, losses: list[Loss], options: Options
    ) -> dict[str, Any]:
        asked: dict[str, Any] = {}
        if "inputs" in self._included():
            rows, main = data.scored or data.prompts, options.model.core.main_input_name
            is_media = main in rows[0].shapes
            asked["inputs"] = (
                torch.cat([row.load()[main] for row in rows]).float().numpy(force=True)
                if is_media
                else pad([row.ids for row in rows], options.pad)
            )
        if "losses" in self._included():
            asked["losses"] = np.array([loss.total / max(loss.tokens, 1) for loss in losses])

        def call(ids: Array) -> dict[str, Any]:
            return dict(self._compute(ids, label_ids.copy(), asked))

        ids = predictions.copy()
        return call(ids) if self.allow_argmax else _argmax.call_refusing_argmax(call, ids)
