"""Finds where each span of a text ends among the text's tokens."""

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from dist_pref.data.read.conversation import shared_length

# Only about the last `_LOOK_BACK` tokens of a prefix are tokenised again. The result is trusted if its first
# `_MUST_AGREE` tokens equal those of the whole text.
_LOOK_BACK, _MUST_AGREE = 16, 4


def tokens_before(
    ends: Iterable[int],
    text: str,
    ids: list[int],
    offsets: list[tuple[int, int]],
    encode: Callable[[str], list[int]],
    added_ids: Collection[int],
) -> Iterator[int]:
    """For each of `ends`, yields how many tokens `text[:end]`, tokenised alone, shares with the whole text's `ids`.

    Only the last few tokens of a prefix can differ, so only those are tokenised again. That needs the tokens'
    `offsets` in the text; a tokenizer that gives none has each prefix tokenised whole.
    """
    encode, token_ends = cache(encode), [end for _, end in offsets]

    def count(end: int) -> int:
        within = bisect.bisect_right(token_ends, end)
        # A tokenizer splits the text at its added tokens before it does anything else.
        for first in range(within - 1, max(within - _LOOK_BACK, 0) - 1, -1):
            if ids[first] in added_ids and (shared := agreeing(first, text[offsets[first][0] : end])):
                return first + shared
        back = _LOOK_BACK
        while (first := within - back) > 0:
            stretch = text[token_ends[first - 1] : end]
            for each in (stretch, stretch.removeprefix(" ")):  # SentencePiece puts a space before any text
                if (shared := agreeing(first, each)) >= _MUST_AGREE:
                    return first + shared
            back += 1 + back // 8
        return agreeing(0, text[:end])

    def agreeing(first: int, stretch: str) -> int:
        own = encode(stretch)
        theirs = ids[first : first + len(own)]
        return len(own) if own == theirs else shared_length(own, theirs)

    return map(count, ends)
