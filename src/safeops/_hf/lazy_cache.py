"""The cache of an unpadded call. Training seldom reads it, so it is padded only if that happens."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from safeops._core.backends import is_compiling
from safeops._core.calls import parameter_names
from safeops.errors import UnsupportedError

_UNREAD = "_safeops_unread"
_DynamicCache: Any = getattr(transformers, "DynamicCache", object)


def _settings(config: Any) -> dict[str, Any]:
    return {"config": config} if "config" in parameter_names(_DynamicCache.__init__) else {}


class Recorder(_DynamicCache):  # type: ignore[misc]
    """What the layers are given. It stays empty, and notes their keys and values without a copy."""

    def __init__(self, config: Any) -> None:
        super().__init__(**_settings(config))
        self.updates: list[tuple[Tensor, Tensor, int]] | None = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not is_compiling() and self.updates is not None:  # A list that grows would compile each layer anew.
            self.updates.append((keys, values, layer_idx))
        return keys, values

    def finish(self, config: Any, pad: Callable[[Tensor], Tensor] | None) -> Any:
        """The cache for the caller. `pad` takes [1, T, ...] to [B, S, ...], if that gives stock's keys."""
        cache, updates, self.updates = UnreadCache(**_settings(config)), self.updates, None
        state = dict(cache.__dict__)
        cache.__dict__.clear()
        cache.__dict__[_UNREAD] = state, updates, pad
        return cache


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
        for *pair, layer in updates:
            self.update(*(pad(x.transpose(1, 2)).transpose(1, 2) for x in pair), layer)
        return self
