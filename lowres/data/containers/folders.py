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
from lowres.data.fields import Fields
from lowres.data.problems import Problem
from lowres.data.rows import AudioSource, BadRowError, Row, Segment
from lowres.data.split_names import require_one_split_of_subfolders
from lowres.errors import LowresError, counted, first_few
from lowres.files.locations import MANIFEST_SUFFIXES
from lowres.files.text import MAX_ROW_CHARACTERS, blocks, too_large

# If a recording has several of these, the first is read. LibriTTS has `.normalized.txt` and `.original.txt`.
_TEXT_SUFFIXES = (*subtitles.SUFFIXES, ".normalized.txt", ".txt", ".lab")
_LIST_NAME = re.compile(r".*\.trans\.txt|transcripts\.txt")
_ENDS_IN_A_LANGUAGE = re.compile(r"\.[a-z]{2}([-_]\w+)?$")
# As Audacity and HTK save them.
_TIMED_LABELS = re.compile(r"(?:(?:\d+[.,]\d+\t\d+[.,]\d+(?:\t.*)?|\d+ \d{5,} .*)(?:\n|$))+")
_ROLLING = "its subtitles are rolling captions, so the line that a cue repeats from the one before is left out"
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
        if manifests := [str(it) for it in pairs.others if it.suffix in MANIFEST_SUFFIXES and it.suffix != ".txt"]:
            manifests.sort(key=lambda name: "train" not in name)
            fix = f"add a manifest's name to the path: {', '.join(manifests[:5])}"
        else:
            fix = "give each audio file a .txt, .srt or .vtt file of the same name"
        raise LowresError(
            "this folder has no manifest that lowres knows by name, and no text beside its audio", fix=fix
        )
    require_one_split_of_subfolders(path, {it.parent for it in pairs.audio})
    return Manifest(path, "librispeech" if pairs.listed else "folder", pairs.records(), notes=pairs.notes)


class _Pairs:
    """Matches a folder's recordings with their texts. Paths are relative to the folder."""

    def __init__(self, folder: Path, paths: list[Path], encoding: str | None, transcripts: Transcripts) -> None:
        self._folder, self._encoding, self._transcripts = folder, encoding, transcripts
        files = [path.relative_to(folder) for path in paths]
        self.audio = [path for path in files if has_audio_suffix(path.name)]
        self.others = [path for path in files if not has_audio_suffix(path.name)]
        lists = [path for path in self.others if _LIST_NAME.fullmatch(path.name)]
        self.listed = {
            (path.parent, name): (path, *entry)
            for path in lists
            for name, entry in keyed_lines(folder / path, encoding).items()
        }
        self._named = Counter(filter(None, map(self._entry, self.audio)))
        self.texts = self._match([path for path in self.others if not _LIST_NAME.fullmatch(path.name)])
        used = {*lists, *(path for audio, paths in self.texts.items() if not self._entry(audio) for path in paths)}
        unused = [str(path) for path in self.others if path not in used]
        self.notes = [f"{counted(len(unused), 'other file')} will not be read:{first_few(unused, 3)}"] * bool(unused)

    def records(self) -> Iterator[tuple[int, Row | BadRowError] | Problem]:
        yield from enumerate((row for audio in self.audio for row in self._rows(audio)), start=1)
        for key, (path, line, _) in self.listed.items():
            if key not in self._named:
                yield Problem(str(self._folder / path), line, f"no audio file is named {key[1]}")

    def _entry(self, audio: Path) -> tuple[Path, str] | None:
        """Return the key of a recording's line, in the nearest list above it."""
        return next((key for folder in audio.parents if (key := (folder, audio.stem)) in self.listed), None)

    def _match(self, files: list[Path]) -> dict[Path, list[Path]]:
        """Return each recording's best text files. If its name is unique, they may be in a folder that has no audio."""
        by_name = defaultdict(list)
        for path in files:
            if suffix := next((end for end in _TEXT_SUFFIXES if path.name.lower().endswith(end)), None):
                name, rank = path.name[: -len(suffix)], _TEXT_SUFFIXES.index(suffix)
                by_name[name].append((rank, 0, path))
                if has_audio_suffix(name) or _ENDS_IN_A_LANGUAGE.search(name):
                    by_name[name.rpartition(".")[0]].append((rank, 1, path))
        counts, found = Counter(audio.stem for audio in self.audio), {}
        with_audio = {audio.parent for audio in self.audio}
        for audio in self.audio:
            named = [it for it in by_name[audio.stem] if not (it[1] and it[2].stem in counts)]
            beside = [it for it in named if it[2].parent == audio.parent]
            apart = [it for it in named if counts[audio.stem] == 1 and it[2].parent not in with_audio]
            if ranked := sorted(beside or apart):
                found[audio] = [path for *rank, path in ranked if tuple(rank) == ranked[0][:2]]
        return found

    def _rows(self, audio: Path) -> Iterator[Row | BadRowError]:
        whole, make = Segment(AudioSource(f"./{audio}")), self._transcripts.row
        columns = {"id": audio.stem, "folder": str(audio.parent)}
        if key := self._entry(audio):
            path, line, text = self.listed[key]
            if self._named[key] > 1:
                yield BadRowError(f"{path}:{line} could be for {audio}, or for another file of that name")
                return
            columns["speaker"] = re.split("[-_]", audio.stem)[0]
            yield make(whole, text, f"the text of {audio} is empty", columns, str(audio))
            return
        match self.texts.get(audio, []):
            case []:
                yield make(whole, None, f"{audio} has no text beside it", columns, str(audio))
            case [path] if path.suffix.lower() in subtitles.SUFFIXES:
                yield from self._cue_rows(path, whole, columns)
            case [path] if _TIMED_LABELS.fullmatch(text := self._text(self._folder / path)):
                yield BadRowError(f"{path} has times on its lines; save it as subtitles, or remove the times")
            case [path]:
                yield make(whole, text, f"{path} is empty", columns, str(audio))
            case several:
                yield BadRowError(f"{' or '.join(map(str, several[:3]))} could each be the text of {audio}; keep one")

    def _cue_rows(self, path: Path, whole: Segment, columns: Fields) -> Iterator[Row | BadRowError]:
        cues, rolls = subtitles.read_cues(self._folder / path, self._encoding)
        if rolls and _ROLLING not in self.notes:
            self.notes.append(_ROLLING)
        yield from [BadRowError(f"{path} has no cues")] * (not cues)
        for line, times, text, speaker in cues:
            if times is None:
                yield BadRowError(f"{path}:{line}: expected a cue's times, as in 00:01:02,500 --> 00:01:04,000")
                continue
            segment = whole._replace(offset=times[0], duration=times[1] - times[0])
            own = columns | ({"speaker": speaker} if speaker else {})
            yield self._transcripts.row(segment, text, f"{path}:{line}: the cue is empty", own, f"{path}:{line}")

    def _text(self, path: Path) -> str:
        text, *more = list(islice(blocks(path, MAX_ROW_CHARACTERS, self._encoding), 2)) or [""]
        if more:
            raise too_large(path, 1)
        # TIMIT's texts begin with their first and last sample.
        is_timit = _TIMIT_SAMPLES.match(text) and any(path.with_suffix(end).exists() for end in (".phn", ".PHN"))
        return (_TIMIT_SAMPLES.sub("", text) if is_timit else text).strip()
