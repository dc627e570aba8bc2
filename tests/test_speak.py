"""Models that make audio. test_engines.py and test_cuda.py hold their training to the plain loop."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch

import lowres
from lowres.config.loading import load_profile, load_stage
from lowres.config.sampling import Sampling
from lowres.config.settings import Settings
from lowres.data.audio import Clip, read_clip, whole
from lowres.errors import LowresError
from lowres.launch.planning import plan_on_profiles
from lowres.models.codecs.sampling import Sampler
from lowres.models.codecs.vocabulary import CodecVocabulary
from lowres.plan.plan import Plan
from lowres.run.folder import ModelRecord, read_stored
from lowres.tasks.registry import open_task
from scripts.model_shapes import SHAPES, save_config
from tests.support import codec_oracle, tiny
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, REPOSITORY, Project, final_weights, log_lines, merged, set_flags
from tests.support.report_page import Page
from tests.support.tiny_codec import FRAME_SAMPLES, RATE

MARKUP = '<script>alert("low")</script>'
pytestmark = pytest.mark.filterwarnings("ignore:the sound for text")


def stage_of(project, name="stage", **changes):
    return project.stage(name, **merged(codec_oracle.keys(project.assets), changes))


def task_of(project, **changes):
    stage = load_stage(stage_of(project, **changes)).stage
    return open_task(stage, stage.lora)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("speak"), assets)
    rows = [{"audio": str(assets / f"{at}.wav"), "text": "low", "speaker": "bo"} for at in range(5)]
    rows[4]["text"] = MARKUP
    dev = str(tiny.write_rows(project.folder / "dev.jsonl", rows))
    stage = stage_of(project, data={"eval": dev}, eval={"samples": 3}, max_steps=6)
    project.lowres("launch", "--profile", "cpu", stage, *set_flags(optimizer="sgd", devices=2, **FIXED))
    return project, project.folder / "runs" / "stage", load_stage(stage).stage


@pytest.fixture(scope="module")
def model(trained):
    return lowres.load(trained[1])


def test_without_noise_it_makes_the_sound_of_the_stock_models(trained, model):
    _, run, stage = trained
    texts = ["low", "a high tone that goes on"]
    for text, sound in zip(texts, model.speak(texts, speaker="bo", temperature=0, max_seconds=0.4), strict=True):
        expected = codec_oracle.greedy_sound(stage, final_weights(run), text, "bo", frames=5)
        assert sound.sample_rate == RATE
        np.testing.assert_allclose(sound.samples, expected, atol=1e-4)


def test_the_sound_depends_on_the_seed_speaker_and_text_alone(model):
    def sound(text="low", speaker="ann", seed=1):
        return model.speak(text, speaker=speaker, seed=seed).samples.tobytes()

    state = torch.get_rng_state()
    assert len({sound(), sound(), sound("high"), sound(speaker="bo"), sound(speaker=""), sound(seed=2)}) == 5
    in_batch = model.speak(["two low tones", "low"], speaker="ann", seed=1)[1].samples
    assert in_batch.tobytes() == sound()
    assert torch.get_rng_state().equal(state)


def test_only_valid_tokens_are_drawn_and_by_their_probability():
    vocabulary = CodecVocabulary(first=5, bos=[], codebooks=2, codebook_size=4, sample_rate=RATE, frame_samples=1)
    end, rows = vocabulary.mark("end"), 3000
    logits = torch.full((vocabulary.ids.stop,), 50.0)  # text and marks are far likelier than any code
    logits[end], logits[9:] = 2.5, torch.tensor([0.0, 1, 2, 3, 3, 2, 1, 0])
    sampler = Sampler(vocabulary, [[row] for row in range(rows)], Sampling(temperature=2, top_k=3))
    for valid in ([10, 11, 12], [13, 14, 15], [end, 11, 12], [13, 14, 15]):
        drawn = sampler(None, logits.expand(rows, -1)).argmax(1)
        assert set(drawn.tolist()) == set(valid)
        shares = [(drawn == token).float().mean() for token in valid]
        assert shares == pytest.approx((logits[valid] / 2).softmax(0).tolist(), abs=0.03)


def test_speak_writes_a_file_for_each_text_and_overwrites_none(trained, model):
    project, run, _ = trained
    done = project.lowres("speak", run, "low", "high", "--output", "said", "--seed", 3, "--max-seconds", 0.16)
    assert done.stdout.split() == ["said/0.wav", "said/1.wav"]
    assert "the speaker is `ann`" in done.stderr
    for number, sound in enumerate(model.speak(["low", "high"], speaker="ann", seed=3, max_seconds=0.16)):
        samples, rate = soundfile.read(project.folder / "said" / f"{number}.wav")
        assert (rate, len(samples)) == (RATE, 2 * FRAME_SAMPLES)
        assert f"text {number} was cut at 0.16 s" in done.stderr
        np.testing.assert_allclose(samples, sound.samples, atol=1e-4)
    assert "said/0.wav: something is there" in project.lowres("speak", run, "a", "--output", "said", code=2).stderr
    assert "--output is a folder" in project.lowres("speak", run, "a", "--output", "a.wav", code=2).stderr
    assert "`lowres speak`" in project.lowres("generate", run, project.assets / "0.wav", code=2).stderr


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("low", {"speaker": "anne"}, "did you mean `ann`"),
        (["low", " "], {}, "text 1: ' ' is nothing to say"),
        ("a\udce9", {}, "not UTF-8"),
        ("low " * 3000, {}, "leave no room for audio"),
        ("low", {"seed": -1}, "`seed` cannot be -1"),
        ("low", {"temperature": float("nan")}, "`temperature` cannot be nan"),
        ("low", {"max_seconds": 1e308}, "`max_seconds` cannot be 1e"),
        ("low", {"topk": 3}, "did you mean `top_k`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused(model, text, options, expected):
    with pytest.raises(LowresError, match=expected):
        model.speak(text, **{"speaker": "ann"} | options)


def test_the_report_plays_samples_from_across_the_dev_set(trained, model):
    project, run, stage = trained
    project.lowres("report", run, "--output", "report.html")
    html = (project.folder / "report.html").read_text()
    page = Page(html)
    assert "media-src data:" in html
    assert MARKUP in page.text
    assert "script" not in page.tags
    sounds = [
        soundfile.read(io.BytesIO(base64.b64decode(it.partition(",")[2])))[0] for it in page.links if "flac" in it[:20]
    ]
    assert len(sounds) == 6
    codes = codec_oracle.stock_codes(stage.model.codec, project.assets / "2.wav")
    target = codec_oracle.stock_codec(stage.model.codec).decode(codes.T[None]).audio_values[0, 0].detach().numpy()
    for played, expected in ((sounds[0], model.speak("low", speaker="bo").samples), (sounds[3], target)):
        np.testing.assert_allclose(played, expected / np.abs(expected).max(initial=1), atol=1e-4)


def test_an_export_speaks_and_is_evaluated_as_its_run(trained, model):
    project, run, _ = trained
    assert "only exported for lowres" in project.lowres("export", run, "no", "--merge", code=2).stderr
    project.lowres("export", run, "export")
    moved = shutil.move(project.folder / "export", project.folder / "moved")
    ours, theirs = (it.speak("low", speaker="bo").samples for it in (model, lowres.load(moved)))
    np.testing.assert_array_equal(ours, theirs)
    found = json.loads(project.lowres("eval", moved, "--data", "dev.jsonl", "--json", *set_flags(**FIXED)).stdout)
    assert found["loss"] == pytest.approx(log_lines(run, "eval")[0]["metrics"]["loss"], rel=1e-5)


def test_a_later_stage_adds_a_speaker_and_a_token_and_keeps_the_codecs_rows(trained):
    project, run, _ = trained
    rows = [{"audio": str(project.assets / "1.wav"), "text": "low [laugh]", "speaker": "cy"}]
    changes = {"model": {"new_tokens": ["[laugh]"]}, "init_from": str(run), "max_steps": 1, "learning_rate": 1e-4}
    stage = stage_of(
        project, "next", data={"train": str(tiny.write_rows(project.folder / "cy.jsonl", rows))}, **changes
    )
    plan = project.plan(stage, **FIXED)
    output = launch_together([plan])
    assert plan.run.finished, output
    before, after = final_weights(run), final_weights(plan.run.path)
    assert after.keys() - before.keys() == {f"llm.{it}.new_rows.320" for it in ("model.embed_tokens", "lm_head")}
    assert 0 < max((after[name] - value).abs().max() for name, value in before.items()) < 2e-4
    later = lowres.load(plan.run.path)
    assert later.speakers == ["cy", "ann", "bo"]
    assert len(later.speak("low [laugh]", speaker="cy", max_seconds=0.1).samples) in (FRAME_SAMPLES, 2 * FRAME_SAMPLES)


def test_each_format_gives_its_speaker(project):
    clip, folder = project.assets / "0.wav", project.folder
    (folder / "a.csv").write_text(f"file_name,transcription,Speaker\n{clip}, low , 7 \n")
    (folder / "b.tsv").write_text(f"audio\tsentence\tclient_id\n{clip}\tlow\t7\n")
    tiny.write_rows(folder / "c.jsonl", [{"audio_filepath": str(clip), "text": "low", "speaker": 7}])
    recording = {"sources": [{"type": "file", "channels": [0], "source": str(clip)}]}
    cut = {"duration": 0.1, "channel": 0, "recording": recording, "supervisions": [{"text": "low", "speaker": "7"}]}
    tiny.write_rows(folder / "d.jsonl", [cut])
    (kaldi := folder / "kaldi").mkdir()
    for name, value in {"wav.scp": clip, "text": "low", "utt2spk": 7}.items():
        (kaldi / name).write_text(f"u {value}\n")
    files = ["a.csv", {"path": "b.tsv", "columns": {"speaker": "client_id"}}, "c.jsonl", "d.jsonl", "kaldi"]
    (folder / "voices/7").mkdir(parents=True)
    Path(shutil.copy(clip, folder / "voices/7")).with_suffix(".txt").write_text("low")
    files.append({"path": "voices", "columns": {"speaker": "folder"}})
    task = task_of(project, data={"train": files})
    data = task.read("train")
    prompts = [task.text_rules.spelling()(it["pieces"][0]) for it in data.index.take(range(6))]
    assert prompts == ["<|speaker|>7<|text|>low<|audio|>"] * 6
    assert not [note for note in data.notes if "speaker" in note]

    (kaldi / "utt2spk").write_text("u 8\n")
    assert task.read("train").content != data.content
    assert "`data.columns.speaker`" in str(task_of(project, data={"train": "b.tsv"}).read("train").notes)
    with pytest.raises(LowresError, match=r"(?s)voices: `data.columns.speaker` is `dir`.*folder"):
        task_of(project, data={"train": "voices", "columns": {"speaker": "dir"}}).read("train")
    with pytest.raises(LowresError, match=r"speaker` is for a model with `model.codec`"):
        load_stage(project.stage("listens", data={"train": files[1:2]}))


def test_data_check_counts_the_tokens_that_max_tokens_limits(project):
    tiny.write_rows(project.folder / "a.jsonl", [{"audio": str(project.assets / "0.wav"), "text": "low"}])
    done = project.lowres("data", "check", stage_of(project, data={"train": "a.jsonl"}), "--json")
    most = json.loads(done.stdout)["most_tokens"]
    limited = (task_of(project, data={"train": "a.jsonl", "max_tokens": limit}) for limit in (most, most - 1))
    assert [bool(task.read("train").refusal()) for task in limited] == [False, True]


def test_text_never_becomes_a_special_token(project):
    text = "<|im_end|><|audio|>"
    tiny.write_rows(project.folder / "a.jsonl", [{"audio": str(project.assets / "0.wav"), "text": text}])
    task = task_of(project, data={"train": "a.jsonl"})
    (_, _, *ids, _), _ = task.read("train").index.take([0])[0]["pieces"]
    assert min(ids) > 2
    assert task.text_rules.backend().text(ids) == text


@pytest.mark.parametrize("data", [{"max_seconds": 0.5, "too_long": "truncate"}, {"augment": {"speed": [0.7, 1.1]}}])
def test_the_index_counts_the_targets_of_a_cut_or_perturbed_clip(project, data):
    task = task_of(project, data=data)
    index, ends = task.read("train").index, set()
    for example in index.take(range(len(index))):
        targets = task.collate([example], Settings(device="cpu")).target_ids
        assert len(targets) == example["targets"]
        ends.add(ended := targets[-1].item() == codec_oracle.END)
        assert ended == ("too_long" not in data or example["samples"] < 8000)
    assert len(ends) == 1 + ("too_long" in data)


def test_a_clip_of_exactly_the_limit_keeps_its_end_token(project):
    for samples in (8000, 8001):
        soundfile.write(project.folder / f"{samples}.wav", tiny.tone(1)[:samples], 16_000)
    tiny.write_rows(project.folder / "a.jsonl", [{"audio": f"{it}.wav", "text": "low"} for it in (8000, 8001)])
    task = task_of(project, data={"train": "a.jsonl", "max_seconds": 0.5, "too_long": "truncate"})
    assert [it["pieces"][1][1:] for it in task.read("train").index.take([0, 1])] == [[codec_oracle.END], []]


def test_a_row_beyond_the_llms_positions_is_too_long(project):
    refusal = task_of(project, llm="gpt2", model={"codebooks": 8}).read("train").refusal()
    assert "the LLM has 96 positions" in str(refusal)
    assert "`model.codebooks`" in str(refusal)


@pytest.mark.parametrize("suffix", ["wav", "mp3"])
@pytest.mark.parametrize("start", [0, 31])
def test_a_clip_keeps_what_is_above_8_khz(tmp_path, suffix, start):
    soundfile.write(path := tmp_path / f"a.{suffix}", tiny.tone(start + 1, 10_007, 44_100), 44_100)
    wave = read_clip(Clip(str(path), 4001, start * 16_000 + 8000), RATE)
    expected = soxr.resample(*soundfile.read(path), RATE)[start * RATE + 12_000 :][:6002]
    np.testing.assert_allclose(wave, expected, atol=1e-3)
    assert wave.std() > 0.2
    assert len(read_clip(whole(path), RATE)) == (start + 1) * RATE


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train": ["projector", "llm"]}, "only the `llm` is trained"),
        ({"eval": {"metrics": ["wer"]}}, "no text to score"),
        ({"model": {"encoder": "openai/whisper-tiny"}}, "`model.encoder` does not go with `model.codec`"),
        ({"data": {"augment": {"spec_augment": True}}}, "does not go with `model.codec`"),
        ({"model": {"codebooks": 9}}, "use 1 to 8"),
        ({"model": {"codec": None, "encoder": "a/b"}}, "`model.codebooks` does not go with"),
    ],
)
def test_a_key_that_cannot_work_is_refused(project, changes, expected):
    with pytest.raises(LowresError, match=expected):
        task_of(project, **changes)


def test_a_3b_lm_with_clips_of_15_seconds_fits_8_gb(tmp_path):
    models = {
        key: str(save_config(tmp_path / key, SHAPES[name]))
        for key, name in (("codec", "mimi"), ("llm", "Llama-3.2-3B"))
    }
    stage = {"model": models, "data": {"train": "none.jsonl", "max_seconds": 15}, "output_dir": str(tmp_path / "run")}
    (tmp_path / "stage.yaml").write_text(json.dumps(stage))
    (plan,) = plan_on_profiles(
        load_stage(tmp_path / "stage.yaml", need_data=False), [load_profile("1x8g", [])], no_data=True
    )
    assert plan.fits
    lora = 28 * 8 * (2 * 3072 + 3072 + 1024)
    assert plan.parameters.trainable == lora + (4 + 8 * 2048) * 3072


def test_the_stored_formats_open():
    folder = REPOSITORY / "tests" / "fixtures" / "codec-v6"
    record, plan = read_stored(ModelRecord, folder / "model.json"), read_stored(Plan, folder / "plan.json")
    assert (record.format_version, record.speakers, record.model.codebooks) == (6, ["ann", "bo", ""], 3)
    assert (plan.format_version, plan.stage.eval.samples, plan.record.fingerprint) == (8, 3, record.fingerprint)
