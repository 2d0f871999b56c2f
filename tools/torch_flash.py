"""Gives transformers' flash attention the FlashAttention 2 kernel inside torch, in place of one from the Hub."""

import contextlib
import types
from unittest import mock

import torch

NAME = "kernels-community/flash-attn2"


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), deterministic=False,
):  # fmt: skip
    sizes = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    options = {"scale": softmax_scale, "window_size_left": window_size[0], "window_size_right": window_size[1]}
    return torch.ops.aten._flash_attention_forward.default(q, k, v, *sizes, dropout_p, causal, False, **options)[0]


def flash_attn_func(q, k, v, **options):
    return flash_attn_varlen_func(q, k, v, None, None, q.shape[1], k.shape[1], **options)


@contextlib.contextmanager
def as_hub_kernel(varlen=flash_attn_varlen_func, dense=flash_attn_func):
    """Inside, a model that is built with `attn_implementation=NAME` gets these functions, and downloads nothing."""
    kernel = types.SimpleNamespace(flash_attn_varlen_func=varlen, flash_attn_func=dense)
    with (
        mock.patch("transformers.integrations.hub_kernels.get_kernel", return_value=kernel),
        mock.patch("transformers.integrations.hub_kernels.is_kernels_available", return_value=True),
    ):
        from transformers import modeling_flash_attention_utils

        modeling_flash_attention_utils._loaded_implementation = None
        yield NAME
