"""The model as the tokenizer service holds it: its tokenizer, template and processors, but no weights."""

import logging
import pkgutil
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from triptych.core.errors import NotFound, StartupError, invalid
from triptych.core.prompt import Modality
from triptych.core.settings import Settings
from triptych.models.family import Family
from triptych.models.processing import MediaProcessor
from triptych.models.speech import ClipProcessor, StreamProcessor, WindowProcessor
from triptych.tokenizer.chat.defaults import SamplingDefaults, load_generation_config
from triptych.tokenizer.chat.multimodal import MultiModalProcessor
from triptych.tokenizer.chat.prompt_builder import PromptBuilder
from triptych.tokenizer.chat.reasoning import find_reasoning_format
from triptych.tokenizer.chat.template import ChatTemplate, load_template_source
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.parsers.reasoning import ReasoningFormat
from triptych.tokenizer.speech.streaming import StreamingTranscriber
from triptych.tokenizer.speech.transcriber import Transcriber
from triptych.tokenizer.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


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
    """The one model that a tokenizer serves. It has `chat`, a `transcriber`, or both."""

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

    def check_name(self, name: str) -> None:
        """Refuses a request for another model. An empty name means this one."""
        if name and name not in self.names:
            raise NotFound(
                f"the model {name[:100]!r} is not served here; this port serves {self.names[0]}", "model"
            )

    def takes_part(self, kind: str) -> bool:
        """Returns whether a message may have a part of this kind, which is a field of `ContentPart`."""
        if kind == "file":
            return self.transcriber is None
        return ("image" if kind == "video" else kind) in self.modalities

    def check_modality(self, modality: Modality) -> None:
        """Refuses a request for a kind of media that the model does not take."""
        if modality not in self.modalities:
            noun = "pictures" if modality == "image" else modality
            raise invalid("model", f"{self.names[0]} does not take {noun}")

    def require_chat(self) -> ChatModel:
        """Returns `chat`, or refuses the request if this is a speech model."""
        if not self.chat:
            raise invalid("model", f"{self.names[0]} transcribes speech, and takes no text")
        return self.chat

    def require_transcriber(self) -> Transcriber:
        """Returns `transcriber`, or refuses the request if this is not a speech model."""
        self.check_modality("audio")
        if not self.transcriber:
            raise invalid("model", f"{self.names[0]} takes audio only in a conversation")
        return self.transcriber


def load_served_model(family: Family, settings: Settings) -> ServedModel:
    """Loads all that the tokenizer needs of a checkpoint. Raises StartupError if any of it is unusable."""
    context_length = settings.context_length(family.context_length)
    tokenizer = _load_tokenizer(family)
    tokenizer.backend_tokenizer.add_special_tokens(list(family.tokenizer_overrides.special_tokens))
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, family.tokenizer_overrides.task_tokens)
    processors = {modality: family.load_processor(modality) for modality in family.modalities}

    chat = None
    transcriber: Transcriber | None = None
    audio_processor = processors.get("audio")
    if isinstance(audio_processor, StreamProcessor):
        transcriber = StreamingTranscriber(audio_processor, vocabulary, context_length, settings)
    elif isinstance(audio_processor, WindowProcessor):
        # Imported here, like ClipTranscriber, because its speech detector needs torch.
        from triptych.tokenizer.speech.whisper import WhisperTranscriber

        keys = MediaKeys(family.fingerprint, settings.requested_dtype, audio_processor.settings)
        transcriber = WhisperTranscriber(audio_processor, vocabulary, keys, context_length, settings)
    else:
        chat = _load_chat_model(family, settings, tokenizer, vocabulary, processors)
        if isinstance(audio_processor, ClipProcessor):
            from triptych.tokenizer.speech.clips import ClipTranscriber

            keys = MediaKeys(family.fingerprint, settings.requested_dtype, audio_processor.settings)
            eos_token_ids = chat.sampling_defaults.eos_token_ids
            transcriber = ClipTranscriber(audio_processor, chat.prompt_builder, keys, eos_token_ids, settings)
    return ServedModel(
        names=settings.model_names,
        revision=family.fingerprint,
        vocab_size=family.vocab_size,
        context_length=context_length,
        modalities=tuple(processors),
        vocabulary=vocabulary,
        chat=chat,
        transcriber=transcriber,
    )


def _load_tokenizer(family: Family) -> Any:
    """Loads the checkpoint's transformers tokenizer, or converts Mistral's tekken.json to one."""
    folder = family.checkpoint.folder
    tekken_file = folder / "tekken.json"
    is_tekken = tekken_file.exists() and not (folder / "tokenizer.json").exists()
    # Without its files, transformers would silently make an empty tokenizer.
    family.checkpoint.require_tokenizer()
    try:
        if is_tekken:
            # Imported here because it imports all of mistral-common, where that is installed.
            from transformers.integrations.mistral.tokenizer import MistralConverter

            return TokenizersBackend(tokenizer_object=MistralConverter(str(tekken_file)).converted())
        if family.tokenizer_overrides.uses_tokenizer_as_saved:
            return TokenizersBackend.from_pretrained(folder, local_files_only=True)
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from None


def _load_chat_model(
    family: Family,
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    processors: dict[Modality, MediaProcessor[Any]],
) -> ChatModel:
    """Loads the generation config and the chat template, and checks the processors against the tokenizer."""
    checkpoint = family.checkpoint
    context_length = settings.context_length(family.context_length)
    sampling_defaults = SamplingDefaults(
        load_generation_config(checkpoint, settings),
        eos_token_id=tokenizer.eos_token_id,
        extra_eos_token_ids=map(vocabulary.token_id, family.tokenizer_overrides.eos_tokens),
        vocab_size=family.vocab_size,
        context_length=context_length,
    )

    source = load_template_source(checkpoint, settings.chat_template)

    def load_template() -> ChatTemplate:
        return ChatTemplate(
            tokenizer,
            source=source or family.tokenizer_overrides.chat_template,
            placeholder_tokens={modality: each.placeholder_token for modality, each in processors.items()},
            only_transcribes=isinstance(processors.get("audio"), ClipProcessor),
        )

    def is_special(token: str) -> bool:
        token_id = vocabulary.token_id(token)
        return token_id is not None and vocabulary.is_special(token_id)

    for modality, processor in processors.items():
        # Users could type either token if it were not special.
        for token in (processor.placeholder_token, processor.embed_token):
            if modality != "video" and not is_special(token):
                raise StartupError(f"the tokenizer in {checkpoint.folder} lacks the special token {token}")
    template = load_template()
    if "video" in processors:
        token = processors["video"].embed_token
        has_token = is_special(token) and (vocabulary.token_id(token) or 0) < family.vocab_size
        if not has_token or not template.writes_placeholder("video"):
            logger.info("the tokenizer or the chat template lacks %s, so frames are shown as images", token)
            processors = {modality: each for modality, each in processors.items() if modality != "video"}
            template = load_template()
    captions = pkgutil.resolve_name(family.frame_captions)()
    mm_processor = MultiModalProcessor(processors, family.fingerprint, settings, captions)

    adds_bos = (
        family.tokenizer_overrides.adds_bos_to_chat and tokenizer.bos_token_id in vocabulary.encode_raw("")
    )
    prompt_builder = PromptBuilder(
        vocabulary=vocabulary,
        template=template,
        mm_processor=mm_processor,
        context_length=context_length,
        max_json_depth=settings.max_json_depth,
        default_template_kwargs=settings.default_chat_template_kwargs,
        bos_token=tokenizer.bos_token if adds_bos else "",
    )
    for name in settings.default_chat_template_kwargs:
        if not template.accepts_kwarg(name):
            raise StartupError(f"--default-chat-template-kwargs: the chat template has no variable {name!r}")
    return ChatModel(
        prompt_builder,
        sampling_defaults,
        eos_strings=family.tokenizer_overrides.eos_strings,
        reasoning_format=find_reasoning_format(template, settings),
    )
