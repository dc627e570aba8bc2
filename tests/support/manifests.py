"""Write the same rows in each tool's format, and look into what a check makes of them."""

import csv
import gzip
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import soundfile
from pyarrow import parquet

from lowres.config.stage import DataSpec
from lowres.models.chat import AUDIO, ChatFormat
from lowres.models.chat_template import read_chat_spec
from lowres.models.pretrained import Pretrained
from lowres.tasks.audio_llm.tokenization import TextRules

PROMPT = "Pitch?"


def rules_of(llm):
    return TextRules(chat=read_chat_spec(Pretrained(str(llm), "model.llm"), None), positions=None, most_samples=[])


def save(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def check_in(folder, rules, name, text=None, **keys):
    save(folder, {} if text is None else {name: text})
    spec = DataSpec.model_validate({"train": str(folder / name), "prompt": PROMPT, "max_tokens": 999} | keys)
    return rules.check(spec, "train")


def examples(data):
    return data.index.take(range(len(data.index)))


def content(data, *, paths=True):
    """The index without the rows' numbers, and perhaps without what depends on where the audio is."""
    rows = [row | {"row": 0, "file": ""} for row in examples(data)]
    if paths:
        return rows
    return [row | {"group": 0, "clips": [clip | {"path": "", "stamp": 0} for clip in row["clips"]]} for row in rows]


def problems(data):
    listings = (Path(manifest.problems.listing).read_text().splitlines() for manifest in data.manifests)
    return [(problem["row"], problem["reason"]) for listing in listings for problem in map(json.loads, listing)]


def spelt(rules, example):
    chat = ChatFormat(rules.chat)
    return ["".join("@" if id == AUDIO else chat.decode([id]) for id in piece) for piece in example["pieces"]]


def tar(members, mode="w"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, text in members.items():
            info, data = tarfile.TarInfo(name), text if isinstance(text, bytes) else text.encode()
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def saved_to_disk(folder, records):
    """The files of a Hugging Face dataset's `save_to_disk`."""
    content, rows = io.BytesIO(), pa.Table.from_pylist(records)
    with pa.ipc.new_stream(content, rows.schema) as writer:
        writer.write_table(rows)
    name = "data-00000-of-00001.arrow"
    state = json.dumps({"_data_files": [{"filename": name}]})
    return {f"{folder}/{name}": content.getvalue(), f"{folder}/state.json": state, f"{folder}/cache-1.arrow": "stale"}


def as_parquet(records):
    parquet.write_table(pa.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def cut(path, text, seconds, **changes):
    recording = {"sources": [{"type": "file", "channels": [0], "source": path}]}
    supervisions = [{"start": 0, "duration": seconds, "text": text}]
    return {
        "start": 0,
        "duration": seconds,
        "channel": 0,
        "supervisions": supervisions,
        "recording": recording,
    } | changes


def conversation(*turns, **keys):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)], **keys}


def in_every_format(folder, rows):
    """Save rows of an audio path and an answer. With `data.prompt: PROMPT`, all the formats say the same.

    Returns the values for `data.train`: those that name the same audio files, and those that have copies.
    """
    seconds = {path: soundfile.info(folder / path).duration for path, _ in rows}
    native = [{"audio": path, "prompt": PROMPT, "response": text} for path, text in rows]
    ltu = [{"instruction": PROMPT, "input": "", "audio_id": str(folder / path), "output": text} for path, text in rows]
    parts = [
        conversation([{"type": "audio", "audio": path}, {"type": "text", "text": PROMPT}], text) for path, text in rows
    ]
    gpt = [[{"from": "human", "value": PROMPT}, {"from": "gpt", "value": text}] for _, text in rows]
    files = {
        "native.jsonl": lines(native),
        "indented.json": "".join(json.dumps(record, indent=1) for record in native),
        "ltu.json": json.dumps(ltu, indent=1),
        "messages.json": json.dumps([conversation(f"<audio>{PROMPT}", text, audios=[path]) for path, text in rows]),
        "parts.jsonl": lines(parts),
        "sharegpt.jsonl": lines(
            {"conversations": turns, "audios": row[0]} for turns, row in zip(gpt, rows, strict=True)
        ),
        "slam.jsonl": lines({"key": "k", "source": path, "target": text} for path, text in rows),
        "nemo.json": lines({"audio_filepath": path, "duration": 9, "text": text} for path, text in rows),
        "cuts.jsonl": lines(cut(path, text, seconds[path]) for path, text in rows),
        "metadata.csv": table(["file_name", "transcription"], rows),
        "excel.csv": "Rows\r\n\r\n" + table(["Audio Path ", " Text"], [*rows, ["", ""]], delimiter=";"),
        "table.tsv": table(
            ["wav", "question", "answer"], [(path, PROMPT, text) for path, text in rows], delimiter="\t"
        ),
    }
    turns = [[("User", path, "audio"), ("User", PROMPT, "text"), ("Assistant", text, "text")] for path, text in rows]
    each = {
        "alpaca.jsonl": lambda path, text: {
            "instruction": f"<audio>{PROMPT}",
            "input": "",
            "output": text,
            "audios": [path],
        },
        "swift.jsonl": lambda path, text: {
            "query": f"<audio>{PROMPT}",
            "response": text,
            "audios": [path],
            "history": [],
        },
        "swift-inline.jsonl": lambda path, text: {"query": f"<audio>{path}</audio>{PROMPT}", "response": text},
        "pairs.jsonl": lambda path, text: {"conversation": [{"human": PROMPT, "assistant": text}], "audios": [path]},
        "qwen.jsonl": lambda path, text: conversation(f"<audio>{path}</audio>{PROMPT}", text),
        "funasr.jsonl": lambda path, text: conversation(f"<|startofspeech|>!{path}<|endofspeech|>{PROMPT}", text),
        "ultravox.jsonl": lambda path, text: conversation(f"<|audio|>{PROMPT}", text, audio={"path": path}),
        "data.list": lambda path, text: {"key": "k", "wav": path, "txt": text},
        "captions.jsonl": lambda path, text: {"file_name": path, "captions": [text]},
        "context.jsonl": lambda path, text: cut(path, text, seconds[path], custom={"context": PROMPT}),
    }
    files |= {name: lines(record(*row) for row in rows) for name, record in each.items()}
    files |= {
        "nemo-turns.jsonl": lines(
            {"conversations": [dict(zip(("from", "value", "type"), it, strict=True)) for it in row]} for row in turns
        ),
        "keyed.json": json.dumps(
            {f"u{at}": {"wav": "{data_root}/" + it[0], "words": it[1]} for at, it in enumerate(rows)}
        ),
        "wrapped.json": json.dumps({"version": 1, "annotation": native, "end": {}}, indent=1),
        "speechbrain.csv": table(["ID", "wav", "wrd"], [("u", f"$data_root/{path}", text) for path, text in rows]),
        "swift.csv": table(["query", "response", "audios"], [(PROMPT, text, [path]) for path, text in rows]),
        "utf16.csv": files["excel.csv"].encode("utf-16"),
        "marked.json": files["ltu.json"].replace("\n", "\r\n").encode("utf-8-sig"),
        "cuts.jsonl.gz": gzip.compress(files["cuts.jsonl"].encode()),
        "paths.parquet": as_parquet(native),
        "turns.parquet": as_parquet([each["ultravox.jsonl"](*row) for row in rows]),
    }
    audio = [(f"u{at}", (folder / path).read_bytes(), text) for at, (path, text) in enumerate(rows)]
    embedded = [{"audio": {"bytes": data, "path": "gone.wav"}, "text": text} for _, data, text in audio]
    pairs = {f"{name}.{end}": it for name, *both in audio for end, it in zip(("wav", "txt"), both, strict=True)}
    others = {f"beside/{name}": it for name, it in pairs.items()} | saved_to_disk("saved", embedded)
    others |= {
        "inside.parquet": as_parquet(embedded),
        "texts.tar": tar(pairs),
        "shards.list": "texts.tar\n",
        "json.tar.gz": tar(
            {f"./a/{name}.json": json.dumps({"text": text, "wav": "gone.wav"}) for name, _, text in audio}
            | {f"./a/{name}.flac": data for name, data, _ in audio},
            "w:gz",
        ),
    }
    copies = ["beside", "saved", "inside.parquet", "texts.tar", "shards.list", "json.tar.gz"]
    # These have no way to quote a line break or a tab.
    if not any(mark in text for _, text in rows for mark in "\n\t"):
        fleurs = [f"7\t{path}\t{text.upper()}\t{text}\ta |\t8000\tMALE\n" for path, text in rows]
        escaped = [(path, text.replace("\\", "\\\\").replace('"', '\\"')) for path, text in rows]
        files |= {
            "voice.tsv": "client_id\tpath\tsentence\tup_votes\n"
            + "".join(f"x\t{path}\t{text}\t2\n" for path, text in rows),
            "kaldi/wav.scp": "".join(f"u{number} {path}\n" for number, (path, _) in enumerate(rows)),
            "fleurs.tsv": "".join(fleurs),
            "s2t.tsv": "id\taudio\tn_frames\ttgt_text\n" + "".join(f"u\t{path}\t9\t{text}\n" for path, text in escaped),
            "wav2vec.tsv": f"{folder}\n" + "".join(f"{path}\t{round(seconds[path] * 16_000)}\n" for path, _ in rows),
        }
        others |= {f"libri/1/2/1-2-{name}.flac": data for name, data, _ in audio} | {
            "libri/1/2/1-2.trans.txt": "".join(f"1-2-{name} {text}\n" for name, _, text in audio),
            "kaldi/text": "".join(f"u{number}\t{text}\n" for number, (_, text) in enumerate(rows)),
            "wav2vec.wrd": "".join(f"{text}\n" for _, text in rows),
        }
        copies += ["libri", "libri/1/2/1-2.trans.txt"]
    if not any(mark in text for _, text in rows for mark in "\n|"):
        others |= {f"lj/wavs/{name}.wav": data for name, data, _ in audio}
        others["lj/metadata.csv"] = "".join(f"{name}|{text.upper()}|{text}\n" for name, _, text in audio)
        copies.append("lj")
    save(folder, files | others)
    return [*files, "."], copies


def in_every_segmented_format(folder, path, rate, segments):
    """Save segments of one recording, each a start and an end in milliseconds and a text.

    Returns the values for `data.train`, each with the other keys of `data` that it needs.
    """

    def clock(time, mark):
        return f"00:{time // 60_000:02}:{time // 1000 % 60:02}{mark}{time % 1000:03}"

    def timed(record, scale=1e-3):
        return [
            record(*(round(it * scale, 3) for it in (start, end, end - start)), text) for start, end, text in segments
        ]

    def in_samples(record):
        return timed(lambda start, end, length, text: record(int(start), int(end), int(length), text), rate / 1000)

    def turns(offset, _, duration, text):
        clip = {"from": "User", "type": "audio", "value": path, "offset": offset, "duration": duration}
        return {"conversations": [clip, {"from": "Assistant", "type": "text", "value": text}]}

    recording = cut(path, "", 0)["recording"] | {"id": "r"}
    cues = {
        mark: [f"{clock(start, mark)} --> {clock(end, mark)}\n<i>{text}</i>\n" for start, end, text in segments]
        for mark in ",."
    }
    files = {
        "native.jsonl": lines(
            timed(lambda a, _, n, text: {"audio": path, "offset": a, "duration": n, "response": text})
        ),
        "nested.jsonl": lines(
            timed(lambda a, b, _, text: {"audio": {"path": path, "start_time": a, "end_time": b}, "text": text})
        ),
        "data.list": lines(timed(lambda a, b, _, text: {"key": "k", "wav": path, "start": a, "end": b, "txt": text})),
        "turns.jsonl": lines(timed(turns)),
        "cuts.jsonl": lines(timed(lambda a, _, n, text: cut(path, text, n, start=a))),
        "supervisions.jsonl": lines(
            timed(lambda a, _, n, text: {"recording_id": "r", "start": a, "duration": n, "text": text})
        ),
        "speechbrain.csv": table(
            ["ID", "duration", "wav", "start", "stop", "wrd"],
            in_samples(lambda a, b, n, text: ("u", n / rate, path, a, b, text)),
        ),
        "seconds.csv": table(
            ["ID", "duration", "wav", "start", "stop", "wrd"], timed(lambda a, b, n, text: ("u", n, path, a, b, text))
        ),
        "speechbrain.json": json.dumps(
            dict(
                enumerate(
                    in_samples(lambda a, b, _, text: {"wav": {"file": path, "start": a, "stop": b}, "words": text})
                )
            )
        ),
        "s2t.tsv": table(
            ["audio", "tgt_text"], in_samples(lambda a, _, n, text: (f"{path}:{a}:{n}", text)), delimiter="\t"
        ),
        "german.csv": table(
            ["Audio", "Offset", "Duration", "Text"],
            timed(lambda a, _, n, text: (path, f"{a:.3f}".replace(".", ","), f"{n:g}".replace(".", ","), text)),
            delimiter=";",
        ),
        "kaldi/segments": "".join(
            f"u{at} r {start / 1000} {end / 1000}\n" for at, (start, end, _) in enumerate(segments)
        ),
    }
    stated = {
        "ms.csv": (
            table(["audio", "start_ms", "end_ms", "text"], [(path, *it) for it in segments]),
            {"offset": "start_ms", "end": "end_ms"},
        ),
        "samples.csv": (
            table(["audio", "a", "n", "text"], in_samples(lambda a, _, n, text: (path, a, n, text))),
            {"offset": "a", "duration": "n", "time_unit": "samples"},
        ),
        "deep.jsonl": (
            lines({"x": [{"f": path}], "span": [start, end], "y": {"z": text}} for start, end, text in segments),
            {"audio": "x[0].f", "offset": "span.0", "end": "span.1", "response": "y.z", "time_unit": "milliseconds"},
        ),
    }
    subtitles = {
        "srt/a.srt": "\n".join(f"{at}\n{cue}" for at, cue in enumerate(cues[","], start=1)).replace("\n", "\r\n"),
        "vtt/a.en.vtt": "\n".join(["WEBVTT\nKind: captions\n", "NOTE no cue\n", *cues["."]]),
    }
    others = {
        "recordings.jsonl": lines([recording]),
        "kaldi/wav.scp": f"r {path}\n",
        "kaldi/text": "".join(f"u{at} {text}\n" for at, (*_, text) in enumerate(segments)),
    }
    save(folder, files | others | subtitles | {name: text for name, (text, _) in stated.items()})
    for name in ("srt", "vtt"):
        (folder / name / "a.wav").symlink_to(folder / path)
    return {name: {} for name in (*files, *subtitles, "srt", "vtt")} | {
        name: {"columns": it} for name, (_, it) in stated.items()
    }
