"""Spoken languages, by code and by English name."""

from transformers.models.whisper import tokenization_whisper

LANGUAGES: dict[str, str] = tokenization_whisper.LANGUAGES


def language_code(asked: str) -> str:
    """From a code, a locale or a name. Nothing if the language is to be detected."""
    name = asked.strip().lower()
    code: str = tokenization_whisper.TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
    return "" if code == "auto" else code
