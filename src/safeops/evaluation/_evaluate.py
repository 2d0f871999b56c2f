"""`evaluate`: text in, predictions and scores out."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import safeops
from safeops._core.checks import Array, require_count
from safeops.errors import InputError, InsufficientMemoryError, UnsupportedError
from safeops.evaluation import _identity, _metrics, _tasks, _texts
from safeops.evaluation._chat import Chat
from safeops.evaluation._folder import LOSSES, PREDICTIONS, RESULTS, Folder
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options
from safeops.evaluation._ranks import Ranks

DEFAULT_METRICS = ("bleu", "chrf")


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    scores: dict[str, float]
    predictions: list[str] = field(repr=False)
    """In the order of the inputs."""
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
    prefix: str = "",
    chat: bool = False,
    system: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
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
        tokenizer: Its tokenizer, which is not modified and needs no pad token.
        inputs: A string, or a list of chat messages, for each row.
        references: A string, or a list of strings, for each row. Without them there are no scores.
        metrics: Names, sacrebleu metrics and `function(predictions, references)`s, or a dict that names
            them. BLEU and chrF by default.
        prefix: Put before each input.
        chat: Take each string for a user's message, and put it through the chat template.
        system: A system message for every row. It implies `chat`.
        chat_template_kwargs: For the template. They imply `chat`.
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
        InsufficientMemoryError: One row does not fit. Its `predictions` maps finished rows to their text.
    """
    ranks = Ranks(distributed)
    prepared: list[_Run] = []

    def prepare() -> dict[str, Any]:
        for name, value in (("token_budget", token_budget), ("max_input_tokens", max_input_tokens)):
            require_count(name, 1 if value is None else value, 1)
        require_count("bootstrap", bootstrap)
        options = Options(Model(model), generate_kwargs)
        if options.model.is_sharded and output_dir is not None:
            raise UnsupportedError(
                "A run folder identifies the weights, and no rank holds all of a sharded model's.\n"
                "Leave output_dir out, or evaluate a saved checkpoint."
            )
        encoder = _texts.Encoder(
            tokenizer, options, prefix, max_input_tokens, truncation, Chat.of(chat, system, chat_template_kwargs, False)
        )
        prepared.append(_Run(ranks, encoder, inputs, references, metrics, require_count("seed", seed), output_dir))
        return prepared[0].identity

    identities = ranks.each(prepare)
    run = prepared[0]
    if any(other["inputs"] != run.identity["inputs"] for other in identities):
        raise InputError("The ranks were given different inputs.\nGive each all the rows, or pass distributed=False.")

    with contextlib.ExitStack() as stack, ranks.evaluating(run.options.model):
        if (folder := run.folder) is not None:
            weights = {"weights": ranks.first(lambda: _identity.of_weights(run.options.model.module))}
            ranks.first(lambda: stack.enter_context(folder.claimed(weights | run.identity)))
        predictions, hit_limit = run.generate(token_budget, progress)
        corpus = _metrics.Corpus(
            predictions=predictions,
            references=run.references,
            losses=run.losses(token_budget, progress),
            inputs=run.inputs,
        )
        scores = ranks.first(lambda: _metrics.score(run.metrics, corpus, bootstrap, seed))
        result = EvaluationResult(
            scores=scores.scores,
            predictions=predictions,
            hit_limit=hit_limit,
            num_hit_limit=sum(hit_limit),
            num_empty=sum(not text.strip() for text in predictions),
            num_truncated=run.encoder.truncated,
            intervals=scores.intervals,
            signatures=scores.signatures,
        )
        if folder is not None:
            settings = {
                "model": getattr(run.options.model.core, "name_or_path", ""),
                "generation_options": run.identity["generation_options"],
                **{"prefix": prefix, "truncation": truncation, "bootstrap": bootstrap, "seed": seed},
            }
            report = {**result.summary(), "settings": settings, "versions": _versions()}
            ranks.first(lambda: folder.write(RESULTS, report))
    return result


def _versions() -> dict[str, str]:
    """Of the installed packages that a score can depend on."""
    found = {"safeops": safeops.__version__}
    for name in ("torch", "transformers", "sacrebleu", "jiwer"):
        with contextlib.suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


class _Run:
    """The checked rows of one call, and the folder's record of them."""

    def __init__(
        self,
        ranks: Ranks,
        encoder: _texts.Encoder,
        inputs: Any,
        references: Any,
        metrics: Any,
        seed: int,
        output_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.ranks, self.encoder, self.options, self.seed = ranks, encoder, encoder.options, seed
        self.metrics = _metrics.resolve(
            metrics if metrics is not None else () if references is None else DEFAULT_METRICS
        )
        if self.metrics and references is None:
            raise InputError(
                f"{', '.join(self.metrics)} cannot be scored without references. Pass them, or no metrics."
            )
        self.inputs = _texts.read_inputs(inputs)
        self.references = [] if references is None else _texts.read_references(references, len(self.inputs))
        self.prompts = [encoder.prompt(row, value) for row, value in enumerate(self.inputs)]
        self.firsts = [own if isinstance(own, str) else own[0] for own in self.references]
        self.scored: list[tuple[Array, Array]] = []
        if _metrics.needs_loss(self.metrics):
            self.scored = [encoder.scored(row, self.prompts[row], text) for row, text in enumerate(self.firsts)]
        self.folder = None if output_dir is None else Folder(output_dir)
        self.identity: dict[str, Any] = {"inputs": _identity.of_prompts(self.prompts)}
        if self.folder is not None:
            options = self.options.identity | ({"seed": seed} if self.options.samples else {})
            self.identity["generation_options"] = _identity.describe(options)

    def _stored(self, name: str, **fields: type) -> list[dict[str, Any]]:
        if (folder := self.folder) is None:
            return []
        records = self.ranks.first(lambda: list(folder.read(name, {"index": int, **fields})))
        return [record for record in records if 0 <= record["index"] < len(self.inputs)]

    def _missing(self, done: dict[int, Any]) -> list[int]:
        return [row for row in range(len(self.inputs)) if row not in done]

    def generate(self, budget: int | None, progress: bool) -> tuple[list[str], list[bool]]:
        stored = self._stored(PREDICTIONS, prediction=str, hit_limit=bool)
        done = {record["index"]: (record["prediction"], record["hit_limit"]) for record in stored}
        tokenizer = self.encoder.tokenizer
        tokens = _tasks.generation(self.options, self.prompts, self._missing(done), tokenizer, self.seed, budget)

        def compute(rows: list[int], more: bool) -> list[tuple[str, bool] | None]:
            return [
                None if own is None else (tokenizer.decode(own.tokens, skip_special_tokens=True), own.hit_limit)
                for own in tokens.compute(rows, more)
            ]

        def record(new: dict[int, tuple[str, bool]]) -> None:
            assert self.folder is not None
            lines = (
                {"index": row, "input": self.inputs[row], "prediction": text, "hit_limit": cut}
                for row, (text, cut) in new.items()
            )
            self.folder.append(PREDICTIONS, lines)

        task: Any = dataclasses.replace(tokens, compute=compute)  # type: ignore[arg-type]
        try:
            self.ranks.run(task, done, progress, record if self.folder else None)
        except InsufficientMemoryError as error:
            error.predictions = {row: text for row, (text, _) in sorted(done.items())}  # type: ignore[attr-defined]
            raise
        ordered = [done[row] for row in range(len(self.inputs))]
        return [text for text, _ in ordered], [cut for _, cut in ordered]

    def losses(self, budget: int | None, progress: bool) -> list[tuple[float, int]]:
        if not self.scored:
            return []
        digests = list(map(_identity.of_text, self.firsts))
        stored = self._stored(LOSSES, reference=str, loss=float, tokens=int)
        done = {
            own["index"]: (own["loss"], own["tokens"]) for own in stored if own["reference"] == digests[own["index"]]
        }

        def record(new: dict[int, tuple[float, int]]) -> None:
            assert self.folder is not None
            lines = (
                {"index": row, "reference": digests[row], "loss": own, "tokens": n} for row, (own, n) in new.items()
            )
            self.folder.append(LOSSES, lines)

        ids, labels = zip(*self.scored, strict=True)
        task = _tasks.scoring(self.options, ids, labels, self._missing(done), budget)
        self.ranks.run(task, done, progress, record if self.folder else None)
        return [done[row] for row in range(len(self.inputs))]
