"""The ways in which OpenAI's and vLLM's clients ask for structured output."""

from typing import ClassVar, Literal

from pydantic import Field

from triptych.core.errors import invalid
from triptych.gateway.requests.parameters import Items, JsonObject, Parameters, Text, as_json
from triptych.v1.inference_pb2 import StructuredOutput, TextChoice

_ANY_OBJECT: JsonObject = {"type": "object"}


class NamedSchema(Parameters):
    # The schema is enforced whatever `strict` says.
    without_effect = ("name", "description", "strict")

    json_schema: JsonObject = Field(alias="schema")


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Parameters):
    without_effect = ("disable_fallback", "disable_any_whitespace")
    neutral: ClassVar = {"disable_additional_properties": (False,)}

    json_schema: JsonObject | Text | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Text | None = None
    choice: Items[Text] | None = None


class Structured(Parameters):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | Text | None = None
    guided_regex: Text | None = None
    guided_choice: Items[Text] | None = None

    def structured_output(self) -> tuple[str, StructuredOutput | None]:
        """The parameter that asked for it, and the form."""
        newer, openai = self.structured_outputs or StructuredOutputs(json=None), self.response_format
        if openai and (openai.type == "json_schema") != bool(openai.json_schema):
            raise invalid(
                "response_format", "the type json_schema, and no other, takes the field json_schema"
            )
        any_object = _ANY_OBJECT if openai and openai.type == "json_object" else None
        forms = {
            "response_format": _schema(
                openai.json_schema.json_schema if openai and openai.json_schema else any_object
            ),
            "structured_outputs.json": _schema(newer.json_schema),
            "structured_outputs.json_object": _schema(_ANY_OBJECT if newer.json_object else None),
            "structured_outputs.regex": _regex(newer.regex),
            "structured_outputs.choice": _choice(newer.choice),
            "guided_json": _schema(self.guided_json),
            "guided_regex": _regex(self.guided_regex),
            "guided_choice": _choice(self.guided_choice),
        }
        given = [(name, form) for name, form in forms.items() if form is not None]
        if len(given) > 1:
            raise invalid(given[1][0], f"it cannot be combined with {given[0][0]}")
        return given[0] if given else ("response_format", None)


def _schema(schema: JsonObject | str | None) -> StructuredOutput | None:
    if schema is None:
        return None
    return StructuredOutput(json_schema=schema if isinstance(schema, str) else as_json(schema))


def _regex(pattern: str | None) -> StructuredOutput | None:
    return None if pattern is None else StructuredOutput(regex=pattern)


def _choice(texts: list[str] | None) -> StructuredOutput | None:
    return None if texts is None else StructuredOutput(choice=TextChoice(texts=texts))
