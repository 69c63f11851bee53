"""Reads from a checkpoint all that the tokenizer needs, which is no weights."""

from typing import Any

from transformers import AutoTokenizer, TokenizersBackend
from transformers.integrations.mistral.tokenizer import MistralConverter

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.core.streams import SharedConcurrencyLimit
from triptych.models.family import Family
from triptych.models.speech import StreamProcessor
from triptych.tokenizer.chat.defaults import SamplingDefaults, generation_config
from triptych.tokenizer.chat.pictures import Pictures
from triptych.tokenizer.chat.prompts import Chat
from triptych.tokenizer.chat.questions import Questions
from triptych.tokenizer.chat.template import ChatTemplate, template_source
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.speech.streaming import StreamingTranscriber
from triptych.tokenizer.speech.transcriber import Transcriber
from triptych.tokenizer.speech.window_model import WindowModel
from triptych.tokenizer.speech.windowed import WindowedTranscriber
from triptych.tokenizer.vocabulary import Vocabulary


def load_served_model(family: Family, settings: Settings) -> ServedModel:
    checkpoint, context = family.checkpoint, settings.context_length(family.context_length)
    tokenizer = _load_tokenizer(family)
    tokenizer.backend_tokenizer.add_special_tokens(list(family.tokenizer_overrides.special_tokens))
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, family.tokenizer_overrides.task_tokens)
    questions = speech = None
    if "audio" in family.modalities:
        speech = _load_speech(family, settings, vocabulary, context)
    else:
        config = generation_config(checkpoint, settings)
        defaults = SamplingDefaults(config, tokenizer.eos_token_id, family.vocab_size, context)
        pictures = _load_pictures(family, settings, vocabulary)
        source = (
            template_source(checkpoint, settings.chat_template) or family.tokenizer_overrides.chat_template
        )
        template = ChatTemplate(tokenizer, source, pictures.token if pictures else None)
        questions = Questions(
            Chat(vocabulary, template, pictures, context, settings),
            defaults,
            settings,
            family.tokenizer_overrides.stop_strings,
        )
    return ServedModel(
        settings.model_names, family.fingerprint, family.vocab_size, context, vocabulary, questions, speech
    )


def _load_tokenizer(family: Family) -> Any:
    folder = family.checkpoint.folder
    is_tekken = (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists()
    # Without its files, transformers would make an empty tokenizer and say nothing.
    family.checkpoint.require_tokenizer()
    try:
        if is_tekken:
            return TokenizersBackend(
                tokenizer_object=MistralConverter(str(folder / "tekken.json")).converted()
            )
        if family.tokenizer_overrides.uses_tokenizer_as_saved:
            return TokenizersBackend.from_pretrained(folder, local_files_only=True)
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from None


def _load_speech(family: Family, settings: Settings, vocabulary: Vocabulary, context: int) -> Transcriber:
    hearing, allowance = family.load_processor("audio"), SharedConcurrencyLimit(settings.max_parallel_windows)
    if isinstance(hearing, StreamProcessor):
        return StreamingTranscriber(hearing, vocabulary, context, settings.max_segment_seconds, allowance)
    keys = MediaKeys(family.fingerprint, settings.requested_dtype, hearing.settings)
    return WindowedTranscriber(WindowModel(hearing, vocabulary, keys, context), allowance)


def _load_pictures(family: Family, settings: Settings, vocabulary: Vocabulary) -> Pictures | None:
    if "image" not in family.modalities:
        return None
    seeing = family.load_processor("image")
    token_id = vocabulary.token_id(seeing.image_token)
    if token_id is None or not vocabulary.is_control(token_id):
        raise StartupError(
            f"the tokenizer in {family.checkpoint.folder} lacks the special token {seeing.image_token}"
        )
    return Pictures(seeing, family.fingerprint, token_id, settings)
