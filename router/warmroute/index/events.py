"""vLLM's KV event wire format."""

from collections.abc import Sequence
from struct import Struct
from typing import Annotated, Any

import msgspec

# Integer hashes are the digest's last 8 bytes, so both forms reduce to the same number.
_Hash = Annotated[int, msgspec.Meta(ge=0)] | bytes
# Python keeps an integer of up to 60 bits in two thirds of the memory.
_HASH_MASK = 2**60 - 1

# Window and state-space groups keep only some blocks, so they cannot stand for a prefix.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")


class Event(msgspec.Struct, gc=False):
    """All event types share one struct, so that unknown types and keys decode harmlessly."""

    type: str
    block_hashes: tuple[_Hash, ...] = ()
    parent_block_hash: _Hash | None = None
    # Most of all event bytes. Packing checks them, so decoding need not.
    token_ids: tuple[Any, ...] = ()
    block_size: int = 0
    # The engine's own cache is "GPU" on every backend, host memory "CPU", a pool "STORAGE".
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: tuple[tuple[Any, ...] | None, ...] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None

    @property
    def packed(self) -> bytes:
        """As `pack_tokens` gives them, but faster for a tuple. Raises `struct.error`."""
        return Struct(f"{len(self.token_ids)}I").pack(*self.token_ids)

    @property
    def parent(self) -> int | None:
        return None if self.parent_block_hash is None else _number(self.parent_block_hash)

    @property
    def spells_prefix(self) -> bool:
        """Whether each hash stands for the next `block_size` of the tokens."""
        return (
            self.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS
            and len(self.token_ids) == len(self.block_hashes) * self.block_size > 0
        )

    @property
    def salt(self) -> str | None:
        """Extra keys are unlabelled: the adapter's name comes first, and media are pairs."""
        first = self.extra_keys[0] if self.extra_keys else None
        names = [key for key in first or () if isinstance(key, str)]
        if self.lora_name is not None:
            del names[:1]
        return names[-1] if names else None


class _Batch(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[Event]


_decode = msgspec.msgpack.Decoder(_Batch).decode


def decode_batch(payload: bytes) -> list[Event]:
    """Raises `msgspec.DecodeError` for anything but a batch of vLLM 0.24 or later."""
    return _decode(payload).events


def numbers(hashes: Sequence[int | bytes]) -> list[int]:
    try:
        return [number & _HASH_MASK for number in hashes]  # type: ignore[operator]
    except TypeError:
        return list(map(_number, hashes))


def _number(digest: int | bytes) -> int:
    return (int.from_bytes(digest[-8:]) if isinstance(digest, bytes) else digest) & _HASH_MASK
