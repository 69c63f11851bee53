"""The keywords of JSON Schema, from draft 4 to 2020-12, and the resolution of a schema's references."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = Any
"""A JSON Schema as a client sent it. It should be an object or a boolean, but may be any JSON value."""

TYPES = ("null", "boolean", "number", "string", "array", "object")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
CONTENT = ("contentEncoding", "contentMediaType", "contentSchema")
MAX_EXACT_INTEGER = 2**53
"""llguidance holds numbers as float64, so it rounds integers past this."""

_KEYWORDS_BY_TYPE = {
    None: (*REFERENCES, "type", "const", "enum", "allOf", "anyOf", "oneOf", "not", "if"),
    "number": (*BOUNDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format", *CONTENT),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        "properties",
        "patternProperties",
        "additionalProperties",
        "required",
        "minProperties",
        "maxProperties",
        "propertyNames",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedProperties",
    ),
}
KEYWORD_TYPES = {keyword: type_ for type_, keywords in _KEYWORDS_BY_TYPE.items() for keyword in keywords}
"""The type of value that each keyword constrains, or None for any. Other keys are annotations, or act only
through one of these: `then`, `else`, `additionalItems`, `minContains` and `maxContains`."""


def declared_types(schema: dict[str, Any]) -> list[Any]:
    """Returns the types that a schema's `type` allows."""
    types = schema.get("type", list(TYPES))
    return types if isinstance(types, list) else [types]


def constraints(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a schema without its annotations, and without the keywords of types that it does not allow."""
    types = [None, *declared_types(schema)]
    if "integer" in types:
        types.append("number")
    return {
        key: value for key, value in schema.items() if key in KEYWORD_TYPES and KEYWORD_TYPES[key] in types
    }


def corrected_bound(schema: dict[str, Any]) -> dict[str, float]:
    """Returns an inclusive bound to add where llguidance would let a number equal its exclusive one.

    It does so for a whole bound whose other bound is less than 1 away: 0 passes for the range (0, 0.5].
    """
    bounds = {key: schema[key] for key in BOUNDS if type(schema.get(key)) in (int, float)}
    for exclusive, inclusive, direction in (
        ("exclusiveMinimum", "minimum", 1),
        ("exclusiveMaximum", "maximum", -1),
    ):
        bound = bounds.get(exclusive)
        if bound is None or bound % 1 or abs(bound) > MAX_EXACT_INTEGER:
            continue
        if any(0 < direction * (other - bound) < 1 for other in bounds.values() if abs(other) < 2**63):
            return {inclusive: bound + direction * max(abs(bound), 1) * 1e-12}
    return {}


def child_pointer(pointer: str, key: str | int) -> str:
    """Returns the JSON Pointer of a member or an element."""
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


class SchemaDocument:
    """A root schema, indexed to resolve the references within it. Nothing is ever fetched."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self.values: dict[str, Any] = {}
        """Every object, array and boolean of the document, by its JSON Pointer."""
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._base_uris: dict[int, str] = {}
        self._pointers_by_uri: dict[str, str] = {"": ""}
        self._index(root, pointer="", base_uri="")

    def resolve(self, schema: dict[str, Any], keyword: str = "$ref") -> str | None:
        """Returns the pointer of what a reference of `schema` refers to, or None if it is not known."""
        reference = schema[keyword]
        if not isinstance(reference, str):
            return None
        if keyword != "$ref" and len(set(self._base_uris.values())) > 1:
            # With several `$id`s, a dynamic reference's target depends on the path that led to it.
            return None
        uri, fragment = _join(self._base_uris[id(schema)], reference)
        if fragment and not fragment.startswith("/"):
            return self._pointers_by_uri.get(f"{uri}#{fragment}")
        if uri not in self._pointers_by_uri:
            return None
        pointer = self._pointers_by_uri[uri] + unquote(fragment)
        return pointer if pointer in self.values else None

    def target(self, schema: dict[str, Any]) -> Schema:
        """Returns what a schema's `$ref` refers to, or None if it has none or that is not known."""
        pointer = self.resolve(schema) if "$ref" in schema else None
        return None if pointer is None else self.values[pointer]

    def _index(self, value: Any, pointer: str, base_uri: str) -> None:
        if not isinstance(value, dict | list | bool):
            return
        self.values[pointer] = value
        if isinstance(value, list):
            for index, element in enumerate(value):
                self._index(element, child_pointer(pointer, index), base_uri)
        elif isinstance(value, dict):
            anchors = [value.get("$anchor"), value.get("$dynamicAnchor")]
            if isinstance(identifier := value.get(self._id_keyword), str):
                base_uri, fragment = _join(base_uri, identifier)
                self._pointers_by_uri.setdefault(base_uri, pointer)
                anchors.append(fragment)
            for anchor in filter(None, anchors):
                self._pointers_by_uri.setdefault(f"{base_uri}#{anchor}", pointer)
            self._base_uris[id(value)] = base_uri
            for key, member in value.items():
                self._index(member, child_pointer(pointer, key), base_uri)


def _join(base_uri: str, reference: str) -> tuple[str, str]:
    """Returns the absolute URI and the fragment of a reference."""
    if reference.startswith("#"):
        # urljoin would drop a base such as a URN.
        return base_uri, reference[1:]
    try:
        uri, fragment = urldefrag(urljoin(base_uri, reference))
    except ValueError:
        return reference, ""
    return uri, fragment
