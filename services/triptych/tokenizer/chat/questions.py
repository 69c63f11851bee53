"""Turns a GenerateRequest into a Question."""

from dataclasses import dataclass, replace

from triptych.core.errors import invalid
from triptych.core.prompt import Prompt
from triptych.core.sampling import check_token_ids
from triptych.core.settings import Settings
from triptych.tokenizer.answers.question import Question, Reading
from triptych.tokenizer.chat.defaults import SamplingDefaults
from triptych.tokenizer.chat.grammars import write_grammar
from triptych.tokenizer.chat.prompts import Chat, Tokenized
from triptych.tokenizer.chat.tool_use import tool_use
from triptych.tokenizer.job import ProcessedRequest
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import GenerateRequest, RawPrompt

_MAX_SALT_LENGTH = 1024


@dataclass(frozen=True)
class Questions:
    chat: Chat
    defaults: SamplingDefaults
    settings: Settings
    turn_ends: tuple[str, ...] = ()
    """Stop strings that serve this family as end tokens."""

    def read(self, request: GenerateRequest) -> Question:
        reading, is_raw = Reading.of(request.sampling), request.HasField("prompt")
        if len(request.cache_salt) > _MAX_SALT_LENGTH:
            raise invalid("cache_salt", f"it is longer than {_MAX_SALT_LENGTH} characters")
        if reading.choices > (most := self.settings.max_concurrent_requests):
            raise invalid("n", f"each choice is a request, and --max-concurrent-requests allows {most}")
        if is_raw and (request.messages or request.chat.ListFields()):
            raise invalid("prompt", "it cannot be combined with messages or chat options")
        source = "prompt" if is_raw else "messages"
        token_ids, spans, media = (
            self._raw(request.prompt) if is_raw else self.chat.tokenize(request.messages, request.chat)
        )
        if len(token_ids) >= self.chat.context_length:
            raise self.chat.too_long(source, str(len(token_ids)))

        use = tool_use(request.chat, self.chat.template, self.settings)
        grammar = write_grammar(
            request.structured_output, use, self.chat.vocabulary, self.settings.max_json_depth
        )
        for name in ("ignore_eos", "min_tokens"):
            if grammar and getattr(request.sampling, name):
                raise invalid(name, "it cannot be combined with structured output or enforced tool calls")
        if grammar and not all(map(self.chat.vocabulary.is_control, request.sampling.stop_token_ids)):
            raise invalid(
                "stop_token_ids", "with structured output or enforced calls, give only control tokens"
            )
        shapes_answer = request.structured_output.ListFields() and not (use and use.rules.only_calls)
        job = ProcessedRequest(
            Prompt(tuple(token_ids), spans, request.cache_salt),
            replace(self.defaults.complete(request.sampling, len(token_ids)), grammar=grammar),
            media,
            {"messages": source, "grammar": "structured_output" if shapes_answer else "tools"},
        )
        continues = is_raw or request.chat.continue_final_message
        if not (is_raw or request.sampling.ignore_eos):
            reading = replace(reading, turn_ends=self.turn_ends)
        return Question(job, replace(reading, continues_prompt=continues, calls=use.rules if use else None))

    def _raw(self, prompt: RawPrompt) -> Tokenized:
        if len(prompt.token_ids) >= self.chat.context_length:
            raise self.chat.too_long("prompt", str(len(prompt.token_ids)))
        self.chat.screen_length("prompt", len(prompt.text))
        if not (token_ids := raw_tokens(prompt, self.chat.vocabulary, self.defaults.vocab_size)):
            raise invalid("prompt", "it has no tokens")
        return Tokenized(token_ids)


def raw_tokens(prompt: RawPrompt, vocabulary: Vocabulary, vocab_size: int) -> list[int]:
    if prompt.text and prompt.token_ids:
        raise invalid("prompt", "give either a text or tokens")
    check_token_ids("prompt", prompt.token_ids, vocab_size)
    add_special = prompt.add_special_tokens or not prompt.HasField("add_special_tokens")
    return list(prompt.token_ids) or vocabulary.encode_raw(prompt.text, add_special)
