"""Read a pretrained Whisper's small files: its vocabulary, and the generation config for a trained model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_args

from transformers import AutoTokenizer, GenerationConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from lowres.config.stage import ModelSpec, SpeechTask
from lowres.errors import LowresError
from lowres.models.new_tokens import NewTokens
from lowres.models.pretrained import Pretrained
from lowres.models.whisper.new_tokens import replace_rare_tokens
from lowres.models.whisper.vocabulary import MAX_PAUSE, SAMPLES_PER_TICK, Vocabulary
from lowres.run.folder import LabelSummary

_ENGLISH_ONLY_VOCABULARY = 51_864
_SPECIAL_TOKENS = ("endoftext", "startoftranscript", "startofprev", "notimestamps")


class WhisperSource:
    def __init__(self, source: Pretrained, config: Any, new_tokens: Sequence[str] = ()) -> None:
        self._source, self._config, self._tokens = source, config, new_tokens

    @cached_property
    def _with_new_tokens(self) -> tuple[Any, NewTokens, list[str]]:
        tokenizer, suppressed = self._source.load(AutoTokenizer, "tokenizer"), self._pretrained().suppress_tokens or ()
        return tokenizer, *replace_rare_tokens(tokenizer, self._tokens, self._config.vocab_size, suppressed)

    @property
    def tokenizer(self) -> Any:
        return self._with_new_tokens[0]

    @property
    def new_tokens(self) -> NewTokens:
        return self._with_new_tokens[1] if self._tokens else NewTokens()

    @property
    def given_up(self) -> list[str]:
        """The text of the tokens whose places the new ones have taken."""
        return self._with_new_tokens[2] if self._tokens else []

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The ids come from the tokenizer, since many fine-tuned models' generation configs lack them."""
        ids, config = self.tokenizer.get_vocab(), self._config

        def named(names: Any) -> dict[str, int]:
            return {name: ids[f"<|{name}|>"] for name in names if f"<|{name}|>" in ids}

        special = named(_SPECIAL_TOKENS)
        if missing := [name for name in _SPECIAL_TOKENS if special.get(name, config.vocab_size) >= config.vocab_size]:
            problem = f"the tokenizer of {self._source.name} has no `<|{missing[0]}|>` that the model can use"
            raise LowresError(problem, key=self._source.key, fix="add the tokenizer files of the Whisper that it is")
        multilingual = getattr(self._pretrained(), "is_multilingual", config.vocab_size != _ENGLISH_ONLY_VOCABULARY)
        return Vocabulary(
            tokenizer=self.tokenizer.backend_tokenizer.to_str(),
            rows=config.vocab_size,
            max_labels=config.max_target_positions,
            window_samples=config.max_source_positions * SAMPLES_PER_TICK,
            end=special["endoftext"],
            start=special["startoftranscript"],
            previous=special["startofprev"],
            no_timestamps=special["notimestamps"],
            languages=named(LANGUAGES) if multilingual else {},
            tasks=named(get_args(SpeechTask)) if multilingual else {},
            language_names=dict(TO_LANGUAGE_CODE),
        )

    def text(self, tokens: list[int]) -> str:
        """Decode the text among these tokens."""
        return self.tokenizer.backend_tokenizer.decode([it for it in tokens if it < self.vocabulary.end]).strip()

    @property
    def suppressed_tokens(self) -> list[int]:
        """The text tokens that the pretrained model's decoding never chooses, such as brackets and quotes."""
        return [token for token in self._pretrained().suppress_tokens or () if token < self.vocabulary.end]

    def generation_config(self, spec: ModelSpec, labels: LabelSummary | None) -> GenerationConfig:
        """Return the pretrained generation config, changed to decode as the labels were written.

        It names the language only if there was just one. Otherwise Whisper detects it.
        """
        config, vocabulary = self._pretrained(), self.vocabulary
        labels = labels or LabelSummary(languages=[], tasks=[], suppressed_tokens=[], silence=False)
        never_first = config.begin_suppress_tokens or ()
        values: dict[str, Any] = {
            "decoder_start_token_id": vocabulary.start,
            "eos_token_id": vocabulary.end,
            "pad_token_id": vocabulary.end,
            "prev_sot_token_id": vocabulary.previous,
            "no_timestamps_token_id": vocabulary.no_timestamps,
            "is_multilingual": bool(vocabulary.languages),
            "max_length": vocabulary.max_labels,
            "num_beams": 1,  # as in evaluation; the pipeline would use 5
            "forced_decoder_ids": None,  # the old way to set the language and the task
            "return_timestamps": spec.timestamps,
            "suppress_tokens": [it for it in config.suppress_tokens or () if it not in labels.suppressed_tokens],
            "begin_suppress_tokens": [it for it in never_first if not (labels.silence and it == vocabulary.end)],
            "_from_model_config": False,  # or else loading would replace it with one made from config.json
        }
        if spec.timestamps:  # a window may begin with a pause; the stock limit is 1 s
            values["max_initial_timestamp_index"] = MAX_PAUSE // SAMPLES_PER_TICK
        if vocabulary.languages:
            values |= {
                "lang_to_id": {f"<|{code}|>": token for code, token in vocabulary.languages.items()},
                "task_to_id": vocabulary.tasks,
                "language": labels.languages[0] if len(labels.languages) == 1 else None,
                "task": labels.tasks[0] if len(labels.tasks) == 1 else spec.task,
            }
        return GenerationConfig.from_dict(config.to_diff_dict() | values)

    def labels_of(self, config: GenerationConfig) -> LabelSummary:
        """Recover the summary that `generation_config` was given, as far as decoding depends on it."""
        values, end = config.to_dict(), self.vocabulary.end
        return LabelSummary(
            languages=[code for code in self.vocabulary.languages if code == values.get("language")],
            tasks=[task for task in get_args(SpeechTask) if task == values.get("task")],
            suppressed_tokens=sorted(set(self.suppressed_tokens) - set(config.suppress_tokens or ())),
            silence=end not in (config.begin_suppress_tokens or ()),
        )

    def _pretrained(self) -> Any:
        path, revision = self._source.location
        try:
            return GenerationConfig.from_pretrained(path, revision=revision or "main")
        except OSError:  # older models keep these settings in config.json
            return GenerationConfig.from_model_config(self._config)
