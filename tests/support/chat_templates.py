"""Chat templates and conversations for tests, and a generator of random templates.

The templates were written for these tests. Each uses the constructs of one family of published templates.
"""

import random

TEMPLATES = {
    "tagged turns": """\
{%- if tools %}
    {{- '<|im_start|>system\\n' }}
    {%- if messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}
    {%- for tool in tools %}
        {{- "\\n" ~ tool | tojson }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- set ns = namespace(searching=true, last_question=messages|length - 1) %}
{%- for message in messages[::-1] %}
    {%- if ns.searching and message.role == "user" and not message.content.startswith('<result>') %}
        {%- set ns.searching = false %}
        {%- set ns.last_question = messages|length - loop.index %}
    {%- endif %}
{%- endfor %}
{%- for message in messages if not (tools and message.role == 'system') %}
    {%- set content = message.content if message.content is string else '' %}
    {%- if '</think>' in content %}
        {%- set thought = content.split('</think>')[0].rstrip('\\n').split('<think>')[-1].lstrip('\\n') %}
        {%- set content = content.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {%- if loop.first or loop.previtem.role != message.role %}
        {{- '<|im_start|>' + message.role + '\\n' }}
    {%- endif %}
    {%- if loop.index0 >= ns.last_question %}
        {{- message.reasoning_content or thought | default('-') }}
    {%- endif %}
    {{- content }}
    {%- for call in message.tool_calls | default([]) | map(attribute='function') %}
        {{- '{"name": "%s", "arguments": ' % call.name }}
        {{- call.arguments if call.arguments is string else call.arguments | tojson }}}
    {%- endfor %}
    {%- if loop.last or loop.nextitem.role != message.role %}{{ '<|im_end|>\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
""",
    "alternating": """\
{% if messages[0]['role'] == 'system' %}
  {% set rest, rule = messages[1:], messages[0]['content'] %}
{% else %}
  {% set rest = messages %}
{% endif %}
{% set questions = rest | selectattr('role', 'equalto', 'user') | list %}
{{ bos_token }}
{% for turn in rest | rejectattr('role', 'in', ['tool']) | rejectattr('tool_calls', 'defined') %}
  {% if (turn['role'] == 'user') != (loop.index0 % 2 == 0) %}
    {{ raise_exception('the turns must alternate') }}
  {% elif turn == questions[-1] and tools is not none %}
    [TOOLS]{{ (tools | map(attribute='function') | list | tojson(indent=2))[1:-1] | indent(2, true) }}
  {% endif %}
  {% generation %}
    {{ '[Q] ' + (rule ~ ' ' if rule and loop.first else '') + turn['content'].strip() + eos_token }}
  {% endgeneration %}
{% endfor %}
""",
    "typed tools": """\
{#- Describes each tool as a type. #}
{%- macro type_of(schema, optional=false) -%}
    {%- if schema.type is iterable and schema.type is not string and schema.type[0] is defined -%}
        {{ schema.type | join(' | ') }}
    {%- elif schema.type == 'array' -%}
        {{ type_of(schema['items']) if schema['items'] else 'any' }}[]
    {%- elif schema.enum -%}
        "{{ schema.enum | join('" | "') }}"
    {%- elif schema.properties -%}
        { {%- for name, inner in schema.properties | dictsort -%}
            {{ name }}: {{ type_of(inner, optional=name not in (schema.required or [])) }}
            {{- ', ' if not loop.last }}
        {%- endfor %} }
    {%- else -%}
        {{ {'integer': 'int', 'string': 'str'}.get(schema.type, 'any') }}
    {%- endif -%}
    {{ '?' if optional }}{% if 'default' in schema %} = {{ schema.default }}{% endif %}
{%- endmacro -%}
{%- set header | trim %}
  {% for tool in tools or [] %}
    {{ tool.function.name | replace('_', ' ') | title }}: {{ type_of(tool.function.parameters) }}
  {% endfor %}
{% endset -%}
{{ header }}{{ strftime_now('%Y') | length }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {{ '<|' + message.role + '|>' }}{{ message.get('thinking', '') }}{{ message }}
    {% for key, value in message.items() if key not in ('role', 'content') %}
        {{ key }}={{ value | string }}
    {% endfor %}
    {% if loop.index > 4 %}{% break %}{% endif %}
{% endfor %}
""",
    "parts": """\
{% for message in messages %}{{ message.role | capitalize }}:
{%- if message.content is string %} {{ message.content | trim }}
{%- else %}{% for part in message['content'] %}[{{ part.type }}:{{ part.text | trim }}]{% endfor %}{% endif %}
{{ eos_token }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}""",
}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": 'It\'s <the> "weather" & so on, in Zürich\n',
            "parameters": {
                "type": "object",
                "properties": {
                    "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
                    "Days": {"type": "array", "items": {"type": "integer", "maximum": 1e16}},
                    "rest": {"type": "array"},
                    "at": {"properties": {"x": {"type": ["number", "null"], "default": 0.1}}},
                },
                "required": ["unit"],
            },
        },
    }
]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **extra):
    return {"role": "assistant", "content": content, **extra}


def _call(arguments):
    return {"id": "1", "function": {"name": "get_weather", "arguments": arguments}}


_SYSTEM = {"role": "system", "content": " Be brief.\n"}
_RESULT = {"role": "tool", "tool_call_id": "1", "content": '{"degrees": -3}'}
CONVERSATIONS = [
    [user("Hello")],
    [_SYSTEM, user("\u00a0 你好 👋\r\n")],
    [
        user("a"),
        assistant("<think>\nhm\n</think>\n\nb "),
        user('it\'s "c"\x7f\u200b'),
        assistant("d", thinking="e"),
    ],
    [
        user("Cold?"),
        assistant(None, tool_calls=[_call({"Days": [1, 2.5, None, True]}), _call("{}")]),
        _RESULT,
        _RESULT,
    ],
    [{"content": "The order of the keys", "role": "user", "name": None}, assistant("", reasoning="r")],
    [user("a"), user("b")],
]

# The variables that random templates read.
VARIABLES = {
    "s": " Ab-c, d'É\n\n<ß> ",
    "n": 3,
    "numbers": [3, -1, 2, 2],
    "words": ["b", "A", "a", ""],
    "d": {"k": "v", "B": [1, {"x": None}], "items": 2.5},
    "rows": [{"a": 2, "b": "x"}, {"a": 1, "b": "Y"}, {"a": 2}],
}

# A hole of a type is replaced by one of that type's patterns. The first three of each type have no holes.
_GRAMMAR = {
    "S": r"""s ; 'a b' ; "é\tΣ\x41'" ; '' ; ',' ; messages[0].content ; '12' ; ' -2.5 ' ; S + S ; A ~ A
        ; S * I ; S[I:I] ; S[::I] ; S[I] ; A|string ; S|trim ; S|trim(S) ; S|upper ; S|lower ; S|title
        ; S|capitalize ; S.title() ; S.strip(S) ; S.lstrip() ; S.rstrip(S) ; S.replace(S, S)
        ; S|replace(S, S, I) ; L|join(S) ; S.join(L) ; A|tojson ; A|tojson(indent=I, sort_keys=B)
        ; A|tojson(true, separators=(S, S)) ; S|indent(I, B, B) ; S|center(I + 9) ; S.ljust(9, '.')
        ; S.rjust(I) ; S.zfill(I + 6) ; S|first ; S|last ; S|reverse ; S|truncate(7, B, '..', 0)
        ; S.removeprefix(S) ; S.removesuffix(S) ; (S|e + S) ~ '' ; '%s|%3d|%-4s|%r%%' % (A, I, S, A)
        ; '%05.2f %x %g'|format(F, I, F) ; '{} {:>5} {x!r}{{'.format(A, S, x=A)
        ; '{0:03d}{1:*^6.2}{0}'.format(I, S) ; (S if B else S) ; A|default(S, B)
        ; rows|join(S, attribute='b')""",
    "I": """n ; 1 ; -2 ; 0 ; 2 ; 7 ; I + I ; I - I ; I * I ; I // I ; I % I ; I ** 2 ; -I ; I|abs
        ; L|length ; S|length ; D|count ; S.find(S) ; S.rfind(S, I) ; S.count(S, I, I) ; S.index(S)
        ; L.count(A) ; L.index(A) ; S|int ; F|int ; A|int(5) ; numbers|sum ; rows|sum(attribute='a')
        ; S|wordcount ; B + I""",
    "F": """0.5 ; 1e-5 ; 2.5e16 ; I / I ; F * I ; F + F ; F // I ; F % I ; S|float ; F|round
        ; F|round(1) ; F|round(1, 'floor') ; F|round(0, 'ceil') ; 2 ** I ; -F""",
    "B": """true ; false ; add_generation_prompt ; not A ; A == A ; A != A ; I < I <= I ; S > S ; L >= L
        ; F < I ; S in S ; A in L ; S not in D ; A is string ; A is number ; A is mapping
        ; A is iterable ; A is sequence ; A is defined ; A is not none ; A is boolean ; A is integer
        ; A is float ; A is true ; I is odd ; I is even ; I is divisibleby(I) ; S is lower ; S is upper
        ; A is in(L) ; S.startswith(S) ; S.endswith((S, S), I) ; S.isdigit() ; S.isalpha() ; S.isspace()
        ; S.isalnum() ; B and B ; B or B""",
    "L": """numbers ; words ; [] ; rows ; [A, A] ; (A,) ; L + L ; L * I ; L[I:] ; L[I:I:I] ; S.split()
        ; S.split(S) ; S.split(none, I) ; S.rsplit(S, I) ; S.rsplit(none, 1) ; S.splitlines(B)
        ; S.partition(S) ; S.rpartition(S) ; S|list ; D|list ; D.items()|list ; D.values()|list
        ; D|items|list ; D|dictsort(B, reverse=B) ; L|sort ; words|sort(B, B)
        ; rows|sort(attribute='a', reverse=B) ; words|unique(B)|list ; L|reverse|list ; L|select|list
        ; L|reject('string')|list ; L|select('>', I)|list ; L|map('string')|list
        ; rows|selectattr('b')|list ; rows|rejectattr('a', 'eq', I)|list
        ; rows|map(attribute='b', default=S)|list ; range(I)|list ; range(I, I, I)|list
        ; L|batch(2, A)|list""",
    "D": "d ; rows[0] ; {} ; {S: A, 'k': A} ; {I: A} ; dict(D, z=A) ; dict(D.items()) ; messages[-1]",
    "A": """none ; missing ; x ; S ; S ; I ; I ; F ; B ; L ; D ; L[I] ; D.k ; D['B'] ; D.get(S)
        ; D.get('k', A) ; L|first ; L|last ; L|max ; words|min(B) ; (A or A) ; (A and A) ; (A if B)
        ; ns.v""",
}
_PATTERNS = {kind: [part.strip() for part in text.split(";")] for kind, text in _GRAMMAR.items()}
_STATEMENTS = [
    "<< A >>",
    "<< S >>",
    "<# note #>",
    "<% set x = A %>",
    "<% set ns.v = A %>",
    "<% set x %>T<% endset %><< x >>",
    "<% if A %>T<% elif B %>T<% else %>T<% endif %>",
    "<% for x in L %><< [loop.index, loop.revindex0, loop.last, loop.previtem] >>T<% else %>T<% endfor %>",
    (
        "<% for x in L if B %>T<% if B %><% break %><% elif B %><% continue %>"
        "<% endif %><< loop.length >><% endfor %>"
    ),
    "<% for k, x in D.items() %><< loop.cycle(k, I) >><< loop.changed(x) >>T<% endfor %>",
    "<% macro m(x, y=S) %><< y >>T<% endmacro %><< m(A) >><< m(y=A)|length >>",
    "<% filter upper %>T<% endfilter %>",
    "<% with x = A %>T<% endwith %>",
    "<% raw %> {{ x }}\n <% endraw %>",
]


def random_expression(rng, kind, depth):
    pattern = rng.choice(_PATTERNS[kind] if depth > 0 else _PATTERNS[kind][:3])
    return _fill(rng, pattern, depth - 1)


def _fill(rng, pattern, depth):
    text = ""
    for before, letter, after in zip(" " + pattern, pattern, pattern[1:] + " ", strict=False):
        if letter in _PATTERNS and not (before + after).strip("'").isalnum() and before + after != "''":
            inner = random_expression(rng, letter, depth)
            # Without the parentheses, the operators' precedence decides what the expression means.
            text += f"({inner})" if rng.random() < 0.9 else inner
        else:
            text += letter
    return text


def _random_body(rng, depth):
    text = ""
    for _ in range(rng.randint(1, 3)):
        first, *rest = rng.choice(_STATEMENTS if depth > 0 else _STATEMENTS[:5]).split("T")
        statement = _with_delimiters(rng, first) + "".join(
            _random_body(rng, depth - 1) + _with_delimiters(rng, part) for part in rest
        )
        text += (
            rng.choice(["", " ", "\n", "a\n  ", "\r\n\t", " b "])
            + statement
            + rng.choice(["", "\n", " \n\n"])
        )
    return text


def _with_delimiters(rng, pattern):
    for marker, real in {"<%": "{%", "<<": "{{", "<#": "{#"}.items():
        while marker in pattern:
            pattern = pattern.replace(marker, real + rng.choice(["", "", "-", "+"]), 1)
    for marker, real in {"%>": "%}", ">>": "}}", "#>": "#}"}.items():
        while marker in pattern:
            may_keep = marker != ">>" and "raw" not in pattern
            pattern = pattern.replace(marker, rng.choice(["", "", "-", "+" if may_keep else ""]) + real, 1)
    return _fill(rng, pattern, 1)


def random_template(seed):
    """An even seed gives one deep expression, and an odd seed gives nested statements."""
    rng = random.Random(seed)
    body = (
        _random_body(rng, 2)
        if seed % 2
        else "{{ [" + random_expression(rng, rng.choice("SSSIFBLLA"), 3) + "] }}"
    )
    return "{% set ns = namespace(v=1) %}{% set x = 'x' %}" + body
