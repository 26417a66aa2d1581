"""Brings the usual forms of a conversation into one: typed messages, and a list of images."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optimus_fx.errors import DataError

TAG = "<image>"
MAX_CHARACTERS = 1 << 20
MAX_IMAGES = 256
MAX_MESSAGES = 1024
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    "system": "system",
}
_UNREAD = "video", "videos", "audio", "audios", "tools", "tool_calls"
_NEXT = object()  # stands for the next of the row's own images


class Conversation(NamedTuple):
    """Each message has a "role", and as "content" a list of texts and of places for `images`."""

    messages: list[dict[str, Any]]
    images: list[Any]


def conversation_of(row: Any) -> Conversation:
    fields = _fields(row, "a sample")
    turns = fields.get("messages", fields.get("conversations"))
    if not isinstance(turns, list) or not turns:
        has = ", ".join(list(fields)[:8]) or "none"
        raise DataError(f'it needs a list of "messages" or "conversations". Its fields: {has}')
    if len(turns) > MAX_MESSAGES:
        raise DataError(f"it has {len(turns):,} messages, and the limit is {MAX_MESSAGES:,}")
    if isinstance(fields.get("system"), str) and fields["system"]:
        turns = [{"role": "system", "content": fields["system"]}, *turns]
    listed = fields.get("images") or fields.get("image") or []
    listed = listed if isinstance(listed, list) else [listed]
    sources: list[Any] = []
    messages = [_message(turn, sources) for turn in turns]
    tags = sum(source is _NEXT for source in sources)
    if tags != len(listed) and (tags or len(sources) != len(listed)):
        raise DataError(
            f"it has {tags} {TAG} tags or places for an image, and {len(listed)} images"
        )
    remaining = iter(listed)
    images = [next(remaining) if source is _NEXT else source for source in sources]
    _check_whole(messages, images)
    return Conversation(messages, images)


def _fields(given: Any, called: str) -> dict[str, Any]:
    """A field that is null is missing, since Parquet gives every row all fields."""
    if not isinstance(given, Mapping):
        raise DataError(f"{called} must be an object, not {str(given)[:40]!r}")
    fields = {key.strip().lower(): field for key, field in given.items() if field is not None}
    for name in _UNREAD:
        if fields.get(name):
            raise DataError(f'{called} has "{name}", and only text and images are read')
    return fields


def _message(turn: Any, sources: list[Any]) -> dict[str, Any]:
    fields = _fields(turn, "a message")
    name, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise DataError(f"a message has the role {name!r}, which is none of {', '.join(_ROLES)}")
    if fields.get("weight", 1) != 1 or fields.get("loss", True) is False:
        raise DataError("a message has a weight of its own, and all the assistant's count alike")
    if content is None:
        raise DataError(f'a message from {name!r} has no "content" or "value"')
    parts = []
    for text, source in (x for part in _listed(content) for x in _parts(part)):
        if source is not None and role == "assistant":
            raise DataError(f"an answer has an image or an {TAG} tag, which no model can write")
        parts.append({"type": "text", "text": text} if source is None else {"type": "image"})
        sources += [] if source is None else [source]
    return {"role": role, "content": parts or [{"type": "text", "text": ""}]}


def _listed(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _parts(part: Any) -> Iterator[tuple[str, Any]]:
    """Yields a text and None, or no text and an image's source."""
    if type(part) is int:  # as a tool writes an answer such as 7
        part = str(part)
    if isinstance(part, str):
        # A chat template puts its own line breaks around an image.
        *before, last = part.replace(f"\n{TAG}", TAG).replace(f"{TAG}\n", TAG).split(TAG)
        for text in before:
            yield from [(text, None), ("", _NEXT)] if text else [("", _NEXT)]
        yield from [(last, None)] if last else []
        return
    fields = _fields(part, "a message's content, unless it is text,")
    kind = str(fields.get("type", "text" if "text" in fields else "image")).lower()
    if kind == "text":
        if type(fields.get("text")) not in (str, int):
            raise DataError('a message has a part of type "text" with no "text" in quotes')
        yield from _parts(fields["text"])
    elif kind in ("image", "image_url"):
        source = next(filter(None, map(fields.get, ("image", "path", "url", "image_url"))), _NEXT)
        yield "", (source.get("url") or source) if isinstance(source, Mapping) else source
    else:
        raise DataError(f"a message has a part of type {kind!r}, and only text and images are read")


def _check_whole(messages: list[dict[str, Any]], images: list[Any]) -> None:
    texts = [(x["role"], part.get("text", "")) for x in messages for part in x["content"]]
    if (characters := sum(len(text) for _, text in texts)) > MAX_CHARACTERS:
        raise DataError(f"it has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}")
    if len(images) > MAX_IMAGES:
        raise DataError(f"it has {len(images):,} images, and the limit is {MAX_IMAGES}")
    if not any(text.strip() for role, text in texts if role == "assistant"):
        raise DataError("the assistant says nothing in it, so there is nothing to learn")
