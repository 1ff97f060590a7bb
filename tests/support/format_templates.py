"""Small templates that write calls and thinking in the formats of families of models."""


def _template(calls, thinking="", *, text="{{ m.content }}", prompt="", tools=True, macros=""):
    listed = "{{ tools | tojson if tools }}" if tools else ""
    return (
        f"{macros}{listed}{{% for m in messages %}}<s>{{{{ m.role + ':' }}}}"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{thinking}{text}{{% if m.tool_calls %}}{calls}{{% endif %}}"
        "{% endif %}</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<s>assistant:{prompt}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


def _each_call(call, separator=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def _each_argument(argument, separator=""):
    return (
        "{% for k, v in f.arguments.items() %}"
        f"{argument}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def _thought(opening, closing, field="reasoning_content"):
    return f"{{% if m.{field} %}}{opening}{{{{ m.{field} }}}}{closing}{{% endif %}}"


_BARE, _JSON = "{{ v if v is string else v | tojson }}", "{{ f.arguments | tojson }}"
_THINK = _thought("<think>", "</think>")

# As Qwen3.5's, whose prompt opens the thinking, and which writes `True` and `None`.
XML = _template(
    _each_call(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument(
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}"
            "\n</parameter>\n"
        )
        + "</function>\n</tool_call>",
        "\n",
    ),
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n",
    prompt="<think>\n",
)
GLM = _template(
    _each_call(
        "<tool_call>{{ f.name }}"
        + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>"
    ),
    _THINK,
)
# As DeepSeek V3.2's, which says of each value whether it is a string.
TYPED_XML = _template(
    "\n\n<｜D｜calls>\n"
    + _each_call(
        '<｜D｜invoke name="{{ f.name }}">\n'
        + _each_argument(
            '<｜D｜parameter name="{{ k }}" string="{{ v is string | tojson }}">'
            + _BARE
            + "</｜D｜parameter>\n"
        )
        + "</｜D｜invoke>\n"
    )
    + "</｜D｜calls>",
    _THINK,
)
CDATA = _template(
    _each_call(
        '<use name="{{ f.name }}">'
        + _each_argument(
            "<arg name=\"{{ k }}\">{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
            "</arg>"
        )
        + "</use>"
    ),
    _thought("<ponder>", "</ponder>", "reasoning"),
)
# As MiniMax M3's, whose tags are named after the keys, at every depth, and all have a prefix.
# It closes its thinking even where it has not opened it.
NESTED_XML = _template(
    "[~]<calls>"
    + _each_call('[~]<use name="{{ f.name }}">{{ xml(f.arguments) }}[~]</use>\n')
    + "[~]</calls>",
    _thought("<think>", "") + "</think>",
    macros="{% macro xml(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}{% for k in v %}"
    "[~]<{{ k }}>{{ xml(v[k]) }}[~]</{{ k }}>{% endfor %}{% elif v is sequence %}{% for x in v %}"
    "[~]<item>{{ xml(x) }}[~]</item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
)
NAMED_TAGS = _template(
    _each_call(
        '<use name="{{ f.name }}">\n'
        + _each_argument("<{{ k }}>" + _BARE + "</{{ k }}>\n")
        + "</use>"
    ),
    _THINK,
)
GEMMA = _template(
    _each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
    _thought("<|channel>thought\n", "\n<channel|>"),
    macros='{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
)
# As LFM2.5's.
PYTHON = _template(
    "<|tool_call_start|>["
    + _each_call(
        "{{ f.name }}(" + _each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", "
    )
    + "]<|tool_call_end|>",
    _thought("<think>", "</think>", "thinking"),
)
# As LFM2's, which lists tools but writes no calls.
ASKS_FOR_PYTHON = "List of tools: " + _template("")
# As DeepSeek R1's, which lists no tools, and needs arguments that are text.
FENCED = _template(
    "<｜calls｜>"
    + _each_call("<｜call｜>{{ f.name + '<｜sep｜>```json' + f.arguments }}```<｜end｜>", "\n")
    + "<｜done｜>",
    tools=False,
)
# As Mistral's newer ones, which write ids and take thinking as a part of the content.
MISTRAL_PARTS = _template(
    _each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    text="{% if m.content is string %}{{ m.content }}{% else %}"
    "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
)
# As Cohere's, with delimiters around the text, and numbered calls in an indented list.
NUMBERED = _template(
    "<|ACT|>[\n"
    + _each_call(
        '    {"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "input": '
        "{{ f.arguments | tojson(indent=2) }}}",
        ",\n",
    )
    + "\n]<|/ACT|>",
    _thought("<|PLAN|>", "<|/PLAN|>"),
    text="{% if m.content %}<|SAY|>{{ m.content }}<|/SAY|>{% endif %}",
)
# As Functionary's, whose prompt ends with the start of a recipient.
RECIPIENTS = _template(
    _each_call(">>>{{ f.name }}\n" + _JSON),
    text="{% if m.content %}>>>all\n{{ m.content }}{% endif %}",
    prompt=">>>",
)
# As Muse's, whose reply is a series of messages. Only the last ends with `<|eot|>`.
SERIES = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    + _thought(" to=self<|say|>", "<|eom|><|start|>assistant")
    + "{% if m.tool_calls %}"
    + _thought(" to=aside<|say|>", "<|eom|><|start|>assistant", "content")
    + _each_call(" to={{ f.name }}<|say|>" + _JSON, "<|eom|><|start|>assistant")
    + "{% else %} to=user<|say|>{{ m.content }}{% endif %}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# As gpt-oss's, which writes only a message's first call.
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    + _thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "thinking")
    + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>" + _JSON + "<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
