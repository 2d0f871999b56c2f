"""What the evaluator needs to know about a model."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.checks import Array, check_token_ids, upload
from safeops.errors import InputError, UnsupportedError

# Families whose own preparation of a decoding step, in older releases, does only what ours does.
_PLAIN_STEPS = ("bart", "gpt2", "gpt_neox", "llama", "mistral", "mt5", "qwen2", "t5")

UNSERVED_SHARDING = (
    "The model is sharded by FSDP1 or tensor parallelism, whose ranks cannot decode different rows.\n"
    "Use FSDP2 or ZeRO-3, or evaluate a gathered copy, such as a saved checkpoint."
)


def _positions(config: Any, side: str) -> int | None:
    """The longest sequence that the encoder or the decoder takes, if the config says."""
    own = getattr(config, side, None) or config
    names = (f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len")
    size = next((size for name in names if isinstance(size := getattr(own, name, None), int) and size > 0), None)
    # RoBERTa counts positions on from its pad id.
    return size - own.pad_token_id - 1 if size and "roberta" in own.model_type else size


def _is_split_otherwise(is_fsdp2: bool, parameter: Any) -> bool:
    mesh = getattr(parameter, "device_mesh", None)
    is_tensor_parallel = mesh is not None and (not is_fsdp2 or "tp" in (mesh.mesh_dim_names or ()))
    return is_tensor_parallel or hasattr(parameter, "_is_flat_param")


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
        # Inside PEFT's and torch.compile's wrappers, which forward attributes but hide the class.
        self.core: Any = next((m for m in model.modules() if hasattr(type(m), "main_input_name")), model)
        config: Any = self.core.config
        self.config: Any = config.get_text_config(decoder=True) if hasattr(config, "text_config") else config
        self.is_seq2seq = bool(getattr(config, "is_encoder_decoder", False))
        self.parameters = set(inspect.signature(type(self.core).forward).parameters)
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        if "input_ids" not in self.parameters or self.core.main_input_name != "input_ids":
            raise UnsupportedError(
                f"{type(self.core).__name__} does not generate from text. Only text models are served."
            )
        device: Any = self.core.device
        self.device: torch.device = torch.device("cpu") if device.type == "meta" else device
        self.context = _positions(self.config, "decoder")
        self.input_context = _positions(config, "encoder") if self.is_seq2seq else self.context
        rope = getattr(self.config, "rope_parameters", None) or getattr(self.config, "rope_scaling", None) or {}
        self.has_position_table = not (rope or hasattr(self.config, "rope_theta"))
        self.scales_by_length = rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope", "su")
        self.adds_prompt = bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))

    @property
    def ignores_padding(self) -> bool:
        """Whether a padded row gives what it gives alone."""
        takes_positions = self.is_seq2seq or "position_ids" in self.parameters
        is_recurrent = getattr(self.core, "_is_stateful", False)
        return takes_positions and not (is_recurrent or self.scales_by_length or self.adds_prompt)

    @property
    def has_plain_steps(self) -> bool:
        """Whether generate() does nothing for this model beyond feeding back tokens and a cache."""
        homes = {getattr(type(self.core), name).__qualname__ for name in ("generate", "prepare_inputs_for_generation")}
        is_generic = all(home.startswith("GenerationMixin.") for home in homes) and "generate" not in vars(self.core)
        is_known = self.config.model_type in _PLAIN_STEPS and type(self.core).__module__.startswith("transformers.")
        return self.ignores_padding and (is_generic or is_known) and self.cache_name in self.parameters

    def check_ids(self, row: int, ids: Array, *, is_target: bool = False) -> None:
        table = self.core.get_output_embeddings() if is_target else self.core.get_input_embeddings()
        if size := getattr(table, "out_features" if is_target else "num_embeddings", None):
            check_token_ids(f"Row {row}", ids, size, "the model's vocabulary")

    def pad(self, rows: Sequence[Array], value: int, *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Ids and their mask."""
        lengths = np.array([len(row) for row in rows])
        columns = np.arange(lengths.max())
        real = (columns[::-1] if left else columns) < lengths[:, None]
        ids = np.full(real.shape, value, dtype=np.int64)
        ids[real] = np.concatenate(rows)
        return upload(ids, self.device), upload(real.astype(np.int64), self.device)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, and afterwards each submodule's own mode again."""
        modes = [(module, module.training) for module in self.module.modules()]
        try:
            self.module.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes:  # Parents come first.
                if module.training != training:
                    module.train(training)
