"""Fine-tune t5-small to correct spelling, and score what it generates. Needs accelerate.

With the plain Trainer, the evaluation keeps every logit and runs out of memory. The two marked lines are
all that changes. The sentences are Python's own help topics, with typing errors added.
"""

import argparse
import random
import re
import tempfile
from pydoc_data.topics import topics

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments

from safeops.evaluation import GenerationTrainer


def mistype(sentence: str, rng: random.Random) -> str:
    """Swap two letters in one long word."""
    words = sentence.split()
    at = rng.choice([n for n, word in enumerate(words) if len(word) > 4] or [0])
    word, cut = words[at], len(words[at]) // 2
    words[at] = word[: cut - 1] + word[cut] + word[cut - 1] + word[cut + 1 :]
    return " ".join(words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--eval-rows", type=int, default=64)
    options = parser.parse_args()

    rng, text = random.Random(0), " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,110}\.", text)))
    rng.shuffle(sentences)
    if not 0 < options.eval_rows < len(sentences):
        parser.error(f"--eval-rows must be from 1 to {len(sentences) - 1}")
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")

    def rows(part: list[str]) -> list[dict[str, list[int]]]:
        return [dict(tokenizer("fix spelling: " + mistype(text, rng), text_target=text)) for text in part]

    with tempfile.TemporaryDirectory() as folder:
        trainer = GenerationTrainer(  # Was Trainer.
            model=model,
            args=TrainingArguments(
                folder, max_steps=options.steps, learning_rate=5e-4, save_strategy="no", report_to=[]
            ),
            train_dataset=rows(4 * sentences[options.eval_rows :]),
            eval_dataset=rows(sentences[: options.eval_rows]),
            data_collator=DataCollatorForSeq2Seq(tokenizer, model),
            compute_metrics=["bleu", "cer", "exact_match"],  # Was a function that took an argmax of the logits.
        )
        before = trainer.evaluate()
        trainer.train()
        after = trainer.evaluate()
    print(f"\n{'':18}{'before':>10}{'after':>10}")
    for name in ("eval_loss", "eval_bleu", "eval_cer", "eval_exact_match"):
        print(f"{name:18}{before[name]:10.3f}{after[name]:10.3f}")


if __name__ == "__main__":
    main()
