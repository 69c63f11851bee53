"""A conversation to a job: token ids, and a span for each picture."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.limits import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from triptych.core.prompt import MediaSpan, Prompt
from triptych.models.family import ImageLayout
from triptych.tokenizer.defaults import SamplingDefaults
from triptych.tokenizer.job import Job, Media
from triptych.tokenizer.pictures import Pictures
from triptych.tokenizer.template import ChatTemplate
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import Image, Message
from triptych.v1.inference_pb2 import GenerateRequest

_MAX_SALT_LENGTH = 1024


@dataclass(frozen=True)
class Chat:
    vocabulary: Vocabulary
    template: ChatTemplate
    defaults: SamplingDefaults
    pictures: Pictures | None
    context_length: int
    max_images: int

    def job(self, request: GenerateRequest) -> Job:
        stops = tuple(request.sampling.stop)
        if len(stops) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise invalid(
                "stop", f"give at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
            )
        if len(request.cache_salt) > _MAX_SALT_LENGTH:
            raise invalid("cache_salt", f"it is longer than {_MAX_SALT_LENGTH} characters")
        token_ids, spans, media = self.tokenize(request.messages)
        if len(token_ids) >= self.context_length:
            raise self._too_long(str(len(token_ids)))
        sampling = self.defaults.complete(request.sampling, len(token_ids))
        return Job(Prompt(tuple(token_ids), spans, request.cache_salt), sampling, media, stops)

    def tokenize(
        self, messages: Sequence[Message]
    ) -> tuple[list[int], tuple[MediaSpan, ...], tuple[Media, ...]]:
        images = self._screen(messages)
        text = self.template.render(messages)
        if not self.pictures or not images:
            return self.vocabulary.encode_rendered(text), (), ()

        first, *after = text.split(self.pictures.token)
        if len(after) != len(images):
            raise invalid(
                "messages", f"the model's chat template shows {len(after)} of the {len(images)} pictures"
            )
        media, layouts = zip(
            *(self.pictures.prepare(image, param) for param, image in images.items()), strict=True
        )
        text = first + "".join(layout.text + rest for layout, rest in zip(layouts, after, strict=True))
        token_ids = self.vocabulary.encode_rendered(text)
        return token_ids, _spans(token_ids, self.pictures.token_id, media, layouts), media

    def _screen(self, messages: Sequence[Message]) -> dict[str, Image]:
        """Refuses what is plainly unusable before any costly work. Returns the pictures, by path."""
        if not messages:
            raise invalid("messages", "there must be at least one")
        images, characters, parts = {}, 0, 0
        for turn, message in enumerate(messages):
            if not message.content and message.role not in ("assistant", "tool"):
                raise invalid(
                    f"messages[{turn}].content", "only an assistant's or a tool's turn may have none"
                )
            parts += max(len(message.content), 1)
            if parts > self.context_length:
                raise invalid(
                    "messages", f"they have more parts than the context has tokens ({self.context_length})"
                )
            for index, part in enumerate(message.content):
                param = f"messages[{turn}].content[{index}]"
                if not part.WhichOneof("part"):
                    raise invalid(param, "it has neither text nor a picture")
                if part.HasField("image"):
                    if not self.pictures:
                        raise invalid(param, "this model does not take pictures")
                    images[param] = part.image
                characters += len(part.text)
        if len(images) > self.max_images:
            raise invalid(
                "messages",
                f"they have {len(images)} pictures; --limit-mm-per-prompt allows {self.max_images}",
            )
        if (fewest_tokens := characters // self.vocabulary.longest_token) >= self.context_length:
            raise self._too_long(f"at least {fewest_tokens}")
        return images

    def _too_long(self, tokens: str) -> InvalidRequest:
        return invalid(
            "messages",
            f"the prompt has {tokens} tokens, and the context holds {self.context_length} with the answer",
        )


def _spans(
    token_ids: list[int], image_token: int, media: Sequence[Media], layouts: Sequence[ImageLayout]
) -> tuple[MediaSpan, ...]:
    """Typed image tokens have become text, so every one here was written by a layout."""
    positions = [position for position, token in enumerate(token_ids) if token == image_token]
    spans, used = [], 0
    for item, layout in zip(media, layouts, strict=True):
        start, end = positions[used], positions[used + layout.rows - 1] + 1
        mask = bytes(token == image_token for token in token_ids[start:end])
        spans.append(MediaSpan(item.key, start, end - start, mask=b"" if all(mask) else mask))
        used += layout.rows
    return tuple(spans)
