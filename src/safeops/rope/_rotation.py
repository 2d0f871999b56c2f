"""Rotating queries and keys."""

import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.backends import Backend
from safeops._core.checks import require_tensor
from safeops._core.transforms import for_each_sample
from safeops.errors import InputError
from safeops.padding.internal import require_position_ids
from safeops.rope._positions import OnInvalid, PositionCheck

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_NOTE = "_safeops_channels"
_COMPILER_KEEPS_NOTES = torch.__version__ >= "2.8"
"""Before that, setting an attribute of a tensor breaks the graph."""
PAIRINGS_IN_USE: set[bool] = set()
"""The values of `interleaved` among this process's rotary modules."""


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | int | None = None,
    unsqueeze_dim: int = 1,
    *,
    on_invalid_position: OnInvalid = "raise",
    mask: Tensor | None = None,
    interleaved: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Rotate the first R channels of each head, as both of transformers' functions of this name do.

    Args:
        q: [B, H, S, D], or [B, S, H, D] with `unsqueeze_dim=2`, or packed [T, H, D].
        k: Like `q`, with any number of heads.
        cos: Each token's cosines, [B or 1, S, R] or [S, R]. With `position_ids`, a table to look them up
            in, [L, R] or [1, 1, L, R].
        sin: Like `cos`.
        position_ids: Rows of the table, checked first. Unused if `cos` is 3-D.
        unsqueeze_dim: The axis of the heads.
        on_invalid_position: "clamp" moves a bad id into the table and warns.
        mask: The 2-D attention mask, so that only the ids of real tokens count.
        interleaved: Whether pairs are neighbouring channels, and not a channel from each half.
        backend: "kernel" or "reference" forces that choice.
    """
    check = PositionCheck(on_invalid_position)
    if isinstance(position_ids, int):  # transformers 5 has unsqueeze_dim in this place.
        unsqueeze_dim = position_ids
        position_ids = None
    _check_tensors(q, k, cos, sin, unsqueeze_dim)
    sin = _check_channels(q, cos, sin, interleaved)
    packed = q.ndim == 3
    heads_first = not packed and unsqueeze_dim in (1, -3)
    q_rows, k_rows = (x[None] if packed else x.transpose(1, 2) if heads_first else x for x in (q, k))
    batch, length = q_rows.shape[:2]
    if k_rows.shape[:2] != (batch, length):
        raise InputError(
            f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}, with unsqueeze_dim={unsqueeze_dim}.\n"
            "They may differ only in their heads. Rotate new keys before they join the cache."
        )
    given = tuple(cos.shape)
    if position_ids is not None and cos.ndim != 3 and cos.shape[:-2].numel() == 1:
        if packed and isinstance(position_ids, Tensor) and position_ids.ndim == 1:
            position_ids = position_ids[None]
        cos, sin = cos.flatten(0, -2), sin.flatten(0, -2)
        if len(cos) == 0:
            raise InputError(f"cos has shape {given}, a table with no rows. Pass one for each position.")
        ids = check(require_position_ids(position_ids, batch, length), len(cos), mask, "the cos/sin table")
        ids = ids.to(cos.device, torch.long)
        cos, sin = cos[ids], sin[ids]
    elif cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    if cos.shape[:-1] not in ((batch, length), (1, length)):
        raise InputError(
            f"cos has shape {given} but q has {batch} rows of {length} tokens.\n"
            f"Pass shape {(batch, length, given[-1])}, or a table together with position_ids."
        )
    q_rows, k_rows = rotate(q_rows, k_rows, cos, sin, interleaved=interleaved, backend=backend)
    if packed:
        return q_rows.squeeze(0), k_rows.squeeze(0)
    return (q_rows.transpose(1, 2), k_rows.transpose(1, 2)) if heads_first else (q_rows, k_rows)


def _keeps_notes() -> bool:
    return _COMPILER_KEEPS_NOTES or not backends.is_compiling()


def note_channels(cos: Tensor, interleaved: bool, is_for_separate_part: bool) -> None:
    """Record which channels these angles are for, which saves reading their values."""
    if _keeps_notes():
        setattr(cos, _NOTE, (interleaved, is_for_separate_part))


def _read_pairing(sample: dict[str, Tensor]) -> bool | None:
    """Whether the angles repeat in neighbouring channels and not in halves. None if they do both, or neither."""
    sin = sample["sin"]
    pairs = sin.chunk(2, -1), (sin[..., ::2], sin[..., 1::2])
    in_halves, in_neighbours = torch.stack([torch.eq(*pair).all() for pair in pairs]).tolist()
    return None if in_halves == in_neighbours else in_neighbours


def _require_pairing(made_interleaved: bool | None, interleaved: bool) -> None:
    if made_interleaved is not None and made_interleaved != interleaved:
        raise InputError(
            f"cos was made for interleaved={made_interleaved}, but this call has "
            f"interleaved={interleaved}, so it would pair the wrong channels.\nPass interleaved=rope.interleaved."
        )


if backends.HAS_CUSTOM_OPS:

    @torch.library.custom_op("safeops::check_pairing", mutates_args=(), **backends.READS_ON_HOST)
    def _check_pairing(sin: Tensor, interleaved: bool) -> Tensor:
        """A factor of 1, for later steps to use: the compiler drops an operator whose result is unused."""
        if not _is_capturing(sin):
            _require_pairing(_read_pairing({"sin": sin}), interleaved)
        return sin.new_ones(())

    _check_pairing.register_fake(lambda sin, interleaved: sin.new_empty(()))


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _check_channels(q: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Returns the `sin` to go on with.

    A cast or a slice drops the note. The values then tell, at a host sync that only interleaved angles bring.
    """
    if _keeps_notes() and hasattr(cos, _NOTE):
        made_interleaved, is_for_separate_part = getattr(cos, _NOTE)
        _require_pairing(made_interleaved, interleaved)
        if is_for_separate_part and q.shape[-1] != cos.shape[-1]:
            raise InputError(
                f"q has {q.shape[-1]} channels, but this model rotates a separate part of {cos.shape[-1]}.\n"
                "Split that part (qk_rope_head_dim) off q and k, and pass only it."
            )
    elif (interleaved or True in PAIRINGS_IN_USE) and not sin.is_meta:
        if backends.is_compiling():  # ONNX has no operator that raises.
            return sin if torch.onnx.is_in_onnx_export() else sin * _check_pairing(sin.detach(), interleaved)
        if not _is_capturing(sin) and (found := for_each_sample(_read_pairing, {"sin": sin})[0]) is not None:
            note_channels(cos, found, False)
            _require_pairing(found, interleaved)
    return sin


def _check_tensors(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int) -> None:
    for name, x in (("q", q), ("k", k), ("cos", cos), ("sin", sin)):
        if not require_tensor(name, x).is_floating_point() or x.device != q.device:
            raise InputError(f"{name} is {x.dtype} on {x.device}. Pass a float tensor on {q.device}, like q.")
    head_axes = {3: (1, -2), 4: (1, 2, -3, -2)}.get(q.ndim, ())
    if unsqueeze_dim not in head_axes or k.ndim != q.ndim or k.shape[-1] != q.shape[-1]:
        raise InputError(
            f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}, with unsqueeze_dim={unsqueeze_dim}.\n"
            "Pass both as (B, H, S, D), as (B, S, H, D) with unsqueeze_dim=2, or as (T, H, D)."
        )
    if cos.shape != sin.shape or cos.ndim < 2 or cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= q.shape[-1]:
        raise InputError(
            f"cos has shape {tuple(cos.shape)} and sin {tuple(sin.shape)}.\n"
            f"Give both one shape that ends in the tokens and an even width of at most {q.shape[-1]}."
        )


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    backend: Backend = "auto",
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate checked [B, S, H, D] views. The kernel writes `dtype`, by default the promoted one."""
    obstacle = None
    if q.dtype != k.dtype or cos.dtype != sin.dtype or not {q.dtype, cos.dtype} <= set(_KERNEL_DTYPES):
        obstacle = "it needs q and k in one dtype, cos and sin in one, and neither in float64"
    elif cos.requires_grad or sin.requires_grad:
        obstacle = "it has no gradient for cos and sin"
    if backends.use_kernel(backend, q.device, q.dtype, cos.dtype, obstacle=obstacle):
        from safeops_kernels.rotary import rotate as kernel

        q, k = kernel(q, k, cos, sin, dtype or torch.promote_types(q.dtype, cos.dtype), interleaved, False)
        return q, k
    # Putting the sign on the sines saves a pass over q and k.
    axis = -1 if interleaved else -2
    first, second = sin.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    cos, sin = cos[:, :, None], torch.stack((-first, second), axis).flatten(-2)[:, :, None]
    return _reference(q, cos, sin, interleaved), _reference(k, cos, sin, interleaved)


def _reference(x: Tensor, cos: Tensor, signed_sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        turned, kept = x.split([width, x.shape[-1] - width], -1)
        return torch.cat((_reference(turned, cos, signed_sin, interleaved), kept), -1)
    x, cos, signed_sin = (part.unflatten(-1, (-1, 2) if interleaved else (2, -1)) for part in (x, cos, signed_sin))
    dtype = torch.promote_types(x.dtype, torch.promote_types(cos.dtype, signed_sin.dtype))
    partners = x.flip(-1 if interleaved else -2).to(dtype)
    if backends.is_transformed():  # vmap cannot write a mapped value into an unmapped tensor.
        return (partners * signed_sin + x * cos).flatten(-2)
    # The swapped pairs are the one new tensor, and become the output.
    return partners.mul_(signed_sin).addcmul_(x, cos).flatten(-2)
