"""Evaluations that overlap in two threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from safeops.evaluation import evaluate
from tests.evaluation.models import build, sentences, tokenizer

WORDS = tokenizer()


def run(model, **options):
    return evaluate(model, WORDS, sentences(4), max_new_tokens=4, progress=False, **options).predictions


def overlapping(models, patience=0.5, during=lambda: None, **options):
    """The first begins, the second begins, the first ends, the second ends; or as near to that as they allow."""
    began, first_ended, local = [threading.Event(), threading.Event()], threading.Event(), threading.local()
    met = []

    def hold(module, args):
        if not began[local.number].is_set():
            began[local.number].set()
            met.append((first_ended if local.number else began[1]).wait(patience))
        during()

    def call(number):
        local.number = number
        if number:
            began[0].wait(10)
        try:
            return run(models[number], **options)
        finally:
            first_ended.set()

    for model in set(models):
        model.register_forward_pre_hook(hold)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(call, range(2))), met[0]


@pytest.mark.parametrize("shared", ["model", "layers"])
def test_threads_take_turns_on_a_model_in_training_mode(shared):
    first = second = build("gpt2").train()
    if shared == "layers":
        second = build("gpt2").train()
        second.transformer = first.transformer
    expected = run(first)
    assert overlapping([first, second]) == ([expected] * 2, False)
    assert all(module.training for module in first.modules())


def test_threads_that_sample_through_generate_keep_their_seeds():
    models, state = [build("bloom"), build("bloom")], torch.get_rng_state()
    expected = run(models[0], do_sample=True, temperature=5.0)
    assert overlapping(models, do_sample=True, temperature=5.0)[0] == [expected] * 2
    assert torch.equal(torch.get_rng_state(), state)


def test_separate_models_run_side_by_side():
    expected = run(build("gpt2"))
    assert overlapping([build("gpt2"), build("gpt2")], 60) == ([expected] * 2, True)


@pytest.mark.simulated
def test_cudnns_attention_stays_off_until_the_last_thread_ends():
    flags = []
    overlapping([build("gpt2"), build("gpt2")], 60, lambda: flags.append(torch.backends.cuda.cudnn_sdp_enabled()))
    assert (set(flags), torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)
