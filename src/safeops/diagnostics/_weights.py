"""A model's parameters as shapes and sizes, read without allocating anything."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.checks import span
from safeops._core.torch_private import storage_key
from safeops.errors import UnsupportedError


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How bitsandbytes stores a weight."""

    bits: int
    block: int = 64
    is_double: bool = False
    """Whether the scales are quantized in their turn."""

    def size(self, shape: tuple[int, ...]) -> int:
        count = math.prod(shape)
        if self.bits == 8:
            return count + 4 * shape[0]  # A float32 scale for each row.
        scales = blocks(count, self.block)
        # Each level of quantization keeps a float32 table of its codes, and the second level an offset.
        scale_bytes = scales + 4 * (blocks(scales, 256) + 256 + 1) if self.is_double else 4 * scales
        return blocks(count, 2) + 4 * 16 + scale_bytes


QUANTIZATIONS = {
    "4bit": Quantization(bits=4),
    "4bit_double": Quantization(bits=4, is_double=True),
    "8bit": Quantization(bits=8),
}


@dataclass(frozen=True, kw_only=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    element_size: int
    trainable: bool
    quantization: Quantization | None = None
    packed_size: int | None = None
    """Its bytes, if it is a tensor subclass that keeps its values in another form, as torchao's do."""
    device: torch.device | None = None
    is_alias: bool = False
    """Whether another parameter owns its memory. It still has a gradient and state of its own."""
    is_embedding: bool = False
    has_sparse_gradient: bool = False
    is_head: bool = False
    is_linear: bool = False
    """Whether it is the matrix of a linear layer below the head, which LoRA and quantization apply to."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        if self.quantization:
            return self.quantization.size(self.shape)
        return self.packed_size or self.count * self.element_size


def read_weights(model: nn.Module, head: nn.Module | None) -> tuple[Weight, ...]:
    modules = list(model.modules())
    if any(hasattr(module, "_packed_params") for module in modules):
        raise UnsupportedError(
            "The model has layers from torch.ao.quantization, whose weights cannot be counted or trained.\n"
            "Pass the model as it was before it was converted."
        )
    embeddings = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    sparse = {id(each.weight) for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse}
    in_head = (
        set() if head is None else {id(own) for own in head.parameters() if own.ndim and len(own) == classes(head)}
    )
    layers = {id(module.weight): module for module in modules if _is_linear(module)}
    weights, places = [], set()
    for name, parameter in model.named_parameters():
        has_memory = type(parameter.data) is Tensor and parameter.numel() and not parameter.is_meta
        where = (parameter.device, parameter.data_ptr(), parameter.numel()) if has_memory else name
        layer, quantization = layers.get(id(parameter)), _quantization(parameter)
        weights.append(
            Weight(
                name=name,
                shape=_shape(parameter, layer, quantization),
                element_size=parameter.element_size(),
                trainable=parameter.requires_grad and quantization is None,
                quantization=quantization,
                packed_size=_packed_size(name, parameter),
                device=parameter.device,
                is_alias=where in places,
                is_embedding=id(parameter) in embeddings,
                has_sparse_gradient=id(parameter) in sparse and id(parameter) not in layers,
                is_head=id(parameter) in in_head,
                is_linear=layer is not None and id(parameter) not in in_head,
            )
        )
        places.add(where)
    return tuple(weights)


def buffer_bytes(buffers: Iterable[Tensor]) -> int:
    """Views of one tensor count once, and an expanded axis takes nothing."""
    sizes: dict[object, int] = {}
    for x in buffers:
        if x.layout == torch.strided:
            memory = storage_key(x) if type(x) is Tensor else id(x)
            sizes[memory] = max(sizes.get(memory, 0), span(x) * x.element_size())
    return sum(sizes.values())


def _is_a(value: object, package: str, name: str) -> bool:
    """A package that has not been imported has made no objects."""
    return issubclass(type(value), getattr(sys.modules.get(package), name, ()))


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_a(module, "transformers.pytorch_utils", "Conv1D")  # GPT-2's.


def _quantization(parameter: Any) -> Quantization | None:
    """bitsandbytes packs a weight only when it moves to its device, so one that is still whole counts as packed."""
    if _is_a(parameter, "bitsandbytes.nn", "Params4bit"):
        return Quantization(bits=4, block=parameter.blocksize, is_double=parameter.compress_statistics)
    is_int8 = _is_a(parameter, "bitsandbytes.nn", "Int8Params") and not parameter.has_fp16_weights
    return QUANTIZATIONS["8bit"] if is_int8 else None


def _held(tensor: Any) -> int:
    """A tensor subclass reports the shape and dtype that it stands for, and names the tensors that it really holds."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_held(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.numel() * tensor.element_size())


def _packed_size(name: str, parameter: Any) -> int | None:
    local = getattr(parameter, "_local_tensor", parameter)  # A DTensor counts whole, and `shards` divides it.
    if (held := _held(local)) == local.numel() * local.element_size():
        return None
    if parameter.requires_grad:
        raise UnsupportedError(
            f"{name} is a trainable {type(local).__name__}, whose gradient and optimizer state cannot be counted.\n"
            "Freeze it, or pass the model as it was before it was quantized."
        )
    return int(held * parameter.numel() // max(local.numel(), 1))


def _shape(parameter: Any, layer: Any, quantization: Quantization | None) -> tuple[int, ...]:
    if quantization is not None and isinstance(layer, nn.Linear):  # A packed weight is one long column.
        return layer.out_features, layer.in_features
    if (state := getattr(parameter, "quant_state", None)) is not None:
        return tuple(state.shape)
    return tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves an empty stand-in.


def classes(layer: Any) -> int:
    return int(getattr(layer, "out_features", None) or layer.num_embeddings)


def output_layer(model: Any) -> nn.Module | None:
    """The layer that gives the logits: the model's own answer if it has one, else the likeliest."""
    if hasattr(model, "get_output_embeddings"):
        head: nn.Module | None = model.get_output_embeddings()
        if head is None or hasattr(head, "out_features"):
            return head
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    widest = max(linear, key=classes, default=None)
    largest = max(tables, key=classes, default=None)
    if largest is None:
        return linear[-1] if linear else None
    # A vocabulary projection is as wide as a table, or the widest by far; failing one, the table is reused.
    matching = [
        layer for layer in linear if classes(layer) in map(classes, tables) and classes(layer) > layer.in_features
    ]
    if matching:
        return max(matching, key=classes)
    return widest if widest is not None and classes(widest) > 8 * widest.in_features else largest


def vocabulary_of(model: nn.Module) -> int | None:
    """The width of the model's logits, if no hidden layer's output could be taken for them."""
    head = output_layer(model)
    if head is None:
        return None
    widths = {module.in_features for module in model.modules() if isinstance(module, nn.Linear)}
    return classes(head) if classes(head) > min(widths, default=0) and classes(head) not in widths else None
