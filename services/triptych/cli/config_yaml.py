"""Parses the YAML of `--config`. Errors give a line and a cause, but quote no value, as it may be a key."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from triptych.core.errors import StartupError

_NO_BREAK_SPACE = "\u00a0".encode()
_LINE_PREFIX = re.compile(rb"^(?:[ -]|\xc2\xa0)*(?:[\w-]+:(?: |\xc2\xa0)+)?", re.MULTILINE)
"""Matches a line's indentation, list dashes and key, where the spaces may be no-break spaces."""
_QUOTED_INPUT = re.compile(r""", but (found|got) .*|(?<=\w)(?<!expected)(?<! or) ['"].*['"]|: .*""")
"""Matches the parts of PyYAML's messages that quote the file."""
_API_KEY_WITHOUT_SPACE = re.compile(r"(^|\s)-*api[-_]key\s*[:=]")
_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"


def load_yaml(data: bytes) -> Any:
    """Parses the file, leaving the values of settings as strings. An empty file gives None."""
    # A file pasted from a web page may be indented with no-break spaces, which YAML does not accept.
    data = _LINE_PREFIX.sub(lambda match: match[0].replace(_NO_BREAK_SPACE, b" "), data)
    try:
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_api_key(root)
        _tag_values_as_strings(root, is_top_level=True)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        cause = _describe(error)
    except yaml.YAMLError:
        cause = "it has a control character, or is neither UTF-8 nor UTF-16 with a byte order mark"
    except (ValueError, LookupError, AttributeError):
        cause = "a date, a number or a tagged value is not valid; quote it"
    except RecursionError:
        cause = "it is nested too deeply, or an alias refers to itself"
    raise StartupError(cause)


def quotable_key(key: str) -> str:
    """Returns a mapping's key up to the first character that no setting has, since a value may follow it."""
    return re.sub(r"[^\w.-].*", "...", key, flags=re.DOTALL)


def _describe(error: yaml.MarkedYAMLError) -> str:
    """Returns the line and the cause of a syntax error, without what PyYAML quotes of the file."""
    problem = (error.problem or "").replace(r"character '\t'", "a tab")
    cause = _QUOTED_INPUT.sub("", problem)
    if error.context and error.context_mark:
        cause += f" ({_QUOTED_INPUT.sub('', error.context)} at line {error.context_mark.line + 1})"
    return f"line {error.problem_mark.line + 1}: {cause}" if error.problem_mark else cause


def _error_at(node: yaml.Node, cause: str) -> StartupError:
    return StartupError(f"line {node.start_mark.line + 1}: {cause}")


def _key_name(key_node: yaml.Node) -> str:
    """Returns a mapping's key with hyphens."""
    if not isinstance(key_node, yaml.ScalarNode):
        raise _error_at(key_node, "expected a name before the colon; templates are not expanded")
    return str(key_node.value).strip().replace("_", "-")


def _elements(node: yaml.Node) -> list[yaml.Node]:
    """Returns the elements of a list, or else the node itself."""
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _walk(node: yaml.Node, seen: set[yaml.Node]) -> Iterator[yaml.Node]:
    """Yields a node and all the nodes under it that are not in `seen`, once each, however many aliases."""
    if node in seen:
        return
    seen.add(node)
    yield node
    if isinstance(node, yaml.CollectionNode):
        is_mapping = isinstance(node, yaml.MappingNode)
        for child in [each for pair in node.value for each in pair] if is_mapping else node.value:
            yield from _walk(child, seen)


def _top_level_pairs(node: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Yields the key and value nodes of a mapping, and of the mappings that it merges with `<<`."""
    if not isinstance(node, yaml.MappingNode):
        return
    for key_node, value_node in node.value:
        yield key_node, value_node
        if _key_name(key_node) == "<<":
            for merged in _elements(value_node):
                yield from _top_level_pairs(merged)


def _check_api_key(root: yaml.Node) -> None:
    """Rejects an `api-key` that a slip has made part of another value, or whose value has a custom tag."""
    seen: set[yaml.Node] = set()
    for key_node, value_node in _top_level_pairs(root):
        if _key_name(key_node) == "api-key":
            seen.add(key_node)
            for node in _walk(value_node, seen):
                if isinstance(node, yaml.MappingNode):
                    raise _error_at(node, "api-key is a mapping, not a key; templates are not expanded")
                if not node.tag.startswith(_STANDARD_TAG_PREFIX):
                    raise _error_at(
                        node, "tags and variables are not expanded; quote a key that starts with !"
                    )

    for node in _walk(root, seen):
        if isinstance(node, yaml.MappingNode):
            for key_node, _ in node.value:
                if _key_name(key_node) == "api-key" and key_node not in seen:
                    raise _error_at(key_node, "api-key is for the whole server, so it belongs at the top")
        elif (
            isinstance(node, yaml.ScalarNode) and not node.style and _API_KEY_WITHOUT_SPACE.search(node.value)
        ):
            raise _error_at(node, "write `api-key: KEY` on a line of its own, with a space after the colon")


def _tag_values_as_strings(node: yaml.Node, *, is_top_level: bool) -> None:
    """Retags the scalar values in a mapping of settings as strings, and rejects duplicate keys.

    Each setting is then parsed from its text, as a flag is. YAML itself would read the API key 0123 as 83.
    """
    if not isinstance(node, yaml.MappingNode):
        return
    seen_keys = set()
    for key_node, value_node in node.value:
        key = _key_name(key_node)
        if key in seen_keys:
            raise _error_at(key_node, f"{quotable_key(key)} is given twice")
        seen_keys.add(key)

        for element in _elements(value_node):
            if isinstance(element, yaml.ScalarNode) and not element.tag.endswith(":null"):
                element.tag = yaml.SafeLoader.DEFAULT_SCALAR_TAG
            elif key == "<<":
                _tag_values_as_strings(element, is_top_level=is_top_level)
            elif is_top_level and key == "models":
                _tag_values_as_strings(element, is_top_level=False)
