"""A request's reasoning: where its prompt leaves it, what the answer shows, and where a grammar begins."""

import json

import numpy as np
import pytest
import transformers

from support import families
from support.models import save_random
from support.tokenizing import InProcessTokenizer
from triptych.client import message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.sampling import ThinkingBudget
from triptych.core.settings import Settings
from triptych.decoder.execution.grammar import Grammar, _load_tokenizer
from triptych.models.registry import open_family
from triptych.tokenizer.output_processor import ChoiceState
from triptych.v1.content_pb2 import TOOL_CHOICE_REQUIRED, Tool
from triptych.v1.inference_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, GenerateRequest

_TURNS = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
OPENS_THINKING = (
    "{% if tools %}{{ tools | tojson }}<tool_call><function=name></function></tool_call>{% endif %}"
    + _TURNS
    + "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n<think>\\n' }}"
    + "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
"""A template that ends its prompts and asks for calls as Qwen3.5's does."""
HAS_CHANNELS = "{# <channel|> <|tool_call> #}{{ tools | tojson }}" + _TURNS + "<|im_start|>model"
"""A template that names Gemma 4's markers."""
ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
TOOL = Tool(name="f", parameters=json.dumps({"properties": {"a": {"type": "string"}}, "required": ["a"]}))
YES_OR_NO = {"choice": {"texts": ["yes", "no"]}}


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    def make(template, added_tokens=ADDED_TOKENS, **settings):
        folder = tmp_path_factory.mktemp("reasoning")
        families.save_tokenizer(folder, SPECIAL_TOKENS)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        tokenizer.add_tokens(added_tokens)
        tokenizer.save_pretrained(folder)
        save_random(transformers.LlamaForCausalLM, transformers.LlamaConfig(**families.TEXT), folder)
        (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
        return Model(Settings(str(folder), chat_template=template, **settings))

    return make


class Model:
    def __init__(self, settings):
        self.family = open_family(settings, weights=False)
        self.tokenizer = InProcessTokenizer(self.family, settings)

    def request(self, messages=None, **fields):
        request = GenerateRequest(messages=messages or [message("user", "<think>")], **fields)
        return self.tokenizer.input_processor.build_request(request)

    def answer(self, output, **fields):
        choice = ChoiceState(0, self.request(**fields), self.tokenizer.vocabulary)
        token_ids = self.tokenizer.vocabulary.encode_raw(output)
        return choice.process_tokens(token_ids, [], FINISH_REASON_STOP), choice.num_reasoning_tokens

    def allows(self, output, **fields):
        grammar = Grammar(_load_tokenizer(self.family), self.request(**fields).sampling.grammar)
        for token_id in self.tokenizer.vocabulary.encode_raw(output + "<|im_end|>"):
            if grammar.banned_tokens(families.VOCAB_SIZE, np.array([2]))[token_id]:
                return False
            grammar.advance(token_id)
        return True


def test_reasoning_that_the_template_opened_is_split_and_counted(make_model):
    model = make_model(OPENS_THINKING, reasoning_parser="qwen3")
    response, num_tokens = model.answer("Hm.\n</think>\n\nYes.")
    assert (response.reasoning, response.text, num_tokens) == ("Hm.", "Yes.", 4)


def test_the_template_tells_the_format_of_reasoning_unless_the_flag_turns_it_off(make_model):
    response, _ = make_model(OPENS_THINKING).answer("Hm.</think>Yes.")
    assert (response.reasoning, response.text) == ("Hm.", "Yes.")
    response, num_tokens = make_model(OPENS_THINKING, reasoning_parser="none").answer("Hm.</think>Yes.")
    assert (response.reasoning, response.text, num_tokens) == ("", "Hm.</think>Yes.", 0)


def test_a_budget_binds_only_a_request_that_may_reason_for_longer(make_model):
    def budget(model, num_tokens, **fields):
        sampling = {"thinking_token_budget": num_tokens, "max_tokens": 50}
        return model.request(sampling=sampling, **fields).sampling.thinking_budget

    model = make_model(OPENS_THINKING)
    token_id = model.tokenizer.vocabulary.token_id
    assert budget(model, 0, chat={"tools": [TOOL]}) == ThinkingBudget(
        0, token_id("</think>"), None, token_id("<tool_call>")
    )
    assert budget(model, -1) is budget(model, 50) is None
    assert budget(model, 5, chat={"chat_template_kwargs": '{"enable_thinking": false}'}) is None
    assert budget(make_model(HAS_CHANNELS), 0) == ThinkingBudget(
        9, token_id("<channel|>"), token_id("<|channel>")
    )
    with pytest.raises(InvalidRequest, match="thinking_token_budget: must be 0 or more"):
        budget(model, -2)
    with pytest.raises(InvalidRequest, match="</think> is not one token"):
        budget(make_model(OPENS_THINKING, added_tokens=[]), 5)


def test_a_request_overrides_the_default_that_turns_thinking_off(make_model):
    defaults = {"enable_thinking": False}
    model = make_model(OPENS_THINKING, reasoning_parser="qwen3", default_chat_template_kwargs=defaults)
    assert model.answer("Yes.")[0].text == "Yes."
    assert (
        model.answer("Hm.", chat={"chat_template_kwargs": '{"enable_thinking": true}'})[0].reasoning == "Hm."
    )
    with pytest.raises(StartupError, match="no variable 'verbose'"):
        make_model(OPENS_THINKING, default_chat_template_kwargs={"verbose": False})


@pytest.mark.parametrize(("begun", "reasoning"), [("<think>So", "on"), ("<think>So</think>", ""), ("So", "")])
def test_a_continued_message_goes_on_where_it_was(make_model, begun, reasoning):
    messages = [message("user", "Hi"), message("assistant", begun)]
    model = make_model(OPENS_THINKING, reasoning_parser="qwen3")
    response, _ = model.answer("on", messages=messages, chat={"continue_final_message": True})
    assert (response.reasoning, response.text) == (reasoning, "" if reasoning else "on")


@pytest.mark.parametrize(
    ("template", "output"),
    [
        (HAS_CHANNELS, '<|channel>thought\nHm.<channel|><|tool_call>call:f{a:<|"|>1<|"|>}<tool_call|>'),
        (
            OPENS_THINKING,
            "Hm.</think><tool_call><function=f><parameter=a>1</parameter></function></tool_call>",
        ),
    ],
)
def test_the_template_tells_the_format_of_calls(make_model, template, output):
    model = make_model(template, reasoning_parser="qwen3" if template == OPENS_THINKING else None)
    response, _ = model.answer(output, chat={"tools": [TOOL]})
    assert (response.reasoning, response.text, response.finish_reason) == (
        "Hm.",
        "",
        FINISH_REASON_TOOL_CALLS,
    )
    assert "".join(delta.name + delta.arguments for delta in response.tool_calls) == 'f{"a": "1"}'


@pytest.mark.parametrize("added_tokens", [ADDED_TOKENS, []])
def test_a_form_or_a_forced_call_binds_only_what_follows_the_reasoning(make_model, added_tokens):
    model = make_model(OPENS_THINKING, added_tokens, reasoning_parser="qwen3")
    assert model.allows("Any {thing}\n</think>\n\nyes", structured_output=YES_OR_NO)
    assert not model.allows("Hm.</think>maybe", structured_output=YES_OR_NO)
    assert not model.allows("yes", structured_output=YES_OR_NO)

    no_thinking = {"chat_template_kwargs": '{"enable_thinking": false}'}
    assert model.allows("yes", structured_output=YES_OR_NO, chat=no_thinking)
    assert not model.allows("<think></think>yes", structured_output=YES_OR_NO, chat=no_thinking)

    call = '<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>'
    required = {"tools": [TOOL], "tool_choice": TOOL_CHOICE_REQUIRED}
    assert model.allows(f"Hm.</think>\n\n{call}", chat=required)
    assert not model.allows("Hm.</think>No.", chat=required)
    strict = {"tools": [Tool(name="f", parameters=TOOL.parameters, strict=True)]}
    assert model.allows("Hm.</think>\n\nNo.", chat=strict)
    assert model.allows(f"Hm.</think>\n\nYes.\n{call}", chat=strict)


def test_a_model_may_skip_reasoning_that_its_template_has_not_opened(make_model):
    model = make_model(HAS_CHANNELS)
    assert model.allows("no", structured_output=YES_OR_NO)
    assert model.allows("<|channel>thought\nHm.<channel|>no", structured_output=YES_OR_NO)
    assert not model.allows("Hm.<channel|>no", structured_output=YES_OR_NO)


MISTRAL_TOKENS = [*ADDED_TOKENS, "[TOOL_CALLS]", "[ARGS]"]
LIST_OF_CALLS = '[TOOL_CALLS][{"name": "f", "arguments": {"a": "1"}}, {"name": "f", "arguments": {"a": "1"}}]'
LLAMA_CALLS = '{"name": "f", "parameters": {"a": "1"}}; {"name": "f", "parameters": {"a": "1"}}'


@pytest.mark.parametrize(
    ("parser", "added_tokens", "calls"),
    [
        ("mistral", MISTRAL_TOKENS, '[TOOL_CALLS]f[ARGS]{"a": "1"}' * 2),
        ("mistral", MISTRAL_TOKENS[:-1], LIST_OF_CALLS),
        ("mistral", [], LIST_OF_CALLS),
        ("llama3_json", [], LLAMA_CALLS),
    ],
)
def test_enforced_calls_are_in_the_models_own_format(make_model, parser, added_tokens, calls):
    model = make_model(_TURNS, added_tokens, tool_call_parser=parser)
    wrong_calls = calls.replace('"1"', "1")
    required = {"chat": {"tools": [TOOL], "tool_choice": TOOL_CHOICE_REQUIRED}}
    strict = {"chat": {"tools": [Tool(name="f", parameters=TOOL.parameters, strict=True)]}}
    schema = {"json_schema": '{"type": "object", "properties": {"name": {"type": "string"}}}'}
    calls_or_schema = {"chat": {"tools": [TOOL]}, "structured_output": schema}
    for fields in (required, strict, calls_or_schema):
        assert model.allows(calls, **fields)
        assert not model.allows(wrong_calls, **fields)
        response, _ = model.answer(calls, **fields)
        assert "".join(delta.name + delta.arguments for delta in response.tool_calls) == 'f{"a": "1"}' * 2
    assert not model.allows("No.", **required)
    assert model.allows(f'No {{"name": "Ann"}}. {calls}', **strict)
    assert model.allows('{"name": "Ann"}', **calls_or_schema)
    assert model.allows('{"name": "f"}', **calls_or_schema)
