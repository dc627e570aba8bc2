"""The audio-LLM's examples: a manifest's clips, with their text tokenized and held to the stage's limits."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa

from lowres.config.locations import shown
from lowres.config.stage import DataSpec
from lowres.data.clips import Clip, read_clips
from lowres.data.index import CheckedData
from lowres.data.problems import Kind, Problem, judge
from lowres.errors import LowresError
from lowres.models.blueprint import Blueprint
from lowres.models.chat import Turn

_COLUMNS = pa.schema(
    {
        "audio": pa.large_string(),
        "samples": pa.int64(),
        "prompt_ids": pa.large_list(pa.int32()),
        "response_ids": pa.large_list(pa.int32()),
        "row": pa.int64(),
    }
)


def read_examples(manifest: Path, spec: DataSpec, blueprint: Blueprint) -> CheckedData:
    clips, found = read_clips(manifest, spec)
    problems = {problem.row: problem for problem in found}  # by row, so that each counts once
    examples = []
    digest = hashlib.sha256()
    for clip in clips:
        row = clip.row
        prompt = (spec.prompt or "") if row.prompt is None else row.prompt
        turn, problem = _within_limits(blueprint.chat.turn(prompt, row.response), clip, manifest, spec, blueprint)
        if problem:
            problems[row.number] = problem
        if turn:
            examples.append((str(clip.path), clip.samples, turn.prompt, turn.response, row.number))
            digest.update(json.dumps([clip.path.name, clip.samples, prompt, row.response, len(turn.response)]).encode())
    notes = judge(list(problems.values()), spec)
    if not examples:
        raise LowresError("\n".join(["no rows are left to use", *notes]), where=shown(manifest), fix="add or mend rows")
    table = pa.table([list(column) for column in zip(*examples, strict=True)], schema=_COLUMNS)
    return CheckedData(table, digest.hexdigest()[:16], notes)


def _within_limits(
    turn: Turn, clip: Clip, manifest: Path, spec: DataSpec, blueprint: Blueprint
) -> tuple[Turn | None, Problem | None]:
    context = len(blueprint.chat.before_audio) + len(turn.prompt)
    limit, cause = spec.max_tokens, f"`data.max_tokens` is {spec.max_tokens}"
    if positions := blueprint.llm.max_positions:
        beside_audio = positions - blueprint.audio_tokens(clip.samples)
        if beside_audio < limit:
            limit, cause = (
                beside_audio,
                f"the LLM's {positions} positions leave {max(beside_audio, 0)} beside the audio",
            )
    length = context + len(turn.response)
    if length <= limit:
        return turn, None
    reason = f"the text has {length} tokens, chat template included, and {cause}"
    if spec.too_long != "truncate":
        return None, Problem(manifest, clip.row.number, reason, Kind.TOO_LONG)
    if context >= limit:
        return None, Problem(manifest, clip.row.number, f"{reason}: truncating would leave no response")
    # No end token after a cut, which would teach the model to stop in mid-answer.
    return Turn(turn.prompt, turn.response[: limit - context]), Problem(
        manifest, clip.row.number, reason, Kind.TOO_LONG
    )
