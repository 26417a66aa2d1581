"""Finds the tokens of the assistant's turns, for any chat template.

Few templates mark them, so each answer is swapped for a marker to see where the template puts it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from optimus_fx.errors import DataError

Messages = list[dict[str, Any]]
_MARKER = "\ue000answer\ue001"  # of private-use characters
_CONTEXTS = 64, 16, 8, 4, 2, 1, 0


class Chat(NamedTuple):
    """A conversation as text, its tokens before images are expanded, and the answers' ranges."""

    text: str
    tokens: list[int]
    answers: list[range]


def chat_of(messages: Messages, render: Callable[[Messages], str], tokenizer: Any) -> Chat:
    """An answer ends with the special token after it. If the last has none, it gets the
    tokenizer's end-of-sequence token, without which the model would not learn to stop."""
    text = render(messages)
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    spans = [_span(text, render(_marked(messages, at))) for at in turns]
    if turns[-1] == len(messages) - 1 and not text[spans[-1][1] :].strip():
        text = text[: spans[-1][1]] + (tokenizer.eos_token or "")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, offsets = encoded["input_ids"], encoded["offset_mapping"]
    answers, added = [], tokenizer.added_tokens_decoder
    for start, end in spans:
        first = next((at for at, (_, last) in enumerate(offsets) if last > start), len(tokens))
        stop = next((at for at in range(first, len(tokens)) if offsets[at][0] >= end), len(tokens))
        after = (at for at in range(stop, len(tokens)) if text[slice(*offsets[at])].strip())
        if (last := next(after, None)) is not None and tokens[last] in added:
            stop = last + 1
        answers.append(range(first, stop))
    return Chat(text, tokens, answers)


def _marked(messages: Messages, at: int) -> Messages:
    marked = {"role": "assistant", "content": [{"type": "text", "text": _MARKER}]}
    return [*messages[:at], marked, *messages[at + 1 :]]


def _span(text: str, marked: str) -> tuple[int, int]:
    """Returns the characters of `text` that stand where `marked` has its marker."""
    before, found, after = marked.partition(_MARKER)
    if not found:
        raise DataError("the model's chat template leaves out one of its answers")
    start = _shared(before, text)
    return start, max(len(text) - _shared(after[::-1], text[::-1]), start)


def _shared(part: str, text: str) -> int:
    """Returns how many characters they have in common at their start."""
    if text.startswith(part):
        return len(part)
    pairs = enumerate(zip(part, text, strict=False))
    return next((at for at, (left, right) in pairs if left != right), len(text))


def answers_in(expanded: Sequence[int], chat: Chat) -> list[range]:
    """Finds the answers among the processor's tokens, in which each image has become many. Each is
    sought with as much of what precedes it as is unchanged, since a question may quote it."""
    haystack, plain = ("".join(map(chr, tokens)) for tokens in (expanded, chat.tokens))
    found, cursor, previous = [], 0, 0
    for answer in chat.answers:
        lengths = (min(x, answer.start - previous) for x in (len(plain), *_CONTEXTS))
        needles = (plain[answer.start - length : answer.stop] for length in lengths)
        ends = (at + len(x) for x in needles if (at := haystack.find(x, cursor)) >= 0)
        if (end := next(ends, None)) is None:
            raise DataError("the model's processor changes the tokens of an answer")
        found.append(range(end - len(answer), end))
        cursor, previous = end, answer.stop
    return found
