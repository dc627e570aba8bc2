"""Every `fix:` line about data leads to the right rows, with no second refusal."""

import ast
import gzip
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import soundfile

from lowres.config.loading import load_stage
from lowres.data.augmentation import checked_noise
from lowres.errors import LowresError
from lowres.models.chat import ChatFormat
from tests.support.manifests import as_parquet, conversation, cut, examples, lines, save, saved_to_disk, tar
from tests.support.project import REPOSITORY, Project
from tests.support.tiny import tone

ROW = {"audio": "0.wav", "response": "low"}
GOOD = lines([ROW])
CLIP = "a clip's bytes"  # stands for them in a case's files
RECORDINGS = lines([cut("0.wav", "", 0)["recording"] | {"id": "r", "sampling_rate": 16_000}])
SUPERVISIONS = lines([{"recording_id": "r", "start": 0, "duration": 0.3, "text": "low"}])
SPEAKERS = "audio,text,speaker\n0.wav,low,a\n1.wav,low,b\n"


@dataclass
class Case:
    """The stage trains on the first of `files`. Following the advice means `mend`, and the keys that it spells out."""

    files: dict
    fix: str  # a regular expression. A group in it is more of the path, or a file's name in place of it
    keys: dict = field(default_factory=dict)
    mend: dict = field(default_factory=dict)  # files to write
    fill: dict = field(default_factory=dict)  # for the advice's placeholders
    set: dict = field(default_factory=dict)  # keys that the advice describes in words
    responses: tuple = ("low",)


def rewritten(text, fix, good=GOOD):
    return Case({"a.jsonl": text}, fix, mend={"a.jsonl": good})


CASES = [
    # Paths
    Case({"stage1.jsonl": GOOD}, "did you mean `(stage1.jsonl)`", {"train": "stage1.json"}),
    Case({"train.csv": "audio,text\n0.wav,low"}, "did you mean `(train.csv)`", {"train": "trian.csv"}),
    Case({"a.jsonl": GOOD}, "check the path", {"train": "stage.json"}, set={"train": "a.jsonl"}),
    Case({"test.jsonl": "", "train2.jsonl": ""}, "check the path", {"train": "train.jsonl"}, {"train.jsonl": GOOD}),
    Case(
        {"a-0.jsonl": GOOD},
        r"write `\*` in place of the braces",
        {"train": "a-{0..3}.jsonl"},
        set={"train": "a-*.jsonl"},
    ),
    Case({"d/a.wav": CLIP, "d/a.txt": "low"}, "name its folder", {"train": "d/*.wav"}, set={"train": "d"}),
    Case({"a.srt": "0:00,0 --> 0:00,2\nlow"}, "put the recording in its folder", mend={"a.wav": CLIP}),
    # Folders
    Case(
        {"d/test-0.parquet": "", "d/train-0.parquet": as_parquet([ROW])},
        "to the path: `/(.*?)`",
        {"train": "d", "audio_root": "."},
    ),
    Case(
        {"d/test.parquet": "", "d/train.parquet": as_parquet([ROW])},
        "to the path: `/(.*?)`",
        {"train": "d", "audio_root": "."},
    ),
    Case(
        {"d/dataset_dict.json": "", "d/other/a": "", **saved_to_disk("d/train", [ROW])},
        "to the path: `/(.*?)`",
        {"train": "d", "audio_root": "."},
    ),
    Case(
        {"d/dev-clean/a.wav": CLIP, "d/train-5/a.wav": CLIP, "d/train-5/a.txt": "low"},
        "to the path: `/(.*?)`",
        {"train": "d"},
    ),
    Case({"d/0.wav": CLIP, "d/mine.jsonl": GOOD}, "name to the path: (.*)", {"train": "d"}),
    Case({"d/0.wav": CLIP}, "give each audio file a .txt", {"train": "d"}, {"d/0.txt": "low"}),
    Case({"k/wav.scp": "u 0.wav"}, "its id, a space and its transcript", mend={"k/text": "u low"}),
    Case({"k/wav.scp": "u 0.wav", "k/text": "u low\nu high"}, "keep one of the two", mend={"k/text": "u low"}),
    Case(
        {"a.jsonl": GOOD, "k/wav.scp": "u 0.wav", "k/text": "u low"},
        "name that folder",
        {"format": "kaldi"},
        set={"train": "k"},
    ),
    Case(
        {"d/x-test-0.tar": "", "d/x-train-0.tar": {"a.wav": CLIP, "a.txt": "low"}},
        "to the path: `/(.*?)`",
        {"train": "d"},
    ),
    Case(
        {"d/a.json": "", "d/l/test/a.wav": CLIP, "d/l/train/a.wav": CLIP, "d/l/train/a.txt": "low"},
        "to the path: `/(.*?)`",
        {"train": "d"},
    ),
    # Files that cannot be read
    rewritten(json.dumps({"test": [ROW], "train": [ROW]}), "save each split", json.dumps({"train": [ROW]})),
    rewritten('{"0.wav": "low"}', "write a JSON object for each row, with"),
    Case(
        {"a.csv": "0|ann|low"},
        "if those are the cells of a row, add a header",
        mend={"a.csv": "audio|speaker|response\n0|ann|low"},
        fill={"`data.columns": ""},
    ),
    rewritten("", "add rows"),
    rewritten("[]", "add rows"),
    rewritten('["0.wav", "low"]', "write a JSON object for each row"),
    rewritten(f"[{GOOD[:20]}", "copy the file again"),
    rewritten(gzip.compress(GOOD.encode())[:-9], "copy it again", gzip.compress(GOOD.encode())),
    rewritten(as_parquet([ROW])[:-9], "copy it again", as_parquet([ROW])),
    rewritten(b"PK\3\4\0\0\x9c", "save it as plain text in UTF-8", "audio,text\n0.wav,low"),
    rewritten(f'{{"audio": "{"A" * 10**6}"}}', "keep audio in files"),
    rewritten('audio,text\n0.wav,"a" low', "double each quote", 'audio,text\n0.wav,"low"'),
    rewritten("0.wav,low", "add a header line", "audio,response\n0.wav,low"),
    Case(
        {"a.csv": "audio,text\n0.wav,é".encode("cp1252")},
        "`data.encoding`.* cp1252",
        set={"encoding": "cp1252"},
        responses=("é",),
    ),
    Case({"a.tar": tar({"a.txt": "low"})}, "pack each clip", mend={"a.tar": {"a.txt": "low", "a.wav": CLIP}}),
    Case({"a.tsv": ".\n0.wav\t9\n"}, "put them in a.wrd", mend={"a.wrd": "low\n"}),
    Case({"a.tsv": ".\n0.wav\t9\n", "a.ltr": "a |\nb |\n"}, "one line for each", mend={"a.ltr": "l o w |\n"}),
    Case({"recordings.json": RECORDINGS, "supervisions.json": SUPERVISIONS}, "their supervisions, such as (.*)"),
    Case(
        {"x_supervisions.json": SUPERVISIONS},
        "keep the two in one folder, as .* x_recordings.json",
        mend={"x_recordings.json": RECORDINGS},
    ),
    Case({"dataset_info.json": json.dumps({"a": {"file_name": "a.jsonl"}}), "a.jsonl": GOOD}, "data files: (.*)"),
    # Columns
    Case({"a.csv": "clip,said\n0.wav,low"}, "name the columns", fill={"audio: NAME": "audio: clip", "NAME": "said"}),
    Case({"a.jsonl": lines([{"clips": ["0.wav"], "text": "low"}])}, "name the column ", fill={"NAME": "clips"}),
    Case({"a.jsonl": lines([{"audios": ["0.wav"], "y": {"z": "low"}}])}, "name the column ", fill={"NAME": "y.z"}),
    Case(
        {"a.json": json.dumps({"u": {"clip": "0.wav", "text": "low"}})}, "name the audio's key", fill={"NAME": "clip"}
    ),
    Case(
        {"a.json": json.dumps({"all": [{"clip": "0.wav", "text": "low"}]})},
        "name the audio's key",
        fill={"NAME": "clip"},
    ),
    Case({"a.csv": "audio,text,caption\n0.wav,low,high"}, "choose one, as in"),
    Case(
        {"a.csv": "audio,said\n0.wav,low"},
        "did you mean `said`",
        {"columns": {"response": "sayd"}},
        set={"columns": {"response": "said"}},
    ),
    # Rows
    Case({"a.jsonl": GOOD + "{}"}, "^fix these rows, or set `data.bad_rows: skip`$"),
    rewritten(lines([ROW | {"offset": "x"}]), "^fix these rows$"),
    Case({"a.jsonl": lines([ROW | {"response": ""}])}, "to train on empty responses", responses=("",)),
    Case({"k/wav.scp": "u cat ../0.wav |", "k/text": "u low"}, "if you trust the manifest's commands"),
    Case({"d/a.jsonl": GOOD}, "has moved", fill={"FOLDER": ".", "/new/folder": "."}),
    Case(
        {"a.jsonl": lines([ROW | {"audio": "/old/folder/0.wav"}])},
        "has moved",
        fill={"FOLDER": ".", "/new/folder": "."},
    ),
    Case(
        {"a.csv": "audio,text,offset\n0.wav,low,100"},
        "`data.columns.time_unit` to",
        set={"columns": {"time_unit": "samples"}},
    ),
    Case(
        {"a.jsonl": lines([{"audio": "long.wav", "response": "low " * 300}])},
        "^set `data.max_seconds: 1.5` and `data.max_tokens",
        {"max_seconds": 1},
        responses=(("low " * 300).strip(),),
    ),
    Case(
        {"a.jsonl": lines([ROW | {"audio": "longer.wav"}])},
        "^the model cannot take the longest",
        {"max_seconds": 1},
        {"a.jsonl": lines([ROW | {"audio": "longer.wav", "offset": 0, "duration": 1}])},
    ),
    Case(
        {"a.jsonl": lines([ROW, ROW | {"response": "high " * 999}])},
        "cannot take the longest.*, or set `data.too_long: skip`",
    ),
    Case(
        {"a.jsonl": lines([ROW | {"audio": "gone.wav"}])},
        "fix the unusable ones",
        {"bad_rows": "skip"},
        {"a.jsonl": GOOD},
    ),
    # The dev set
    Case({"a.jsonl": GOOD}, "remove them", {"eval": [{"path": "a.jsonl", "weight": 2}]}, set={"eval": "a.jsonl"}),
    Case(
        {"a.jsonl": GOOD}, "add other rows", {"eval_fraction": 0.5}, {"a.jsonl": lines([ROW, ROW | {"audio": "1.wav"}])}
    ),
    Case(
        {"a.csv": SPEAKERS.replace(",b", ",")},
        "fill it in",
        {"eval_fraction": 0.5, "eval_split_by": "speaker"},
        {"a.csv": SPEAKERS},
    ),
    Case(
        {"a.csv": SPEAKERS},
        "did you mean `speaker`",
        {"eval_fraction": 0.5, "eval_split_by": "speakr"},
        set={"eval_split_by": "speaker"},
    ),
    Case(
        {"a.tsv": ".\n0.wav\t9\n1.wav\t9\n", "a.wrd": "low\nlow"},
        "add it to the manifest",
        {"eval_fraction": 0.5, "eval_split_by": "speaker"},
        {"a.tsv": SPEAKERS},
    ),
    # Noise
    Case(
        {"a.jsonl": GOOD, "n/a.txt": ""},
        "name a folder of files such as",
        {"augment": {"noise": {"path": "n"}}},
        {"n/a.wav": CLIP},
    ),
    Case(
        {"a.jsonl": GOOD, "n/a.wav": "text"},
        "save the file again",
        {"augment": {"noise": {"path": "n"}}},
        {"n/a.wav": CLIP},
    ),
]
# These are about the machine, or are followed in test_hub_data.py.
ELSEWHERE = ("index.py", "pool.py", "shards.py", "hub.py", "features.py")


@pytest.fixture(scope="module")
def limited(rules):
    """The rules of a model that takes 2 s, and 999 positions."""
    return rules.changed(positions=999, window_samples=32_000)


def follow(case, project, rules):
    """Return the advice, once following it has given the right rows."""
    clip = (project.assets / "0.wav").read_bytes()

    def write(files):
        def content(it):
            return (
                tar({name: content(inner) for name, inner in it.items()})
                if isinstance(it, dict)
                else clip
                if it == CLIP
                else it
            )

        save(project.folder, {name: content(it) for name, it in files.items()})

    def train_rows(keys, assignments=()):
        spec = load_stage(project.stage(data=keys), assignments).stage.data
        splits = [rules.check(spec, split) for split in spec.splits]
        if error := splits[0].refusal():
            raise error
        if spec.augment.noise:
            checked_noise(Path(spec.augment.noise.path))
        return examples(splits[0])

    write({"0.wav": CLIP, "1.wav": (project.assets / "1.wav").read_bytes()} | case.files)
    for name, seconds in (("long.wav", 1.45), ("longer.wav", 2.5)):
        soundfile.write(project.folder / name, tone(seconds), 16_000)
    keys = {"train": next(iter(case.files))} | case.keys
    with pytest.raises(LowresError) as refusal:
        train_rows(keys)
    fix = refusal.value.fix
    found = re.search(case.fix, fix)
    assert found, fix
    if found.groups():
        keys["train"] = f"{keys['train']}/{found[1]}" if (project.folder / keys["train"]).is_dir() else found[1]
    write(case.mend)
    filled = fix
    for placeholder, value in case.fill.items():
        filled = filled.replace(placeholder, value)
    assignments = ["=".join(it) for it in re.findall(r"`(data\.\w+): (.*?)`", filled)]
    rows = train_rows(keys | case.set, assignments)
    assert tuple(ChatFormat(rules.chat).decode(row["pieces"][1]) for row in rows) == case.responses
    assert all(row["clips"] for row in rows)
    return fix


def written_fixes():
    """Yield each file's fixes, as the pieces of text that are the same in every message."""
    for path in [*(REPOSITORY / "lowres" / "data").rglob("*.py"), REPOSITORY / "lowres" / "files" / "text.py"]:
        for node in () if path.name in ELSEWHERE else ast.walk(ast.parse(path.read_text())):
            is_assigned = isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "fix"
            if is_assigned or (isinstance(node, ast.keyword) and node.arg == "fix"):
                texts = (it.value for it in ast.walk(node.value) if isinstance(it, ast.Constant))
                yield from ((path.name, text) for text in texts if isinstance(text, str))


def test_every_fix_is_followed_and_gives_the_right_rows(tmp_path, assets, limited, monkeypatch):
    fixes = []
    for number, case in enumerate(CASES):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        try:
            fixes.append(follow(case, Project(folder, assets), limited))
        except (AssertionError, LowresError, pytest.fail.Exception) as error:
            raise AssertionError(f"following {case.fix!r} for {list(case.files)}") from error
    assert [(name, text) for name, text in written_fixes() if not any(text in fix for fix in fixes)] == []


def test_following_the_note_on_rows_without_audio_finds_it(read):
    text = lines([conversation("a", "low", mine={"clip": "0.wav"})])
    assert "name its key with `data.columns: {audio: NAME}`" in read("a.jsonl", text).notes[-1]
    data = read("a.jsonl", columns={"audio": "mine.clip"})
    assert (len(examples(data)[0]["clips"]), data.notes) == (1, [])
