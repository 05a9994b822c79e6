"""The template for a tokenizer that has none, or whose own cannot write the data."""

_TOOLS = "{% if tools %}{{ 'tools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}"
_REASONING = (
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
)
_CALLS = (
    "{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if message.content or not loop.first else '' }}"
    "{{ '<tool_call>' }}{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "{{ '</tool_call>' }}{% endfor %}"
)


def plain_template(with_start_token: bool) -> str:
    """Each message is its role, a colon and a line break, then its text. The end token closes the assistant's."""
    return (
        ("{{ bos_token }}" if with_start_token else "")
        + _TOOLS
        + "{% for message in messages %}{{ message.role + ':\\n' }}"
        + _REASONING
        + "{{ message.content or '' }}"
        + _CALLS
        + "{{ (eos_token or '') if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
        + "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
    )
