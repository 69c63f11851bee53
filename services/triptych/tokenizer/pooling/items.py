"""Turns the inputs of one Embed or Score request, whose media has been fetched, into work for the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.core.errors import invalid, renaming_params
from triptych.core.limits import MAX_POOLING_TOKENS
from triptych.core.prompt import Pooling, Prompt, TokenizedText
from triptych.core.sampling import SamplingParams, check_token_ids
from triptych.models.pooling import PoolerSpec
from triptych.models.processing import MediaItem
from triptych.tokenizer.chat.conversation import MediaPart
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.tokenizer.pooling.model import PoolingModel
from triptych.tokenizer.pooling.text_tokenizer import LengthLimit, TextTokens
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import ContentPart, Message
from triptych.v1.pooling_pb2 import PoolingInput, PoolingParams

_MAX_TRUNCATION_ROUNDS = 16


@dataclass(frozen=True)
class PoolingItem:
    """What one vector or score is computed from: by the text tower, by the image tower or by the decoder."""

    work: TokenizedText | MediaItem | ProcessedRequest
    num_tokens: int


class ItemBuilder:
    """Builds one request's items. Each `param` is an input's path in the request."""

    def __init__(
        self,
        model: PoolingModel,
        vocabulary: Vocabulary,
        vocab_size: int,
        params: PoolingParams,
        limit: LengthLimit,
        media: RequestMedia | None,
    ) -> None:
        self._model = model
        self._text_tokenizer = model.text_tokenizer
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._params = params
        self._limit = limit
        self._media = media
        self._adds_special_tokens = params.add_special_tokens or not params.HasField("add_special_tokens")
        self._prompt = _resolve_prompt(model.spec, params)
        self._num_tokens = 0

    def to_embed(self, input: PoolingInput, param: str) -> PoolingItem:
        """Returns the item of an input to embed."""
        if input.HasField("tokens"):
            return self._from_token_ids(self._check_token_ids(input.tokens.token_ids, param), param)
        has_template = self._model.prompt_builder and input.HasField("conversation")
        if has_template or self._model.spec.system_prompt:
            return self._from_conversation(input, param)
        if any(part.HasField("image") for part in _parts(input)):
            return self._from_image(input, param)
        text = self._text_tokenizer.tokenize(_text(input), param, self._prompt)
        token_ids = self._text_tokenizer.single(text, param, self._limit, self._adds_special_tokens)
        return self._from_token_ids(token_ids, param)

    def to_rerank(
        self, queries: Sequence[PoolingInput], documents: Sequence[PoolingInput], instruction: str
    ) -> list[PoolingItem]:
        """Returns a reranker's item for each document, with its own query or with the only one."""
        for name, inputs in (("queries", queries), ("documents", documents)):
            for index, input in enumerate(inputs):
                if input.HasField("tokens") or len(input.conversation.messages) > 1:
                    raise invalid(
                        f"{name}[{index}]", "a reranker takes a text, or the content of one message"
                    )
        if self._model.prompt_builder:
            return self._rerank_by_template(queries, documents, instruction)
        query_tokens = [
            self._text_tokenizer.tokenize(_text(query), f"queries[{index}]", self._prompt)
            for index, query in enumerate(queries)
        ]
        items = []
        for index, document in enumerate(documents):
            param = f"documents[{index}]"
            document_tokens = self._text_tokenizer.tokenize(_text(document), param)
            pair = self._text_tokenizer.pair(
                query_tokens[index % len(queries)], document_tokens, param, self._limit
            )
            items.append(self._item(pair, len(pair.token_ids), param))
        return items

    def _rerank_by_template(
        self, queries: Sequence[PoolingInput], documents: Sequence[PoolingInput], instruction: str
    ) -> list[PoolingItem]:
        system = [Message(role="system", content=[ContentPart(text=instruction)])] if instruction else []
        query_messages = [Message(role="query", content=_parts(query)) for query in queries]
        items = []
        for index, document in enumerate(documents):
            param = f"documents[{index}]"
            query_index = index % len(queries)
            messages = [
                *system,
                query_messages[query_index],
                Message(role="document", content=_parts(document)),
            ]
            paths = ["instruction"] * len(system) + [
                f"queries[{query_index}].messages[0]",
                f"{param}.messages[0]",
            ]
            items.append(self._render(messages, paths, param, suffix=[]))
        return items

    def _from_conversation(self, input: PoolingInput, param: str) -> PoolingItem:
        messages = list(input.conversation.messages) or [Message(role="user", content=_parts(input))]
        paths = [f"{param}.messages[{index}]" for index in range(len(messages))]
        system_prompt = self._model.spec.system_prompt
        if system_prompt and messages[0].role not in ("system", "developer"):
            messages.insert(0, Message(role="system", content=[ContentPart(text=system_prompt)]))
            paths.insert(0, param)
        return self._render(
            messages, paths, param, self._text_tokenizer.suffix if self._adds_special_tokens else []
        )

    def _render(
        self, messages: list[Message], paths: list[str], param: str, suffix: list[int]
    ) -> PoolingItem:
        """Returns a conversation's item. Truncation shortens its longest texts, not the template."""
        assert self._model.prompt_builder
        max_tokens = self._limit.max_tokens
        if self._limit.truncates:
            messages = [self._cut_texts(message, max_tokens) for message in messages]
        for _ in range(_MAX_TRUNCATION_ROUNDS):
            with renaming_params({"messages": param}):
                prompt, media = self._model.prompt_builder.build(
                    messages, self._params.chat, self._media, paths
                )
            num_tokens = len(prompt.token_ids) + len(suffix)
            if num_tokens <= max_tokens:
                return self._for_decoder(
                    replace(prompt, token_ids=(*prompt.token_ids, *suffix)), media, param
                )
            lengths = self._text_lengths(messages) if self._limit.truncates else []
            max_length = _common_cap(lengths, sum(lengths) - (num_tokens - max_tokens))
            if max_length < 1:
                break
            messages = [self._cut_texts(message, max_length) for message in messages]
        raise self._limit.error(param, num_tokens)

    def _text_lengths(self, messages: Sequence[Message]) -> list[int]:
        texts = [part.text for message in messages if message.role != "system" for part in message.content]
        return [self._vocabulary.count_tokens(text) for text in texts]

    def _cut_texts(self, message: Message, max_tokens: int) -> Message:
        """Returns a message whose texts each have at most `max_tokens`. An instruction stays whole."""
        texts = [self._vocabulary.first_tokens(part.text, max_tokens) for part in message.content]
        if message.role == "system" or texts == [part.text for part in message.content]:
            return message
        shortened = Message()
        shortened.CopyFrom(message)
        for part, text in zip(shortened.content, texts, strict=True):
            if part.HasField("text"):
                part.text = text
        return shortened

    def _from_image(self, input: PoolingInput, param: str) -> PoolingItem:
        assert self._media
        parts = [
            MediaPart("image", f"{param}.messages[{message_index}].content[{index}]", part.image)
            for message_index, message in enumerate(input.conversation.messages)
            for index, part in enumerate(message.content)
            if part.HasField("image")
        ]
        if len(parts) > 1 or _text(input).strip():
            raise invalid(
                param, "this model embeds either one picture or text; give each as an input of its own"
            )
        mm_processor = self._model.mm_processor
        overrides = mm_processor.parse_overrides(self._params.chat.mm_processor_kwargs)
        [layout] = mm_processor.layouts(parts, overrides, self._media)
        return self._item(layout.items[0], 1, param)

    def _check_token_ids(self, token_ids: Sequence[int], param: str) -> list[int]:
        text = TextTokens(list(token_ids), is_whole=True)
        kept = self._text_tokenizer.single(text, param, self._limit, add_special_tokens=False)
        check_token_ids(param, kept, self._vocab_size)
        return kept

    def _from_token_ids(self, token_ids: list[int], param: str) -> PoolingItem:
        if self._model.prompt_builder:
            return self._for_decoder(Prompt(tuple(token_ids)), (), param)
        return self._item(TokenizedText(self._text_tokenizer.pad(token_ids)), len(token_ids), param)

    def _for_decoder(self, prompt: Prompt, media: tuple[MediaItem, ...], param: str) -> PoolingItem:
        num_tokens = len(prompt.token_ids)
        start = 0 if self._model.spec.modes == ("mean",) else num_tokens - 1
        pooling = Pooling(start, self._model.label_token_ids)
        request = ProcessedRequest(
            prompt=replace(prompt, pooling=pooling, cache_salt=self._params.cache_salt),
            sampling=SamplingParams(max_tokens=0, priority=self._params.priority),
            media=media,
            param_names={"messages": param},
        )
        return self._item(request, num_tokens, param)

    def _item(
        self, work: TokenizedText | MediaItem | ProcessedRequest, num_tokens: int, param: str
    ) -> PoolingItem:
        self._num_tokens += num_tokens
        if self._num_tokens > MAX_POOLING_TOKENS:
            raise invalid(
                param, f"with it the request has more than the limit of {MAX_POOLING_TOKENS} tokens"
            )
        return PoolingItem(work, num_tokens)


def _resolve_prompt(spec: PoolerSpec, params: PoolingParams) -> str:
    """Returns the text that goes before each of a request's texts."""
    if not params.HasField("prompt_name"):
        return spec.prompts.get(spec.default_prompt_name) or ""
    if params.prompt_name and params.prompt_name not in spec.prompts:
        raise invalid("prompt_name", f"this model's prompts are: {', '.join(spec.prompts) or 'none'}")
    prompt = spec.prompts.get(params.prompt_name) or ""
    if prompt and (spec.system_prompt or not spec.pools_prompt):
        raise invalid(
            "prompt_name", "this model's prompts are not a prefix of the text, which is not supported"
        )
    return prompt


def _common_cap(lengths: Sequence[int], total: int) -> int:
    """Returns the highest cap on each of the lengths under which they add up to at most `total`."""
    for index, length in enumerate(sorted(lengths)):
        cap = total // (len(lengths) - index)
        if cap < length:
            return cap
        total -= length
    return 0


def _parts(input: PoolingInput) -> list[ContentPart]:
    if input.HasField("text"):
        return [ContentPart(text=input.text)]
    return [part for message in input.conversation.messages for part in message.content]


def _text(input: PoolingInput) -> str:
    """Returns an input's text, or all the texts of its messages."""
    return input.text or "\n".join(part.text for part in _parts(input) if part.HasField("text"))
