"""An LSTM that detects a wake word in openWakeWord's features, from audio or from memory-mapped arrays."""

import math
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor, nn

import lowres

WINDOW, FEATURES = 16, 96
HOURS_A_FRAME = 0.08 / 3600
# In samples: a second, which `predict_clip` also adds as silence at each end of a clip, and a frame's chunk.
SECOND, CHUNK = 16_000, 1280
# openWakeWord gives its first five chunks a score of 0, so the first window that counts has ten frames from before.
BEFORE_START = WINDOW - 6
BEFORE_CLIP = BEFORE_START + SECOND // CHUNK
PIECE_SECONDS = 10
# Any other file of a folder is taken for audio, so that none is left out silently.
NOT_AUDIO = {".csv", ".db", ".ini", ".json", ".jsonl", ".md", ".tsv", ".txt"}
INSTALL = "run `pip install openwakeword==0.4.0 onnx`, which is the extra `wakeword` of lowres"


@cache
def mapped(file: str) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")


def frames_of(samples: int) -> int:
    return BEFORE_START + (samples + 2 * SECOND - 1) // CHUNK


class FeatureModels(nn.Module):
    """Computes a clip's features twice, side by side: as a new `Model` does in `predict_clip`, and in noise."""

    def __init__(self) -> None:
        super().__init__()
        package = find_spec("openwakeword")
        folder = Path(package.origin).with_name("resources") / "models" if package and package.origin else None
        if not folder or not (folder / "embedding_model.onnx").is_file():
            raise lowres.LowresError("audio needs openWakeWord's feature models, which are not installed", fix=INSTALL)
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.mel, self.embedding = (
            onnxruntime.InferenceSession(folder / f"{name}.onnx", options, ["CPUExecutionProvider"])
            for name in ("melspectrogram", "embedding_model")
        )
        self.silence = self.stream(np.zeros(WINDOW * CHUNK))[-1]

    def stream(self, wave: np.ndarray) -> np.ndarray:
        """Return a frame for each whole chunk. The wave's full scale is 1."""
        pcm = np.clip(np.round(wave * 32768), -32768, 32767).astype(np.float32)
        mels, frames = np.ones((76, 32), np.float32), []
        # Chunk by chunk, since the spectrogram's floor is 80 dB below the peak of whatever it is given.
        # It needs the 480 samples before a chunk to give all 8 of its rows.
        for end in range(CHUNK, len(pcm) + 1, CHUNK):
            (new,) = self.mel.run(None, {"input": pcm[None, max(0, end - CHUNK - 480) : end]})
            mels = np.concatenate([mels, new[0, 0] / 10 + 2])[-76:]
            frames.append(self.embedding.run(None, {"input_1": mels[None, :, :, None]})[0].ravel())
        return np.stack(frames)

    def forward(self, clip: Tensor) -> Tensor:
        wave = clip.float().cpu().numpy()
        # `predict_clip` never reads the last sample, so it leaves out a chunk that would end there.
        plain = [*[self.silence] * BEFORE_START, *self.stream(np.pad(wave, SECOND)[:-1])]
        # A microphone never gives digital silence. The seed is the clip's own, since the result is cached.
        random = np.random.default_rng(zlib.crc32(wave.tobytes()))
        busy, start = np.zeros(len(plain) * CHUNK), BEFORE_CLIP * CHUNK + random.integers(CHUNK)
        busy[start : start + len(wave)] = wave
        if random.random() < 0.5:  # played backwards, the clip stands for other speech just before it
            babble, end = wave[:SECOND][::-1], start - random.integers(SECOND // 2)
            busy[end - len(babble) : end] = babble
        # From white to brown, and 10 to 50 dB below the clip.
        spectrum = np.fft.rfft(random.normal(size=len(busy)))
        noise = np.fft.irfft(spectrum / (np.linspace(0, 1, len(spectrum)) + 0.01) ** random.random())
        busy += noise / noise.std() * wave.std() * 10 ** random.uniform(-2.5, -0.5)
        return torch.tensor(np.hstack([plain, self.stream(busy)]), device=clip.device)


class Features(lowres.FrontEnd):
    def build(self) -> nn.Module:
        return FeatureModels()

    def shape(self, samples: int) -> tuple[int, int]:
        return frames_of(samples), 2 * FEATURES


class Detector(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, width, num_layers=2, batch_first=True)
        self.output = nn.Linear(width, 1)

    def forward(self, windows: Tensor) -> Tensor:
        return self.output(self.lstm(windows)[0][:, -1])[:, 0].float()


def audio_below(folder: Path) -> Iterator[Path]:
    """Yield the files in and below a folder, but for hidden ones and notes. Links are followed, unless they lead up."""
    for path in sorted(it for it in folder.iterdir() if not it.name.startswith(".")):
        if not path.is_dir():
            if path.suffix.lower() not in NOT_AUDIO:
                yield path
        elif not any(map(path.samefile, path.parents)):
            yield from audio_below(path)


def pieces_of(file: Path) -> list[dict[str, float]]:
    """Split a recording into equal pieces of at most `PIECE_SECONDS`."""
    try:
        seconds = soundfile.info(file).duration
    except soundfile.SoundFileError:
        return [{}]  # lowres reads more formats, and reports a broken file
    if (count := math.ceil(seconds / PIECE_SECONDS)) < 2:
        return [{}]
    return [{"offset": at * seconds / count, "duration": seconds / count} for at in range(count)]


def heard(example: Mapping[str, Any]) -> np.ndarray:
    """Return a clip's frames in one of the conditions that openWakeWord meets, drawn from the example's seed."""
    plain, busy = np.hsplit(example["features"].numpy().copy(), 2)
    condition = example["seed"] % 6
    if condition == 0:  # after a long silence, when the buffers' first values have gone
        plain[:BEFORE_CLIP] = plain[0]
    elif condition == 1:  # openWakeWord 0.6 starts with the features of noise
        plain[:BEFORE_START] = busy[-1]
    frames = plain if condition < 3 else busy
    # The wake word may be accepted only once the clip has ended, or has filled a window.
    last = BEFORE_CLIP + min(example["samples"] // CHUNK, WINDOW)
    return frames[last + 1 - WINDOW :] if example["positive"] else frames


class WakeWord(lowres.Task):
    """An example is a clip of audio, one clip of an (n, 16, 96) file, or `span` windows of a (frames, 96) stream.

    Each window of an array is a target. A clip of audio is one target, with the score of its best window, so the word
    may be anywhere in it.
    """

    higher_is_better = ("recall",)
    export_formats = ("onnx",)

    def __init__(
        self,
        positive: str = "positive*",
        width: int = 64,
        span: int = 64,
        negative_weight: float = 1.0,
        threshold: float = 0.5,
        negative: str = "negative*",
    ) -> None:
        self.positive, self.negative, self.width, self.span = positive, negative, width, span
        self.negative_weight, self.threshold = negative_weight, threshold

    def build(self) -> nn.Module:
        return Detector(self.width)

    def frozen_front_end(self) -> lowres.FrontEnd:
        return Features()

    def examples(self, path: Path) -> Iterator[dict[str, Any]]:
        return self.clips(path) if path.is_dir() else self.arrays(path)

    def clips(self, folder: Path) -> Iterator[dict[str, Any]]:
        if (positive := folder.match(self.positive)) == folder.match(self.negative):
            matches = "both `{}` and `{}`" if positive else "neither `{}` nor `{}`"
            raise lowres.LowresError(
                f"its name matches {matches.format(self.positive, self.negative)}",
                where=str(folder),
                fix="list the wake word's folders apart from the others, and rename them, or set "
                "`task_args.positive` and `task_args.negative` to patterns of their names",
            )
        for file in audio_below(folder):
            yield from ({"audio": file, "positive": positive} | it for it in ([{}] if positive else pieces_of(file)))

    def arrays(self, path: Path) -> Iterator[dict[str, int]]:
        try:
            shape = mapped(str(path)).shape
        except ValueError as error:
            raise lowres.BadRowError(
                f"it is not a whole .npy file of numbers, or a folder of audio: {error}"
            ) from error
        if shape[1:] == (WINDOW, FEATURES):
            yield from ({"start": clip, "windows": 1} for clip in range(shape[0]))
        elif shape[1:] == (FEATURES,) and shape[0] >= WINDOW and not path.match(self.positive):
            windows = shape[0] - WINDOW + 1
            yield from ({"start": at, "windows": min(self.span, windows - at)} for at in range(0, windows, self.span))
        else:
            raise lowres.BadRowError(f"its shape is {shape}; clips are (n, 16, 96), and a negative stream (frames, 96)")

    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        return (example["windows"] if "windows" in example else example["frames"] - WINDOW + 1,)

    def largest(self, samples: int) -> tuple[int, ...]:
        return (max(self.span, frames_of(samples) - WINDOW + 1),)

    def count_targets(self, example: Mapping[str, Any]) -> int:
        return example.get("windows", 1)

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        pieces, targets = [], []
        for example in examples:
            if "features" in example:
                pieces.append(heard(example))
                hours = HOURS_A_FRAME * example["samples"] / CHUNK
                targets.append((len(pieces[-1]) - WINDOW + 1, example["positive"], hours))
            else:
                array, start, windows = mapped(example["file"]), example["start"], example["windows"]
                pieces.append(array[start] if array.ndim == 3 else array[start : start + windows + WINDOW - 1])
                hours = HOURS_A_FRAME * (WINDOW if array.ndim == 3 else 1)
                targets += [(1, Path(example["file"]).match(self.positive), hours)] * windows
        return self.joined(pieces, targets)

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Tensor]:
        return self.joined([np.zeros((sizes[0] + WINDOW - 1, FEATURES))] * count, [(1, False, 1.0)] * count * sizes[0])

    def joined(self, pieces: list[np.ndarray], targets: list[tuple[int, bool, float]]) -> dict[str, Tensor]:
        """Concatenate the pieces and list the window starts, so that each frame is copied to the device only once.

        A target is its number of windows, whether it is the wake word, and its hours of sound.
        """
        starts = np.concatenate([np.arange(len(piece)) <= len(piece) - WINDOW for piece in pieces]).nonzero()[0]
        windows, positive, hours = map(torch.tensor, zip(*targets, strict=True))
        return {
            "frames": torch.tensor(np.concatenate(pieces), dtype=torch.float32),
            "starts": torch.tensor(starts),
            "target_of_window": torch.repeat_interleave(windows),
            "positive": positive,
            "hours": hours,
        }

    def listen(self, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summed loss, each window's logit, and each target's."""
        logits, positive = model(batch["frames"].unfold(0, WINDOW, 1).mT[batch["starts"]]), batch["positive"]
        best = logits.new_full(positive.shape, -torch.inf).scatter_reduce(0, batch["target_of_window"], logits, "amax")
        weights = torch.where(positive, 1.0, self.negative_weight)
        loss = nn.functional.binary_cross_entropy_with_logits(best, positive.float(), weights, reduction="sum")
        return loss, logits, best

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return self.listen(model, batch)[0]

    def metrics(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Any]:
        (loss, logits, best), positive = self.listen(model, batch), batch["positive"]
        false_accepts = (logits.sigmoid() >= self.threshold) & ~positive[batch["target_of_window"]]
        return {
            "loss": (loss, len(positive)),
            "recall": (((best.sigmoid() >= self.threshold) & positive).sum(), positive.sum()),
            "false_accepts_per_hour": (false_accepts.sum(), (batch["hours"] * ~positive).sum()),
        }

    def generate(self, model: Any, example: Mapping[str, Any]) -> float:
        """Return the highest of the scores that `predict_clip` gives."""
        windows = example["features"][:, :FEATURES].to(model.output.weight.device).unfold(0, WINDOW, 1).mT
        return torch.cat([model(part) for part in windows.split(1024)]).max().sigmoid().item()

    def export(self, model: Any, folder: Path, format: str) -> None:
        if not find_spec("onnx"):
            raise lowres.LowresError("--format onnx needs that library", fix=INSTALL)
        scorer = nn.Sequential(model, nn.Unflatten(0, (1, 1)), nn.Sigmoid()).eval()
        # The newer exporter needs onnxscript. This one warns of other batch sizes, which openWakeWord never uses.
        with warnings.catch_warnings(action="ignore"):
            window = torch.zeros(1, WINDOW, FEATURES)
            torch.onnx.export(scorer, (window,), folder / "wakeword.onnx", opset_version=13, dynamo=False)
