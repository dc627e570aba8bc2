"""A trained audio-LLM, which answers a prompt about a clip."""

from lowres.config.settings import Settings
from lowres.errors import LowresError
from lowres.inference.model import Audio, TrainedModel, place_of, read_audio
from lowres.models.batches import Questions
from lowres.models.model_builder import ModelBuilder
from lowres.run.folder import ModelRecord
from lowres.run.saved_model import SavedModel
from lowres.tasks.audio_llm.generation import Answer, answers


class TrainedAudioLlm(TrainedModel):
    def __init__(
        self, builder: ModelBuilder, record: ModelRecord, weights: SavedModel | None, settings: Settings
    ) -> None:
        super().__init__(builder, record, weights, settings)
        self._builder = builder

    def answer(self, audio: Audio, prompt: str | None, max_new_tokens: int | None) -> Answer:
        builder, chat = self._builder, self._builder.chat
        if (prompt := self._record.prompt if prompt is None else prompt) is None:
            raise LowresError("the stage has no `data.prompt` to use", fix='give a prompt, or "" for none')
        wave = read_audio(audio, builder)[: builder.encoder.max_samples]
        rows = builder.batch(builder.clips_from_waves([wave]), 0, [([0], [chat.question(prompt)])], self._settings)
        length, positions = rows.input_ids.shape[1], builder.llm.max_positions or 2**31
        if length >= positions:
            problem = f"the clip and the prompt fill all {positions} positions of the LLM"
            raise LowresError(problem, where=place_of(audio), fix="shorten them")
        limit = min(max_new_tokens or self._record.max_tokens, positions - length)
        with self._precision():
            return answers(self._model, Questions(rows.to(self._device), [length], [limit], chat.stop_ids), chat)[0]
