"""`evaluate`: rows in, predictions and scores out."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import safeops
from safeops._core.checks import require_count
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options
from safeops.evaluation.data import _chat, _data, _rows, _texts
from safeops.evaluation.data._data import Data
from safeops.evaluation.data._sources import Source
from safeops.evaluation.metrics import _metrics
from safeops.evaluation.run import _identity
from safeops.evaluation.run._folder import RESULTS, Folder
from safeops.evaluation.run._ranks import Ranks
from safeops.evaluation.run._runner import Runner


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    scores: dict[str, float]
    predictions: list[str] = field(repr=False)
    """In the order of the inputs, and as they were before `postprocess`."""
    hit_limit: list[bool] = field(repr=False)
    """For each row, whether its output was cut at its limit."""
    num_hit_limit: int
    num_empty: int
    """Predictions that are empty, or only white space."""
    num_truncated: int
    """Inputs that were cut, which happens only with `truncation=True`."""
    intervals: dict[str, tuple[float, float]]
    """95% intervals of the scores, if `bootstrap` was given."""
    signatures: dict[str, str] = field(repr=False)

    def summary(self) -> dict[str, Any]:
        """All but the rows, as strict JSON values: a score that is not finite becomes None."""

        def finite(value: float) -> float | None:
            return value if math.isfinite(value) else None

        return {
            "scores": {name: finite(value) for name, value in self.scores.items()},
            "intervals": {name: list(map(finite, ends)) for name, ends in self.intervals.items()},
            "signatures": self.signatures,
            "num_rows": len(self.predictions),
            "num_hit_limit": self.num_hit_limit,
            "num_empty": self.num_empty,
            "num_truncated": self.num_truncated,
        }


def evaluate(
    model: Any,
    tokenizer: Any,
    inputs: Iterable[Any],
    references: Iterable[Any] | None = None,
    *,
    metrics: Any = None,
    postprocess: Callable[[str], str] | None = None,
    prefix: str = "",
    chat: bool = False,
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
        prefix: Put before each input.
        chat: Take each string for a user's message, and put it through the chat template.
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
        data = _read(encoder, inputs, references, _metrics.needs_loss(named))
        if named and not data.references:
            raise InputError(f"{', '.join(named)} cannot be scored without references. Pass them, or no metrics.")
        if metrics is None and data.references:
            named = _metrics.resolve(_metrics.DEFAULT_METRICS)
        prepared.extend((encoder, data, named))
        return _identity.of_rows(data.prompts)

    if len(set(ranks.each(prepare))) > 1:
        raise InputError("The ranks were given different inputs.\nGive each all the rows, or pass distributed=False.")
    encoder, data, named = prepared
    options, words = encoder.options, encoder.tokenizer
    folder = None if output_dir is None else Folder(output_dir, data.inputs)
    runner = Runner(
        options=options,
        data=data,
        tokenizer=words,
        ranks=ranks,
        token_budget=token_budget,
        seed=seed,
        progress=progress,
        folder=folder,
    )
    with contextlib.ExitStack() as stack:
        if folder is not None:
            ranks.first(lambda: stack.enter_context(folder.claimed(_identity.Run(options, words, data.prompts, seed))))
        predictions, losses = runner.run()
        scores = runner.score(named, losses, postprocess, bootstrap)
        result = EvaluationResult(
            scores=scores.scores,
            predictions=[own.text for own in predictions],
            hit_limit=[own.hit_limit for own in predictions],
            num_hit_limit=sum(own.hit_limit for own in predictions),
            num_empty=sum(not own.text.strip() for own in predictions),
            num_truncated=encoder.truncated,
            intervals=scores.intervals,
            signatures=scores.signatures,
        )
        if folder is not None:
            settings = {
                "model": getattr(options.model.core, "name_or_path", ""),
                "generation_options": _identity.of_options(options, seed),
                **{"prefix": prefix, "truncation": truncation, "bootstrap": bootstrap, "seed": seed},
                **{"chat": encoder.chat.wraps_text, "system": system, "postprocess": postprocess is not None},
            }
            report = {**result.summary(), "settings": settings, "versions": _versions()}
            ranks.first(lambda: folder.write(RESULTS, report))
    return result


def _read(encoder: _texts.Encoder, inputs: Any, references: Any, needs_loss: bool) -> Data:
    options, source = encoder.options, Source("inputs", inputs)
    if not source:
        raise InputError("inputs is empty. Pass at least one row.")
    given = None if references is None else _texts.read_references(references, len(source))
    rows, answers, mappings = [], {}, []
    for number, value in enumerate(source):
        if isinstance(value, Mapping):
            rows.append(_mapping(encoder, source, number, value))
            mappings.append(number)
            if given is None and "labels" in rows[-1].tokens:
                answers[number] = _texts.reference_of(encoder.tokenizer, rows[-1].tokens["labels"])
        elif _chat.is_chat(value):
            row, turn = encoder.conversation(number, functools.partial(source.__getitem__, number))
            rows.append(row)
            if turn is not None and given is not None:
                raise InputError(
                    f"Row {number} ends with an assistant turn, and has a reference too.\nRemove one of them, or pass "
                    "continue_final_message=True if that turn is the start of the answer."
                )
            if turn is not None:
                answers[number] = _texts.check_text(f"The answer in row {number}", _chat.text_of(number, turn))
        else:
            rows.append(encoder.text(number, value))
    if 0 < len(answers) < len(rows):
        raise InputError(
            f"Row {min(answers)} holds its answer, as a final assistant turn or as labels, and row "
            f"{min(set(range(len(rows))) - answers.keys())} does not.\nGive every row an answer, or none."
        )
    is_teacher_forced, prompts = _data.forces_teacher(rows), list(rows)
    for number in mappings:
        prompts[number] = encoder.checked(_data.prompt_of(options, rows[number], is_teacher_forced))
    data = Data(inputs=source, prompts=prompts, references=given or list(answers.values()))
    for row, prompt, reference in zip(rows, prompts, data.references if needs_loss else (), strict=False):
        if "labels" in row.tokens:
            row = _data.scored_of(options, row, is_teacher_forced)
        else:
            row = _data.with_answer(
                options, prompt, encoder.answer(reference if isinstance(reference, str) else reference[0])
            )
        data.scored.append(_data.check_scored(options, row))
    return data


def _mapping(encoder: _texts.Encoder, source: Source, number: int, value: Mapping[str, Any]) -> _rows.Row:
    if encoder.prefix or encoder.chat.wraps_text or encoder.chat.continues:
        raise InputError(
            f"Row {number} is a mapping of model inputs, to which prefix and the chat options cannot be applied.\n"
            "Apply them when you tokenise."
        )
    model = encoder.options.model
    batch = functools.partial(_rows.as_batch, number, model=model)
    return _rows.read(number, batch(value), lambda: batch(source[number]), model)


def _versions() -> dict[str, str]:
    """Of the installed packages that a score can depend on."""
    found = {"safeops": safeops.__version__}
    for name in ("torch", "transformers", "sacrebleu", "jiwer"):
        with contextlib.suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
