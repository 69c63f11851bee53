"""Reads from a checkpoint all that the tokenizer needs, which is no weights."""

from typing import Any

from transformers import AutoTokenizer, TokenizersBackend
from transformers.integrations.mistral.tokenizer import MistralConverter

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.core.streams import Allowance
from triptych.models.family import Family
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
    tokenizer.backend_tokenizer.add_special_tokens(list(family.speaking.special_tokens))
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, family.speaking.task_tokens)
    questions = speech = None
    if family.media == "audio":
        speech = _load_speech(family, settings, vocabulary, context)
    else:
        config = generation_config(checkpoint, settings)
        defaults = SamplingDefaults(config, tokenizer.eos_token_id, family.vocab_size, context)
        pictures = _load_pictures(family, settings, vocabulary)
        source = template_source(checkpoint, settings.chat_template) or family.speaking.template
        template = ChatTemplate(tokenizer, source, pictures.token if pictures else None)
        questions = Questions(
            Chat(vocabulary, template, pictures, context, settings), defaults, settings, family.speaking.stops
        )
    return ServedModel(
        settings.model_names, family.identity, family.vocab_size, context, vocabulary, questions, speech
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
        if family.speaking.uses_tokenizer_as_saved:
            return TokenizersBackend.from_pretrained(folder, local_files_only=True)
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from None


def _load_speech(family: Family, settings: Settings, vocabulary: Vocabulary, context: int) -> Transcriber:
    hearing, allowance = family.load_preprocessor(), Allowance(settings.max_parallel_windows)
    if family.stream_values:
        return StreamingTranscriber(hearing, vocabulary, context, settings.max_segment_seconds, allowance)
    keys = MediaKeys(family.identity, settings.asked_dtype, hearing.settings)
    return WindowedTranscriber(WindowModel(hearing, vocabulary, keys, context), allowance)


def _load_pictures(family: Family, settings: Settings, vocabulary: Vocabulary) -> Pictures | None:
    if family.media != "image":
        return None
    seeing = family.load_preprocessor()
    token_id = vocabulary.token_id(seeing.image_token)
    if token_id is None or not vocabulary.is_control(token_id):
        raise StartupError(
            f"the tokenizer in {family.checkpoint.folder} lacks the special token {seeing.image_token}"
        )
    return Pictures(seeing, family.identity, token_id, settings)
