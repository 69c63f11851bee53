"""Chat templates that have the limitations of published ones."""

HERMES = """\
{%- if tools %}<|im_start|>system
Tools: {% for tool in tools %}{{ tool | tojson }} {% endfor %}
Call one as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}
{%- for call in turn.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

DROPS_OTHER_ROLES = """\
{% for turn in messages if turn.role in ("user", "assistant") %}
[{{ turn.role }}] {{ turn.content }}
{% endfor %}"""

ONLY_ALTERNATES = """\
{% for turn in messages %}
{% if turn.role != loop.cycle("user", "assistant") %}{{ raise_exception("roles must alternate") }}{% endif %}
{{ turn.role + ": " + turn.content }}
{% endfor %}"""

READS_FIRST_PART = "{% for turn in messages %}{{ turn.role }}: {{ turn.content[0].text }}{% endfor %}"

READS_LAST_TURN = "Q: {{ messages[-1].content }} A:"

QUOTES_ARGUMENTS = """\
{% for turn in messages %}{{ turn.role }}: {{ turn.reasoning_content }}{{ turn.content }}
{% for call in turn.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}
{% endfor %}
{% endfor %}"""

LISTS_ARGUMENTS = """\
{% for turn in messages %}{{ turn.role }}: {{ turn.reasoning }}{{ turn.content }}
{% for call in turn.tool_calls or [] %}{{ call.function.name }}
{% for name, value in call.function.arguments | items %}{{ name }}={{ value }}{% endfor %}
{% endfor %}{% endfor %}"""
