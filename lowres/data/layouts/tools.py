"""Each tool's names for the columns of a flat record."""

from typing import NamedTuple


class Tool(NamedTuple):
    name: str
    audio: tuple[str, ...]
    response: tuple[str, ...]
    prompt: tuple[str, ...]
    needs: tuple[str, ...] = ()  # other columns by which the tool is known
    lacks: tuple[str, ...] = ()
    more_prompt: str | None = None  # a column that goes on the line after the prompt
    span: tuple[str, str] | None = None  # the columns of a segment's start and end
    chats: bool = False  # a row may have `system` and `history`, and its clips' paths in its text, or no clip


_RESPONSES = ("response", "text", "transcription", "transcript", "sentence", "caption", "answer", "output", "target")
_RARER_RESPONSES = ("captions", "responses", "txt", "wrd", "words")
PROMPTS = ("prompt", "instruction", "question")
_AUDIO = (
    "audio", "audio_path", "audio_file", "wav", "wav_path", "wav_filename", "file", "file_path", "filepath", "filename",
)  # fmt: skip
# A file is read as the first tool whose columns it has. A new tool goes last, so that no file's reading changes.
TOOLS = (
    Tool("ms-swift", ("audio",), ("response",), ("query",), needs=("query",), lacks=("prompt",), chats=True),
    Tool("native", ("audio",), ("response",), ("prompt",)),
    Tool("ltu", ("audio_id",), ("output",), ("instruction",)),
    Tool("slam-llm", ("source",), ("target",), ("prompt",)),
    Tool("nemo", ("audio_filepath",), ("text", "answer"), (*PROMPTS, "context")),
    Tool("audiofolder", ("file_name",), _RESPONSES, PROMPTS),
    Tool("speechbrain", ("wav",), (*_RESPONSES, "wrd", "words"), PROMPTS,
         needs=("id", "start", "stop"), span=("start", "stop")),
    Tool("table", _AUDIO, _RESPONSES, PROMPTS),
    Tool("commonvoice", ("path",), ("sentence",), PROMPTS),
    Tool("paths", ("path",), _RESPONSES, PROMPTS),
    Tool("alpaca", ("audios", "audio"), _RESPONSES, ("instruction",),
         needs=("instruction",), more_prompt="input", chats=True),
    Tool("ms-swift", ("audios", "audio"), _RESPONSES, ("query", *PROMPTS, "input", "problem"), chats=True),
    Tool("speechbrain", ("wav",), ("wrd", "words"), PROMPTS),
    Tool("wenet", ("wav",), ("txt",), PROMPTS, span=("start", "end")),
    Tool("fairseq", ("audio",), ("tgt_text",), PROMPTS),
    Tool("table", (*_AUDIO, "file_name", "audio_filepath", "path"), _RARER_RESPONSES, PROMPTS),
)  # fmt: skip
TABLE = next(tool for tool in TOOLS if tool.name == "table")
AUDIO_NAMES = {name for tool in TOOLS for name in tool.audio}
RESPONSE_NAMES = {name for tool in TOOLS for name in tool.response}
