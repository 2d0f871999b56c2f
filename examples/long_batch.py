"""A training run that one long batch ends, and that finishes unchanged under `safeops run --fit`.

    python examples/long_batch.py                    # CUDA out of memory, in the second step
    safeops run --fit examples/long_batch.py         # finishes
    python examples/long_batch.py --memory-mib 2000  # the same weights, given more room

It needs a GPU, of which it takes only a little. Add --trl for TRL's SFTTrainer. It does not import safeops.
"""

import argparse
import os
import tempfile

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

import tokenizers
import torch
import transformers


def trl_trainer(model, rows, options):
    import datasets
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    # Each row's answer is its last token. TRL's head takes 128 KiB for each label, whatever the vocabulary.
    answers = [[0] * (len(row) - 1) + [1] for row in rows]
    data = datasets.Dataset.from_dict({"input_ids": [row.tolist() for row in rows], "completion_mask": answers})
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**options, bf16=False, completion_only_loss=True),
        train_dataset=data,
        processing_class=tokenizer,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trl", action="store_true")
    parser.add_argument("--memory-mib", type=int, default=200, help="how much of the GPU it may use")
    parser.add_argument("--length", type=int, default=1024, help="of the long batch's rows")
    parser.add_argument("--rows", type=int, default=48, help="in a batch")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    torch.cuda.set_per_process_memory_fraction(given.memory_mib * 2**20 / torch.cuda.mem_get_info()[1])

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 4, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    model.gradient_checkpointing_enable()
    rows = [torch.randint(2, 64, (length,)) for length in (8, given.length, 8) for _ in range(given.rows)]
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "per_device_train_batch_size": given.rows, "num_train_epochs": 1}
        options |= {"train_sampling_strategy": "sequential", "optim": "sgd", "learning_rate": 0.5}
        options |= {"save_strategy": "no", "report_to": []}
        if given.trl:
            trainer = trl_trainer(model, rows, options)
        else:
            data = [{"input_ids": row, "labels": row} for row in rows]
            trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=data)
        before = [weight.detach().clone() for weight in model.parameters()]
        trainer.train()
    moves = [(weight.detach() - old).norm().item() for weight, old in zip(model.parameters(), before, strict=True)]
    print("The first weights moved by", *(f"{move:.6f}" for move in moves[:6]))


if __name__ == "__main__":
    main()
