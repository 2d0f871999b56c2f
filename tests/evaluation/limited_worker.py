"""Evaluates with 300 MiB of address space to spare, where one batch of all rows caches twice that."""

import resource

import psutil

from safeops.evaluation import evaluate
from tests.evaluation.models import build, sentences, tokenizer, watch_batches

if __name__ == "__main__":
    model, texts = build(d_kv=256), [" ".join((text.split() * 250)[:250]) for text in sentences(160)]
    options = {"max_new_tokens": 2, "progress": False}
    expected = evaluate(model, tokenizer(), texts[:4], token_budget=1, **options).predictions
    sizes = watch_batches(model)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20, resource.RLIM_INFINITY))
    predictions = evaluate(model, tokenizer(), texts, token_budget=10**7, **options).predictions
    assert (predictions[:4], len(predictions)) == (expected, 160)
    assert sum(sizes) > 160  # Some rows were encoded again.
    print("survived")
