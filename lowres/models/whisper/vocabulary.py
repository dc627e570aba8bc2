"""Whisper's special tokens: languages, tasks and times. Imports no torch, so that a data check does not need it."""

import sys
from collections.abc import Mapping

from lowres.config.schema import Schema
from lowres.config.stage import ModelSpec
from lowres.errors import LowresError, did_you_mean

# A time token stands for this many samples, which is 20 ms.
SAMPLES_PER_TICK = 320
# The audio between two segments is taken as silence if it is no longer than this. More may be speech without a row.
MAX_PAUSE = 250 * SAMPLES_PER_TICK
ENGLISH = "en"
_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my")


def separator(language: str, task: str) -> str:
    """Return what begins a timed segment: a space, unless its text is in a language that is written without them."""
    return " " * (task == "translate" or language not in _WITHOUT_SPACES)


class UnknownLanguageError(LowresError):
    """The model has no token for a language."""


class Vocabulary(Schema):
    tokenizer: str  # the text of tokenizer.json
    rows: int = sys.maxsize  # of the embeddings
    max_labels: int
    window_samples: int
    end: int  # all text tokens are below it
    start: int
    previous: int  # begins a prompt
    no_timestamps: int  # the time tokens follow it
    languages: dict[str, int]  # by code; empty for an English-only model, whose labels name no language or task
    tasks: dict[str, int]
    language_names: dict[str, str]  # the code for each English name

    def time(self, samples: int) -> int:
        """Return the token for this many samples into a window."""
        return self.no_timestamps + 1 + (samples + SAMPLES_PER_TICK // 2) // SAMPLES_PER_TICK

    def header(self, language: str, task: str, *, timestamps: bool) -> list[int]:
        """Return the labels that come between the start token and the text."""
        named = [self.languages[language], self.tasks[task]] if self.languages else []
        return named + [self.no_timestamps] * (not timestamps)

    def header_of(self, labels: list[int]) -> tuple[str, str]:
        """Return the language and the task with which these labels begin."""
        if not self.languages:
            return ENGLISH, "transcribe"
        language = next(code for code, token in self.languages.items() if token == labels[0])
        return language, next(task for task, token in self.tasks.items() if token == labels[1])

    def language_code(self, name: str, borrowed: Mapping[str, str]) -> str:
        """Return the code of the token for a language: a code, a tag like `sv-SE`, or an English name."""
        known = self.languages or [ENGLISH]
        spellings = self._spellings(name)
        replacements = {self._spellings(lacking)[0]: other for lacking, other in borrowed.items()}
        for code in spellings:
            if code in replacements:
                return self.language_code(replacements[code], {})
            if code in known:
                return code
        if not self.languages:
            fix = "use a multilingual Whisper, whose name has no `.en`"
            raise UnknownLanguageError(f"this Whisper is English-only, and the language is `{name}`", fix=fix)
        similar = did_you_mean(spellings[0], self.language_names) if len(spellings[-1]) > 4 else None
        borrow = f"borrow the token of a related language, as in `model.language_tokens: {{{name}: CODE}}`"
        fix = f"{similar} If Whisper lacks it, {borrow}" if similar else f"give a code such as `de`; or {borrow}"
        raise UnknownLanguageError(f"Whisper has no token for the language `{name}`", fix=fix)

    def require_usable(self, spec: ModelSpec) -> None:
        """Check the stage's language and task against this model."""
        named = [("language_tokens", code) for code in spec.language_tokens.values()]
        for key, name in [*named, ("language", spec.language or ENGLISH)]:
            try:
                self.language_code(name, spec.language_tokens if key == "language" else {})
            except UnknownLanguageError as error:
                raise LowresError(error.problem, key=f"model.{key}", fix=error.fix) from error
        if spec.timestamps and self.time(self.window_samples) >= self.rows:
            problem = f"this Whisper's last time tokens are beyond its {self.rows:,} embeddings"
            raise LowresError(problem, key="model.timestamps", fix="use the tokenizer files of the Whisper that it is")
        if spec.task == "translate" and not self.languages:
            fix = "use a multilingual Whisper, whose name has no `.en`"
            raise LowresError("this Whisper is English-only, and cannot translate", key="model.task", fix=fix)

    def _spellings(self, name: str) -> list[str]:
        """Return a language in lower case, and then without its region or script. A known name gives its code."""
        whole = name.strip().lower().replace("_", "-")
        return [self.language_names.get(it, it) for it in (whole, whole.partition("-")[0])]
