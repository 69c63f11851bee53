"""A real checkpoint with weights set by hand, which thinks, calls a tool and then uses its result.

Its layer adds nothing, so each token decides the next. The chat template's last token chooses the script.
"""

import itertools

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

THOUGHT = "I need the weather."
ANSWER = "It is sunny."
ENDLESS_THOUGHT = " Hmm."
"""What it repeats, without tools, in reasoning that the template has opened."""
_CALL = '\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n'
_SCRIPTS = [
    ["<|call|>", "<think>", THOUGHT, "</think>", "<tool_call>", _CALL, "</tool_call>", "<|end|>"],
    ["<|answer|>", ANSWER, "<|end|>"],
    ["\t", ENDLESS_THOUGHT, ENDLESS_THOUGHT],
]
_SPECIAL_TOKENS = ["<|end|>", "<|call|>", "<|answer|>"]
_ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TEMPLATE = """\
{{ tools | tojson }} Write <tool_call>{"name": ..., "arguments": ...}</tool_call>
{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ turn.tool_calls | default([]) | tojson }}
{% endfor %}
{%- if messages[-1].role == "tool" and "sunny" in messages[-1].content
    and messages[-2].tool_calls[0].id == messages[-1].tool_call_id -%}<|answer|>
{%- elif tools %}<|call|>
{%- else %}<think>\t{% endif %}"""


def save(folder):
    def spell(text):
        return "".join(bytes_to_unicode()[byte] for byte in text.encode())

    names = [*bytes_to_unicode().values(), *map(spell, (THOUGHT, ANSWER, ENDLESS_THOUGHT, _CALL))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.add_tokens(_SPECIAL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(_ADDED_TOKENS)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)

    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=4096,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.dim() == 1)
        pairs = [pair for script in _SCRIPTS for pair in itertools.pairwise(script)]
        for feature, pair in enumerate(pairs):
            token_id, next_token_id = tokenizer.convert_tokens_to_ids(list(map(spell, pair)))
            model.model.embed_tokens.weight[token_id, feature] = 1
            model.lm_head.weight[next_token_id, feature] = 10
    model.save_pretrained(folder)
    return folder
