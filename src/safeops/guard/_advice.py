"""The likely cause of a value that is out of range, and its fix."""

import math
import re

from safeops._core import checks
from safeops.errors import SafeOpsError
from safeops.guard._rules import Range
from safeops.guard._site import Site

POSITION_TABLES = (
    "wpe",
    "position_embeddings",
    "position_embedding",
    "embed_positions",
    "positions_embed",
    "pos_encoding",
)
_VOCABULARY = (
    "If tokens were added to the tokenizer, such as a pad token, call "
    "model.resize_token_embeddings(len(tokenizer)); else check that the tokenizer belongs to this model."
)


def advise(limits: Range, value: float, site: Site) -> str:
    if fault := _faulty_copy(site):
        return fault
    if isinstance(value, int) and abs(value) > max(2**31, 2 * limits.high):
        return (
            "A value this large is likely uninitialised memory, NaN cast to an integer, or a corrupt copy between "
            "GPUs. Check it where it is made, and run `safeops doctor`."
        )
    if not math.isfinite(value) and limits.kind != "target":
        return (
            "The model has likely overflowed or diverged. Check its weights and inputs for NaN, use bfloat16 or "
            "float32 in place of float16, and in training lower the learning rate."
        )
    return _BY_KIND[limits.kind](limits, value, site)


def too_long(rows: int, site: Site) -> str:
    usable = rows - _reserved_positions(rows, site)
    return (
        f"The input, with any cached or generated tokens, is likely longer than the {usable} positions that this table "
        f"serves. Pass truncation=True and a max_length of at most {usable} to the tokenizer, or generate fewer tokens."
    )


def _reserved_positions(rows: int, site: Site) -> int:
    """RoBERTa counts on from its pad id, and BART and OPT from an offset."""
    for path, table in site.modules[-1].named_modules() if site.modules else ():
        if path.rpartition(".")[2] in POSITION_TABLES and getattr(table, "num_embeddings", None) == rows:
            pad = getattr(table, "padding_idx", None)
            return int(getattr(table, "offset", 0 if pad is None else pad + 1))
    return 0


def _faulty_copy(site: Site) -> str:
    try:
        checks.verify_copies(checks.devices_of(site.modules[-1]) if site.modules else ())
    except SafeOpsError as fault:
        return str(fault)
    return ""


def _row(limits: Range, value: float, site: Site) -> str:
    name, rows = site.path.rpartition(".")[2], int(limits.high) + 1
    if name in POSITION_TABLES or re.search(r"(^|_)pos(ition(al|s)?)?_?(emb|enc)", name):
        return too_long(rows, site) if value > 0 else "Count positions from 0, and give padding the position 0."
    if "token_type" in name or "segment" in name:
        return (
            f"token_type_ids number the segments of an input, and this model knows {rows} (type_vocab_size). "
            "Leave them out, or use the model's own tokenizer."
        )
    if rows != site.setting("vocab_size"):
        if value < 0:
            return "If it marks padding or a missing value, give it a row of its own, and pass that as padding_idx."
        return f"Number the ids from 0, or give the table at least {value + 1} rows (num_embeddings)."
    if value < 0:
        return "A label's -100 or an image placeholder has probably reached the ids; replace it before the lookup."
    return _VOCABULARY


def _label(limits: Range, value: float, site: Site) -> str:
    is_vocabulary = limits.high + 1 == site.setting("vocab_size")
    if value < 0 or (value == 255 and not is_vocabulary):
        if limits.ignored is None:
            return f"If {value} marks entries to ignore, leave them out first: this operation has no ignore_index."
        return (
            f"If {value} marks entries to ignore, replace it with {limits.ignored} in the labels, "
            f"or pass ignore_index={value} to the loss."
        )
    if is_vocabulary:
        return _VOCABULARY
    if limits.high == 0 and limits.name == "target":
        return "One output cannot tell classes apart. Give the model one for each, or use BCEWithLogitsLoss for two."
    size = "num_labels" if site.setting("num_labels") == limits.high + 1 else "num_labels, or the last layer's width"
    grow = f"it needs at least {value + 1} ({size})"
    if limits.name != "target":
        grow = f"pass num_classes of at least {value + 1}"
    start = "If the labels count from 1, subtract 1. Otherwise there" if value == limits.high + 1 else "There"
    return f"{start} are more classes in the data than in the model: {grow}."


def _index(limits: Range, value: float, site: Site) -> str:
    size = int(limits.high) + 1
    if not size:
        return "The tensor is empty. Check the filter, slice or batch that made it."
    if re.search(r"unpad|upad|pad_input|first_?axis", site.names):
        return (
            "The indices of the real tokens likely come from an attention mask that is larger than the input, or is "
            "4-D. Pass a 2-D mask with one entry for each token."
        )
    if value > 0 and re.search(r"rotary|rope\b|\bcos\b", site.names) and "position_ids" in site.names:
        return (
            f"The position ids run past a rotary table of {size} rows, which may have been cut to the key length. "
            "Shorten the input, or compute the angles from the ids with safeops.rope.RotaryEmbedding."
        )
    in_cache = re.search(r"cache\w*\.py|static\w*(cache|layer)|\b(kv_?cache|k_cache)\b", site.names)
    if value > 0 and in_cache and not re.search(r"beam|reorder|batch_select", site.names):
        return (
            f"The cache is likely full: it holds {size} tokens. Make max_cache_len at least the prompt's length plus "
            "max_new_tokens, and reset the cache between prompts."
        )
    tables = (getattr(module, name, None) for module in site.modules[:1] for name in POSITION_TABLES)
    if value > 0 and any(getattr(getattr(table, "weight", table), "shape", ())[:1] == (size,) for table in tables):
        return too_long(size, site)
    if value in (-1, -100):
        return f"If {value} marks entries to ignore, replace it with 0 for this operation, and mask the result."
    if re.search(r"edge_index|\bedges\b", site.names):
        return (
            f"An edge likely names a node that is not among these {size}. Number the nodes from 0, and again after "
            "taking a subgraph; pass one row of features for each."
        )
    if value == size:
        return "It is one past the end. Check for ids that count from 1, or a length used as an index."
    return "Check that the index was made for this tensor and this dimension, and not before a slice or a filter."


def _probability(limits: Range, value: float, site: Site) -> str:
    if limits.high != 1:
        return "If these are a layer's raw outputs, apply softplus or exp first."
    if -1e-4 < value < 1 + 1e-4:
        return "It is likely a rounding error. Apply clamp(0, 1) first."
    return "These are likely logits. Apply sigmoid first, or for a loss use binary_cross_entropy_with_logits."


def _target(limits: Range, value: float, site: Site) -> str:
    return (
        "Targets must be 0, 1 or in between. Divide a mask of 0 and 255 by 255, map -1 and 1 to 0 and 1, and leave "
        "out missing targets. For more than two classes use cross_entropy."
    )


def _sample(limits: Range, value: float, site: Site) -> str:
    if value < 0:
        return "These are likely logits or log-probabilities. Apply softmax first."
    return "A mask or a filter has likely removed every choice in that row. Leave at least one."


def _features(limits: Range, value: float, site: Site) -> str:
    if re.search(r"image|pixel|video|audio|vision", site.names):
        return (
            "The prompt likely has more image, video or audio tokens than there are features. Use the model's own "
            "processor, and pass one item for each placeholder."
        )
    return "Pass one element of source for each place. To copy between tensors of one shape, use torch.where."


def _groups(limits: Range, value: float, site: Site) -> str:
    return "Pad the groups with zeros, or store the matrix so that they divide its outer dimension."


def _other(limits: Range, value: float, site: Site) -> str:
    return "Check the code that computes it."


_BY_KIND = {
    "index": _index,
    "row": _row,
    "label": _label,
    "probability": _probability,
    "target": _target,
    "sample": _sample,
    "features": _features,
    "groups": _groups,
    "other": _other,
}
