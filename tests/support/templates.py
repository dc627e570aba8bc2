"""Small chat templates that behave as released ones do."""

from tests.support import tiny


def chatml(content, more=""):
    return more + tiny.CHATML.replace("{{ m.content }}", content)


THINKS = chatml(
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}"
    "{{ '<think>\n' + parts[:-1] | join | replace('<think>', '') | trim + '\n</think>\n\n' }}{% endif %}"
    "{{ parts[-1].lstrip() }}{% endif %}"
)


def answering(before_answer, asks, answer="m.content"):
    """A template whose last answer and whose generation prompt each have text of their own after `assistant`."""
    body = f"{{{{ {before_answer!r} if loop.last and m.role == 'assistant' }}}}{{{{ {answer} }}}}"
    return chatml(body).replace("assistant\n{% endif %}", f"assistant\n{{{{ {asks!r} }}}}{{% endif %}}")


# A template, and what is trained after its generation prompt and before the answer.
THINKING = {
    "qwen3": (THINKS, "<think>\n\n</think>\n\n"),
    "gemma4": (answering("", "<|channel>thought\n<channel|>"), ""),
    "gpt-oss": (answering("<|channel|>final<|message|>", ""), "<|channel|>final<|message|>"),
    "r1-distill": (answering("", "<think>\n", "m.content.split('</think>')[-1]"), "\n</think>\n\n"),
    "glm": (answering("</think>", "<think>", "m.content | trim"), "</think>"),
}
