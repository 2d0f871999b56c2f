"""A training job as far as its memory goes: what it takes, and the changes that are open to its owner."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from safeops.diagnostics._weights import QUANTIZATIONS, Quantization, Weight, blocks
from safeops.errors import InputError

SUBWORDS = 50_000
LORA_RANK = 16


def _adam(weight: Weight) -> int:
    return 2 * weight.size


def _adafactor(weight: Weight) -> int:
    return weight.element_size * (math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]) if weight.shape else 1)


def _adam_8bit(weight: Weight) -> int:
    """bitsandbytes keeps a float32 scale for each block, and float32 state for a small tensor."""
    return 8 * weight.count if weight.count < 4096 else 2 * (weight.count + 4 * blocks(weight.count, 256))


def _trainers_adam_8bit(weight: Weight) -> int:
    return 8 * weight.count if weight.is_embedding else _adam_8bit(weight)


# The bytes of state for one weight. The names are those of the classes, and the last two the Trainer's.
OPTIMIZERS: dict[str, Callable[[Weight], int]] = {
    "sgd": lambda weight: 0,
    "sgd_momentum": lambda weight: weight.size,
    "adam": _adam,
    "adamw": _adam,
    "adamw_fused": _adam,
    "adafactor": _adafactor,
    "adam8bit": _adam_8bit,
    "adamw8bit": _adam_8bit,
    "adamw_8bit": _trainers_adam_8bit,
    "adamw_bnb_8bit": _trainers_adam_8bit,
}


@dataclass(frozen=True, kw_only=True)
class Job:
    weights: tuple[Weight, ...]
    buffers: int
    optimizer: str
    master_weights: bool
    ema: bool
    tokens: int
    vocabulary: int
    shards: int
    planned_lora_layers: tuple[str, ...] = ()
    """The layers whose adapters are counted and are not in the model."""

    def parts(self) -> dict[str, int]:
        trained = [weight for weight in self.weights if weight.trainable]
        sharded = {
            "weights": sum(weight.size for weight in self.weights if not weight.is_alias),
            "gradients": sum(weight.size for weight in trained if not weight.has_sparse_gradient),
        }
        stepped = trained
        if self.master_weights:
            sharded["master weights"] = sum(4 * weight.count for weight in trained if weight.element_size < 4)
            stepped = [replace(weight, element_size=max(weight.element_size, 4)) for weight in trained]
        sharded["optimizer state"] = sum(map(OPTIMIZERS[self.optimizer], stepped))
        sharded["moving average"] = sum(weight.size for weight in trained) * self.ema
        shard = {name: blocks(size, self.shards) for name, size in sharded.items()}
        return {**shard, "buffers": self.buffers, "logits": self.tokens * self.vocabulary * 4}

    def floor(self) -> int:
        """The logits can be gone before most gradients are made, so only the larger of the two counts."""
        parts = self.parts()
        return sum(parts.values()) - min(parts["gradients"], parts["logits"])

    @property
    def has_adapters(self) -> bool:
        return any("lora_" in weight.name for weight in self.weights)

    def with_lora(self, rank: int, targets: Sequence[str] = ()) -> "Job":
        """All frozen, with float32 adapters as PEFT makes them. A target is the end of a layer's name."""
        if self.has_adapters:
            raise InputError("The model has LoRA adapters already, and they are counted. Leave lora_rank out.")
        layers = {f".{weight.name}".removesuffix(".weight"): weight for weight in self.weights if weight.is_linear}
        if not layers:
            raise InputError("The model has no linear layer below its head for LoRA to adapt.")
        if unknown := [own for own in targets if not any(name.endswith(f".{own}") for name in layers)]:
            known = ", ".join(list(dict.fromkeys(name.rpartition(".")[2] for name in layers))[:20])
            raise InputError(f"The LoRA target {unknown[0]!r} is no linear layer below the head. Choose from {known}.")
        endings = tuple(f".{target}" for target in targets) or ""
        chosen = {name[1:]: weight for name, weight in layers.items() if name.endswith(endings)}
        adapters = [
            Weight(name=f"{name}.lora_{letter}.weight", shape=shape, element_size=4, trainable=True)
            for name, weight in chosen.items()
            for letter, shape in (("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank)))
        ]
        frozen = (replace(weight, trainable=False) for weight in self.weights)
        return replace(self, weights=(*frozen, *adapters), planned_lora_layers=tuple(chosen))

    def quantized(self, quantization: Quantization) -> "Job":
        """With its frozen linear layers quantized."""
        return self._changed(lambda w: replace(w, quantization=quantization) if w.is_linear and not w.trainable else w)

    def _changed(self, change: Callable[[Weight], Weight]) -> "Job":
        return replace(self, weights=tuple(map(change, self.weights)))

    def remedies(self, pretrained: bool, gpus: int) -> Iterator[tuple[str, "Job"]]:
        yield from self._fine_tuning_remedies() if pretrained else self._design_remedies()
        # FSDP and ZeRO cannot shard int8 weights, and bitsandbytes' optimizers do not take every kind of shard.
        has_int8 = any(weight.quantization == QUANTIZATIONS["8bit"] for weight in self.weights)
        if gpus > self.shards and not has_int8:
            yield f"sharding over {gpus} devices, with FSDP or ZeRO-3", replace(self, shards=gpus)
        if OPTIMIZERS[self.optimizer] is _adam and self.shards == 1:
            name = "adamw_8bit" if pretrained else f"{self.optimizer.removesuffix('_fused')}8bit"
            yield f"an 8-bit optimizer from bitsandbytes ({name})", replace(self, optimizer=name)
        if not any(weight.is_head and (weight.quantization or weight.packed_size) for weight in self.weights):
            yield "the tiled loss, safeops.loss.linear_cross_entropy", replace(self, tokens=0)

    def _fine_tuning_remedies(self) -> Iterator[tuple[str, "Job"]]:
        """Changes that keep what the weights have learnt."""
        four_bits = QUANTIZATIONS["4bit_double"]
        if not self.has_adapters and any(weight.is_linear and weight.trainable for weight in self.weights):
            lora = self.with_lora(LORA_RANK)
            yield f"LoRA of rank {LORA_RANK} on every linear layer", lora
            yield f"QLoRA: LoRA of rank {LORA_RANK} on 4-bit weights", lora.quantized(four_bits)
        yield "frozen layers in 4 bits, with double quantization", self.quantized(four_bits)
        halved = self._changed(lambda w: w if w.trainable else replace(w, element_size=min(w.element_size, 2)))
        yield "frozen weights in bfloat16", halved

    def _design_remedies(self) -> Iterator[tuple[str, "Job"]]:
        """Changes to the model itself, which only training from scratch allows."""

        def cut(weight: Weight) -> Weight:
            is_table = weight.is_embedding or weight.is_head
            return replace(weight, shape=(min(weight.shape[0], SUBWORDS), *weight.shape[1:])) if is_table else weight

        def table(weight: Weight) -> object:
            is_table = (weight.is_embedding or weight.is_head) and len(weight.shape) == 2
            return weight.shape if is_table and weight.shape[0] == self.vocabulary else weight.name

        subwords = replace(self._changed(cut), vocabulary=min(self.vocabulary, SUBWORDS))
        yield f"a subword vocabulary of {SUBWORDS:,} pieces", subwords
        tied = tuple({table(weight): weight for weight in self.weights}.values())
        yield "tied tables: one for the embeddings and the output", replace(self, weights=tied)
