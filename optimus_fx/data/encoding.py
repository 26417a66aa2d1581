"""Turns samples into a microbatch, through the model's own processor and chat template."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from optimus_fx.data.images import decode
from optimus_fx.data.labels import Chat, Messages, answers_in, chat_of
from optimus_fx.errors import DataError

IGNORED = -100
_MEDIA_TOKENS = "image_token", "video_token", "audio_token"


class Encoder:
    """A collator. Only the assistant's turns get labels. A sample is cut at `max_length` tokens."""

    def __init__(self, processor: Any, max_length: int, settings: Collection[str] = ()) -> None:
        """Some processors override their image processor's `settings` unless a call has them."""
        images = getattr(processor, "image_processor", None)
        known = getattr(getattr(images, "valid_kwargs", None), "__annotations__", {})
        self._settings = {
            x: getattr(images, x) for x in settings if x in known and hasattr(images, x)
        }
        self._processor, self._max_length = processor, max_length
        self._tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        if not processor.chat_template:
            processor.chat_template = tokenizer.chat_template
        if not processor.chat_template:
            raise DataError("The model has no chat template. Give it one with --chat-template.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokens = (getattr(processor, name, None) for name in _MEDIA_TOKENS)
        self._media_tokens = [str(token) for token in tokens if token]

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        try:
            return self.encode(samples)
        except DataError as error:
            raise DataError(f"{' or '.join(x['place'] for x in samples)}: {error}.") from None

    def encode(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        images = [decode(sample["images"]) for sample in samples]
        if any(images) and self._tokenizer is self._processor:
            raise DataError("it has an image, and the model reads only text")
        try:
            chats = [self._chat(json.loads(sample["messages"])) for sample in samples]
            batch = self._processed([chat.text for chat in chats], images)
        except DataError:
            raise
        except Exception as error:  # a template may insist that roles alternate, for example
            raise DataError(f"the model's processor or chat template refuses it: {error}") from None
        tokens = batch["input_ids"]
        labels = torch.full_like(tokens, IGNORED)
        for row, chat in enumerate(chats):
            own = tokens[row, : int(batch["attention_mask"][row].sum())].tolist()
            answers = answers_in(own, chat)
            self._check_cut(own, chat, answers)
            for answer in answers:
                labels[row, answer.start : answer.stop] = tokens[row, answer.start : answer.stop]
        by_token = (name for name, x in batch.items() if _is_by_token(x, tokens.shape))
        cut = {name: batch[name][:, : self._max_length] for name in by_token}
        return batch | cut | {"labels": labels[:, : self._max_length]}

    def _chat(self, messages: Messages) -> Chat:
        for text in (part.get("text", "") for message in messages for part in message["content"]):
            for token in (token for token in self._media_tokens if token in text):
                raise DataError(f"its text has {token}, which the model would take for media")
        return chat_of(messages, self._render, self._tokenizer)

    def _render(self, messages: Messages) -> str:
        if self._tokenizer is self._processor:  # a text model's template expects plain strings
            texts = ("".join(part["text"] for part in x["content"]) for x in messages)
            messages = [{**x, "content": text} for x, text in zip(messages, texts, strict=True)]
        return self._processor.apply_chat_template(messages, tokenize=False)

    def _processed(self, texts: list[str], images: list[list[Any]]) -> dict[str, Any]:
        start = self._tokenizer.bos_token
        batch = self._processor(
            text=texts,
            **({"images": images, **self._settings} if any(images) else {}),
            add_special_tokens=not (start and texts[0].startswith(start)),
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        return dict(batch)

    def _check_cut(self, tokens: list[int], chat: Chat, answers: list[range]) -> None:
        if len(tokens) <= self._max_length:
            return
        added = self._tokenizer.added_tokens_decoder
        media = {
            x for x in Counter(tokens) - Counter(chat.tokens) if x in added and added[x].special
        }
        media.update(self._tokenizer.convert_tokens_to_ids(self._media_tokens))
        advice = f"Raise --max-length from {self._max_length:,}, or shorten the sample"
        if not media.isdisjoint(tokens[self._max_length :]):
            raise DataError(f"it has {len(tokens):,} tokens, too many to keep its images. {advice}")
        if not any(answer and answer.start < self._max_length for answer in answers):
            raise DataError(f"it has {len(tokens):,} tokens, too many to keep an answer. {advice}")


def _is_by_token(field: Any, shape: torch.Size) -> bool:
    return torch.is_tensor(field) and field.shape[:2] == shape and not field.is_floating_point()
