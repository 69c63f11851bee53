"""Rewrites a schema's regular expressions in the syntax of Rust's regex crate, which has no look-around."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""
      \\[pPux]\{[^}]*\} | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2} | \\k<\w+> | \\[1-9][0-9]* | \\.  # Escapes
    | \[\^\](?!\]) | \[\^?\]?(?:\\.|[^\]\\])*\]  # Character classes
    | \(\?[a-z]+\) | \((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*:))?  # Flags, and the openings of groups
    | (?:[*+?]|\{\d+,?\d*\}|\{,\d+\})\??  # Quantifiers
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_QUANTIFIER = re.compile(r"[*+?].?|\{.+")
_BACKREFERENCE = re.compile(r"\\[1-9k].*")
_MAX_GROUPS = 200
"""The most groups in a pattern that is rewritten, so that their nesting cannot exhaust the stack."""
_ANY_CHARACTER = r"[\s\S]"
_RUST_SPELLINGS = {"[^]": _ANY_CHARACTER, r"\A": "^", r"\Z": "$", r"\0": r"\x00", "{": r"\{", "}": r"\}"}
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B")


@dataclass
class _Term:
    """A character, class, anchor or group, with its quantifier. A group's `text` is its opening."""

    text: str
    alternatives: list[list["_Term"]] = field(default_factory=list)
    quantifier: str = ""

    @property
    def is_character(self) -> bool:
        """Whether the term, without its quantifier, matches exactly one character."""
        is_assertion = self.text in ("^", "$", r"\z", *_LOOK_AROUNDS)
        return not (is_assertion or self.text.startswith("(") or _BACKREFERENCE.fullmatch(self.text))


def rewrite_pattern(pattern: str) -> tuple[list[str], bool]:
    """Returns patterns that every match of `pattern` matches, and whether together they are equivalent to it.

    A look-ahead at the start becomes a pattern of its own. Other look-arounds and backreferences are omitted.
    """
    tokens = _TOKEN.findall(pattern)
    num_groups = sum(map(_opens_group, tokens))
    if num_groups > _MAX_GROUPS or num_groups != tokens.count(")"):
        return [], False
    unread_tokens = iter(tokens)
    alternatives = _parse(unread_tokens)
    if next(unread_tokens, None):
        return [], False
    terms = alternatives[0]
    patterns = []
    omitted: list[_Term] = []
    if len(alternatives) == 1 and terms and terms[0].text == "^":
        while len(terms) > 1 and terms[1].text in ("(?=", "(?!") and not terms[1].quantifier:
            look_ahead = terms.pop(1)
            if look_ahead.text == "(?=":
                patterns.append(f"^(?:{_render(look_ahead.alternatives, omitted)})")
                continue
            for alternative in look_ahead.alternatives:
                if complement := _complement(alternative):
                    patterns.append(complement)
                else:
                    omitted.append(look_ahead)
    return [_render(alternatives, omitted), *patterns], not omitted


def anything_but(text: str) -> str:
    """Returns a pattern that matches every string except `text`."""
    return _not_starting_with([_escape(character) for character in text], is_whole=True)


def _opens_group(token: str) -> bool:
    return token.startswith("(") and not token.endswith(")")


def _parse(tokens: Iterator[str]) -> list[list[_Term]]:
    """Reads the alternatives up to the end of the current group."""
    alternatives: list[list[_Term]] = [[]]
    for token in tokens:
        terms = alternatives[-1]
        if token == ")":
            break
        if token == "|":
            alternatives.append([])
        elif _QUANTIFIER.fullmatch(token) and terms:
            terms[-1].quantifier += token.replace("{,", "{0,")
        elif _opens_group(token):
            terms.append(_Term(token, _parse(tokens)))
        elif token.startswith("[") and token != "[^]":
            # To Rust, a bracket within a class opens another class.
            members = re.sub(r"\\.|\[", lambda match: r"\[" if match[0] == "[" else match[0], token[1:])
            terms.append(_Term("[" + members))
        else:
            terms.append(_Term(_RUST_SPELLINGS.get(token, token)))
    return alternatives


def _render(alternatives: list[list[_Term]], omitted: list[_Term]) -> str:
    """Writes alternatives as a pattern. Each term that it has to relax is added to `omitted`."""
    return "|".join("".join(_render_term(term, omitted) for term in terms) for terms in alternatives)


def _render_term(term: _Term, omitted: list[_Term]) -> str:
    if term.text in _LOOK_AROUNDS:
        omitted.append(term)
        return ""
    if _BACKREFERENCE.fullmatch(term.text):
        omitted.append(term)
        return f"{_ANY_CHARACTER}*"
    if term.alternatives:
        return f"{term.text}{_render(term.alternatives, omitted)}){term.quantifier}"
    return term.text + term.quantifier


def _complement(terms: list[_Term]) -> str | None:
    """Returns a pattern for the strings whose start does not match `terms`, if these have a common form."""
    if terms and terms[0].text == "^":
        terms = terms[1:]
    is_whole = bool(terms) and terms[-1].text == "$"
    if is_whole:
        terms = terms[:-1]
    if not terms or not all(term.is_character for term in terms):
        return None
    characters = [
        _escape(term.text) if len(term.text) == 1 and term.text != "." else term.text for term in terms
    ]
    quantifiers = [term.quantifier for term in terms]
    if not any(quantifiers):
        return _not_starting_with(characters, is_whole)
    other = _other_than(characters[-1])
    if is_whole:
        # As in (?!\s*$).
        return other if quantifiers == ["*"] else None
    if characters[0] != ".":
        return None
    other_in_line = rf"[{other}&&[^\n]]"
    if quantifiers == ["*", ""]:
        # As in (?!.*\s). The dot stops at the end of the first line.
        return rf"^{other_in_line}*(?:[{other}&&\n]|$)"
    if quantifiers == ["*", "", ""] and terms[1] == terms[2] and re.fullmatch(r"\\\W|[^.\s]", terms[1].text):
        # As in (?!.*\.\.).
        return rf"^(?:{characters[1]}?{other_in_line})*{characters[1]}?(?:\n|$)"
    return None


def _not_starting_with(characters: Sequence[str], is_whole: bool) -> str:
    """Returns a pattern for the strings that do not start with `characters`, or equal them if `is_whole`."""
    rest = _ANY_CHARACTER if is_whole else ""
    for character in reversed(characters):
        same_start = f"|{character}{rest}" if rest else ""
        rest = f"(?:$|{_other_than(character)}{same_start})"
    return f"^{rest}"


def _other_than(character: str) -> str:
    return r"[\n]" if character == "." else f"[^{character}]"


def _escape(character: str) -> str:
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
