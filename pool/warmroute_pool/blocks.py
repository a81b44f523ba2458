"""The stored format: how one block of KV cache becomes keys and values."""

import xxhash

FORMAT_VERSION = 1
CHECKSUM_BYTES = 16
# Blocks tend to be a power of two in size. With the server's own header such a value spills into
# the allocator's next size class, a quarter larger. Parts just under a class waste nothing.
PART_BYTES = 2**20 - 64


class Layout:
    """Names and splits the blocks of one namespace, which are all `block_bytes` long."""

    def __init__(self, namespace: str, block_bytes: int) -> None:
        self.namespace = namespace
        self.block_bytes = block_bytes
        self._prefix = f"warmroute:{FORMAT_VERSION}:{namespace}:".encode()
        self._starts = range(0, block_bytes, PART_BYTES)
        self._suffixes = [b":sum", *(b":%d" % part for part in range(len(self._starts)))]

    def name(self, key: bytes) -> bytes:
        # The braces keep a block's parts in one Cluster slot, so they are written atomically.
        return b"%b{%b}" % (self._prefix, key.hex().encode())

    def keys(self, name: bytes) -> list[bytes]:
        """The store's keys for a block: its checksum, then its parts."""
        return [name + suffix for suffix in self._suffixes]

    def parts(self, row: memoryview) -> list[memoryview]:
        return [row[start : start + PART_BYTES] for start in self._starts]


def checksum(name: bytes, row: memoryview) -> bytes:
    """Covers the name too, so that a sound value under the wrong key is rejected."""
    digest = xxhash.xxh3_128(name)
    digest.update(row)
    return digest.digest()
