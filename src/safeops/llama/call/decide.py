"""The route of a call, from facts alone. Nothing here touches a model or a tensor."""

from safeops.llama._state import Settings
from safeops.llama.call.values import Batch, Filling, Route, Strategy, Survey


def decide(survey: Survey, batch: Batch, settings: Settings) -> Route:
    wanted = batch.wanted
    keeps_mask = _why_keep_mask(survey, batch)
    why_padded = keeps_mask or _why_padded(survey, batch)
    watches = wanted.hidden_states and wanted.gradients
    checks_labels_early = wanted.loss and not _may_be_pruned(survey, batch)
    strategy, why_unfused = _head_strategy(survey, batch, settings, checks_labels_early)
    return Route(
        path="per_layer" if why_padded else "whole_stack",
        reason=why_padded or "nothing in the call needs the padded layout",
        keeps_mask=keeps_mask is not None,
        why_not_shared=f"the call is not unpadded: {why_padded}"
        if why_padded
        else _why_not_shared(survey, batch, settings),
        fills_cache="never" if why_padded else _filling(survey, batch),
        watches_hidden_states=watches and survey.has_stock_loop,
        strategy=strategy,
        shares_logits=not why_padded and strategy != "fused" and _may_share_logits(survey, batch),
        why_unfused=why_unfused,
        checks_labels_early=checks_labels_early,
    )


def _why_keep_mask(survey: Survey, batch: Batch) -> str | None:
    if not survey.has_stock_loop:
        return "the model has its own layer loop"
    if batch.mask.dense is not None and not batch.mask.is_4d:
        return "the layers add their window to the 4-D mask"
    return batch.needs_its_masks or survey.mask_reader


def _why_padded(survey: Survey, batch: Batch) -> str | None:
    wanted = batch.wanted
    if survey.family.recurrent:
        return "its recurrent layers need whole rows"
    if why_for_cache := _why_cache_is_padded(survey, batch):
        return why_for_cache
    if wanted.attentions:
        return "output_attentions needs the full weights"
    if batch.mask.dense is not None:
        return "the 4-D mask is not causal plus padding"
    return batch.needs_padding or _recorder(survey, batch) or survey.needs_padding


def _why_cache_is_padded(survey: Survey, batch: Batch) -> str | None:
    cache, filling = batch.wanted.cache, _filling(survey, batch)
    if cache == "passed" or (cache == "empty" and filling == "never"):
        return "a cache was passed"
    if filling in ("never", "if possible"):
        return None
    # With gradients the backward keeps the unpadded keys, so a cache that is read holds them all a second time.
    if not survey.pads_caches or (cache == "asked" and batch.wanted.gradients):
        return "a cache is returned; pass use_cache=False if it is not needed"
    return None


def _filling(survey: Survey, batch: Batch) -> Filling:
    wanted = batch.wanted
    is_learning = survey.is_training and wanted.gradients
    if wanted.cache == "none" or (survey.is_checkpointed and is_learning):  # Such layers fill none.
        return "never"
    if wanted.cache == "by default" and is_learning:
        return "if possible" if survey.pads_caches else "never"
    return "when read" if wanted.cache == "by default" or wanted.gradients else "at once"


def _recorder(survey: Survey, batch: Batch) -> str | None:
    return survey.output_recorder if batch.wanted.hidden_states or batch.wanted.router_logits else None


def _why_not_shared(survey: Survey, batch: Batch, settings: Settings) -> str | None:
    if not settings.share_prefixes:
        return "share_prefixes is off"
    if batch.ids is None or batch.has_embeddings or batch.position_axes is not None:
        return "the input is not plain token ids"
    if survey.scales_by_length:
        return "the rotary scaling follows each sequence's length"
    if not batch.wanted.causal:
        return "attention is not causal"
    if batch.wanted.hidden_states and batch.wanted.gradients:
        return "one row's hidden states would get the gradients of all its copies"
    # The answers that generate() samples for one prompt stay independent.
    is_prompt = batch.wanted.cache != "none" and not batch.wanted.gradients
    may_draw_once = settings.share_prefixes == "always" and not is_prompt
    return survey.tells_copies_apart or (None if may_draw_once else survey.dropout)


def _may_share_logits(survey: Survey, batch: Batch) -> bool:
    head = survey.head
    return head is not None and not (head.needs_padding or head.tells_copies_apart or batch.wanted.named_columns)


def _may_be_pruned(survey: Survey, batch: Batch) -> bool:
    """Whether labels that are too short could still fit, once unknown code has dropped tokens."""
    labels = batch.labels.get("shift_labels", batch.labels.get("labels"))
    is_short = labels is not None and batch.kept is not None and labels.shape[-1:] < batch.kept.shape[-1:]
    return is_short and not (survey.has_stock_loop and survey.needs_padding is None)


def _head_strategy(survey: Survey, batch: Batch, settings: Settings, has_targets: bool) -> tuple[Strategy, str | None]:
    """Also why the loss is not fused. That never depends on a batch's contents, so all ranks decide alike."""
    if survey.head is None or batch.kept is None:
        return "padded", Route.why_unfused
    named = "logits_to_keep names columns" if batch.wanted.named_columns else None
    if why_padded := _recorder(survey, batch) or named or survey.head.needs_padding:
        return "padded", why_padded
    if not settings.fused_loss:
        return "padded" if batch.real.ravel()[batch.kept].all() else "real_tokens", "it is off"
    why_unfused = survey.head.cannot_fuse or (None if has_targets else "it needs labels, in training mode")
    return "real_tokens" if why_unfused else "fused", why_unfused
