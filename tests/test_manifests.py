"""Other tools' manifests, and the index that is made of them."""

import gzip
import hashlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet

from lowres.config.loading import load_stage
from lowres.data import indexing, recordings
from lowres.data.audio import read_clip, whole
from lowres.data.examples import clips_of
from lowres.data.order import epoch_length
from lowres.errors import LowresError
from lowres.files.stamps import short_id, stamp_id
from lowres.models.chat import ChatFormat
from tests.support.manifests import (
    content,
    conversation,
    cut,
    examples,
    in_every_format,
    in_every_segmented_format,
    lines,
    problems,
    spelt,
)
from tests.support.project import REPOSITORY
from tests.support.tiny import RESPONSES

REAL = REPOSITORY.parent / "shared" / "data" / "manifests"


def checked(path):
    """The clip that a check makes of the whole file."""
    return whole(path)._replace(content=short_id(hashlib.sha256(path.read_bytes()).hexdigest()), stamp=stamp_id(path))


@pytest.mark.parametrize("seed", range(12))
def test_the_same_rows_in_each_format_give_the_same_index(read, tmp_path, rules, seed):
    chance = random.Random(seed)
    marks = ['"', '""', ",", ";", "|", " ", "'", "\\", "]", "{", "é", "何", "\u2028", "1.50", "NaN", "<|im_end|>"]
    marks += ["\n", "\t"][seed % 3 :][:1]
    texts = [chance.choice('"a') + "".join(chance.choices(marks, k=chance.randint(0, 6))) + "z" for _ in range(9)]
    rows = [(f"{chance.randrange(4)}.wav", text) for text in texts]
    names, with_own_audio = in_every_format(tmp_path, rows)
    native = read("native.jsonl")
    assert [ChatFormat(rules.chat).decode(row["pieces"][1]) for row in examples(native)] == texts
    assert [clips_of(row) for row in examples(native)] == [[checked(tmp_path / path)] for path, _ in rows]
    for name in names:
        data = read(name)
        assert (content(data), data.fingerprint) == (content(native), native.fingerprint), name
    for name in with_own_audio:
        data = read(name)
        assert (content(data, paths=False), data.content) == (content(native, paths=False), native.content), name


@pytest.mark.parametrize("seed", range(4))
def test_the_same_segments_in_each_format_give_the_same_index(read, tmp_path, seed):
    chance = random.Random(seed)
    rate, ends = chance.choice([8_000, 16_000, 48_000]), sorted(chance.sample(range(1, 700), 12))
    spans = [(100 * start, 100 * end) for start, end in zip(ends[::2], ends[1::2], strict=True)]  # in milliseconds
    segments = [
        (start + (offset := chance.randrange(100)), end + offset, chance.choice(RESPONSES)) for start, end in spans
    ]
    (tmp_path / "talk").mkdir()
    soundfile.write(tmp_path / "talk" / "a.wav", np.zeros(71 * rate), rate)
    files = in_every_segmented_format(tmp_path, "talk/a.wav", rate, segments)
    native = read("native.jsonl", max_seconds=70)
    assert [(clip.start, clip.samples) for row in examples(native) for clip in clips_of(row)] == [
        (16 * start, 16 * (end - start)) for start, end, _ in segments
    ]
    for name, keys in files.items():
        data = read(name, max_seconds=70, **keys)
        assert (content(data), data.fingerprint, problems(data)) == (content(native), native.fingerprint, []), name


def test_many_processes_give_the_index_of_one_and_probe_each_clip_once(read, tmp_path, monkeypatch):
    rows = [{"audio": f"{number % 5}.wav", "response": f"{number}"} for number in range(300)]
    probed, probe = [], recordings.read_header
    monkeypatch.setattr(recordings, "read_header", lambda path: probed.append(path.name) or probe(path))
    alone = read("a.jsonl", lines(rows))
    assert sorted(probed) == [f"{number}.wav" for number in range(5)]
    monkeypatch.setattr(indexing, "CHUNK_ROWS", 7)
    together = read("b.json", json.dumps(rows))
    assert len(probed) == 5, "it was probed in this process"
    assert (content(together), together.fingerprint, problems(together)) == (
        content(alone),
        alone.fingerprint,
        problems(alone),
    )
    assert len(Path(together.manifests[0].table).with_suffix(".audio.jsonl").read_text().splitlines()) == 5
    positions = random.Random(0).choices(range(240), k=50)
    assert [row["row"] for row in together.index.take(positions)] == [at + at // 4 + 1 for at in positions]


def test_an_array_far_larger_than_the_window_on_it_is_read_whole(read):
    rows = [{"audio": "0.wav", "response": f"{number}", "note": "é]," * 9_001} for number in range(140)]
    assert content(read("a.json", json.dumps(rows, ensure_ascii=False))) == content(read("a.jsonl", lines(rows)))


def test_an_index_is_reused_until_its_manifest_or_its_audio_changes(read, tmp_path, assets):
    text = lines({"audio": name, "response": "low"} for name in ("0.wav", "new.wav"))
    tables = [read("a.jsonl", text).manifests[0].table]
    assert read("a.jsonl", bad_rows="skip").manifests[0].table == tables[0]
    for change in (
        lambda: shutil.copy(assets / "5.wav", tmp_path / "new.wav"),
        lambda: shutil.copy(assets / "6.wav", tmp_path / "0.wav"),
        lambda: (tmp_path / "a.jsonl").write_text(text + text),
        lambda: Path(tables[-1]).write_bytes(b"cut short"),
    ):
        change()
        tables.append(read("a.jsonl").manifests[0].table)
    assert len(set(tables)) == 5
    assert clips_of(examples(read("a.jsonl"))[2]) == [checked(tmp_path / "0.wav")]


def test_conversations_of_several_turns_and_clips_or_none(read, rules):
    several = conversation(
        "a<audio>b<audio>", "low", "<audio>c", "high", audios=["0.wav", "1.wav", "2.wav"], system="s"
    )
    both, text = examples(read("a.jsonl", lines([several, conversation("a", 1.50)])))
    assert spelt(rules, both) == [
        "<|im_start|>systems<|im_start|>usera@b@<|im_start|>assistant",
        "low",
        "<|im_start|>user@c<|im_start|>assistant",
        "high",
    ]
    assert [Path(clip.path).name for clip in clips_of(both)] == ["0.wav", "1.wav", "2.wav"]
    assert (text["clips"], spelt(rules, text)[1]) == ([], "1.5")


def test_ltus_input_follows_its_instruction_and_numbers_stay_as_written(read, rules):
    (row,) = examples(read("a.json", '[{"instruction": "a", "input": "b", "audio_id": "0.wav", "output": 1.50}]'))
    assert spelt(rules, row) == ["<|im_start|>user@ab<|im_start|>assistant", "1.50"]


def test_segments_agree_across_formats(read, tmp_path):
    (tmp_path / "wav.scp").write_text("r 0.wav\n")
    (tmp_path / "text").write_text("u low\n")
    same = [
        read("segments", "u r 0.25 0.5\n"),
        read("a.jsonl", lines([{"audio_filepath": "0.wav", "offset": 0.25, "duration": 0.25, "text": "low"}])),
        read("b.jsonl", lines([cut("0.wav", "low", 0.25, start=0.25)])),
        read(
            "c.csv",
            "x,y,from,to\n0.wav,low,.25,.5",
            columns={"audio": "x", "response": "y", "offset": "from", "end": "to"},
        ),
    ]
    assert [clips_of(examples(data)[0]) for data in same] == [
        [checked(tmp_path / "0.wav")._replace(start=4000, samples=4000)]
    ] * 4
    assert same[0].fingerprint != read("segments", "u r 0.2 0.45\n").fingerprint


def test_parquet_shards_with_their_audio_inside(read, tmp_path):
    (tmp_path / "set").mkdir()
    for number, name in enumerate(["train-0", "train-1", "test-0"]):
        row = {
            "path": "gone.mp3",
            "audio": {"bytes": (tmp_path / f"{number}.wav").read_bytes(), "path": "x"},
            "sentence": 7,
        }
        parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "set" / f"{name}.parquet")
    waves = [read_clip(*clips_of(row)) for row in examples(read("set/train-*.parquet"))]
    np.testing.assert_equal(waves, [read_clip(whole(tmp_path / f"{number}.wav")) for number in (0, 1)])
    with pytest.raises(LowresError, match="several splits: test, train"):
        read("set")


def test_a_command_runs_only_if_the_stage_allows_it(read, tmp_path):
    (tmp_path / "text").write_text("u low\nv low\n")
    listing = "u touch ran; cat 0.wav |\nv cat later.wav |\n"
    assert ["data.allow_commands" in reason for _, reason in problems(read("wav.scp", listing))] == [True, True]
    read("a.jsonl", lines([{"audio": "touch ran |", "response": "low"}]), allow_commands=True)
    assert not (tmp_path / "ran").exists()
    data = read("wav.scp", allow_commands=True)
    np.testing.assert_equal(read_clip(*clips_of(*examples(data))), read_clip(whole(tmp_path / "0.wav")))
    assert "exit code 1" in problems(data)[0][1]
    shutil.copy(tmp_path / "1.wav", tmp_path / "later.wav")
    assert len(read("wav.scp", allow_commands=True).index) == 2


def test_a_list_with_weights_roots_and_paths_from_another_machine(read, project, rules, monkeypatch):
    monkeypatch.chdir(project.folder)
    (project.folder / "lists").mkdir()
    paths = ["/their/disk/0.wav", "D:\\clips\\1.wav", "/their/disk2/0.wav"]
    (project.folder / "lists" / "a.jsonl").write_text(lines({"audio": path, "response": "low"} for path in paths))
    (project.folder / "lists" / "b.csv").write_text("x,text\n0.wav,high\n")
    second = {"path": "lists/b.csv", "weight": 3, "audio_root": ".", "columns": {"audio": "x"}, "prompt": "b"}
    keys = {"train": ["lists/a.jsonl", second], "audio_remap": {"/their/disk": ".", "D:\\clips": "."}}
    data = rules.check(load_stage(project.stage(data=keys)).stage.data, "train")
    assert [Path(row["clips"][0]["path"]).name for row in examples(data)] == ["0.wav", "1.wav", "0.wav"]
    assert (epoch_length(data.index), list(data.index.groups), [row for row, _ in problems(data)]) == (
        5,
        [0, 1, 0],
        [3],
    )
    assert spelt(rules, examples(data)[2])[0] == "<|im_start|>user@b<|im_start|>assistant"
    assert (
        load_stage(project.stage(), ["data.train=[lists/a.jsonl, {path: lists/b.csv}]"]).stage.data.train[1].weight == 1
    )
    for item, message in [
        ({"path": "lists/b.csv", "wieght": 2}, "did you mean `weight`"),
        ("lists/a.json", "did you mean `a.jsonl`"),
    ]:
        with pytest.raises(LowresError, match=rf"stage.yaml:\d+: (.|\n)*{message}"):
            load_stage(project.stage(data={"train": ["lists/a.jsonl", item]}))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (lines([conversation("<audio><audio>", "a", audios=["0.wav"])]), "2 of <audio>, and 1"),
        (lines([conversation("a", "b", "c")]), "end with an answer"),
        (lines([conversation("a", " ")]), "assistant's turn is empty"),
        (lines([conversation("a", "<audio>", audios=["0.wav"])]), "audio in the assistant's turn is not supported"),
        (lines([conversation("<image>", "b", images=["a.png"])]), "`images` are not supported"),
        (lines([{"messages": [{"role": "tool", "content": "a"}]}]), "`tool` turn there is not supported"),
        (lines([cut("0.wav", "a", 0.5, duration=0.2)]), "reaches outside the cut"),
        (lines([cut("0.wav", "a", 0.5, type="PaddingCut")]), "PaddingCut is not supported"),
        (lines([{"audio": {"array": [0.1]}, "text": "a"}]), "samples inside the row are not supported"),
        (lines([conversation("<image>", "b", image="a.png")]), "`image` are not supported"),
        (lines([{"messages": [{"role": "assistant", "content": "a", "tool_calls": [1]}]}]), "tool calls"),
        (
            lines([{"audio": "0.wav", "text": "a"}] * 100 + [{"audio": "0.wav", "text": "a", "question": "b"}]),
            "has `question`",
        ),
        ('{"audio": "0.wav", "response": NaN}', "`response` is empty"),
        ("audio,text\n0.wav,low, very low", "3 cells, and the header 2"),
    ],
)
def test_a_row_that_cannot_be_used_says_why(read, text, reason):
    ((_, found),) = problems(read("rows", text))
    assert reason in found


ROW = '{"audio": "0.wav", "response": "low"}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "the file is empty"),
        ("[]", "the array is empty"),
        (f"[{ROW}, {ROW[:20]}", "not JSON, in item 2"),
        (f"[{ROW},", "ends inside the array"),
        (f"[{ROW} {ROW}]", "no comma"),
        (f"[{ROW}][{ROW}]", "more follows"),
        (f'{{"data": [{ROW}, {ROW[:20]}', "not JSON, in item 2"),
        (f'{{"a": {ROW}, "b": {ROW}, "c"}}', "in item 3: expected a key in quotes, and a colon"),
        ("[" * 100_000, "more than 32 levels"),
        (f'{ROW}\n{{"a": "{"x" * 1_000_000}"}}', "rows:2: this row runs on for over 1,000,000"),
        (f'[{ROW}, {{"a": "{"x" * 5_000_000}"}}]', "rows:2: this row runs on for over 1,000,000"),
        (gzip.compress(ROW.encode(), mtime=0)[:-12], "gzip file is damaged"),
        (b"PAR1 and no more", "cannot read the Parquet"),
        ("audio,text\n0.wav,café".encode("cp1252"), "rows:2: this line is not UTF-8"),
        ('audio,text\n0.wav,"low\n1.wav,high', "rows:2: the quotes"),
        ("0.wav|low|3\n1.wav|high|4\n", "header line"),
        (b"\xff\xff\xff\xff and no more", "cannot read the Arrow"),
        ('audio,text\n0.wav,"low\n1.wav,a 12"', "rows:2: the quotes"),
        ("0.wav,low\n", "header line"),
        ("audio,text,caption\n", "`text` or `caption` could each be the response"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_file_that_cannot_be_read_says_why(read, text, message):
    with pytest.raises(LowresError, match=message):
        read("rows", text)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (lines([conversation("<speech>a", "low", speech="0.wav")]), {}),
        (lines([conversation("a", "low", mine="0.wav")]), {"columns": {"audio": "mine"}}),
        (lines([conversation("<audio>", "low", audios="0.wav")]), {"prompt": "a"}),
        ("clip,question,answer\n0.wav,a,low", {"columns": {"audio": "clip", "response": "answer"}}),
        ("[draft] mine\nFile,my,own,export\naudio,prompt,text\n0.wav,a,low", {}),
        (
            lines([cut("0.wav", "low", 0.5, supervisions=[{"text": "low"}, {"text": "high", "channel": 1}])]),
            {"prompt": "a"},
        ),
    ],
)
def test_rows_that_are_easy_to_misread(read, rules, text, keys):
    assert [spelt(rules, row) for row in examples(read("rows", text, **keys))] == [
        ["<|im_start|>user@a<|im_start|>assistant", "low"]
    ]


def test_parquet_answers_are_text_whatever_their_type(read, tmp_path, rules):
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["dog", "cat"]}}}}
    columns = {"audio": ["0.wav"], "label": [1], "raw": [b"low"], "share": pa.array([0.1], pa.float32())}
    parquet.write_table(pa.table(columns, metadata={"huggingface": json.dumps(about)}), tmp_path / "a.parquet")
    found = [spelt(rules, *examples(read("a.parquet", columns={"response": name})))[1] for name in list(columns)[1:]]
    assert found == ["cat", "low", "0.1"]


def test_an_index_follows_a_link_and_a_nearer_file(read, tmp_path):
    def found():
        return Path(examples(read("set/a.json"))[0]["clips"][0]["path"]).parent.name

    (tmp_path / "v1").mkdir()
    shutil.copy(tmp_path / "0.wav", tmp_path / "v1")
    (tmp_path / "now").symlink_to("v1")
    read("set/a.json", lines([{"audio_filepath": "now/0.wav", "text": "low"}]))
    (tmp_path / "now").unlink()
    (tmp_path / "now").symlink_to((tmp_path / "v1").rename(tmp_path / "v2"))
    assert found() == "v2"
    shutil.copytree(tmp_path / "v2", tmp_path / "set" / "now")
    assert found() == "now"


def test_a_stated_format_settles_what_content_would_not(read):
    text = lines([{"audio": "0.wav", "response": "low", "source": "1.wav", "target": "high"}])
    assert examples(read("a.jsonl", text, format="slam-llm"))[0]["clips"][0]["path"].endswith("1.wav")
    assert "`start` and `end` will not be read" in read("a.csv", "audio,text,start,end\n0.wav,a,0,1").notes[0]


# The usable rows, and the words of each problem; or the words of the refusal.
FIXTURES = "lhotse/test/fixtures"
TOOLS = {
    "audiofolder/with_audio": (2, []),
    "commonvoice/audiomate/dev.tsv": (0, ["no such audio file"] * 4),
    "commonvoice/audiomate/train.tsv": (0, ["clips/c4b.mp3", "8ea.mp3", "missing tab", "f08.mp3", "b5c.mp3"]),
    "commonvoice/audiomate/validated.tsv": (0, ["clips/8f4.mp3"]),
    "commonvoice/tfds/train.tsv": (0, ["clips/f480", "clips/7647"]),
    "kaldi/piped": (0, ["data.allow_commands"] * 20),
    "kaldi/piped_offset": (0, ["data.allow_commands"] * 3),
    "kaldi/plain": (2, []),
    "kaldi/segments": (4, ["ends at 15.00 s, and the file at 11.04 s", "starts at 15 s"]),
    f"{FIXTURES}/audio.json": "recordings, not its cuts",
    f"{FIXTURES}/libri/audio.json": "recordings, not its cuts",
    f"{FIXTURES}/libri/cuts.json": (1, []),
    f"{FIXTURES}/libri/cuts_multi.json": (0, ["no such audio file"]),
    f"{FIXTURES}/libri/cuts_no_feats.json": (0, ["no supervision"]),
    f"{FIXTURES}/libri/cuts_no_recording.json": (0, ["no `recording` is not supported"]),
    f"{FIXTURES}/ljspeech/cuts.json": (2, []),
    f"{FIXTURES}/lsmix/cuts.000000.jsonl.gz": (0, ["not supported"] * 2),
    f"{FIXTURES}/mini_librispeech/lhotse/recordings.jsonl.gz": "recordings, not its cuts",
    f"{FIXTURES}/mini_librispeech/lhotse/supervisions.jsonl.gz": (0, ["data.allow_commands"] * 20),
    f"{FIXTURES}/mix_cut_test/overlayed_audio_cut_manifest.json": (0, ["MixedCut is not supported"]),
    f"{FIXTURES}/supervision.json": "supervisions, not its cuts",
    "llamafactory/dataset_info.json": "mllm_audio_demo.json",
    "llamafactory/mllm_audio_demo.json": (3, []),
    "nemo/an4_val.json": (10, ["the duration is given as"] * 10),
    "nemo/no_duration.manifest.json": (0, ["no such audio file"]),
    "slam-llm/audiocaps_test.jsonl": (0, ["/data/dataset/AudioCaps/test/"] * 10),
    "slam-llm/clotho_test.jsonl": (0, ["/data/dataset/Clotho/evaluation/"] * 10),
}


@pytest.mark.skipif(not REAL.is_dir(), reason="the tools' own files are not beside this checkout")
@pytest.mark.parametrize("name", TOOLS)
def test_the_tools_own_files(read, name):
    if isinstance(TOOLS[name], str):
        with pytest.raises(LowresError, match=TOOLS[name]):
            read(REAL / name)
        return
    data, (rows, words) = read(REAL / name), TOOLS[name]
    assert len(data.index) == rows
    assert len(problems(data)) == len(words), problems(data)
    assert all(word in reason for word, (_, reason) in zip(words, problems(data), strict=True)), problems(data)
    assert all(read_clip(clip).any() for row in examples(data) for clip in clips_of(row))
