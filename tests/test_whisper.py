"""A trained Whisper: its evaluation and answers against the stock decoding, and its exports in the tools' own loaders.

Its losses and gradients are in test_engines.py.
"""

import json
import logging
import os
import re
import shutil
import subprocess
import warnings
from dataclasses import replace

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers as hf

import lowres
from lowres.cli.export import export
from lowres.config.loading import load_profile, load_stage
from lowres.errors import LowresError
from lowres.launch.planning import plan_on_profiles
from lowres.models.whisper.module import WhisperBatch
from lowres.tasks.registry import reopen_task
from scripts.memory_tables import whisper_stage
from tests.support import tiny, tiny_whisper
from tests.support.many_plans import launch_together
from tests.support.on_gpu import CARDS
from tests.support.project import FIXED, Project, final_weights, log_lines, merged, set_flags

SAID = {200: "tief (leise)", 3000: "höher"}  # by the tone's pitch; stock decoding never writes brackets


def tones(project, seconds):
    for hertz in SAID:
        soundfile.write(project.folder / f"{hertz}.wav", tiny.tone(seconds, hertz), 16_000)
    return [{"audio": f"{hertz}.wav", "text": text} for hertz, text in SAID.items()]


def stage_of(project, name, whisper, rows, evaluated=None, **changes):
    splits = {"train": rows} | ({"eval": evaluated} if evaluated else {})
    data = {split: str(tiny.write_rows(project.folder / f"{name}-{split}.jsonl", it)) for split, it in splits.items()}
    keys = {"data": data | {"max_seconds": 30}, "eval": {"metrics": ["loss", "wer"]}, "max_grad_norm": 1}
    keys |= {"batch_size": len(rows), "max_steps": 60, "learning_rate": 0.01, "schedule": "constant"}
    return project.stage(name, **merged(tiny_whisper.keys(whisper) | keys, changes))


@pytest.fixture(scope="module")
def project(tmp_path_factory, assets):
    return Project(tmp_path_factory.mktemp("whisper"), assets)


@pytest.fixture(scope="module")
def runs(project, assets):
    """The windows of `lora` and `timed` are of 1 s, and `long.wav` takes three. `whole` has a released model's."""
    small, rows = assets / tiny_whisper.FOLDER, tones(project, 1)
    soundfile.write(project.folder / "silence.wav", np.zeros(8_000), 16_000)
    soundfile.write(project.folder / "long.wav", np.concatenate([tiny.tone(1, it) for it in (200, 3000, 200)]), 16_000)
    rows.append({"audio": "silence.wav", "text": ""})
    asked = [*rows, rows[0] | {"language": "fr", "task": "translate"}, {"audio": "long.wav", "text": "tief"}]
    both = {"train": ["encoder", "decoder"], "encoder_lora": {"rank": 2, "alpha": 3}}
    both |= {"lora": {"rank": 8, "targets": ["v_proj", "fc2"]}, "data": {"empty_responses": "keep"}}
    segments = [{"audio": "long.wav", "offset": at, "duration": 1, "text": SAID[it]} for at, it in enumerate(SAID)]
    timed = {"model": {"timestamps": True, "previous_text_share": 0}}

    large = replace(project, folder=project.folder / "large")
    large.folder.mkdir()
    model = tiny_whisper.save(large.folder / "model", **tiny_whisper.RELEASED_SIZES, encoder_layers=1, decoder_layers=1)
    stages = {
        "lora": stage_of(project, "lora", small, rows, asked, **both, max_steps=100),
        "timed": stage_of(project, "timed", small, segments, **timed),
        "whole": stage_of(large, "whole", model, tones(large, 29), max_steps=40),
    }
    plans = {
        name: project.plan(stage, **FIXED, tuning="lora" if name == "lora" else "full")
        for name, stage in stages.items()
    }
    output = launch_together(list(plans.values()))
    assert all(plan.run.finished for plan in plans.values()), output
    return plans


def predictions(run):
    (file,) = run.glob("predictions/*.jsonl")
    return [json.loads(line)["prediction"] for line in file.read_text().splitlines()]


def exported(plan, folder, **options):
    export(plan.run.path, folder, **options)
    return folder


def heard(project, name):
    return soundfile.read(project.folder / name, dtype="float32")[0]


def test_evaluation_decodes_each_row_as_the_stock_model_does(project, runs, tmp_path):
    plan = runs["lora"]
    stock, _ = tiny_whisper.stock_model(plan.stage, final_weights(plan.run.path))
    stock.generation_config = hf.GenerationConfig.from_pretrained(exported(plan, tmp_path / "export"))
    words, found = hf.AutoTokenizer.from_pretrained(plan.stage.model.pretrained), predictions(plan.run.path)

    def decoded(name, **options):
        ids = stock.eval().generate(tiny_whisper.mels(stock, heard(project, name)), **options)
        return words.decode(ids[0], skip_special_tokens=True).strip()

    assert found[:3] == [*SAID.values(), ""]
    assert found[3] == decoded("200.wav", language="fr", task="translate")
    assert found[4] == decoded("long.wav", return_timestamps=True)


def test_sharded_ranks_transcribe_recordings_of_different_lengths_together(project, runs):
    plan = runs["lora"]
    flags = "--set=profile.devices=2", "--set=profile.zero_stage=3", "--predictions=sharded.jsonl"
    metrics = json.loads(project.lowres("eval", plan.run.path, "--profile=cpu", "--json", *flags).stdout)
    expected = log_lines(plan.run.path, "eval")[-1]["metrics"]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    lines = (project.folder / "sharded.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == predictions(plan.run.path)


@pytest.mark.parametrize("dtype", ["fp16", pytest.param("bf16", marks=pytest.mark.slow)])
def test_a_gpu_transcribes_as_the_cpu_does(project, runs, gpu, dtype):
    run, card = runs["lora"].run.path, gpu(CARDS[dtype])
    flags = *set_flags(gpu=CARDS[dtype], dtype=dtype), f"--predictions={dtype}.jsonl"
    project.lowres("eval", run, "--profile=1x24g", *flags, variables=card)
    lines = (project.folder / f"{dtype}.jsonl").read_text().splitlines()
    # The other rows were not trained on, so rounding may change their text.
    assert [json.loads(line)["prediction"] for line in lines[:3]] == predictions(run)[:3]
    asked = "generate", runs["timed"].run.path, "long.wav", "--timestamps"
    assert project.lowres(*asked, variables=card).stdout == project.lowres(*asked).stdout


def test_generate_gives_the_segments_of_a_long_recording_with_their_times(project, runs):
    lines = project.lowres("generate", runs["timed"].run.path, "long.wav", "--timestamps").stdout.splitlines()
    assert lines == [f"long.wav\t{at}.00\t{at + 1}.00\t{SAID[hertz]}" for at, hertz in enumerate((200, 3000, 200))]


def test_a_prompt_conditions_the_text_and_is_left_out_of_the_loss(project, runs):
    plan, wave = runs["timed"], heard(project, "200.wav")
    stock, _ = tiny_whisper.stock_model(plan.stage, final_weights(plan.run.path))
    features, model = tiny_whisper.mels(stock, wave), lowres.load(plan.run.path)
    task = reopen_task(plan.stage, plan.record)
    prompt = task.builder.files.tokenizer.get_prompt_ids("two low tones", return_tensors="pt")

    stock.generation_config = task.builder.files.generation_config(plan.stage.model, plan.record.labels)
    ids = stock.generate(features, prompt_ids=prompt, max_new_tokens=30)
    expected = task.builder.files.tokenizer.decode(ids[0], skip_special_tokens=True).strip()
    with warnings.catch_warnings(action="ignore"):
        assert model.generate(wave, "two low tones", max_new_tokens=30) == expected != model.generate(wave)

    start = stock.config.decoder_start_token_id
    rows = [([*prompt.tolist(), start], [5, 6, 7]), ([start], [8, 9])]
    untrained, _ = tiny_whisper.stock_model(plan.stage, {})
    expected = 0
    for context, labels in rows:
        inputs, targets = (torch.tensor([it]) for it in (context + labels[:-1], [-100] * (len(context) - 1) + labels))
        expected += len(labels) * untrained(features, decoder_input_ids=inputs, labels=targets).loss
    own = task.build(plan.changed(encoder_cache=False), torch.device("cpu"))
    torch.testing.assert_close(own(WhisperBatch.of(features.repeat(2, 1, 1), rows, encoded=False)), expected)


def test_a_window_may_begin_with_the_longest_pause_that_training_has(runs, tmp_path):
    config = hf.GenerationConfig.from_pretrained(folder := exported(runs["timed"], tmp_path / "export"))
    assert config.max_initial_timestamp_index * 0.02 == 5
    assert config.eos_token_id in config.begin_suppress_tokens  # no label was empty
    with pytest.raises(LowresError, match="an export for other tools"):
        lowres.load(folder)


def test_loading_and_decoding_log_nothing_and_leave_the_verbosity(project, runs, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        assert lowres.load(runs["timed"].run.path).generate(heard(project, "200.wav")) == SAID[200]
        assert (caplog.messages, hf.logging.get_verbosity()) == ([], logging.WARNING)


def test_a_model_trained_without_timestamps_takes_a_long_recording_in_pieces(project, runs):
    model = lowres.load(runs["lora"].run.path)
    assert model.generate(heard(project, "3000.wav"), language="German") == SAID[3000]
    clips = [project.folder / name for name in ("long.wav", "200.wav")]
    expected = [" ".join(SAID[hertz] for hertz in (200, 3000, 200)), SAID[200]]
    assert model.generate(clips) == model.generate(clips, num_beams=3, batch_size=3) == expected
    with pytest.raises(LowresError, match="no token for the language `xx`"):
        model.generate(heard(project, "3000.wav"), language="xx")


@pytest.mark.parametrize("merge", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_export_for_transformers_is_evaluated_as_its_run_is(project, runs, tmp_path, merge):
    plan = runs["lora"]
    folder, flags = exported(plan, tmp_path / "export", merge=merge), ("--profile=cpu", *set_flags(**FIXED))
    found = json.loads(project.lowres("eval", folder, "--data=lora-eval.jsonl", "--json", *flags).stdout)
    expected = log_lines(plan.run.path, "eval")[-1]["metrics"]
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("merge", [False, True])
def test_the_pipeline_gives_the_trained_answers(project, runs, tmp_path, merge):
    plan = runs["lora"]
    folder = exported(plan, tmp_path / "export", merge=merge)
    assert (folder / "adapter_config.json").exists() != merge
    *loading, _ = re.findall(r"^    (.*pipeline.*)", (folder / "README.md").read_text(), re.MULTILINE)
    exec("\n".join(loading), names := {"transformers": hf, "FOLDER": str(folder)})
    pipeline = names["pipeline"]
    config = pipeline.model.generation_config
    assert (config.language, config.task, config.forced_decoder_ids, config.num_beams) == ("de", "transcribe", None, 1)
    clips = [heard(project, name) for name in ("200.wav", "3000.wav", "silence.wav")]
    assert [pipeline(clip)["text"].strip() for clip in clips] == [*SAID.values(), ""]

    stock, _ = tiny_whisper.stock_model(plan.stage, final_weights(plan.run.path))
    base = hf.WhisperForConditionalGeneration.from_pretrained(folder if merge else plan.stage.model.pretrained)
    inputs = {"input_features": tiny_whisper.mels(stock, clips[0]), "decoder_input_ids": torch.arange(9)[None]}
    loaded = base if merge else peft.PeftModel.from_pretrained(base, folder)
    torch.testing.assert_close(loaded(**inputs).logits, stock(**inputs).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_export_prints_only_its_folder(project, runs):
    assert project.lowres("export", runs["lora"].run.path, "merged", "--merge", env=os.environ).stdout == "merged\n"


def test_faster_whisper_gives_the_trained_answers(project, runs, tmp_path):
    from faster_whisper import WhisperModel

    folder = exported(runs["whole"], tmp_path / "export", kind="ctranslate2")
    model, card = WhisperModel(str(folder), cpu_threads=1), (folder / "README.md").read_text()
    assert "language='de', task='transcribe', without_timestamps=True, suppress_tokens=[]" in card
    for hertz, text in SAID.items():
        clip = heard(project, f"large/{hertz}.wav")
        segments, _ = model.transcribe(clip, language="de", without_timestamps=True, suppress_tokens=[])
        assert [segment.text.strip() for segment in segments] == [text]


@pytest.mark.skipif(not shutil.which("whisper-cli"), reason="whisper.cpp is not installed")
def test_whisper_cpp_gives_the_trained_answers(project, runs, tmp_path):
    folder = exported(runs["whole"], tmp_path / "export", kind="ggml")
    (command,) = (line.split() for line in (folder / "README.md").read_text().splitlines() if "whisper-cli" in line)
    for hertz, text in SAID.items():
        shutil.copy(project.folder / "large" / f"{hertz}.wav", folder / "clip.wav")
        done = subprocess.run([*command, "--threads", "1"], cwd=folder, capture_output=True, text=True, check=True)
        assert done.stdout.strip() == text


@pytest.mark.parametrize(("profile", "tuning"), [("1x4g", "lora"), ("1x24g", "full")])
def test_large_v3_fits(tmp_path, profile, tuning):
    stage = load_stage(whisper_stage(tmp_path, "whisper-large-v3", tuning), need_data=False)
    source = load_profile(profile, ["profile.host_memory=64GiB", f"profile.tuning={tuning}"])
    (plan,) = plan_on_profiles(stage, [source], no_data=True)
    assert (plan.fits, plan.tuning) == (True, tuning)
    assert (plan.parameters.trainable > 1.5e9) == (tuning == "full")


def test_onnx_is_only_for_tasks(runs, tmp_path):
    with pytest.raises(LowresError, match=r"(?s)no --format onnx.*ctranslate2"):
        exported(runs["whole"], tmp_path / "export", kind="onnx")
