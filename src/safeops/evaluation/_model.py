"""What the evaluator needs to know about a model."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from safeops._core import torch_private
from safeops._core.backends import WithoutCudnnAttention
from safeops._core.checks import Array, check_token_ids
from safeops._hf import generation, origin
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation import _threads

# Families whose own preparation of a decoding step, in older releases, does only what ours does.
_PLAIN_STEPS = ("bart", "gpt2", "gpt_neox", "llama", "mistral", "mt5", "phi3", "qwen2", "t5")
_GENERATION_METHODS = [
    name for name, member in vars(transformers.GenerationMixin).items() if inspect.isfunction(member)
]

UNSERVED_SHARDING = (
    "The model is sharded by FSDP1 or tensor parallelism, whose ranks cannot decode different rows.\n"
    "Use FSDP2 or ZeRO-3, or evaluate a gathered copy, such as a saved checkpoint."
)


def _positions(config: Any, side: str) -> int | None:
    """The longest sequence that the encoder or the decoder takes, if the config says."""
    part = getattr(config, side, None) or config
    names = [f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len"]
    names += ["max_target_positions"] if side == "decoder" else []
    size = next((size for name in names if isinstance(size := getattr(part, name, None), int) and size > 0), None)
    # RoBERTa counts positions on from its pad id.
    return size - part.pad_token_id - 1 if size and "roberta" in part.model_type else size


def _is_split_otherwise(is_fsdp2: bool, parameter: Any) -> bool:
    mesh = getattr(parameter, "device_mesh", None)
    is_tensor_parallel = mesh is not None and (not is_fsdp2 or "tp" in (mesh.mesh_dim_names or ()))
    return is_tensor_parallel or hasattr(parameter, "_is_flat_param")


def _parameters(cls: type) -> set[str]:
    """What `forward` takes by name, and what it may hand on to the `forward` of a parent."""
    names: set[str] = set()
    for owner in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if "forward" in vars(owner):
            taken = list(inspect.signature(vars(owner)["forward"]).parameters.values())[1:]
            names |= {p.name for p in taken if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            if is_stock(owner) or not any(p.kind is p.VAR_KEYWORD for p in taken):
                break
    return names


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _changes_generate(wrapper: nn.Module) -> bool:
    """PEFT's generate() hands the call on."""
    cls = type(wrapper)
    return "generate" in vars(wrapper) or (hasattr(cls, "generate") and cls.__module__ != "peft.peft_model")


class Model:
    def __init__(self, model: Any) -> None:
        wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
        while isinstance(model, wrappers) or type(model).__name__ == "DeepSpeedEngine":
            model = model.module
        if not (isinstance(model, nn.Module) and hasattr(model, "generate") and hasattr(model, "config")):
            raise InputError(f"model is a {type(model).__name__}. Pass a transformers model that has generate().")
        is_fsdp2 = any(hasattr(module, "unshard") for module in model.modules())
        self.is_sharded = is_fsdp2 or any(hasattr(p, "ds_id") for p in model.parameters())
        if any(_is_split_otherwise(is_fsdp2, p) for p in model.parameters()):
            raise UnsupportedError(UNSERVED_SHARDING)
        self.module: Any = model
        self.core = self.core_of(model)
        config: Any = self.core.config
        self.config: Any = config.get_text_config(decoder=True) if hasattr(config, "text_config") else config
        self.is_seq2seq = bool(getattr(config, "is_encoder_decoder", False))
        looks_ahead = getattr(self.config, "use_bidirectional_attention", None) in (True, "all")
        self.is_causal = not (self.is_seq2seq or looks_ahead) and getattr(self.config, "is_causal", True) is not False
        """Whether a prompt's token sees none that follow it."""
        self.parameters = _parameters(type(self.core))
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        self.is_stock = is_stock(origin.forward_owner(type(self.core)))
        """Whether the `forward` is transformers' own."""
        self.is_compiled = any(map(torch_private.is_compiled, model.modules()))
        around = itertools.takewhile(lambda module: module is not self.core, model.modules())
        self.has_own_generate = any(map(_changes_generate, around)) or not self._inherits("generate")
        self.vocabulary: int | None = getattr(getattr(config, "decoder", None) or self.config, "vocab_size", None)
        names = (f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index"))
        self.placeholders = [token for name in names if isinstance(token := getattr(config, name, None), int)]
        """Ids that stand for media, and may lie past the vocabulary."""
        device: Any = self.core.device
        self.device: torch.device = torch.device("cpu") if device.type == "meta" else device
        self.context = _positions(self.config, "decoder")
        self.input_context = _positions(config, "encoder") if self.is_seq2seq else self.context
        rope = getattr(self.config, "rope_parameters", None) or getattr(self.config, "rope_scaling", None) or {}
        self.has_position_table = not (rope or hasattr(self.config, "rope_theta"))
        self.scales_by_length = rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope", "su")
        self.adds_prompt = bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))

    @staticmethod
    def core_of(module: Any) -> Any:
        """The model inside PEFT's and torch.compile's wrappers, which forward attributes but hide the class."""
        return next((m for m in module.modules() if hasattr(type(m), "main_input_name")), module)

    def _inherits(self, method: str) -> bool:
        function = getattr(type(self.core), method, None)
        return method not in vars(self.core) and function in (None, getattr(transformers.GenerationMixin, method))

    def pads_beside(self, media: Collection[str]) -> bool:
        """Whether text may be padded beside these."""
        return not media or generation.PADS_BESIDE_MEDIA

    @property
    def ignores_padding(self) -> bool:
        """Whether a padded row gives what it gives alone."""
        takes_positions = self.is_seq2seq or "position_ids" in self.parameters
        return takes_positions and not (
            generation.has_special_cache(self.core) or self.scales_by_length or self.adds_prompt
        )

    @functools.cached_property
    def has_plain_steps(self) -> bool:
        """Whether generate() does nothing for this model beyond feeding back tokens and a cache."""
        core = self.core
        is_known = self.config is core.config and self.config.model_type in _PLAIN_STEPS and is_stock(type(core))
        is_known = is_known and vars(core).keys().isdisjoint(_GENERATION_METHODS)
        is_plain = (is_known or all(map(self._inherits, _GENERATION_METHODS))) and not self.has_own_generate
        # Qwen-VL's positions, and the point where an activated LoRA starts, are worked out once from the prompt.
        adapters = getattr(self.module, "peft_config", {}).values()
        is_plain &= not any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)
        is_plain &= not hasattr(core.base_model, "rope_deltas")
        return self.ignores_padding and is_plain and self.cache_name in self.parameters

    def check_ids(self, row: int, ids: Array, *, is_target: bool = False) -> None:
        table = self.core.get_output_embeddings() if is_target else self.core.get_input_embeddings()
        if size := getattr(table, "out_features" if is_target else "num_embeddings", None):
            check_token_ids(f"Row {row}", ids, size, "the model's vocabulary")

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, and afterwards each submodule's own mode again."""
        with _threads.exclusive(self.module):
            modes = [(module, module.training) for module in self.module.modules()]
            try:
                self.module.eval()
                with torch.no_grad(), WithoutCudnnAttention(self.device):
                    yield
            finally:
                for module, training in modes:  # Parents come first.
                    if module.training != training:
                        module.train(training)
