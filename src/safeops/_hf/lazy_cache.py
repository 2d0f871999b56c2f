"""The cache of an unpadded call. One that nobody asked for is seldom read, so it is padded only if that happens."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from safeops._core.backends import is_compiling
from safeops._core.calls import parameter_names
from safeops.errors import UnsupportedError

_UNREAD = "_safeops_unread"
_DynamicCache: Any = getattr(transformers, "DynamicCache", object)


def _settings(config: Any) -> dict[str, Any]:
    return {"config": config} if "config" in parameter_names(_DynamicCache.__init__) else {}


def is_fillable(cache: Any) -> bool:
    """Whether this is an empty cache that does no more with its keys than keep them, and so can get them later."""
    is_plain = type(cache) is _DynamicCache and "update" not in vars(cache) and not getattr(cache, "offloading", False)
    return is_plain and isinstance(length := cache.get_seq_length(), int) and length == 0  # A tensor costs a sync.


class Recorder(_DynamicCache):  # type: ignore[misc]
    """What the layers are given. It stays empty, and notes their keys and values for `target` or a new cache.

    Unless it `is_needed`, compiled layers note nothing: a list that grows compiles each anew, as a real cache does.
    """

    def __init__(self, config: Any, target: Any, is_needed: bool) -> None:
        super().__init__(**_settings(config))
        self.target, self.is_needed = target, is_needed
        self.updates: list[tuple[Tensor, Tensor, int]] | None = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if (self.is_needed or not is_compiling()) and self.updates is not None:
            self.updates.append((self._noted(keys), self._noted(values), layer_idx))
        return keys, values

    def _noted(self, x: Tensor) -> Tensor:
        """[1, T, H, D]. Only a slice of a fused projection is copied, which would keep all of that alive."""
        return x.transpose(1, 2).contiguous() if self.is_needed and not x.requires_grad else x.transpose(1, 2)

    def finish(self, config: Any, pad: Callable[[Tensor], Tensor] | None, is_read: bool) -> Any:
        """The cache for the caller. `pad` takes [1, T, ...] to [B, S, ...], if that gives stock's keys."""
        if self.is_needed and not self.updates:  # Checkpointed layers of some releases never fill one.
            return self.target
        cache = _DynamicCache(**_settings(config)) if self.target is None else self.target
        state, updates, self.updates, self.target = dict(vars(cache)), deque(self.updates or ()), None, None
        cache.__dict__.clear()
        cache.__dict__[_UNREAD] = state, updates, pad
        cache.__class__ = UnreadCache
        return cache._filled() if is_read else cache


class UnreadCache(_DynamicCache):  # type: ignore[misc]
    """It has none of a cache's attributes. Asked for one, it fills itself and becomes a plain `DynamicCache`."""

    def __getattr__(self, name: str) -> Any:
        if _UNREAD not in vars(self) or name not in vars(self)[_UNREAD][0]:
            raise AttributeError(name)
        return getattr(self._filled(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__reduce_ex__(self._filled() if _UNREAD in vars(self) else self, protocol)

    def _filled(self) -> Any:
        state, updates, pad = vars(self)[_UNREAD]
        if not updates or pad is None:
            why = "ran compiled layers" if pad else "shared a prefix between rows with different left padding"
            raise UnsupportedError(f"The training call {why}, and so kept no cache.\nPass use_cache=True.")
        del self.__dict__[_UNREAD]
        self.__dict__.update({**state, **vars(self)})
        self.__class__ = _DynamicCache
        # The mode of whoever first reads the cache must not decide whether gradients pass through it.
        with torch.inference_mode(updates[0][0].is_inference()), torch.enable_grad():
            while updates:  # One layer at a time, so that no more than that is held twice.
                *pair, layer = updates.popleft()
                self.update(*(pad(x).transpose(1, 2) for x in pair), layer)
        return self
