"""`generate()` compiles its decode step when the cache is preallocated."""

import copy
import pickle

import pytest
import torch
import transformers

from safeops import InputError, MaskError
from safeops.llama import patch_info, unpatch
from tests.llama.models import CACHE, LEFT, Batch, causal_lm, pair
from tests.llama.test_families import FAMILIES
from tests.support import DEVICE, assert_near, host_syncs, tensor
from tests.versions import VERSION, since
from tools import simcuda

pytestmark = [
    since(4, 53),
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers compiles from torch 2.6"),
]

GRAPHS = []


def keep_graph(graph, inputs, **settings):
    """A back end for torch.compile. A function, since transformers copies its compile settings."""
    GRAPHS.append((graph, inputs))
    return graph.forward


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    GRAPHS.clear()


def compiling(**changes):
    """transformers' own settings, but for the back end, which would need a real GPU."""
    config = transformers.CompileConfig(backend=keep_graph, **changes)
    config._compile_all_devices = True
    return {"compile_config": config}


def generate(model, batch, tokens=8, **options):
    kind = "hybrid" if model.config.model_type == "gemma2" and VERSION < (4, 56) else "static"
    options = options if "use_cache" in options else {"cache_implementation": kind, **options}
    options |= {"max_new_tokens": tokens, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(batch.ids, attention_mask=batch.mask, **options).scores)


def attention_calls(graph):
    return sum(
        any(word in str(node.target) for word in ("scaled_dot_product", "softmax")) for node in graph.graph.nodes
    )


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Gemma2"])
def test_all_layers_are_one_graph_that_reads_nothing_on_the_host(family):
    changes = {**FAMILIES.get(family, {}), **({"sliding_window": 9} if family != "Llama" else {})}
    (stock, patched), batch = pair(causal_lm(family), **changes), Batch([[1] * 6, [0, 0, 1, 0, 1, 1]])
    assert_near(generate(patched, batch, **compiling()), generate(stock, batch, use_cache=False))
    assert patch_info(patched).backend == "sdpa"
    assert {attention_calls(graph) for graph, _ in GRAPHS} - {0} == {2}
    for graph, inputs in (own for own in GRAPHS if attention_calls(own[0])):
        tags = [getattr(node.target, "tags", ()) for node in graph.graph.nodes]
        assert not any(torch.Tag.cudagraph_unsafe in own for own in tags)
        assert "safeops.attention" not in graph.code
        assert {x.device for x in inputs if isinstance(x, torch.Tensor)} == {DEVICE}


def test_later_tokens_and_other_padding_compile_nothing():
    patched = pair()[1]
    generate(patched, Batch(LEFT), **compiling())
    assert sum(attention_calls(graph) > 0 for graph, _ in GRAPHS) == 1
    graphs = len(GRAPHS)
    generate(patched, Batch([[0, 1, 1, 1, 1, 1], [1] * 6]), **compiling())
    assert len(GRAPHS) == graphs


@pytest.mark.parametrize(
    "make", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_fullgraph_is_dropped_for_patched_models_alone(make):
    (stock, patched), batch, options = pair(), Batch(LEFT), compiling(fullgraph=True)
    patched = make(patched)
    assert_near(generate(patched, batch, **options), generate(stock, batch, **options))
    assert options["compile_config"].fullgraph
    assert stock._last_compile_config.fullgraph
    unpatch(patched)
    assert_near(generate(patched, batch, **options), generate(stock, batch, **options))
    assert patched._last_compile_config.fullgraph


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_token_costs_no_more_syncs_than_stocks(family):
    def syncs(model, tokens):
        if not simcuda.is_active():
            with host_syncs() as seen:
                generate(model, Batch(LEFT), tokens, disable_compile=True)
            return len(seen)
        with simcuda.counting() as counts:
            generate(model, Batch(LEFT), tokens, **compiling())
        return counts.syncs

    models = pair(causal_lm(family), attn_implementation=None)
    for model in models:
        syncs(model, 6)
    theirs, ours = (syncs(model, 6) - syncs(model, 3) for model in models)
    assert ours <= theirs


def test_a_compiled_step_by_hand_takes_a_4d_mask_and_keeps_its_checks():
    (stock, patched), batch = pair(), Batch(LEFT)
    mask, logits = torch.nn.functional.pad(batch.mask, (0, 4)), []
    mask[:, 6] = 1
    for model, step_mask in ((stock, mask), (patched, mask.bool()[:, None, None])):
        sizes = {"max_batch_size": 2, "device": DEVICE} if VERSION < (4, 56) else {}
        cache = transformers.StaticCache(config=model.config, max_cache_len=10, **sizes)
        step, new = torch.compile(model.eval(), backend=keep_graph), {CACHE: cache, "cache_position": tensor([6])}
        with torch.no_grad():
            model(batch.ids, batch.mask, **{CACHE: cache}, cache_position=tensor(range(6)))
            if model is patched:
                with pytest.raises(MaskError, match="cached tokens included"):
                    step(tensor([[7], [9]]), mask[:, :1], **new)
            logits.append(step(tensor([[7], [9]]), step_mask, **new).logits)
    assert_near(logits[1], logits[0])


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_full_cache_is_refused_and_left_as_it_was(family):
    (stock, patched), ids = pair(causal_lm(family), **FAMILIES.get(family, {})), tensor([list(range(1, 9))])
    kind = transformers.HybridCache if family == "Gemma2" and VERSION < (4, 56) else transformers.StaticCache
    cache = kind(config=patched.config, max_batch_size=1, max_cache_len=7, device=DEVICE)

    def step(start, end):
        slots = {"cache_position": torch.arange(start, end, device=DEVICE)} if VERSION < (5, 0) else {}
        return patched(ids[:, start:end], **{CACHE: cache}, **slots).logits

    with torch.no_grad():
        step(0, 6)
        with host_syncs() as syncs, pytest.raises(InputError, match="room for 7 tokens and holds 6, but 2 more"):
            step(6, 8)
        assert len(syncs) <= 1
        assert_near(step(6, 7), stock(ids).logits[:, 6:7])
