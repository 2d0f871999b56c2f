"""The one runner under `evaluate`, the Trainer and the command: checked rows in, predictions and scores out."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safeops._core.checks import Array
from safeops.errors import InputError
from safeops.evaluation import _matmul
from safeops.evaluation._options import Options
from safeops.evaluation._queue import Queue
from safeops.evaluation.data._data import Data
from safeops.evaluation.decode import DECODERS, Decoder, Output, Request, _noise
from safeops.evaluation.decode._stops import Stops
from safeops.evaluation.metrics import _metrics, _normalize
from safeops.evaluation.metrics._scores import Scores
from safeops.evaluation.run import _describe, _identity, _teacher
from safeops.evaluation.run._batches import Task
from safeops.evaluation.run._folder import LOSSES, PREDICTIONS, Folder
from safeops.evaluation.run._ranks import Ranks
from safeops.evaluation.run._teacher import Loss


class Prediction(NamedTuple):
    text: str
    hit_limit: bool
    tokens: Array | None = None
    """Unless it was read from a folder."""


def _nan(row: int) -> InputError:
    return InputError(
        f"The model's logits for row {row} are NaN.\n"
        "Check the weights and that row's inputs. If the model runs in float16, use bfloat16 or float32."
    )


@dataclass(kw_only=True)
class Runner:
    options: Options
    data: Data
    tokenizer: Any
    ranks: Ranks
    token_budget: int | None
    seed: int
    progress: bool
    folder: Folder | None = None
    label_smoothing: float = 0.0
    _done: dict[int, Prediction] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.stops = Stops(self.options.eos, self.options.stop_strings if self.data.prompts else [], self.tokenizer)

    @contextlib.contextmanager
    def keeping_predictions(self) -> Iterator[None]:
        """Whatever fails in here, the error's `predictions` maps the finished rows to their text."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            vars(error)["predictions"] = {row: prediction.text for row, prediction in sorted(self._done.items())}
            raise

    def run(self) -> tuple[list[Prediction], list[Loss]]:
        """A prediction for each prompt, and a loss for each row with labels."""
        with self.keeping_predictions(), self.ranks.evaluating(self.options.model):
            return self._generate() if self.data.prompts else [], self._losses() if self.data.scored else []

    def score(
        self,
        metrics: dict[str, Any],
        losses: list[Loss],
        postprocess: Callable[[str], str] | None = None,
        normalizer: _normalize.Normalizer | None = None,
        bootstrap: int = 0,
    ) -> Scores:
        def score() -> Scores:
            data, texts = self.data, [self._done[row].text for row in range(len(self._done))]
            if postprocess and metrics:
                texts = [_normalize.apply("postprocess", postprocess, *row) for row in enumerate(texts)]
            corpus = _metrics.Corpus(
                predictions=texts,
                references=data.references,
                losses=[(loss.total, loss.tokens) for loss in losses],
                inputs=data.inputs,
                texts=data.texts,
            )
            return _metrics.score(metrics, corpus, bootstrap, self.seed, normalizer)

        with self.keeping_predictions():
            return self.ranks.first(score)

    def _stored(self, name: str, **fields: type) -> list[dict[str, Any]]:
        if (folder := self.folder) is None:
            return []
        return self.ranks.first(lambda: list(folder.read(name, fields)))

    def _complete(self, task: Task[Any], done: dict[int, Any], log: str, line: Callable[[int, Any], Any]) -> list[Any]:
        def record(new: dict[int, Any]) -> None:
            assert self.folder is not None
            self.folder.append(log, {row: line(row, result) for row, result in new.items()})

        count = len(done) + len(task.rows)
        self.ranks.run(task, done, self.progress, record if self.folder else None)
        return [done[row] for row in range(count)]

    def _generate(self) -> list[Prediction]:
        options, prompts, done = self.options, self.data.prompts, self._done
        for line in self._stored(PREDICTIONS, prediction=str, hit_limit=bool):
            # Format 1 kept a row's stop string.
            text = line["prediction"] if "run" in line else self.stops.cut(line["prediction"])
            done[line["index"]] = Prediction(text, line["hit_limit"])
        noise = self.ranks.first(lambda: self.folder.noise if self.folder else _noise.default(options.model.device))
        request = Request(options=options, stops=self.stops, prompts=prompts, seed=self.seed, noise=noise)
        decoders: list[Decoder] = [kind(request) for kind in DECODERS]

        def decoder_for(row: int) -> Decoder:
            return next(decoder for decoder in decoders if decoder.why_not(prompts[row]) is None)

        def alone(row: int) -> Output:
            """After NaN logits, for which another row or its padding may be to blame."""
            [outputs] = decoder_for(row).decode(Queue([row], lambda _: 1, 1))
            if (output := outputs[row]) is None:
                raise _nan(row)
            return output

        def compute(queue: Queue) -> Iterator[dict[int, Prediction]]:
            for outputs in decoder_for(queue.waiting[0]).decode(queue):
                yield {row: self._prediction(output or alone(row)) for row, output in sorted(outputs.items())}

        task = Task(
            name="Generating",
            rows=[row for row in range(len(prompts)) if row not in done],
            compute=compute,
            cost=lambda row: options.cost(prompts[row]),
            kind=lambda row: (id(decoder := decoder_for(row)), decoder.kind(prompts[row])),
            arrange=lambda rows: decoder_for(rows[0]).arrange(rows),
            budget=self.token_budget or (8192 if options.model.device.type == "cpu" else 65536),
        )
        return self._complete(
            task, done, PREDICTIONS, lambda _, made: {"prediction": made.text, "hit_limit": made.hit_limit}
        )

    def _prediction(self, output: Output) -> Prediction:
        tokens, text, hit_limit = [*output.lead, *output.tokens], "", output.hit_limit
        if self.tokenizer is not None:
            # That token need not be a special one, which decoding would skip.
            tokens = tokens[:-1] if tokens[-1:] == [self.options.end_of_turn] else tokens
            whole = self.tokenizer.decode(tokens, skip_special_tokens=True)
            lead = self.tokenizer.decode(list(output.lead), skip_special_tokens=True) if output.lead else ""
            if (text := self.stops.cut(whole, len(lead))) != whole:
                tokens, hit_limit = self.stops.cut_tokens(tokens, text), False
        return Prediction(text, hit_limit, np.array(tokens, dtype=np.int32))

    def _losses(self) -> list[Loss]:
        model, scored = self.options.model, self.data.scored
        done: dict[int, Loss] = {}
        for line in self._stored(LOSSES, reference=str, loss=float, tokens=int):
            row = line["index"]
            if line["reference"] == (_identity.of_rows([scored[row]])[:16] if "run" in line else self._old_digest(row)):
                done[row] = Loss(line["loss"], line["tokens"])

        module = _matmul.fast_view(model)

        def of_rows(rows: list[int]) -> list[Loss]:
            losses = _teacher.losses(
                model, module, [scored[row] for row in rows], self.options.pad, self.label_smoothing
            )
            if len(rows) == 1 and math.isnan(losses[0].total):
                raise _nan(rows[0])
            return [
                of_rows([row])[0] if math.isnan(loss.total) else loss for row, loss in zip(rows, losses, strict=True)
            ]

        def compute(queue: Queue) -> Iterator[dict[int, Loss]]:
            rows = queue.take()
            yield dict(zip(rows, of_rows(rows), strict=True))

        def cost(row: int) -> int:
            # A position of the encoder takes much less memory than one with logits.
            return max(scored[row].length, len(scored[row].tokens["labels"])) + scored[row].media_cost // 8

        most = 1 if model.scales_by_length else _teacher.token_budget(model)
        task = Task(
            name="Loss",
            rows=[row for row in range(len(scored)) if row not in done],
            compute=compute,
            cost=cost,
            kind=lambda row: scored[row].layout(model.pads_beside(scored[row].shapes)),
            budget=min(self.token_budget or most, most),
        )

        def record(row: int, loss: Loss) -> dict[str, Any]:
            return {"reference": _identity.of_rows([scored[row]])[:16], "loss": loss.total, "tokens": loss.tokens}

        return self._complete(task, done, LOSSES, record)

    def _old_digest(self, row: int) -> str:
        """How format 1 recorded what a loss was of."""
        reference = self.data.references[row]
        return _describe.of_text(reference if isinstance(reference, str) else reference[0])
