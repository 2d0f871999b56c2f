"""Fine-tune a LLaMA model for a few steps on ragged text, stock beside patched."""

import argparse
import multiprocessing
import random
import re
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

MAX_FILE_BYTES = 256 * 2**20


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        type=Path,
        help="a UTF-8 file of up to 256 MiB; its paragraphs, or its lines if it is one paragraph, are the "
        "examples (default: Python's own help topics)",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=positive, default=4)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--max-length", type=positive, default=256, help="longer examples are cut to this")
    return parser.parse_args()


def read_examples(path: Path | None) -> list[str]:
    if path is None:
        text = "\n\n".join(topics.values())
    else:
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                sys.exit(f"{path} is larger than 256 MiB. Pass a part of it.")
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            sys.exit(f"Cannot read {path}: {error.strerror}.")
        except UnicodeDecodeError as error:
            sys.exit(f"{path} is not UTF-8 (at byte {error.start}). Save it as UTF-8.")
    paragraphs = re.split(r"\n\s*\n", text.strip())
    parts = paragraphs if len(paragraphs) > 1 else text.split("\n")
    return [" ".join(words) for part in parts if (words := part.split())] or sys.exit(f"{path} holds no text.")


def train(options: argparse.Namespace, batches: list[list[str]], patched: bool) -> dict[str, str]:
    import torch
    import transformers

    from safeops.llama import patch_flash_attn, patch_info

    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(device, torch.float32).train()
    if patched:
        patch_flash_attn(model)  # The one line that differs.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=torch.__version__ >= "2.4")

    report, seconds, real, slots = {}, [], 0, 0
    for step, texts in enumerate(batches, 1):
        ended = [text + tokenizer.eos_token for text in texts]
        batch = tokenizer(ended, padding=True, truncation=True, max_length=options.max_length, return_tensors="pt")
        ids, mask = batch.input_ids.to(device), batch.attention_mask.to(device)
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(ids, mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report[f"loss, step {step}"] = f"{loss.item():.4f}"
        seconds.append(time.perf_counter() - start)
        real, slots = real + int(mask.sum()), slots + mask.numel()
        print(f"{'patched' if patched else 'stock'}: step {step} of {len(batches)}", file=sys.stderr)

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return report | {
        "device": name,
        # Under tools/simcuda, the clock would time the simulator.
        "median step, s": "not timed" if "simulated" in name else f"{statistics.median(seconds):.2f}",
        f"peak {device} memory, MiB": f"{peak / 2**20:.0f}",
        "padding": f"{1 - real / slots:.0%}",
        "attention": patch_info(model).backend or model.config._attn_implementation,
    }


def main() -> None:
    options = parse_arguments()
    examples, rng = read_examples(options.text), random.Random(0)
    batches = [rng.sample(examples, min(options.batch_size, len(examples))) for _ in range(options.steps)]
    reports = []
    for patched in (False, True):
        # A process for each side, so that each peak is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            reports.append(pool.submit(train, options, batches, patched).result())
    width = max(len(reports[0]["device"]) + 2, 12)
    print(f"\n{'':24}{'stock':>{width}}{'patched':>{width}}")
    for name in reports[0]:
        print(f"{name:24}{reports[0][name]:>{width}}{reports[1][name]:>{width}}")


if __name__ == "__main__":
    main()
