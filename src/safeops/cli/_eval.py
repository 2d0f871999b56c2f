"""`safeops eval`."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from safeops.cli._eval_rows import Flags, Rows
from safeops.cli._languages import choose_languages
from safeops.cli._options import COUNT, DTYPE, FILE, FiniteRange, OnceEach, encoding_name, json_object
from safeops.cli._printing import printable
from safeops.cli._template import Template, unescaped
from safeops.errors import InputError

_WITHOUT_MODEL = {"normalize", "output_dir", "bootstrap", "seed"}
"""The options of `score`."""
_POSITIVE = FiniteRange(0, min_open=True)


def _stop_string(text: str) -> str:
    if not text:
        raise click.BadParameter("a stop string cannot be empty.")
    return unescaped(text)


@click.command("eval", cls=OnceEach)
@click.option("--model", help="A transformers model or a LoRA adapter: its name or its folder.")
@click.option("--base-model", help="For an adapter: its base model, in place of the one that it names.")
@click.option("--tokenizer", help="A name or a folder, if the model has no tokenizer of its own.")
@click.option("--data", type=FILE, help="A CSV, TSV, JSON, JSON Lines or Parquet file. Text may be gzipped.")
@click.option("--input-column", help="The column of --data that holds the inputs.")
@click.option(
    "--template",
    type=Template,
    metavar="TEXT",
    help=r"Instead of that: columns in text, as in '{context}\nQ: {question}'.",
)
@click.option("--audio-column", help="A column of audio files' paths, for a model that takes them.")
@click.option("--image-column", help="The same for images.")
@click.option(
    "--predictions", metavar="COLUMN|FILE", help="Instead of --model: score this column of --data, or file of lines."
)
@click.option("--reference-column", multiple=True, help="A column of references. May be repeated.")
@click.option("--inputs", type=FILE, help="Instead of --data: a file with an input on each line.")
@click.option("--references", type=FILE, multiple=True, help="Files with a reference on each line.")
@click.argument("more_references", type=FILE, nargs=-1, metavar="")
@click.option("--encoding", type=encoding_name, metavar="NAME", help="Of text files that are not UTF-8 or UTF-16.")
@click.option("--prefix", help="Put before each input.")
@click.option(
    "--chat/--no-chat", default=None, help="Whether each input goes through the chat template, as a user's message."
)
@click.option("--system", help="A system message for every row. It implies --chat.")
@click.option("--chat-template-kwargs", type=json_object, metavar="JSON", help="For the template. They imply --chat.")
@click.option("--source-lang", "--src-lang", help="For a multilingual translation model, in its own codes.")
@click.option("--target-lang", "--tgt-lang", help="The language to translate into.")
@click.option(
    "--stop",
    type=_stop_string,
    metavar="TEXT",
    multiple=True,
    help=r"End a prediction before this text. \n is a line break. May be repeated.",
)
@click.option("--metrics", help="Names, separated by commas.  [default: bleu,chrf]")
@click.option("--normalize", help="For predictions and references: lower, squad, whisper_basic or whisper_english.")
@click.option(
    "--bleu-tokenizer",
    type=click.Choice(["13a", "zh", "char", "intl", "none"]),
    help="[default: by the references' script]",
)
@click.option("--output-dir", type=click.Path(path_type=Path), help="Record rows here; the same command resumes.")
@click.option("--limit", type=COUNT, help="Use only the first rows.")
@click.option("--bootstrap", type=click.IntRange(0, 10**6), default=0, help="Resamples for 95% intervals.")
@click.option("--truncation", "--truncate", is_flag=True, help="Cut inputs that are too long for the model.")
@click.option("--max-input-tokens", type=COUNT, help="What is too long, in place of the model's own limit.")
@click.option("--token-budget", type=COUNT, help="Tokens in a batch; changes speed and memory only.")
@click.option("--max-new-tokens", type=COUNT)
@click.option("--min-new-tokens", type=click.IntRange(0, 2**31))
@click.option("--num-beams", type=COUNT)
@click.option("--length-penalty", type=FiniteRange(-100, 100))
@click.option("--repetition-penalty", type=_POSITIVE)
@click.option("--no-repeat-ngram-size", type=click.IntRange(0, 2**31))
@click.option("--do-sample/--no-sample", default=None)
@click.option("--temperature", type=_POSITIVE)
@click.option("--top-k", type=click.IntRange(0, 2**31))
@click.option("--top-p", type=FiniteRange(0, 1))
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0)
@click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]")
@DTYPE
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
def evaluate(metrics: str | None, bleu_tokenizer: str | None, as_json: bool, **options: Any) -> None:
    """Generate for each row of a file, and score the text. With no references, print the predictions."""
    flags = Flags(**{field.name: options.pop(field.name) for field in fields(Flags)})
    if flags.predictions:
        _refuse_model_flags(options.keys() - _WITHOUT_MODEL)
    elif not options["model"]:
        raise click.UsageError("Pass --model, or --predictions to score text that exists already.")
    from safeops import evaluation
    from safeops.evaluation.internal import needs_text, resolve_normalizer

    rows = flags.read()
    has_answers = bool(rows.references) or (
        not flags.predictions
        and any(isinstance(row, list) and row[-1]["role"] == "assistant" for row in rows.inputs or ())
    )
    resolve_normalizer(options["normalize"])
    named = _metrics(metrics, bleu_tokenizer)
    is_loss_only = bool(named) and not needs_text(named or {})
    wanted = {"--predictions": flags.predictions, "--normalize": options["normalize"]}
    wanted |= {} if is_loss_only else {"Scoring": named, "--bootstrap": options["bootstrap"]}
    if not has_answers and (asked := [name for name, value in wanted.items() if value]):
        raise InputError(f"{asked[0]} needs references. Pass --reference-column or --references.")
    if rows.predictions is not None:
        given = {name: options[name] for name in _WITHOUT_MODEL}
        result = evaluation.score(rows.predictions, rows.references or (), metrics=named, inputs=rows.inputs, **given)
    else:
        # With no folder to keep it in, no one would see the text.
        result = _generate(flags, rows, metrics=named, loss_only=is_loss_only and not options["output_dir"], **options)
    if os.environ.get("RANK", "0") == "0":
        _print(result, rows.lines, as_json)


def _refuse_model_flags(names: set[str]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--predictions runs no model, so {option.opts[0]} has no use. Leave one out.")


def _generate(
    flags: Flags,
    rows: Rows,
    model: str,
    base_model: str | None,
    tokenizer: str | None,
    source_lang: str | None,
    target_lang: str | None,
    stop: tuple[str, ...],
    device: str | None,
    dtype: str,
    **options: Any,
) -> Any:
    from safeops import evaluation
    from safeops.cli import _media
    from safeops.cli._load import load

    options["stop_strings"] = list(stop) or None
    if options["chat"] is None and options["chat_template_kwargs"] is not None:
        options["chat"] = True
    given = {name: value for name, value in options.items() if value is not None}
    kind, folder = "audio" if flags.audio_column else "image", (flags.data or flags.inputs or Path()).parent
    inputs: Any = rows.inputs
    paths = rows.media and _media.find(kind, folder, rows.media)
    module, words = load(
        model, base_name=base_model, tokenizer_name=tokenizer, device=device, dtype=dtype, has_media=bool(paths)
    )
    languages = choose_languages(module, getattr(words, "tokenizer", words), source_lang, target_lang)
    if "prefix" in languages.keys() & given.keys():
        raise InputError(f"The languages give this model the prefix {languages['prefix']!r}. Leave --prefix out.")
    if not paths and (read := _media.kind_read_by(module)):
        kind, paths, inputs = read, _media.find(read, folder, inputs), None
    if paths:
        texts = inputs and [given.get("prefix", "") + text for text in inputs]
        given = {name: value for name, value in given.items() if name != "prefix" or not texts}
        as_chat = given.get("chat", bool(getattr(words, "chat_template", None)))
        inputs = _media.MediaRows(kind, paths, texts, words, as_chat)
    return evaluation.evaluate(module, words, inputs, rows.references, **given, **languages)


def _metrics(names: str | None, bleu_tokenizer: str | None) -> dict[str, Any] | None:
    """Checked before the model loads."""
    import sacrebleu

    from safeops.evaluation.internal import DEFAULT_METRICS, resolve_metrics

    if names is None and bleu_tokenizer is None:
        return None
    metrics = resolve_metrics(DEFAULT_METRICS if names is None else names)
    if bleu_tokenizer is not None:
        if "bleu" not in metrics:
            raise InputError("--bleu-tokenizer is given, but bleu is not among --metrics. Add it.")
        metrics["bleu"] = sacrebleu.BLEU(tokenize=bleu_tokenizer)
    return metrics


def _print(result: Any, lines: list[bool], as_json: bool) -> None:
    """The scores, or without any a line of output for each line of input, blank ones included."""
    if as_json:
        predictions = {} if result.scores else {"predictions": result.predictions}
        click.echo(json.dumps(result.summary() | predictions, indent=2))
    elif result.scores:
        width = max(12, *map(len, result.scores))
        for name, value in result.scores.items():
            interval = "[{:.4f}, {:.4f}]  ".format(*result.intervals[name]) if result.intervals else ""
            click.echo(f"{name:{width}}{value:10.4f}  {interval}{result.signatures[name]}")
    else:
        texts = iter(result.predictions)
        for is_row in lines:  # As bytes, since a pipe's own encoding may be unable to hold them.
            click.echo(printable(next(texts) if is_row else "").replace("\n", "\\n").encode())
    if not getattr(result, "predictions", None):
        cut = f"; {result.num_truncated} inputs were cut" if hasattr(result, "num_truncated") else ""
        click.echo(f"{sum(lines)} rows{cut}", err=as_json)
        return
    click.echo(
        f"{len(result.predictions)} rows; {result.num_empty} predictions are empty; "
        f"{result.num_hit_limit} reached the output limit; {result.num_truncated} inputs were cut",
        err=as_json or not result.scores,
    )
