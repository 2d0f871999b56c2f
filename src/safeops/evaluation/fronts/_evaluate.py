"""`evaluate`: rows in, predictions and scores out."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from safeops._core.checks import require_count
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation import _threads
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options
from safeops.evaluation.data import _chat, _inputs, _texts
from safeops.evaluation.metrics import _metrics, _normalize
from safeops.evaluation.metrics._scores import Scores
from safeops.evaluation.run import _identity
from safeops.evaluation.run._folder import Folder
from safeops.evaluation.run._ranks import Ranks
from safeops.evaluation.run._runner import Runner


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(Scores):
    predictions: list[str] = field(repr=False)
    """In the order of the inputs, and as they were before `postprocess`."""
    hit_limit: list[bool] = field(repr=False)
    """For each row, whether its output was cut at its limit."""
    num_hit_limit: int
    num_empty: int
    """Predictions that are empty, or only white space."""
    num_truncated: int
    """Inputs that were cut, which happens only with `truncation=True`."""

    def summary(self) -> dict[str, Any]:
        """All but the rows, as strict JSON values: a score that is not finite becomes None."""
        return (
            super().summary()
            | ({"num_rows": len(self.predictions)} if self.predictions else {})
            | {
                "num_hit_limit": self.num_hit_limit,
                "num_empty": self.num_empty,
                "num_truncated": self.num_truncated,
            }
        )


def evaluate(
    model: Any,
    tokenizer: Any,
    inputs: Iterable[Any],
    references: Iterable[Any] | None = None,
    *,
    metrics: Any = None,
    postprocess: Callable[[str], str] | None = None,
    normalize: str | Callable[[str], str] | None = None,
    loss_only: bool = False,
    prefix: str = "",
    chat: bool | None = None,
    system: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    continue_final_message: bool = False,
    output_dir: str | os.PathLike[str] | None = None,
    token_budget: int | None = None,
    truncation: bool = False,
    max_input_tokens: int | None = None,
    bootstrap: int = 0,
    seed: int = 0,
    progress: bool = True,
    distributed: bool = True,
    **generate_kwargs: Any,
) -> EvaluationResult:
    """Generate for each input as `generate()` would for it alone, and score the text.

    Args:
        model: An encoder-decoder or decoder-only transformers model. Its mode is restored afterwards.
        tokenizer: Its tokenizer or processor, which is not modified and needs no pad token.
        inputs: For each row a string, a list of chat messages, or a mapping of model inputs.
        references: A string, or a list of strings, for each row. Without them, a chat's final assistant turn
            or a mapping's labels serve; failing those, there are no scores.
        metrics: Names, sacrebleu metrics and `function(predictions, references)`s, or a dict that names
            them. BLEU and chrF by default.
        postprocess: Changes each prediction before the metrics see it.
        normalize: Changes predictions and references alike, after that: a function, or "lower", "squad",
            "whisper_basic" or "whisper_english".
        loss_only: Generate nothing, for metrics that are only "loss" or "perplexity". That goes without saying
            where rows have no prompt: plain text with no references, or labels on every token.
        prefix: Put before each input.
        chat: Take each string for a user's message, and put it through the chat template. If the tokenizer
            has a template and a string has not been through it, this must be True or False.
        system: A system message for every row. It implies `chat`.
        chat_template_kwargs: For the template. They imply `chat`.
        continue_final_message: Continue a chat's final assistant turn, which otherwise stays out of the prompt.
        output_dir: Record rows there as they finish. The same call then resumes.
        token_budget: The input and expected output tokens in a batch. It changes speed and memory only.
        truncation: Cut inputs that are too long for the model, where the default is an error.
        max_input_tokens: What is too long, in place of the model's own limit.
        bootstrap: Resamples for 95% intervals.
        seed: For those, and with a row's number for its sampling.
        progress: Show a bar on standard error.
        distributed: Under torchrun or accelerate, every rank makes this call and they share the rows.
            Pass False to evaluate on one rank alone.
        **generate_kwargs: Any option of `generate()`.

    Raises:
        InsufficientMemoryError: One row does not fit. On this error and on any other that comes once generation
            has begun, a metric's included, `predictions` maps the finished rows to their text.
    """
    ranks = Ranks(distributed)
    prepared: list[Any] = []

    def prepare() -> str:
        for name, value in (("token_budget", token_budget), ("max_input_tokens", max_input_tokens)):
            require_count(name, 1 if value is None else value, 1)
        require_count("bootstrap", bootstrap)
        require_count("seed", seed)
        if not (postprocess is None or callable(postprocess)):
            raise InputError(f"postprocess is a {type(postprocess).__name__}. Pass a function from text to text.")
        options = Options(Model(model), generate_kwargs)
        if options.model.is_sharded and output_dir is not None:
            raise UnsupportedError(
                "A run folder identifies the weights, and no rank holds all of a sharded model's.\n"
                "Leave output_dir out, or evaluate a saved checkpoint."
            )
        style = _chat.Chat.of(chat, system, chat_template_kwargs, continue_final_message)
        encoder = _texts.Encoder(tokenizer, options, style, prefix, max_input_tokens, truncation)
        named = _metrics.resolve(() if metrics is None else metrics)
        normalizer = _normalize.resolve(normalize, encoder.tokenizer)
        has_text_metrics = metrics is None or _metrics.needs_text(named)
        if loss_only and (has_text_metrics or not named):
            raise InputError('loss_only=True generates no text to score. Name only "loss" or "perplexity".')
        data, generates = _inputs.read(
            encoder, inputs, references, _metrics.needs_loss(named), has_text_metrics, not loss_only
        )
        if named and not (data.references or (data.scored and not has_text_metrics)):
            raise InputError(f"{', '.join(named)} cannot be scored without references. Pass them, or no metrics.")
        if metrics is None and data.references:
            named = _metrics.resolve(_metrics.DEFAULT_METRICS)
        if (normalizer or postprocess) and not _metrics.needs_text(named):
            name = "normalize" if normalizer else "postprocess"
            raise InputError(f"{name} is for metrics of text, and there are none. Pass some, or leave it out.")
        if bootstrap and not named:
            raise InputError("bootstrap is for scores, and there are no metrics. Pass some, or leave it out.")
        folder = None if output_dir is None else Folder(output_dir, data.texts)
        prepared.extend((encoder, data, generates, named, normalizer, folder))
        return _identity.of_rows(data.prompts)

    if len(set(ranks.each(prepare))) > 1:
        raise InputError("The ranks were given different inputs.\nGive each all the rows, or pass distributed=False.")
    encoder, data, generates, named, normalizer, folder = prepared
    options, words = encoder.options, encoder.tokenizer
    runner = Runner(
        options=options,
        data=data if generates else replace(data, prompts=[]),
        tokenizer=words,
        ranks=ranks,
        token_budget=token_budget,
        seed=seed,
        progress=progress,
        folder=folder,
    )
    with contextlib.ExitStack() as stack:
        if folder is not None:
            stack.enter_context(_threads.exclusive(options.model.module))  # Its state is read, too.
            ranks.first(lambda: stack.enter_context(folder.claimed(_identity.Run(options, words, data.prompts, seed))))
        predictions, losses = runner.run()
        scores = runner.score(named, losses, postprocess, normalizer, bootstrap)
        result = EvaluationResult(
            **vars(scores),
            predictions=[prediction.text for prediction in predictions],
            hit_limit=[prediction.hit_limit for prediction in predictions],
            num_hit_limit=sum(prediction.hit_limit for prediction in predictions),
            num_empty=sum(not prediction.text.strip() for prediction in predictions),
            num_truncated=encoder.truncated,
        )
        if folder is not None:
            settings = {
                "model": getattr(options.model.core, "name_or_path", ""),
                "generation_options": _identity.of_options(options, seed),
                **{"prefix": prefix, "truncation": truncation, "bootstrap": bootstrap, "seed": seed},
                **{"chat": encoder.chat.wraps_text, "system": system, "postprocess": postprocess is not None},
            }
            settings["normalize"] = normalizer and normalizer.name
            columns = {"prediction": result.predictions, "reference": data.references}
            ranks.first(lambda: folder.write_scores(result, settings, **columns))
    return result
