"""Each row is read as its author meant, and what is not read is named."""

import json
import pickle
import re
from pathlib import Path

import pytest

from lowres.data import indexing
from lowres.data.examples import clips_of
from lowres.errors import LowresError
from lowres.models.chat import AUDIO
from tests.support.manifests import as_parquet, conversation, cut, examples, lines, problems, save, tar


@pytest.fixture
def seen(read, rules):
    """Each example as text: a clip is its file's name, turns end with `/`, and what is trained is in brackets."""
    spell = rules.spelling()

    def as_text(example):
        names = (f"@{Path(clip.path).stem}" for clip in clips_of(example))
        pieces = ("".join(next(names) if id == AUDIO else spell([id]) for id in it) for it in example["pieces"])
        text = "".join(f"[{piece}]" if at % 2 else piece for at, piece in enumerate(pieces))
        for role in ("system", "user", "assistant"):
            text = text.replace(f"<|im_start|>{role}\n", "")
        return text.replace("<|im_end|>]\n", "]/").replace("<|im_end|>]", "]").replace("<|im_end|>\n", "/")

    def seen(*arguments, **keys):
        data = read(*arguments, **keys)
        assert not data.refusal()
        return list(map(as_text, examples(data)))

    return seen


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def messages(*turns, **keys):
    return {"messages": list(turns), **keys}


TWO = ["0.wav", "1.wav"]
MARKS = [
    "<audio>", "<speech>", "<sound>", "<|audio|>", "<|audio_1|>", "<|audioplaceholder|>", "(<audio>./</audio>)",
    "<|audio_bos|><|AUDIO|><|audio_eos|>", "<|audio_start|><|audio_pad|><|audio_end|>", "<audio_soft_token>",
    "<Speech><SpeechHere></Speech>", "<audio>0.wav</audio>", "<|startofspeech|>!0.wav<|endofspeech|>",
]  # fmt: skip


def test_every_tools_mark_places_the_clip(seen):
    flat = lines({"audio": "0.wav", "prompt": f"a\n{mark}\nb", "response": "c"} for mark in MARKS)
    turns = lines(conversation(f"a\n{mark}\nb", "c", audios=["0.wav"]) for mark in MARKS)
    assert seen("a.jsonl", flat) == seen("b.jsonl", turns) == ["a\n@0\nb/[c]"] * len(MARKS)
    assert seen("a.csv", "audio,text\n0.wav,c", prompt="a<audio>b") == ["a@0b/[c]"]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        (conversation("<|audio_2|>a<|audio_1|>", "b", audios=TWO), None, ["@1a@0/[b]"]),
        (conversation("<audio>Is it <sound>?", "b", audios=["0.wav"]), None, ["@0Is it <sound>?/[b]"]),
        (conversation("<audio>1.wav</audio>a<audio>", "b", audios=["0.wav"]), None, ["@1a@0/[b]"]),
        (
            messages(
                turn("user", "a", audio="0.wav"),
                turn("assistant", "b"),
                turn("user", "c<audio>", audio="1.wav"),
                turn("assistant", "d"),
            ),
            None,
            ["@0a/[b]/c@1/[d]"],
        ),
        (
            messages(
                turn("user", "a"),
                turn("assistant", "b", loss=False),
                turn("user", "c"),
                turn("assistant", "d", loss=True),
                audios=["0.wav"],
            ),
            None,
            ["@0a/b/c/[d]"],
        ),
        (
            messages(
                turn("user", "<audio>a"),
                turn("assistant", "b"),
                turn("user", "<audio>c"),
                turn("assistant", "d", weight=0),
                audios=TWO,
            ),
            None,
            ["@0a/[b]"],
        ),
        (
            {
                "conversation": [
                    turn("user", "a", message_type="text"),
                    turn("user", "b", message_type="text"),
                    turn("user", "1.wav", message_type="audio"),
                    turn("assistant", "c", message_type="text"),
                ]
            },
            None,
            ["a b@1/[c]"],
        ),
        (
            {
                "instruction": "a<audio>",
                "input": "b",
                "output": "c",
                "system": "s",
                "history": [["<audio>h", "i"]],
                "audios": TWO,
            },
            None,
            ["s/@0h/[i]/a@1\nb/[c]"],
        ),
        ({"audio": "0.wav", "prompt": "Say <speech>.", "response": "<speech>"}, None, ["@0Say <speech>./[<speech>]"]),
        (
            conversation([{"type": "audio", "audio": "0.wav", "text": "a"}], [{"type": "text", "text": "b"}]),
            None,
            ["@0a/[b]"],
        ),
        (messages(turn("user", "1.wav", type="speech"), turn("assistant", "b")), None, ["@1Pitch?/[b]"]),
        (cut("0.wav", "x", 0.3, custom={"answer": "b"}), {"response": "custom.answer"}, ["@0Pitch?/[b]"]),
        (
            {"audio": "0.wav", "qa": [{"q": "a", "a": "b"}, {"q": "c", "a": "d"}]},
            {"prompt": "qa.q", "response": "qa.a"},
            ["@0a/[b]", "@0c/[d]"],
        ),
        ({"query": "a", "response": "b", "audio": "0.wav"}, None, ["@0a/[b]"]),
        ({"query": "x", "prompt": "a", "response": "b", "audio": "0.wav"}, None, ["@0a/[b]"]),
        ({"audio": TWO, "prompt": "Same?", "response": "no"}, None, ["@0@1Same?/[no]"]),
        (cut("0.wav", "b", 0.3, custom={"context": "a", "system_prompt": "s"}), None, ["s/@0a/[b]"]),
        (cut("0.wav", "b", 0.3, custom={"mine": "a"}), {"prompt": "custom.mine"}, ["@0a/[b]"]),
        (
            {"file_name": "0.wav", "caption_1": "a", "caption_2": "", "caption_3": "b"},
            None,
            ["@0Pitch?/[a]", "@0Pitch?/[b]"],
        ),
        ({"audio": "0.wav", "qa": [{"t": "a"}, {"t": "b"}]}, {"response": "qa.t"}, ["@0Pitch?/[a]", "@0Pitch?/[b]"]),
        (
            {"audio": "0.wav", "x": "a", "y": "b", "z": "c", "w": "s"},
            {"prompt": ["x", "y"], "response": ["z", "x"], "system": "w"},
            ["s/@0a\nb/[c]", "s/@0a\nb/[a]"],
        ),
        ({"a.b": "0.wav", "text": "c"}, {"audio": "a.b"}, ["@0Pitch?/[c]"]),
    ],
)
def test_a_record_means_the_same_in_json_and_in_parquet(seen, record, columns, expected):
    assert seen("a.jsonl", lines([record]), columns=columns) == expected
    assert seen("a.parquet", as_parquet([record]), columns=columns) == expected


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"audio": {"file": "0.wav", "start": 0.25, "stop": 0.5}}, None),
        ({"audio": {"file": "0.wav", "start": 0.25, "duration": 0.25}}, None),
        ({"audio": {"path": "0.wav", "start_time": 0.25, "end": 0.5}}, None),
        ({"audio": {"path": "0.wav", "start_ms": 250, "end_ms": 500}}, None),
        ({"audio": {"path": "0.wav", "offset": 0.25}, "duration": 0.25}, None),
        ({"audio": {"path": "0.wav", "start": 250, "end": 500}}, {"time_unit": "milliseconds"}),
        (
            {"audio": {"path": "0.wav", "start": 4000, "end": 8000}},
            {"offset": "audio.start", "end": "audio.end", "time_unit": "samples"},
        ),
        (
            {"audio": "0.wav", "cues": [{"a": 0.25, "b": 0.5, "c": "x"}]},
            {"offset": "cues.a", "end": "cues.b", "response": "cues.c"},
        ),
        (conversation("<audio>0.wav</audio>", "a", offset=0.25, duration=0.25), None),
    ],
)
def test_times_are_read_wherever_they_are(read, record, columns):
    (row,) = examples(read("a.jsonl", lines([record | {"text": "a"}]), columns=columns))
    assert [(clip.start, clip.samples) for clip in clips_of(row)] == [(4000, 4000)]


def test_a_table_that_only_resembles_speechbrains_keeps_its_whole_clips(read):
    data = read("a.csv", "id,wav,start,stop,text\n1,0.wav,10.5,11.5,a")
    assert (clips_of(*examples(data))[0].start, data.notes[0].partition(": ")[2][:15]) == (0, "`start`, `stop`")


@pytest.mark.parametrize(
    ("text", "keys", "note"),
    [
        ("audios,text\n0.wav,a\n,b", {}, "only text, and no audio, in 1 row, such as .*a.csv:3"),
        ("audio,text\n0.wav,a", {"prompt": "<audio_here>a"}, "`<audio_here>` in `data.prompt` is kept as text"),
        ("audio,caption\n0.wav,\"['a', 'b']\"", {}, "the lists in `caption` are text"),
        ("audio,instruction,input,output\n0.wav,a,b,c", {}, "`data.format: alpaca` would also read"),
    ],
)
def test_a_file_that_may_not_mean_what_is_read_gets_a_note(read, text, keys, note):
    data = read("a.csv", text, **keys)
    assert re.search(note, "".join(data.notes))
    assert re.search(note, "".join(it["reason"] for it in data.file_warnings()))


def test_the_last_trained_answer_is_the_reference_and_its_mask_is_in_the_fingerprint(read):
    def data(**keys):
        turns = turn("user", "<audio>a"), turn("assistant", "b", **keys), turn("user", "c"), turn("assistant", "d")
        rows = [messages(*turns, audios=[path]) for path in TWO]
        return read("a.jsonl", lines(rows), eval_fraction=0.5)

    (masked,) = examples(data(loss=False))
    assert (masked["prompt"], masked["reference"], masked["asked"]) == ("c", "d", len(masked["pieces"][0]))
    assert data(loss=True).fingerprint == data().fingerprint != data(loss=False).fingerprint


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (messages(turn("user", "a"), turn("assistant", "b", loss=False)), "marked as not to be trained on"),
        (
            messages(turn("user", "a"), turn("assistant", "b", loss=False), turn("assistant", "c", type="text")),
            "only a part",
        ),
        ({"audio": {"path": "0.wav", "start": 0, "offset": 0.1}, "text": "a"}, "both `offset` and `start`"),
        ({"audio": "0.wav", "words": ["a", "b"]}, "`words` must be text"),
        ({"audios": ["0.wav"], "query": "<image>", "response": "a", "images": ["a.png"]}, "`images` are not supported"),
        ({"audio": "0.wav", "text": "a", "offset": 0, "duration": 0.01}, "the segment lasts 10 ms"),
        (conversation("a", "b", kto_tag=False), "one to avoid"),
        (conversation("<audio>0.wav</audio>", "b", audios=["1.wav"]), "other clips beside them"),
        (conversation("<|audio_1|><|audio_1|>", "b", audios=TWO), "must number its clips"),
        (conversation("a", "b", audios=TWO, offset=0.1), "`offset` needs one clip"),
        (messages(turn("user", "a", type="text"), turn("assistant", "0.wav", type="audio")), "assistant's turn"),
        ({"query": "a", "response": "b", "audios": TWO, "history": ["c"]}, "list of pairs"),
        ({"audio": "a.zip:10:20", "tgt_text": "a"}, "inside a ZIP"),
        ({"audio": "0.wav", "captions": ["", " "]}, "`captions` is empty"),
        ({"audio": {"file": "0.wav", "start": 0.5, "stop": 900}, "text": "a"}, "must be in samples"),
        (conversation("a<|audio_clip|>", "b", audios=["0.wav"]), "its prompt holds `<|audio_clip|>`"),
    ],
)
def test_a_row_that_may_not_mean_what_is_read_is_named(read, record, reason):
    ((_, found),) = problems(read("a.jsonl", lines([record])))
    assert reason in found


@pytest.mark.parametrize(
    ("record", "unread"),
    [
        ({"audio": "0.wav", "response": "a", "offset": 0, "duration": 0.2}, []),
        ({"audio": "0.wav", "text": "a", "meta": {"prompt": "b", "x": 1}}, ["meta", "meta.prompt"]),
        (
            messages(
                turn("system", "s"), turn("user", "a", type="x"), turn("assistant", "b"), system="t", audio="0.wav"
            ),
            ["system", "messages.type"],
        ),
        (
            {"audio": {"path": "0.wav", "from": 1}, "text": "a", "ask": "b", "more": {"c": 1}},
            ["audio.from", "ask", "more"],
        ),
        (
            conversation("a", "b", audios=["0.wav"], audio="1.wav", rejected_response="c"),
            ["rejected_response", "audio"],
        ),
        (
            messages(
                turn("user", [{"type": "audio", "audio": "0.wav", "gain": 2}], loss=True),
                turn("assistant", [{"type": "text", "text": "b"}], weight=0.5, audio="1.wav", thinking="c"),
            ),
            ["messages.content.gain", "messages.thinking", "messages.loss", "messages.weight", "messages.audio"],
        ),
        (
            cut("0.wav", "a", 0.3, id="c", custom={"context": "a", "question": "b", "x": 1}),
            ["custom.x", "id", "custom.question"],
        ),
    ],
)
def test_every_key_that_is_not_read_is_listed(read, record, unread):
    for name, text in (("a.jsonl", lines([record])), ("a.parquet", as_parquet([record]))):
        data = read(name, text)
        assert sorted(it["key"] for it in data.file_warnings()) == sorted(unread)
        assert all(f"`{key}`" in data.notes[0] for key in unread)
        assert len(data.notes) == bool(unread)


def test_a_key_is_listed_however_late_it_comes_and_the_list_is_bounded(read, monkeypatch):
    monkeypatch.setattr(indexing, "CHUNK_ROWS", 400)
    rows = [{"audio": "0.wav", "response": "a"} | ({f"k{at}": 1} if at >= 500 else {}) for at in range(900)]
    data = read("a.jsonl", lines(rows))
    assert [(it["key"], it["row"]) for it in data.file_warnings()] == [(f"k{at}", at + 1) for at in range(500, 700)]
    assert "and perhaps others" in data.notes[0]


def test_files_and_members_that_are_not_read_are_listed_and_never_unpickled(read, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    clip = (tmp_path / "0.wav").read_bytes()
    data = read("a.tar", tar({"a.1.wav": clip, "a.1.txt": "low", "a.1.pyd": pickle.dumps(Trap()), "._a.1.wav": "x"}))
    assert (len(data.index), data.manifests[0].unread, (tmp_path / "ran").exists()) == (1, {"pyd": 1}, False)
    save(tmp_path, {"k/wav.scp": "u 0.wav", "k/text": "u low", "k/utt2lang": "u de"})
    assert "`utt2lang` will not be read" in read("k").notes[-1]
    assert list(
        read("a.json", json.dumps({"prompt": "a", "rows": [{"audio": "0.wav", "text": "b"}]})).manifests[0].unread
    ) == ["prompt"]


def test_a_folder_pairs_each_recording_with_its_own_text(read, seen, tmp_path):
    clip = (tmp_path / "0.wav").read_bytes()
    texts = {"a/1.txt": "\ufeffone\r\n", "b/1.lab": "two", "b/c.normalized.txt": "three", "b/c.original.txt": "3"}
    texts |= {"b/c.2.txt": "four", "txt/d.txt": "five", "b/SA1.TXT": "0 800 six", "b/SA1.PHN": "", "README": ""}
    audio = dict.fromkeys(["a/1.wav", "b/1.WAV", "b/SA1.WAV", "b/c.wav", "b/c.2.wav", "wav/d.flac"], clip)
    save(tmp_path / "set", texts | audio)
    expected = [("1", "one"), ("1", "two"), ("SA1", "six"), ("c.2", "four"), ("c", "three"), ("d", "five")]
    assert seen("set") == [f"@{name}Pitch?/[{text}]" for name, text in expected]
    assert "3 other files will not be read" in read("set").notes[0]

    cues = "1\n00:00:00,000 --> 00:00:00,100\nlow\ntone <laugh>\n"
    cues += "2\n00:00:00,100 --> 00:00:00,2\nhigh\n\n3\n0:1 -> 0:2\nlost\n"
    save(tmp_path / "set", {"a/1.txt": "ten", "e/1.wav": clip, "e/f.wav": clip, "e/f.srt": cues, "e/g.wav": clip})
    save(tmp_path / "set", {"e/g.de.vtt": "", "e/g.en.vtt": "", "e/7-7.trans.txt": "7-7-0 gone"})
    found = seen("set", bad_rows="skip")
    assert (found[0], found[5:7]) == ("@1Pitch?/[ten]", ["@fPitch?/[low tone <laugh>]", "@fPitch?/[high]"])
    assert [reason for _, reason in problems(read("set"))] == [
        "e/1.wav has no text beside it",
        "e/f.srt:9: expected a cue's times, as in 00:01:02,500 --> 00:01:04,000",
        "e/g.de.vtt or e/g.en.vtt could each be the text of e/g.wav; keep one",
        "no audio file is named 7-7-0",
    ]


def test_a_recording_never_takes_another_files_text(read, seen, tmp_path):
    texts = {"a/transcripts.txt": "1 one", "b/transcripts.txt": "1 two", "c/x.prompt.txt": "a", "c/y.2.txt": "a"}
    texts |= {"a/z.txt": "a", "c/l.txt": "1.000000\t3.000000\ta\n", "c/n.txt": "1 2 3"}
    audio = dict.fromkeys(["a/1", "b/1", "c/l", "c/n", "c/x", "c/y", "c/z"], (tmp_path / "0.wav").read_bytes())
    save(tmp_path / "set", texts | {f"{name}.wav": clip for name, clip in audio.items()})
    assert seen("set", bad_rows="skip") == ["@1Pitch?/[one]", "@1Pitch?/[two]", "@nPitch?/[1 2 3]"]
    assert [row for row, _ in problems(read("set"))] == [3, 5, 6, 7]


def test_rolling_captions_give_each_line_once(read, seen):
    cues = [(0, 200, " \na<00:00.100><c> b</c>"), (200, 210, "a b\n "), (210, 400, "a b\nc"), (400, 410, "c\n ")]
    text = "WEBVTT\n\n" + "".join(f"00:00.{start:03} --> 00:00.{end:03}\n{it}\n\n" for start, end, it in cues)
    assert seen("0.en.vtt", text) == ["@0Pitch?/[a b]", "@0Pitch?/[c]"]
    assert "rolling captions" in read("0.en.vtt").notes[0]


def test_an_open_quote_before_the_audios_column_swallows_no_row(seen):
    assert seen("a.tsv", 'text\taudio\n"a\t0.wav\nb"\t1.wav\n') == ['@0Pitch?/["a]', '@1Pitch?/[b"]']


@pytest.mark.parametrize("texts", [['"Low, he said', "high"], ['"low" and', '"high"'], ['"low', 'a 12"']])
@pytest.mark.parametrize("delimiter", "\t|")
def test_a_quote_that_encloses_no_cell_is_text(seen, read, texts, delimiter):
    rows = "".join(f"{at}.wav{delimiter}{text}\n" for at, text in enumerate(texts))
    assert seen("a.tsv", f"audio{delimiter}text\n{rows}") == [f"@{at}Pitch?/[{it}]" for at, it in enumerate(texts)]
    assert "quotation marks are read as text, since those of line 2" in read("a.tsv").notes[0]


def test_ljspeech_keeps_its_quotes_whether_or_not_a_spreadsheet_has_saved_it(seen):
    for name, cell in (("a.csv", '"low"'), ("b.csv", '"""low"""')):
        assert seen(name, f"0|{cell}|{cell}\n1|2 tones|two tones\n") == ['@0Pitch?/["low"]', "@1Pitch?/[two tones]"]


def test_samples_with_a_point_between_thousands_are_refused(read):
    ((_, reason),) = problems(read("a.csv", "ID;duration;wav;start;stop;wrd\nu;0,25;0.wav;0;4.000;low"))
    assert reason == "`stop` is `4.000`, and must be in samples, written like 1500"


def test_a_comma_is_a_decimal_mark_unless_it_may_group_thousands(read):
    data = read("a.tsv", "audio\ttext\toffset\n0.wav\t1,5\t0,25\n0.wav\ta\t1,500\n")
    assert [clips_of(row)[0].start for row in examples(data)] == [4000]
    assert problems(data) == [(3, "`offset` is `1,500`, and must be in seconds, written like 1.5")]


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café “5 €”"), ("gbk", "你好"), ("shift_jis", "表示")])
def test_any_file_is_read_in_the_stated_encoding(read, rules, tmp_path, encoding, text):
    clip = (tmp_path / "0.wav").read_bytes()
    files = {"a.csv": f"audio,text\n0.wav,{text}", "a.json": f'[{{"audio": "0.wav", "text": "{text}"}}]'}
    files |= {"k/wav.scp": "u 0.wav", "k/text": f"u {text}", "f/a.txt": text}
    save(tmp_path, {name: it.encode(encoding) for name, it in files.items()} | {"f/a.wav": clip})
    for name in ("a.csv", "a.json", "k", "f"):
        (row,) = examples(read(name, encoding=encoding))
        assert rules.spelling()(row["pieces"][1][:-1]) == text
        with pytest.raises(LowresError, match=r"not UTF-8 text\n.*`data\.encoding`"):
            read(name)


@pytest.mark.parametrize("kept", [700, 1024, 1536 + 512 * 9])
def test_a_tar_that_was_cut_short_is_refused_wherever_the_cut_is(read, kept):
    whole = tar({"a.txt": "low", "a.wav": bytes(512 * 9), "b.txt": "high", "b.wav": bytes(9)})
    with pytest.raises(LowresError, match="cannot read the tar file"):
        read("a.tar", whole[:kept])
