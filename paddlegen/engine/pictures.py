"""Encodes the pictures of sequences, and keeps the vectors of the latest for prompts that show them again."""

from collections import OrderedDict

from paddlegen.decoding.sequence import PlacedPicture, Sequence
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.layers.tower import Encoding

# Counted in tokens, which all ranks count alike. That is a dozen pages, or 64 MB at a width of 1,024.
_KEPT_TOKENS = 16384


class PictureCache:
    """The vectors of recent pictures.

    The prefix cache does not replace it: a cached prefix may end inside a picture, whose other tokens need the vectors.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[int, bytes], Encoding] = OrderedDict()

    def lacking(self, network: LoadedNetwork, sequence: Sequence) -> PlacedPicture | None:
        """The first picture that the sequence has yet to read, and whose vectors neither it nor this cache has."""
        for placed in sequence.prompt.pictures:
            own, key = sequence.encodings.get(placed.key), (network.version, placed.key)
            if placed.stop <= sequence.computed or (own is not None and own.done):
                continue
            if key not in self._kept:
                return placed
            self._kept.move_to_end(key)
            sequence.encodings[placed.key] = self._kept[key]
        return None

    def encode(self, network: LoadedNetwork, sequence: Sequence, budget: float) -> None:
        """Encodes the pictures that the sequence lacks, for about the time of `budget` tokens in the decoder."""
        while budget > 0 and (placed := self.lacking(network, sequence)):
            if placed.key not in sequence.encodings:
                assert network.tower is not None
                sequence.encodings[placed.key] = Encoding(network.tower, placed.picture)
            encoding = sequence.encodings[placed.key]
            budget = encoding.advance(budget)
            if encoding.done:
                self._kept[network.version, placed.key] = encoding
                while sum(each.tokens for each in self._kept.values()) > _KEPT_TOKENS:
                    self._kept.popitem(last=False)
