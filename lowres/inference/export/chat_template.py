"""Write a chat template that prints the text which a model was trained on."""

import json

from lowres.models.chat import ChatSpec, TurnTemplate

AUDIO_TOKEN = "<|audio|>"  # vLLM looks for this text; llama.cpp puts its own mark in a message
_CONTENT = (
    "{%- if message.content is string -%}{{ message.content }}{%- else -%}{%- for part in message.content -%}"
    f"{{{{ part.text if part.type == 'text' else '{AUDIO_TOKEN}' }}}}"
    "{%- endfor -%}{%- endif -%}"
)


def served_template(chat: ChatSpec) -> str:
    """The LLM's own template would not do: it lacks the stage's system prompt, may print the date, or may not exist."""
    usual = chat.plain if chat.system_prompt is None else chat.with_system
    assert usual
    with_system = "{{ raise_exception('this model takes no system prompt') }}"
    if chat.with_system:
        with_system = _turns(chat.with_system, *chat.with_system.opening)
    without = _turns(usual, "", (chat.system_prompt or "").join(usual.opening))
    return f"{{%- if messages[0].role == 'system' -%}}\n{with_system}\n{{%- else -%}}\n{without}\n{{%- endif -%}}"


def _turns(template: TurnTemplate, before_system: str, before_first: str) -> str:
    between, closing, to_next = template.earlier or (template.between, template.closing, template.opening[-1])
    asks = template.generation[0] if template.generation else template.between
    lines = [
        "{%- for message in messages -%}",
        f"{{%- if message.role == 'system' -%}}{_printed(before_system)}",
        f"{{%- elif message.role == 'assistant' -%}}{_printed(between)}",
        f"{{%- elif loop.first or messages[loop.index0 - 1].role == 'system' -%}}{_printed(before_first)}",
        f"{{%- else -%}}{_printed(to_next)}{{%- endif -%}}",
        _CONTENT,
        f"{{%- if message.role == 'assistant' -%}}{_printed(closing)}{{%- endif -%}}",
        "{%- endfor -%}",
        # In training, a space at the end belongs to the answer's first token.
        f"{{%- if add_generation_prompt -%}}{_printed(asks.rstrip(' '))}{{%- endif -%}}",
    ]
    return "\n".join(lines)


def _printed(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
