"""The model as the tokenizer service holds it: its tokenizer, template and processors, but no weights."""

from dataclasses import dataclass
from typing import Literal

from triptych.core.errors import InvalidRequest, NotFound, invalid
from triptych.core.prompt import Modality
from triptych.tokenizer.chat.defaults import SamplingDefaults
from triptych.tokenizer.chat.prompt_builder import PromptBuilder
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.tokenizer.parsers.reasoning import ReasoningFormat
from triptych.tokenizer.pooling.model import PoolingModel
from triptych.tokenizer.speech.transcriber import Transcriber
from triptych.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatModel:
    """The parts of a served model that answer conversations and complete text."""

    prompt_builder: PromptBuilder
    sampling_defaults: SamplingDefaults
    eos_strings: tuple[str, ...]
    """Stop strings that the family uses in place of an end-of-sequence token."""
    reasoning_format: ReasoningFormat | None
    """None if reasoning is not split from answers."""


@dataclass(frozen=True)
class ServedModel:
    """The one model that a tokenizer serves. It has `pooling`, or else `chat`, a `transcriber` or both."""

    names: tuple[str, ...]
    """The model's name, then its aliases."""
    revision: str
    """The fingerprint of the weights, which the encoders and decoders must match."""
    vocab_size: int
    context_length: int
    modalities: tuple[Modality, ...]
    """The kinds of media that the model takes."""
    vocabulary: Vocabulary
    chat: ChatModel | None
    transcriber: Transcriber | None
    pooling: PoolingModel | None = None

    def check_name(self, name: str) -> None:
        """Refuses a request for another model. An empty name means this one."""
        if name and name not in self.names:
            raise NotFound(
                f"the model {name[:100]!r} is not served here; this port serves {self.names[0]}", "model"
            )

    def takes_part(self, kind: str) -> bool:
        """Returns whether a message may have a part of this kind, which is a field of `ContentPart`."""
        if self.pooling and not self.pooling.prompt_builder:
            return kind in self.modalities
        if kind == "file":
            return self.transcriber is None
        return ("image" if kind == "video" else kind) in self.modalities

    def check_modality(self, modality: Modality) -> None:
        """Refuses a request for a kind of media that the model does not take."""
        if modality not in self.modalities:
            noun = "pictures" if modality == "image" else modality
            raise invalid("model", f"{self.names[0]} does not take {noun}")

    def require_chat(self) -> ChatModel:
        """Returns `chat`, or refuses the request if this is a speech or a pooling model."""
        if self.pooling:
            raise self.wrong_task_error()
        if not self.chat:
            raise invalid("model", f"{self.names[0]} transcribes speech, and takes no text")
        return self.chat

    def require_transcriber(self) -> Transcriber:
        """Returns `transcriber`, or refuses the request if this is not a speech model."""
        if self.pooling:
            raise self.wrong_task_error()
        self.check_modality("audio")
        if not self.transcriber:
            raise invalid("model", f"{self.names[0]} takes audio only in a conversation")
        return self.transcriber

    def require_pooling(self, task: Literal["embed", "score"]) -> PoolingModel:
        """Returns `pooling`, or refuses the request if the model cannot do this. An embedder can score."""
        if not self.pooling or (task == "embed" and self.pooling.spec.task == "score"):
            raise self.wrong_task_error()
        return self.pooling

    def wrong_task_error(self) -> InvalidRequest:
        """Returns the refusal of a request for something else than the model does, with the right route."""
        if self.pooling and self.pooling.spec.task == "embed":
            advice = (
                "is an embedding model; use /v1/embeddings, /v1/score or /v1/rerank (gRPC: Embed or Score)"
            )
        elif self.pooling:
            advice = "is a reranker; use /v1/rerank or /v1/score (gRPC: Score)"
        elif self.transcriber:
            advice = "transcribes speech; use /v1/audio/transcriptions (gRPC: Transcribe)"
        else:
            advice = (
                "generates text; use /v1/chat/completions (gRPC: Generate), or serve it with --runner pooling"
            )
        return invalid("model", f"{self.names[0]} {advice}")

    def new_request_media(self) -> RequestMedia | None:
        """Returns an empty set of attachments for one request, or None for a model that only transcribes."""
        builder = self.chat.prompt_builder if self.chat else self.pooling and self.pooling.prompt_builder
        if builder:
            return builder.new_request_media()
        if self.pooling:
            return self.pooling.mm_processor.new_request_media(
                self.vocabulary.count_tokens, self.context_length
            )
        return None
