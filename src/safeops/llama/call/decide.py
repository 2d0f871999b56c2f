"""The route of a call, from facts alone. Nothing here touches a model or a tensor."""

from safeops.llama._state import Settings
from safeops.llama.call.values import Batch, Route, Strategy, Survey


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
        pads_cache_later=not why_padded and wanted.cache != "none" and not survey.is_checkpointed,
        watches_hidden_states=watches and survey.has_stock_loop,
        strategy=strategy,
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
    if wanted.cache == "passed":
        return "a cache was passed"
    # In training a cache that nobody asked for is seldom read, and under checkpointing none is made.
    is_unlikely_read = survey.is_training and wanted.gradients and (wanted.cache != "asked" or survey.is_checkpointed)
    if wanted.cache != "none" and not is_unlikely_read:
        return "a cache is returned; pass use_cache=False if it is not needed"
    if wanted.attentions:
        return "output_attentions needs the full weights"
    if batch.mask.dense is not None:
        return "the 4-D mask is not causal plus padding"
    return batch.needs_padding or _recorder(survey, batch) or survey.needs_padding


def _recorder(survey: Survey, batch: Batch) -> str | None:
    return survey.output_recorder if batch.wanted.hidden_states or batch.wanted.router_logits else None


def _why_not_shared(survey: Survey, batch: Batch, settings: Settings) -> str | None:
    if not settings.share_prefixes:
        return "share_prefixes is off"
    if batch.ids is None or batch.has_embeddings or survey.vocabulary is None or batch.position_axes is not None:
        return "the input is not plain token ids"
    if survey.scales_by_length:
        return "the rotary scaling follows each sequence's length"
    if not batch.wanted.causal:
        return "attention is not causal"
    if batch.wanted.hidden_states and batch.wanted.gradients:
        return "one row's hidden states would get the gradients of all its copies"
    return survey.tells_copies_apart or (None if settings.share_prefixes == "always" else survey.dropout)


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
