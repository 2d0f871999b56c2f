"""`safeops eval`."""

import json
import os
import re
from pathlib import Path
from typing import Any

import click

from safeops.cli._languages import choose_languages
from safeops.cli._options import COUNT, DTYPE, FILE, FiniteRange, encoding_name, json_object
from safeops.cli._printing import printable
from safeops.errors import InputError

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_POSITIVE = FiniteRange(0, min_open=True)


def _stop_string(text: str) -> str:
    """A line break is the commonest stop string, and hard to type in a shell."""
    if not text:
        raise click.BadParameter("a stop string cannot be empty.")
    text.encode()  # Bytes that the shell's locale cannot decode raise a ValueError, which click reports.
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


@click.command("eval")
@click.option("--model", required=True, help="A transformers model or a LoRA adapter: its name or its folder.")
@click.option("--base-model", help="For an adapter: its base model, in place of the one that it names.")
@click.option("--tokenizer", help="A name or a folder, if the model has no tokenizer of its own.")
@click.option("--data", type=FILE, help="A CSV, TSV, JSON, JSON Lines or Parquet file. Text may be gzipped.")
@click.option("--input-column", help="The column of --data that holds the inputs.")
@click.option("--reference-column", multiple=True, help="A column of references. May be repeated.")
@click.option("--inputs", type=FILE, help="Instead of --data: a file with an input on each line.")
@click.option("--references", type=FILE, multiple=True, help="Files with a reference on each line.")
@click.argument("more_references", type=FILE, nargs=-1, metavar="")
@click.option("--encoding", type=encoding_name, metavar="NAME", help="Of text files that are not UTF-8 or UTF-16.")
@click.option("--prefix", help="Put before each input.")
@click.option("--chat", is_flag=True, help="Put each input through the chat template, as a user's message.")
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
def evaluate(
    model: str,
    base_model: str | None,
    tokenizer: str | None,
    data: Path | None,
    input_column: str | None,
    reference_column: tuple[str, ...],
    inputs: Path | None,
    references: tuple[Path, ...],
    more_references: tuple[Path, ...],
    encoding: str | None,
    source_lang: str | None,
    target_lang: str | None,
    stop: tuple[str, ...],
    metrics: str | None,
    bleu_tokenizer: str | None,
    limit: int | None,
    device: str | None,
    dtype: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate for each row of a file, and score the text. With no references, print the predictions."""
    from_table = data and input_column and not (inputs or references)
    from_lines = inputs and not (data or input_column or reference_column)
    if not (from_table or from_lines) or (more_references and not references):
        raise click.UsageError(
            "Pass either --data with --input-column and --reference-column, or --inputs and --references."
        )
    from safeops import evaluation
    from safeops.cli._files import read_aligned, read_table
    from safeops.cli._load import load

    if data and input_column:
        lines = read_table(data, [input_column, *reference_column], limit, encoding)
    else:
        lines = read_aligned([path for path in (inputs, *references, *more_references) if path], limit, encoding)
    prompts, answers = [row[0] for row in lines if row], [row[1:] for row in lines if row]
    has_answers = answers[0] or any(isinstance(own, list) and own[-1]["role"] == "assistant" for own in prompts)
    if options["bootstrap"] and not has_answers:
        raise InputError("--bootstrap needs references. Pass --reference-column or --references.")
    options["chat"] |= options["system"] is not None or options["chat_template_kwargs"] is not None
    options |= {"metrics": _metrics(metrics, bleu_tokenizer, bool(has_answers)), "stop_strings": list(stop) or None}
    given = {name: value for name, value in options.items() if value is not None}

    module, words = load(model, base_name=base_model, tokenizer_name=tokenizer, device=device, dtype=dtype)
    languages = choose_languages(module, words, source_lang, target_lang)
    if "prefix" in languages.keys() & given.keys():
        raise InputError(f"The languages give this model the prefix {languages['prefix']!r}. Leave --prefix out.")
    result = evaluation.evaluate(module, words, prompts, answers if answers[0] else None, **given, **languages)
    if os.environ.get("RANK", "0") != "0":
        return
    _print(result, lines, as_json)
    is_chat = given["chat"] or any(isinstance(prompt, list) for prompt in prompts)
    if getattr(words, "chat_template", None) and not is_chat:
        click.echo("The model has a chat template, which was not used. If it is a chat model, pass --chat.", err=True)


def _metrics(names: str | None, bleu_tokenizer: str | None, has_answers: bool) -> dict[str, Any] | None:
    """Checked before the model loads."""
    import sacrebleu

    from safeops.evaluation.internal import DEFAULT_METRICS, resolve_metrics

    if names is None and bleu_tokenizer is None:
        return None
    metrics = resolve_metrics(DEFAULT_METRICS if names is None else names)
    if not has_answers:
        raise InputError("Scoring needs references. Pass --reference-column or --references.")
    if bleu_tokenizer is not None:
        if "bleu" not in metrics:
            raise InputError("--bleu-tokenizer is given, but bleu is not among --metrics. Add it.")
        metrics["bleu"] = sacrebleu.BLEU(tokenize=bleu_tokenizer)
    return metrics


def _print(result: Any, lines: list[list[Any]], as_json: bool) -> None:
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
        for row in lines:  # As bytes, since a pipe's own encoding may be unable to hold them.
            click.echo(printable(next(texts) if row else "").replace("\n", "\\n").encode())
    click.echo(
        f"{len(result.predictions)} rows; {result.num_empty} predictions are empty; "
        f"{result.num_hit_limit} reached the output limit; {result.num_truncated} inputs were cut",
        err=as_json or not result.scores,
    )
