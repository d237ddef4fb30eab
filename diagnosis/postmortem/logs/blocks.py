"""Cuts a log into blocks, and tells at the speed of memory which are worth reading."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hangsim.diagnosis.catalogue.phrases import IGNORED
from hangsim.diagnosis.catalogue.signs import SIGNS
from hangsim.diagnosis.catalogue.vocabulary import Sign

from .lines import without_colours

BLOCK_BYTES = 2**16
_CONTEXT_BYTES = 2**14
_PATIENCE = 24
"""How many blocks in a row a phrase may have read for nothing, before it is passed over."""

_IGNORED = IGNORED.encode()
_WORD, _STRIDE = 8, 4
SHORTEST_ANCHOR = _WORD + _STRIDE - 1
_HASH_BITS = 18


@dataclass(frozen=True)
class Block:
    """Whole lines where the log has any, and some text on either side for messages that cross."""

    before: bytes
    body: bytes
    after: bytes
    line: int
    """The number of the body's first line."""
    next_line: int
    """The number of the line that `after` starts in."""

    @property
    def is_edge(self) -> bool:
        return not (self.before and self.after)


def blocks(chunks: Iterable[bytes]) -> Iterator[Block]:
    before, body, line = b"", b"", 1
    for following in itertools.chain(_pieces(chunks), [b""]):
        if body:
            # Several times as fast as `bytes.count`.
            next_line = line + int(np.count_nonzero(np.frombuffer(body, np.uint8) == ord("\n")))
            yield Block(before, body, following[:_CONTEXT_BYTES], line, next_line)
            before, line = body[-_CONTEXT_BYTES:], next_line
        body = following


def _pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        # NULs are no text. Rotation leaves runs of them, and UTF-16 that has lost its byte order
        # mark has one beside each letter.
        held += chunk.replace(b"\0", b"")
        while len(held) > BLOCK_BYTES:
            # A log that has lost its newlines is best cut where a rank starts to speak.
            window = (BLOCK_BYTES // 2, BLOCK_BYTES)
            cut = (
                held.rfind(b"\n", *window) + 1
                or max(0, held.rfind(b"[rank", *window))
                or held.rfind(b" ", *window) + 1
                or BLOCK_BYTES
            )
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


class Sieve:
    """Looks for the anchors of all phrases at once.

    A search for each would take a minute a gigabyte. But wherever an anchor of 11 bytes or more
    lies, one of its first four 8-byte words starts at a multiple of four. So only the words at
    those places are looked up, all together, in a table of hashes.
    """

    def __init__(self) -> None:
        self._signs = {
            phrase.anchor.encode(): sign
            for sign in SIGNS
            for phrase in sign.phrases
            if len(phrase.anchor) >= SHORTEST_ANCHOR
        }
        self._anchors_with: dict[int, list[bytes]] = {}
        for anchor in self._signs:
            for start in range(_STRIDE):
                word = int.from_bytes(anchor[start : start + _WORD], "little")
                self._anchors_with.setdefault(word, []).append(anchor)
        self._table = np.zeros(2**_HASH_BITS, np.bool_)
        self._table[_hashes(np.array(list(self._anchors_with), np.uint64))] = True
        self._in_vain = dict.fromkeys(self._signs, 0)
        self.passed_over: set[Sign] = set()
        """The signs that flooded a log, and of which some repeats were not read."""

    def anchors_in(self, block: Block) -> list[bytes]:
        text = without_colours(block.body + block.after[:256]).translate(None, _IGNORED)
        count = max(0, (len(text) - _WORD) // _STRIDE + 1)
        words: NDArray[np.uint64] = np.ndarray((count,), "<u8", text, strides=(_STRIDE,))
        likely = set(words[self._table.take(_hashes(words))].tolist())
        anchors = {anchor for word in likely for anchor in self._anchors_with.get(word, ())}
        present = [anchor for anchor in anchors if anchor in text]
        stale = [anchor for anchor in present if self._in_vain[anchor] >= _PATIENCE]
        if len(stale) < len(present):
            return present
        self.passed_over.update(self._signs[anchor] for anchor in stale)
        return []

    def learn(self, anchors: Iterable[bytes], *, told_news: bool) -> None:
        for anchor in anchors:
            self._in_vain[anchor] = 0 if told_news else self._in_vain[anchor] + 1


def _hashes(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    # Fibonacci hashing: the top bits of a product with 2**64 over the golden ratio.
    mixed = words * np.uint64(0x9E3779B97F4A7C15)
    mixed >>= np.uint64(64 - _HASH_BITS)
    return mixed.view(np.int64)
