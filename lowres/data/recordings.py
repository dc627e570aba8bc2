"""Find the audio file that a row names, and the clip within that file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lowres.data.audio import SAMPLE_RATE, Clip, count_samples, read_clip, read_header
from lowres.data.audio_paths import candidates
from lowres.data.decoders import AudioError, AudioHeader
from lowres.data.embedded_audio import run_audio_command
from lowres.data.features import features_names, read_features, require_shape
from lowres.data.problems import Kind
from lowres.data.rows import AudioSource, BadRowError, Samples, Segment
from lowres.files.checksums import file_checksum
from lowres.files.locations import shown
from lowres.files.stamps import short_id, stamp_id, stamps

# Stated lengths may be off by this much, because manifests round their times and codecs add padding.
_TOLERANCE_SAMPLES = SAMPLE_RATE // 10
# Lossy codecs overshoot full scale a little. A file that is scaled like integers is far above this.
_MAX_PEAK = 10
_MIN_SEGMENT_SAMPLES = SAMPLE_RATE // 20
# A placeholder: a features file does not record its clip's length, and the model does not need it.
_FEATURES_HEADER = AudioHeader(frames=SAMPLE_RATE // 10, rate=SAMPLE_RATE, channels=1)
# A stamp that never matches. A failed command is always run again, since the cause may have been fixed.
_ALWAYS_STALE = ("", -1)


class Recording(NamedTuple):
    path: str
    header: AudioHeader
    content: int  # a checksum of the file
    stamp: int


class Probe(NamedTuple):
    found: Recording | str  # or the reason why the audio is unusable
    stamps: list  # of the paths that the result depends on
    path: str  # where the file is, or should be
    folder: Path | None = None  # the folder in which a relative path was found


@dataclass(frozen=True)
class AudioFinder:
    folders: list[Path]
    remap: dict[str, str]
    allow_commands: bool
    features: str | None = None  # a folder of `.npz` files that stand in for the audio
    features_shape: list[int] | None = None

    def probe(self, origin: AudioSource, known: Recording | str | None = None) -> Probe:
        """Find a source's file and read it, unless it is `known` and unchanged. A failure is returned, not raised."""
        watched, folder, path = [], None, Path()
        try:
            if self.features:
                paths = [Path(self.features, name) for name in features_names(origin.text)]
                path, watched = next(filter(os.path.isfile, paths), paths[0]), list(stamps(paths))
                require_shape(path, self.features_shape)
            elif origin.is_command:
                watched = list(stamps([path := self._run(origin.text)]))
            else:
                missed, hit = [], None
                for candidate, base in candidates(origin.text, self.folders, self.remap):
                    if os.path.isfile(candidate):  # noqa: PTH113
                        hit, folder = candidate, base
                        break
                    missed.append(candidate)
                path = (hit or missed[0]).resolve()
                # Also watch the earlier candidates, which may appear later, and a link, whose target may change.
                watched = list(stamps(dict.fromkeys([*missed, hit or path, path])))
            return Probe(self._read(path, known), watched, str(path), folder)
        except AudioError as error:
            return Probe(f"{error.problem}: {error.path}", watched, str(path))
        except BadRowError as error:
            return Probe(str(error), [_ALWAYS_STALE] if origin.is_command and self.allow_commands else [], str(path))
        except (OSError, ValueError, RuntimeError) as error:
            return Probe(f"the audio is not a usable path ({error})", [], str(path))

    def _read(self, path: Path, known: Recording | str | None) -> Recording:
        stamp = stamp_id(path)
        if isinstance(known, Recording) and known.stamp == stamp:
            return known._replace(path=str(path))
        if self.features and self.features_shape:
            read_features(path, self.features_shape)
        header = _FEATURES_HEADER if self.features else read_header(path)
        return Recording(str(path), header, short_id(file_checksum(path)), stamp)

    def _run(self, command: str) -> Path:
        if not self.allow_commands:
            raise BadRowError("its audio is a shell command, which only runs with `data.allow_commands: true`")
        # Kaldi's recipes keep their manifests in data/SET, and run commands from the folder above `data`.
        above = [folder.parent for folder in self.folders[1:2] if folder.name == "data"]
        return run_audio_command(command, (above or self.folders)[0])


def clip_of(segment: Segment, recording: Recording | str, channel: int | None) -> tuple[Clip, list[tuple[str, Kind]]]:
    """Return a segment's clip, and warnings about it. `channel` is for a segment that names none."""
    if isinstance(recording, str):
        raise BadRowError(recording)
    header = recording.header
    clip, misstated = _locate_clip(segment, recording, channel if segment.channel is None else segment.channel)
    if header.has_bad_samples:  # they may lie outside this segment
        try:
            read_clip(clip)
        except AudioError as error:
            raise BadRowError(f"{error.problem}: {error.path}") from error
    warnings: list[tuple[str, Kind]] = [(misstated, "misstated")] if misstated else []
    if segment.offset is not None and clip.samples < _MIN_SEGMENT_SAMPLES:
        warnings.append((f"the segment lasts {1000 * clip.samples / SAMPLE_RATE:.3g} ms", "too_short"))
    if header.cancels and clip.channel is None:
        warnings.append((f"the channels of {shown(Path(clip.path))} cancel when they are mixed", "cancels"))
    if header.peak > _MAX_PEAK:
        warnings.append((f"{shown(Path(clip.path))} reaches {header.peak:,.0f} times full scale", "too_loud"))
    return clip, warnings


def _locate_clip(segment: Segment, recording: Recording, channel: int | None) -> tuple[Clip, str | None]:
    path, header, *identity = recording
    if path.endswith(".npz") and segment.offset is not None:
        raise BadRowError("a segment cannot be cut from features")
    total = count_samples(header, segment.speed)
    offset, duration = (it / header.rate if type(it) is Samples else it for it in (segment.offset, segment.duration))
    stated = None if duration is None else round(duration * SAMPLE_RATE)
    if channel is not None and channel >= header.channels:
        raise BadRowError(f"there is no channel {channel} in {shown(Path(path))}; the first is 0")
    channel = channel if header.channels > 1 else None
    if offset is None:
        wrong = stated is not None and abs(stated - total) > _TOLERANCE_SAMPLES
        warning = f"the duration is given as {duration:g} s, and the file lasts {_seconds(total)}" if wrong else None
        return Clip(path, total, 0, channel, segment.speed, *identity), warning
    start = round(offset * SAMPLE_RATE)
    if not 0 <= start < total:
        raise BadRowError(f"the segment starts at {offset:g} s, and the file lasts {_seconds(total)}")
    if stated is not None and stated <= 0:
        raise BadRowError("the segment is empty, or ends before it starts")
    end = total if stated is None else start + stated
    wrong = end > total + _TOLERANCE_SAMPLES
    warning = f"the segment ends at {_seconds(end)}, and the file at {_seconds(total)}" if wrong else None
    return Clip(path, min(end, total) - start, start, channel, segment.speed, *identity), warning


def _seconds(samples: int) -> str:
    return f"{samples / SAMPLE_RATE:.2f} s"
