"""The same rows in each tool's format. A row is an audio path and an answer."""

import csv
import gzip
import io
import json

import pyarrow as pa
import soundfile
from pyarrow import parquet

PROMPT = "Pitch?"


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
    """By name: what `data.train` is to be. With `data.prompt: PROMPT`, all say the same."""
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
    # These have no way to quote a line break or a tab.
    if not any(mark in text for _, text in rows for mark in "\n\t"):
        files |= {
            "voice.tsv": "client_id\tpath\tsentence\tup_votes\n"
            + "".join(f"x\t{path}\t{text}\t2\n" for path, text in rows),
            "kaldi/wav.scp": "".join(f"u{number} {path}\n" for number, (path, _) in enumerate(rows)),
            "kaldi/text": "".join(f"u{number}\t{text}\n" for number, (_, text) in enumerate(rows)),
        }
    (folder / "kaldi").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    (folder / "utf16.csv").write_bytes(files["excel.csv"].encode("utf-16"))
    (folder / "marked.json").write_bytes(files["ltu.json"].replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "cuts.jsonl.gz").write_bytes(gzip.compress(files["cuts.jsonl"].encode()))
    parquet.write_table(pa.Table.from_pylist(native), folder / "paths.parquet")
    return [*files.keys() - {"kaldi/text"}, "utf16.csv", "marked.json", "cuts.jsonl.gz", "paths.parquet", "."]
