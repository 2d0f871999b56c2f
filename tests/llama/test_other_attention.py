"""The attention that a model came with: a flash kernel from the Hub, flex attention, or a replaced SDPA."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from safeops import UnsupportedError
from safeops.attention import varlen_attention
from safeops.llama import patch_flash_attn, patch_info
from tests.attention.oracle import inputs, layout_of, oracle
from tests.llama.models import (
    LEFT,
    PACKED,
    PATHS,
    RIGHT,
    Batch,
    alone,
    assert_as_alone,
    build,
    causal_lm,
    modern,
    pair,
)
from tests.llama.test_families import FAMILIES
from tests.llama.tiny import tiny_model
from tests.support import DEVICE, assert_near
from tests.versions import since
from tools import simcuda, torch_flash

WHOLE = [[1] * 6] * 2
on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU, real or simulated")


@pytest.fixture
def load(monkeypatch):
    """Gives a copy of a model a Hub kernel with the parameters of vLLM's, and returns it with that kernel's calls."""
    from safeops.attention import _fused

    monkeypatch.setattr(_fused, "DTYPES", (torch.float32,))
    calls = []

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
        window_size=(-1, -1), softcap=0.0, s_aux=None,
    ):  # fmt: skip
        calls.append(softcap)
        lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        options = {"scale": softmax_scale, "window": window_size[0] + 1 or None, "softcap": softcap, "sinks": s_aux}
        return oracle(q, k, v, *lengths, causal=causal, **options).to(q.dtype)

    def load(stock, **options):
        model = copy.deepcopy(stock)
        model.set_attn_implementation(name)
        return patch_flash_attn(model, **options), calls

    with torch_flash.as_hub_kernel(varlen) as name:
        yield load


@on_a_gpu
@since(5, 0)
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
@pytest.mark.parametrize("grid", [PACKED, WHOLE], ids=["packed", "whole"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("backend", ["auto", "flash_attn"])
def test_a_hub_kernel_comes_first(family, grid, path, backend, load):
    stock, batch = build(causal_lm(family), **FAMILIES.get(family, {})), Batch(grid)
    patched, calls = load(stock, backend=backend)
    patched = pickle.loads(pickle.dumps(patched))
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path]))
    assert calls == [getattr(stock.config, "attn_logit_softcapping", 0.0)] * 2
    assert patch_info(patched).backend == "flash_attn"


@on_a_gpu
@since(5, 0)
def test_a_compiled_model_keeps_its_hub_kernel(load):
    torch.compiler.reset()
    stock, batch = build(), Batch(LEFT)
    patched, calls = load(stock)
    with torch.no_grad():
        out = torch.compile(patched, backend="aot_eager")(batch.ids, batch.mask, use_cache=False)
    assert_near(out.logits, alone(stock, batch)[0])
    assert len(calls) == 2


@on_a_gpu
@since(5, 0)
def test_what_a_hub_kernel_cannot_honour_goes_to_the_next_back_end(load):
    patched, calls = load(build(attention_dropout=0.1))
    patched(**Batch(LEFT).inputs())
    assert (patch_info(patched).backend, calls) == ("sdpa", [])
    assert patch_info(patched).passed_over["flash_attn"] == f"this {torch_flash.NAME} takes no dropout_p"


@on_a_gpu
@since(5, 0)
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("grid", [LEFT, WHOLE], ids=["left", "whole"])
def test_a_decode_step_takes_its_soft_cap_or_sinks_to_the_hub_kernel(name, grid, load, monkeypatch):
    stock, batch = tiny_model(name).eval(), Batch(grid)
    monkeypatch.setattr(type(stock), "_compatible_flash_implementations", None, raising=False)
    patched, calls = load(stock)
    options = {"max_new_tokens": 6, "eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
    expected, actual = (x.generate(batch.ids, attention_mask=batch.mask, **options).scores for x in (stock, patched))
    assert_near(torch.stack(actual), torch.stack(expected))
    assert len(calls) == 6 * stock.config.num_hidden_layers


@pytest.mark.simulated
@pytest.mark.real_dtypes
def test_a_model_with_a_flash_kernel_builds_no_cudnn_plan():
    with torch_flash.as_hub_kernel() as name:
        patched = patch_flash_attn(build(attn_implementation=name).bfloat16())
    with simcuda.counting() as counts:
        for length in (5, 6):
            batch = Batch([[1] * length])
            patched(**batch.inputs()).loss.backward()
            patched.generate(batch.ids, max_new_tokens=3)
    assert not counts.sdpa_problems["cudnn"]


@pytest.fixture
def flex():
    """A model on flex attention, without the compiler that its masks would start."""
    with torch.compiler.set_stance("force_eager"):
        yield lambda family: build(causal_lm(family), **FAMILIES.get(family, {}), attn_implementation="flex_attention")


@since(4, 56)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Gemma2"])
@pytest.mark.parametrize("grid", [LEFT, RIGHT, PACKED, WHOLE], ids=["left", "right", "packed", "whole"])
@pytest.mark.parametrize("part", ["layer", "attention"])
def test_a_hook_under_flex_attention_gets_its_block_mask(family, grid, part, flex):
    stock, batch, masks = build(causal_lm(family), **FAMILIES.get(family, {})), Batch(grid), []
    patched = patch_flash_attn(flex(family))
    owner = patched.model.layers[1] if part == "layer" else patched.model.layers[1].self_attn
    owner.register_forward_pre_hook(lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels, use_cache=False))
    assert [type(mask).__name__ for mask in masks] == ["BlockMask"]


@since(4, 56)
def test_generating_under_flex_attention_and_a_hook(flex):
    patched, batch = patch_flash_attn(flex("Llama")).eval(), Batch(LEFT)
    patched.model.layers[0].register_forward_pre_hook(lambda module, args: None)
    actual, expected = (x.generate(batch.ids, attention_mask=batch.mask, max_new_tokens=4) for x in (patched, build()))
    assert torch.equal(actual, expected)


@since(4, 56)
@pytest.mark.parametrize("blocks", ["from a function", "listed"])
def test_a_block_mask_means_what_its_tensor_does(blocks, flex):
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    batch, column = Batch(WHOLE), torch.arange(6, device=DEVICE)
    if blocks == "listed":  # Blocks of two, in which each sees itself and the first.
        counts, places = (
            torch.tensor(x, device=DEVICE).int()[None, None] for x in ([1, 2, 2], [[0, 1, 2]] * 2 + [[0, 2, 1]])
        )
        mask = BlockMask.from_kv_blocks(counts, places, BLOCK_SIZE=2)
        sees = (column < 2) | (column // 2 == column[:, None] // 2)
    else:
        mask = create_block_mask(lambda b, h, q, k: (k < 3) | (k <= q), None, None, 6, 6, DEVICE, BLOCK_SIZE=2)
        sees = (column < 3) | (column <= column[:, None])
    expected = build(attn_implementation="sdpa")(batch.ids, sees[None, None]).logits
    assert_near(patch_flash_attn(flex("Llama"))(batch.ids, mask).logits, expected)


@modern
@pytest.mark.parametrize("grid", [LEFT, PACKED, WHOLE], ids=["left", "packed", "whole"])
def test_a_replaced_sdpa_gets_the_padded_batch_once_a_layer(grid):
    (stock, patched), batch = pair(), Batch(grid)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        out = patched(batch.ids, batch.segments, labels=batch.labels)
    assert [call.args[0].shape for call in sdpa.call_args_list] == [(2, 4, 6, 8)] * 2
    assert patch_info(patched).reason == "scaled_dot_product_attention has been replaced"
    assert_as_alone(stock, patched, batch, out)


@pytest.fixture
def context_parallel():
    """One process plays the first of two ranks. The context gives the mock that counts exchanges between them."""
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor.experimental import context_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = torch.distributed.init_device_mesh("cuda", (2,))
    name = "all_gather_single" if hasattr(collectives, "all_gather_single") else "all_gather_tensor"

    @contextlib.contextmanager
    def enter(*buffers):
        with (
            context_parallel(mesh, buffers=list(buffers), buffer_seq_dims=[1] * len(buffers)),
            mock.patch.object(collectives, name, wraps=getattr(collectives, name)) as exchanges,
        ):
            yield exchanges

    yield enter
    torch.distributed.destroy_process_group()


@on_a_gpu
@since(5, 0)
@pytest.mark.real_dtypes
@pytest.mark.parametrize("has_hooks", [False, True])
def test_context_parallel_gets_stocks_exchanges_though_rows_begin_alike(context_parallel, has_hooks):
    counts = []
    for model in pair(attn_implementation="sdpa"):
        if has_hooks:
            pytest.importorskip("accelerate.big_modeling")._attach_context_parallel_hooks(model)
        batch = Batch([[1] * 16] * 2)
        batch.ids[1, :12] = batch.ids[0, :12]
        with context_parallel(batch.ids, batch.mask, batch.positions) as exchanges:
            model.bfloat16()(batch.ids, batch.mask, batch.positions)
        counts.append(exchanges.call_count)
    assert counts == [2, 2]


@on_a_gpu
@since(5, 0)
@pytest.mark.real_dtypes
@pytest.mark.parametrize(
    ("family", "row", "backend", "message"),
    [
        ("Llama", [1] * 14 + [0] * 2, "auto", "cannot honour padding"),
        ("Llama", [1] * 2 + [2] * 14, "auto", "cannot honour padding, packed documents"),
        ("Mistral", [1] * 16, "auto", "cannot honour a sliding window"),
        ("Llama", [1] * 16, "varlen", "scaled_dot_product_attention has been replaced"),
    ],
)
def test_what_context_parallel_would_get_wrong_is_refused(context_parallel, family, row, backend, message):
    model = patch_flash_attn(build(causal_lm(family), **FAMILIES.get(family, {})).bfloat16(), backend=backend)
    batch = Batch([row])
    with context_parallel(batch.ids, batch.segments):
        with pytest.raises(UnsupportedError, match=message):
            model(batch.ids, batch.segments)
        with pytest.raises(UnsupportedError, match="Under context_parallel"):
            varlen_attention(*inputs(4, 4), layout_of([1, 3]))
