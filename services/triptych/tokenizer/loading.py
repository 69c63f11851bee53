"""Loads a checkpoint's tokenizer, templates and processors as a `ServedModel`."""

import logging
import pkgutil
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers
from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import Metaspace
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, TokenizersBackend

from triptych.core.errors import StartupError
from triptych.core.prompt import Modality
from triptych.core.settings import Settings
from triptych.models.family import Family
from triptych.models.pooling import PoolerSpec
from triptych.models.processing import MediaProcessor
from triptych.models.speech import AudioClipProcessor, StreamProcessor, WindowProcessor
from triptych.models.video import FrameCaptions
from triptych.tokenizer.chat.conversation import SCORE_ROLES
from triptych.tokenizer.chat.defaults import SamplingDefaults, load_generation_config
from triptych.tokenizer.chat.multimodal import MultiModalProcessor
from triptych.tokenizer.chat.prompt_builder import PromptBuilder
from triptych.tokenizer.chat.reasoning import find_reasoning_format
from triptych.tokenizer.chat.template import ChatTemplate, load_template_source
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.pooling.model import PoolingModel
from triptych.tokenizer.pooling.text_tokenizer import TextTokenizer
from triptych.tokenizer.served_model import ChatModel, ServedModel
from triptych.tokenizer.speech.streaming import StreamingTranscriber
from triptych.tokenizer.speech.transcriber import Transcriber
from triptych.tokenizer.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def load_served_model(family: Family, settings: Settings) -> ServedModel:
    """Loads all that the tokenizer needs of a checkpoint. Raises StartupError if any of it is unusable."""
    context_length = settings.context_length(family.context_length)
    tokenizer = _load_tokenizer(family)
    tokenizer.backend_tokenizer.add_special_tokens(list(family.tokenizer_overrides.special_tokens))
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, family.tokenizer_overrides.task_tokens)
    processors = {modality: family.load_processor(modality) for modality in family.modalities}

    chat = None
    pooling = None
    transcriber: Transcriber | None = None
    audio_processor = processors.get("audio")
    if family.pooler:
        pooling = _load_pooling_model(family, settings, tokenizer, vocabulary, processors)
    elif isinstance(audio_processor, StreamProcessor):
        transcriber = StreamingTranscriber(audio_processor, vocabulary, context_length, settings)
    elif isinstance(audio_processor, WindowProcessor):
        # Imported here, like ClipTranscriber, because its speech detector needs torch.
        from triptych.tokenizer.speech.whisper import WhisperTranscriber

        keys = MediaKeys(family.fingerprint, settings.requested_dtype, audio_processor.settings)
        transcriber = WhisperTranscriber(audio_processor, vocabulary, keys, context_length, settings)
    else:
        chat = _load_chat_model(family, settings, tokenizer, vocabulary, processors)
        if isinstance(audio_processor, AudioClipProcessor):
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
        pooling=pooling,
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
            if not (folder / "tokenizer.json").exists() and (folder / "spiece.model").exists():
                return _convert_siglip_tokenizer(folder / "spiece.model")
            return TokenizersBackend.from_pretrained(folder, local_files_only=True)
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise StartupError(f"cannot load the tokenizer of {family.checkpoint.name}: {error}") from None


def _convert_siglip_tokenizer(path: Path) -> Any:
    """Builds SigLIP's tokenizer from the SentencePiece file, which is all that transformers saves of it."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    tokenizer = Tokenizer(Unigram(pieces, model.trainer_spec.unk_id, model.trainer_spec.byte_fallback))
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Lowercase(),
            normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap),
            normalizers.Replace(Regex(r"\s+"), " "),
            normalizers.Strip(),
        ]
    )
    tokenizer.pre_tokenizer = Metaspace()
    tokenizer.post_processor = TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", model.trainer_spec.eos_id)]
    )
    return TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>", unk_token="<unk>"
    )


def _load_chat_model(
    family: Family,
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    processors: dict[Modality, MediaProcessor[Any]],
) -> ChatModel:
    """Loads the generation config and the chat template."""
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
    prompt_builder = _load_prompt_builder(family, settings, tokenizer, vocabulary, processors, source)
    return ChatModel(
        prompt_builder,
        sampling_defaults,
        eos_strings=family.tokenizer_overrides.eos_strings,
        reasoning_format=find_reasoning_format(prompt_builder.template, settings),
    )


def _load_pooling_model(
    family: Family,
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    processors: dict[Modality, MediaProcessor[Any]],
) -> PoolingModel:
    """Loads what prepares an embedder's or a reranker's inputs. Only a decoder's have a template."""
    spec = family.pooler
    assert spec
    prompt_builder = None
    if family.has_decoder:
        source = load_template_source(family.checkpoint, settings.chat_template)
        if spec.task == "score":
            source = _score_template(spec, source or tokenizer.chat_template, settings)
        prompt_builder = _load_prompt_builder(family, settings, tokenizer, vocabulary, processors, source)
        # The length is checked afterwards, since no token is generated and a text may be truncated.
        prompt_builder = replace(prompt_builder, allows_overflow=True)
        mm_processor = prompt_builder.mm_processor
    else:
        mm_processor = MultiModalProcessor(processors, family.fingerprint, settings, FrameCaptions())

    label_token_ids = []
    for label in spec.labels:
        token_id = label if isinstance(label, int) else vocabulary.token_id(label)
        if token_id is None:
            raise StartupError(f"classifier_from_token names {label!r}, which is not one token of this model")
        label_token_ids.append(token_id)
    context_length = settings.context_length(family.context_length)
    return PoolingModel(
        spec=spec,
        width=int(family.language_model.hidden_size),
        text_tokenizer=TextTokenizer(vocabulary, spec, context_length, tokenizer.pad_token_id or 0),
        mm_processor=mm_processor,
        prompt_builder=prompt_builder,
        label_token_ids=tuple(label_token_ids),
    )


def _score_template(spec: PoolerSpec, source: Any, settings: Settings) -> str:
    """Returns the given template if it knows queries and documents, or else the family's."""
    if isinstance(source, str) and all(re.search(f"['\"]{role}['\"]", source) for role in SCORE_ROLES):
        return source
    if settings.chat_template or not spec.score_template:
        raise StartupError(
            "this reranker needs a --chat-template for messages with the roles query and document"
        )
    return spec.score_template


def _load_prompt_builder(
    family: Family,
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    processors: dict[Modality, MediaProcessor[Any]],
    source: str | None,
) -> PromptBuilder:
    """Loads the chat template or `source`, and checks the processors against the tokenizer."""
    checkpoint = family.checkpoint
    context_length = settings.context_length(family.context_length)

    def load_template() -> ChatTemplate:
        return ChatTemplate(
            tokenizer,
            source=source or family.tokenizer_overrides.chat_template,
            placeholder_tokens={modality: each.placeholder_token for modality, each in processors.items()},
            only_transcribes=isinstance(processors.get("audio"), AudioClipProcessor),
        )

    def is_special(token: str) -> bool:
        token_id = vocabulary.token_id(token)
        return token_id is not None and vocabulary.is_special(token_id)

    for modality, processor in processors.items():
        # Users could type either token if it were not special.
        for token in (processor.placeholder_token, processor.embed_token):
            if modality != "video" and not is_special(token):
                raise StartupError(f"the tokenizer in {checkpoint.name} lacks the special token {token}")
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
    return prompt_builder
