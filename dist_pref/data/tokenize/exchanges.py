"""Writes an answer of many turns in linear time.

An *exchange* is a reply and the turns up to the next reply. Its text is found by rendering the conversation up to it,
so doing that for each takes quadratic time. But templates treat exchanges of one kind alike, which allows two savings:

- The history is thinned to the newest exchange of each kind.
- Exchanges that differ only in their texts are rendered once with placeholders, which are then filled in.

Both savings are checked against the template. A template that fails, say by numbering its turns, takes the slow way.
"""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from dist_pref.data.example import Message
from dist_pref.errors import UsageError

Exchange = list[Message]
# An exchange's two texts: what the model writes, and what the model is then given.
Written = tuple[str, str]
# Renders an exchange after a history.
Write = Callable[[list[Message], Exchange], Written]

# The first few exchanges of each kind are rendered after their whole history. The third is the first whose thinned
# history omits an exchange of its own kind, so it is rendered both ways as the check.
_WRITTEN_IN_FULL = 3
# Templates act on the values of these keys, so they get no placeholder.
_KEPT_KEYS = ("role", "type", "weight")
# The values of these keys get a placeholder of nine letters and digits, as Mistral's templates demand of an id.
_NAME_KEYS = ("id", "tool_call_id", "name")
# Other texts get a placeholder with these characters, which shows how the template escapes text.
_ESCAPED = "\"'\\<&\u00e9\n"
_ESCAPES: list[Callable[[str], str]] = [
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
]
_FIRST_NUMBER = 7_305_918_264_000
_PLACEHOLDER = re.compile(
    rf"qzx(\d{{3}})xzq|{_FIRST_NUMBER // 1000}(\d{{3}})|"
    + "|".join(rf"qzx(\d{{3}}){re.escape(escape(_ESCAPED))}xzq" for escape in _ESCAPES)
)
_ESCAPE_OF_GROUP = [None, str, str, *_ESCAPES]


def write_exchanges(
    history: list[Message], exchanges: list[Exchange], last: Message, write: Write, words: Iterable[str]
) -> tuple[list[Written], list[Message]] | None:
    """Returns the exchanges' texts, and a history after which to render the `last` reply.

    Returns None if a thinned history is not enough for the template. `words` are the texts that the template looks for.
    """
    find_words = re.compile("|".join(map(re.escape, sorted(words))) or "(?!)").findall
    written: dict[int, Written] = {}
    alike: dict[tuple[Hashable, str], list[_Member]] = defaultdict(list)
    newest: dict[Hashable, Exchange] = {}  # of each kind, oldest first
    thinned: dict[Hashable, list[Message]] = {}
    seen, whole, previous, switches = Counter[_Kind](), list(history), None, frozenset[str]()
    for index, exchange in enumerate(exchanges):
        blanks = _Blanks(find_words)
        blanked = blanks.blank(exchange)
        kind = _kind(exchange, find_words)
        state: Hashable = len(newest), previous, switches
        if state not in thinned:
            thinned[state] = [*history, *itertools.chain(*newest.values())]
        seen[kind] += 1
        if seen[kind] <= _WRITTEN_IN_FULL:
            written[index] = write(whole, exchange)
            if seen[kind] == _WRITTEN_IN_FULL and _attempt(write, thinned[state], exchange) != written[index]:
                return None
        else:
            alike[state, repr(blanked)].append(_Member(index, blanked, blanks.values))
        newest.pop(kind, None)
        newest[kind], previous, switches = exchange, kind, kind.words_of_others or switches
        whole += exchange

    for (state, _), members in alike.items():
        before, pattern = thinned[state], None
        if len(members) > 2 and (text := _attempt(write, before, members[0].blanked)):
            # The longest texts are the likeliest to show that a template changes texts, as by cutting them.
            longest = [max(values, key=len) for values in zip(*(member.values for member in members), strict=True)]
            pattern, trial = _Pattern(text), _Blanks(find_words, longest).blank(exchanges[members[0].place])
            if pattern.fill(longest) != _attempt(write, before, trial):
                pattern = None
        for place, _, values in members:
            if not (text := pattern.fill(values) if pattern else _attempt(write, before, exchanges[place])):
                return None
            written[place] = text
    reply = _kind([last], find_words).reply
    is_checked = any(kind.reply == reply and count >= _WRITTEN_IN_FULL for kind, count in seen.items())
    before_last = [*history, *itertools.chain(*newest.values())] if is_checked else whole
    return [written[index] for index in range(len(exchanges))], before_last


class _Member(NamedTuple):
    place: int
    blanked: Exchange
    values: list[str]


class _Kind(NamedTuple):
    reply: tuple[frozenset[str], frozenset[str]]  # the reply's keys, and the looked-for words that it holds
    roles_of_others: tuple[str, ...]
    words_of_others: frozenset[str]  # such as `/no_think`, which may hold for all later turns


def _kind(exchange: Exchange, find_words: Callable[[str], list[str]]) -> _Kind:
    reply, *others = exchange
    return _Kind(
        (frozenset(filter(reply.get, reply)) - {"content"}, frozenset(find_words(reply["content"]))),
        tuple(dict.fromkeys([turn["role"] for turn in others])),
        frozenset([word for turn in others for word in find_words(turn["content"])]),
    )


def _attempt(write: Write, history: list[Message], exchange: Exchange) -> Written | None:
    """Returns None if the template refuses a thinned history or a placeholder, since the row is not at fault."""
    try:
        return write(history, exchange)
    except UsageError:
        return None


class _Blanks:
    """Replaces texts and whole numbers with placeholders. Equal values get the same one, so that ids still match."""

    def __init__(self, find_words: Callable[[str], list[str]], substitutes: list[str] | None = None) -> None:
        """If `substitutes` are given, they are used instead of placeholders."""
        self._find_words, self._substitutes, self._numbers = find_words, substitutes, dict[str | int, int]()

    @property
    def values(self) -> list[str]:
        return list(map(str, self._numbers))

    def blank(self, value: Any, key: str = "") -> Any:
        if type(value) is dict:
            return {name: each if name in _KEPT_KEYS else self.blank(each, name) for name, each in value.items()}
        if type(value) is list:
            return [self.blank(each) for each in value]
        if not value or len(self._numbers) == 1000:
            return value
        if type(value) is int:
            number = self._number(value)
            return int(self._substitutes[number]) if self._substitutes else _FIRST_NUMBER + number
        if type(value) is not str or not (core := value.strip()) or self._find_words(value):
            return value
        is_name = key in _NAME_KEYS and core.isascii() and core.replace("-", "_").isidentifier()
        number = self._number(core)
        new = self._substitutes[number] if self._substitutes else f"qzx{number:03}{'' if is_name else _ESCAPED}xzq"
        return value.replace(core, new, 1)  # space at either end stays, since templates trim it in many ways

    def _number(self, value: str | int) -> int:
        return self._numbers.setdefault(value, len(self._numbers))


class _Pattern:
    """An exchange's two texts, split at their placeholders."""

    def __init__(self, written: Written) -> None:
        self._texts = list(map(self._split, written))

    def fill(self, values: list[str]) -> Written:
        own, given = (
            "".join([text + escape(values[number]) for text, escape, number in parts]) + end
            for parts, end in self._texts
        )
        return own, given

    @staticmethod
    def _split(text: str) -> tuple[list[tuple[str, Any, int]], str]:
        parts, start = [], 0
        for found in _PLACEHOLDER.finditer(text):
            assert found.lastindex
            parts.append((text[start : found.start()], _ESCAPE_OF_GROUP[found.lastindex], int(found[found.lastindex])))
            start = found.end()
        return parts, text[start:]
