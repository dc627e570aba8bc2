"""Read a folder of audio whose texts are in files beside it: one for each recording, or lists as in LibriSpeech."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lowres.data.audio_folders import files_below, has_audio_suffix
from lowres.data.containers import subtitles
from lowres.data.containers.base import Manifest, Transcripts
from lowres.data.containers.kaldi import keyed_lines
from lowres.data.problems import Problem
from lowres.data.rows import AudioSource, BadRowError, Row, Segment
from lowres.errors import LowresError, counted, first_few
from lowres.files.text import MAX_ROW_CHARACTERS, blocks, too_large

# If a recording has several of these, the first is read. LibriTTS has `.normalized.txt` and `.original.txt`.
_TEXT_SUFFIXES = (*subtitles.SUFFIXES, ".normalized.txt", ".txt", ".lab")
_LIST_NAME = re.compile(r".*\.trans\.txt|transcripts\.txt")
_MANIFEST_NAME = re.compile(r".*\.(csv|tsv|jsonl?|list|parquet|tar)(\.gz)?")
_TIMIT_SAMPLES = re.compile(r"^\d+ \d+ ")


def is_text_of_audio(path: Path) -> bool:
    """Whether a file is subtitles or a list of transcripts, which may be named in place of its folder."""
    return path.suffix.lower() in subtitles.SUFFIXES or path.name.endswith(".trans.txt")


def files_of(path: Path) -> list[Path]:
    """Return a folder's files, or else this text file and the audio beside it that it may be for."""
    if path.is_dir():
        return files_below(path)
    start = glob.escape(path.name.partition(".")[0])
    audio = (it for it in sorted(path.parent.glob(f"{start}*")) if has_audio_suffix(it.name))
    return [path, *(it for it in audio if path.name.endswith(".txt") or path.name.startswith(f"{it.stem}."))]


def open_folder(path: Path, encoding: str | None, transcripts: Transcripts) -> Manifest:
    pairs = _Pairs(path if path.is_dir() else path.parent, files_of(path), encoding, transcripts)
    if not (pairs.texts or pairs.listed or path.is_dir()):
        raise LowresError("no audio is beside it", fix="put the recording in its folder, under the same name")
    if not (pairs.texts or pairs.listed):
        manifests = [str(it) for it in pairs.others if _MANIFEST_NAME.fullmatch(it.name)]
        problem = "this folder has no manifest that lowres knows by name, and no text beside its audio"
        if manifests:
            raise LowresError(problem, fix=f"add a manifest's name to the path: {', '.join(manifests[:5])}")
        raise LowresError(problem, fix="give each audio file a .txt, .srt or .vtt file of the same name")
    listed = first_few(list(map(str, pairs.unused)), 3)
    notes = [f"{counted(len(pairs.unused), 'other file')} will not be read:{listed}"] if pairs.unused else []
    return Manifest(path, "librispeech" if pairs.listed else "folder", pairs.records(), notes=notes)


class _Pairs:
    """Matches a folder's recordings with their texts. Paths are relative to the folder."""

    def __init__(self, folder: Path, paths: list[Path], encoding: str | None, transcripts: Transcripts) -> None:
        self._folder, self._encoding, self._transcripts = folder, encoding, transcripts
        files = [path.relative_to(folder) for path in paths]
        self._audio = [path for path in files if has_audio_suffix(path.name)]
        self.others = [path for path in files if not has_audio_suffix(path.name)]
        lists = [path for path in self.others if _LIST_NAME.fullmatch(path.name)]
        self.listed = {
            name: (path, *entry) for path in lists for name, entry in keyed_lines(folder / path, encoding).items()
        }
        self.texts = self._match([path for path in self.others if not _LIST_NAME.fullmatch(path.name)])
        used = {*lists, *(path for paths in self.texts.values() for path in paths)}
        self.unused = [path for path in self.others if path not in used]

    def records(self) -> Iterator[tuple[int, Row | BadRowError] | Problem]:
        yield from enumerate((row for audio in self._audio for row in self._rows(audio)), start=1)
        stems = {audio.stem for audio in self._audio}
        for name, (path, line, _) in self.listed.items():
            if name not in stems:
                yield Problem(str(self._folder / path), line, f"no audio file is named {name}")

    def _match(self, files: list[Path]) -> dict[Path, list[Path]]:
        """Return each recording's best text files. If its name is unique, they may be in another subfolder."""
        by_name = defaultdict(list)
        for path in files:
            if suffix := next((end for end in _TEXT_SUFFIXES if path.name.lower().endswith(end)), None):
                name, rank = path.name[: -len(suffix)], _TEXT_SUFFIXES.index(suffix)
                by_name[name].append((rank, 0, path))
                by_name[name.rpartition(".")[0]].append((rank, 1, path))  # as in talk.en.vtt, or talk.wav.txt
        counts, found = Counter(audio.stem for audio in self._audio), {}
        for audio in self._audio:
            named = [it for it in by_name[audio.stem] if not (it[1] and it[2].stem in counts)]
            beside = [it for it in named if it[2].parent == audio.parent]
            if ranked := sorted(beside or named * (counts[audio.stem] == 1)):
                found[audio] = [path for *rank, path in ranked if tuple(rank) == ranked[0][:2]]
        return found

    def _rows(self, audio: Path) -> Iterator[Row | BadRowError]:
        whole, make = Segment(AudioSource(f"./{audio}")), self._transcripts.row
        columns = {"id": audio.stem, "folder": str(audio.parent)}
        if audio.stem in self.listed:
            columns["speaker"] = re.split("[-_]", audio.stem)[0]
            yield make(whole, self.listed[audio.stem][2], f"the text of {audio} is empty", columns, str(audio))
            return
        match self.texts.get(audio, []):
            case []:
                yield make(whole, None, f"{audio} has no text beside it", columns, str(audio))
            case [path] if path.suffix.lower() not in subtitles.SUFFIXES:
                yield make(whole, self._text(self._folder / path), f"{path} is empty", columns, str(audio))
            case [path]:
                cues = list(subtitles.cues(self._folder / path, self._encoding))
                yield from [BadRowError(f"{path} has no cues")] * (not cues)
                for line, times, text, speaker in cues:
                    if times is None:
                        yield BadRowError(f"{path}:{line}: expected a cue's times, as in 00:01:02,500 --> 00:01:04,000")
                        continue
                    segment = whole._replace(offset=times[0], duration=times[1] - times[0])
                    own = columns | ({"speaker": speaker} if speaker else {})
                    yield make(segment, text, f"{path}:{line}: the cue is empty", own, f"{path}:{line}")
            case several:
                yield BadRowError(f"{' or '.join(map(str, several[:3]))} could each be the text of {audio}; keep one")

    def _text(self, path: Path) -> str:
        text, *more = list(islice(blocks(path, MAX_ROW_CHARACTERS, self._encoding), 2)) or [""]
        if more:
            raise too_large(path, 1)
        # TIMIT's texts begin with their first and last sample.
        is_timit = _TIMIT_SAMPLES.match(text) and any(path.with_suffix(end).exists() for end in (".phn", ".PHN"))
        return (_TIMIT_SAMPLES.sub("", text) if is_timit else text).strip()
