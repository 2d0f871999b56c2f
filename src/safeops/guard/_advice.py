"""The causes that fit the bad values, the likeliest first, each with its fix. No name is taken for a hint."""

import math
from collections.abc import Callable, Iterator

from safeops._core import checks
from safeops.errors import SafeOpsError
from safeops.guard._rules import Kind
from safeops.guard._site import Site
from safeops.guard._violations import Violation

Causes = Iterator[str]


def causes(found: Violation, site: Site) -> list[str]:
    try:
        checks.verify_copies(checks.devices_of(site.modules[0]) if site.modules else ())
    except SafeOpsError as fault:
        return [str(fault)]
    if isinstance(found.value, int) and abs(found.value) > max(2**31, 2 * found.range.high):
        return list(_huge(found))
    if not math.isfinite(found.value) and found.range.kind != "target":
        return [
            "The model has overflowed or diverged, or its input holds NaN. Check its weights and inputs, use bfloat16 "
            "or float32 in place of float16, and in training lower the learning rate."
        ]
    advise = _BY_KIND.get(found.range.kind)
    return list(advise(found, site)) if advise else []


def _huge(found: Violation) -> Causes:
    if found.value in (-(2**63), 2**63 - 1):
        yield "NaN or infinity was cast to an integer. Look for missing values where it is made."
    else:
        yield "These are raw ids or hashes. Number the distinct ones from 0."
    yield "It is uninitialised memory, or a corrupt copy between GPUs, which `safeops doctor` finds."


def _counts_up(found: Violation) -> bool:
    return found.steps > 1 and found.value == found.range.high + 1


def _too_long(found: Violation, site: Site) -> str:
    text = (
        f"The values count up like positions, and only {found.steps} of them fit. Shorten the sequence, with any "
        "cached or generated part, or make the table or cache longer."
    )
    if site.token_table() is not None:
        text += f" truncation=True with a max_length of at most {found.steps} shortens it, and drops the text's end."
    return text


def _position(found: Violation, site: Site) -> Causes:
    if found.value < 0:
        yield "It marks padding, as cumsum(mask) - 1 does. Pass the attention mask too, or give padding the position 0."
    elif _counts_up(found):
        yield _too_long(found, site)
    else:
        yield "The sequence, with any cached or generated part, is longer than the table. Shorten it."


def _row(found: Violation, site: Site) -> Causes:
    rows, top, tokens = int(found.range.high) + 1, int(found.distinct[-1]), site.token_table()
    if any(module is tokens for module in site.modules):
        if found.value < 0:
            yield "A label's -100 or an image placeholder has reached the ids. Replace it before the lookup."
        else:
            yield "The tokenizer gained a pad token or others. Call model.resize_token_embeddings(len(tokenizer))."
            yield f"The ids come from another model's tokenizer, or need a vocab_size of at least {top + 1}."
        return
    if found.value < 0:
        yield "It marks padding, or a missing or unknown value. Give that a row of its own."
        yield "The ids are offsets or differences. Shift them, so that the lowest that can occur is 0."
        return
    if _counts_up(found):
        yield _too_long(found, site)
    if top == rows:
        yield (
            'The table is one row short. The ids count from 1, or one more stands for padding, a mask or "no class": '
            f"it needs {rows + 1} rows (num_embeddings)."
        )
    elif not _counts_up(found):
        yield (
            "The table was sized by the number of distinct ids, or for other data. Number the ids from 0 without gaps, "
            f"or give it at least {top + 1} rows (num_embeddings)."
        )
    if not _counts_up(found):
        yield "These are positions or time steps, and the sequence is longer than the table."


def _ignore(found: Violation, marker: float) -> str:
    if found.range.ignored is None:
        return f"{marker} marks entries to ignore. There is no ignore_index here, so drop those entries first."
    return (
        f"{marker} marks entries to ignore. Pass ignore_index={marker}, or replace it with {found.range.ignored}, "
        "which drops them from the loss."
    )


def _label(found: Violation, site: Site) -> Causes:
    values, bad, classes = found.distinct.tolist(), set(found.distinct_bad.tolist()), found.range.high + 1
    if values == [-1, 1] and classes == 2:
        yield "The two classes are -1 and 1. Map them to 0 and 1."
    if values[0] < 0:
        yield _ignore(found, found.value if found.value < 0 else values[0])
    elif classes == 1 and values[-1] == 1 and found.range.name == "target":
        yield "One output cannot tell classes apart. Give the model one for each, or use BCEWithLogitsLoss for two."
    elif bad == {255} and classes < 255:
        rescale = "The mask was saved as 0 and 255. Divide it by 255."
        if set(values) - {0, 255}:
            yield _ignore(found, 255)
        else:
            ignore = f"{_ignore(found, 255)} Here that is every entry but the 0s, so any foreground would be lost."
            yield from (rescale, ignore) if classes <= 2 else (ignore, rescale)
    elif values[-1] == 255 and bad != {classes, 255} and classes < 128:
        yield (
            "These are the grey levels of an image. Map each level to its class, or for two classes threshold it "
            '(mask > 127). Resize masks with mode="nearest", and do not save them as JPEG.'
        )
    else:
        yield from _too_few_classes(found, [value for value in values if value != 255 or classes >= 255])
        if values[-1] == 255 > classes:
            yield _ignore(found, 255)


def _too_few_classes(found: Violation, values: list[int]) -> Causes:
    classes, top = found.range.high + 1, values[-1]
    size = "num_classes" if found.range.name == "the input" else "the last layer's width, such as num_labels"
    grow = f"There are more classes in the data than in the model, which needs at least {top + 1} ({size})."
    gaps = "The labels are ids or colours with gaps, or were made for another model. Map them to its classes, from 0."
    if top == classes:
        if values[0] > 0:
            yield "The labels count from 1. Subtract 1."
        yield f"{grow} A class for the background or for padding counts too."
    else:
        has_seen_all = found.range.values.numel() >= 10 * len(values)
        yield from (gaps, grow) if has_seen_all and len(values) <= classes else (grow, gaps)


def _transcript(found: Violation, site: Site) -> Causes:
    if found.value < 0:
        yield "It marks padding, and target_lengths counts it. Count only the real entries."
    else:
        top = int(found.distinct[-1])
        yield f"The model needs an output for each symbol and one for the blank: at least {top + 1}."
        yield "The targets were made with another alphabet, or target_lengths counts their padding."


def _index(found: Violation, site: Site) -> Causes:
    size = int(found.range.high) + 1
    if not size:
        yield "The tensor is empty. Check the filter, slice or batch that made it."
        return
    if found.value in (-1, -100):
        yield f"{found.value} marks entries to ignore. Replace it with 0 for this operation, and mask the result."
    elif found.value < 0:
        yield "An offset was subtracted twice, or the index wrapped around in a narrow dtype."
    elif _counts_up(found):
        yield _too_long(found, site)
    if found.distinct[-1] == size:
        yield "It is one past the end. Check for ids that count from 1, one class too few, or a length as an index."
    elif found.value > 0 and not _counts_up(found):
        yield (
            f"These are classes, actions, nodes or positions, and the model's output or table has only {size}. Number "
            "them from 0 without gaps, or make it larger."
        )
    yield (
        "The index was made for a larger tensor or another dimension: before a slice, a filter or a subgraph, or from "
        "a mask of another shape. Make it again from this tensor."
    )


def _probability(found: Violation, site: Site) -> Causes:
    if found.range.high != 1:
        yield "If these are a layer's raw outputs, apply softplus or exp first."
    elif found.distinct[0] > -1e-4 and found.distinct[-1] < 1 + 1e-4:
        yield "All are within rounding of the range. Apply clamp(0, 1) first."
    else:
        yield "These are logits. Apply sigmoid first, or for a loss use binary_cross_entropy_with_logits."
        yield "They are on another scale, such as pixels or a tanh's output. Rescale them to between 0 and 1."


def _target(found: Violation, site: Site) -> Causes:
    values = found.distinct
    if math.isnan(values[-1]):
        yield "NaN marks missing targets. Select the others, in the input too, which drops the missing from the loss."
    elif values[0] >= 0 and values[-1] == 255:
        is_marker = values.tolist() == [0, 1, 255]
        yield _ignore(found, 255) if is_marker else "This is an image or a mask saved as 0 to 255. Divide it by 255."
    elif (values != values.round()).any():
        yield "The targets were normalised, or are on another scale. Rescale them to between 0 and 1."
    elif values.tolist() in ([-1, 1], [1, 2]):
        yield f"The two classes are {values[0]:g} and {values[1]:g}. Map them to 0 and 1."
    elif values[0] < 0:
        yield _ignore(found, int(values[0]))
    else:
        yield "These are class numbers. For more than two classes use cross_entropy; map two to 0 and 1."


def _sample(found: Violation, site: Site) -> Causes:
    if found.value < 0:
        yield "These are likely logits or log-probabilities. Apply softmax first."
    else:
        yield "A mask or a filter has likely removed every choice in that row. Leave at least one."


def _always(*texts: str) -> Callable[[Violation, Site], Causes]:
    return lambda found, site: iter(texts)


_BY_KIND: dict[Kind, Callable[[Violation, Site], Causes]] = {
    "index": _index,
    "row": _row,
    "position": _position,
    "label": _label,
    "transcript": _transcript,
    "probability": _probability,
    "target": _target,
    "sample": _sample,
    "features": _always(
        "Pass one element of source for each place. Where the places are an image's or a sound's placeholders, there "
        "are more of those than features. To copy between tensors of one shape, use torch.where."
    ),
    "lengths": _always(
        "They were likely counted before the data was cut, filtered or downsampled, or along another dimension. "
        "Count them again from this tensor."
    ),
    "groups": _always("Pad the groups with zeros, or store the matrix so that they divide its outer dimension."),
}
