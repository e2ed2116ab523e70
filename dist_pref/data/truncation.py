"""Fits a pair into `max_length`, so that both answers still follow the same prompt."""

from dist_pref.data.records import Note, Pair, UnusableRow


def truncate(pair: Pair, max_length: int | None, mode: str) -> Pair:
    prompt, chosen, rejected = pair
    if not prompt:
        raise UnusableRow(Note.NO_PROMPT)
    if not chosen or not rejected:
        raise UnusableRow(Note.NO_ANSWER)
    if max_length is None:
        return pair
    if mode == "keep_start":
        room = max_length - len(prompt)
        if room < 1:
            raise UnusableRow(Note.PROMPT_TOO_LONG)
        return Pair(prompt, chosen[:room], rejected[:room])
    room = max_length - max(len(chosen), len(rejected))
    if room < 1:
        raise UnusableRow(Note.ANSWER_TOO_LONG)
    return Pair(prompt[-room:], chosen, rejected)


def truncate_apart(pair: Pair, max_length: int | None, mode: str) -> Pair:
    """For an encoder-decoder, where the prompt and each answer have `max_length` to themselves."""
    prompt, chosen, rejected = truncate(pair, None, mode)
    if max_length is None:
        return pair
    prompt = prompt[:max_length] if mode == "keep_start" else prompt[-max_length:]
    return Pair(prompt, chosen[:max_length], rejected[:max_length])
