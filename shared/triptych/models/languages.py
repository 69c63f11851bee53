"""Spoken languages, by code and by English name."""

from transformers.models.whisper import tokenization_whisper

LANGUAGES: dict[str, str] = tokenization_whisper.LANGUAGES | {"fil": "filipino"}
"""The English name of each language code."""
_CODES_BY_NAME: dict[str, str] = tokenization_whisper.TO_LANGUAGE_CODE | {"filipino": "fil"}


def language_code(requested: str) -> str:
    """Turns a code, a locale or an English name into a code. "" means that the language is to be detected."""
    name = requested.strip().lower()
    without_region = name.replace("_", "-").partition("-")[0]
    code = _CODES_BY_NAME.get(name, without_region)
    return "" if code == "auto" else code
