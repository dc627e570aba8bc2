"""Encoders and the composed model, in this process."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import lowres
from lowres.config.settings import Settings
from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.encoders.registry import find_encoder
from lowres.models.encoders.wav2vec2 import Wav2Vec2
from lowres.tasks.audio_llm.task import AudioLlmTask
from lowres.train.weights import write_final
from tests.support import oracle, tiny
from tests.support.project import FIXED

CPU = torch.device("cpu")


def build(project, plan_options=None, **changes):
    plan = project.plan(project.stage(**changes), **FIXED | (plan_options or {}))
    task = AudioLlmTask(plan.stage, plan.record.lora)
    return task, task.build(plan, CPU)


def assert_frames_are_stock(name, window):
    family = find_encoder(ModelSpec(encoder=str(name), llm="unused", encoder_window=window))
    waves = [tiny.tone(seconds, 700) for seconds in (0.9, 0.31, 0.05)]
    with torch.no_grad():
        frames = family.build(torch.float32, weights=True).eval()(family.features(waves), [len(wave) for wave in waves])
        for wave, row in zip(waves, frames, strict=True):
            expected = oracle.stock_frames(name, wave, window)
            torch.testing.assert_close(row[: family.frames(len(wave))], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("window", ["full", "trim"])
def test_whisper_frames_do_not_depend_on_the_batch(assets, window):
    assert_frames_are_stock(assets / "whisper", window)


@pytest.mark.parametrize("model_type", Wav2Vec2.model_types)
def test_every_waveform_encoder_gives_its_stock_frames(tmp_path, model_type):
    hf.AutoModel.from_config(hf.AutoConfig.for_model(model_type, **tiny.WAV2VEC2)).save_pretrained(tmp_path)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    assert_frames_are_stock(tmp_path, "full")


@pytest.mark.parametrize("encoder", ["whisper", "wav2vec2"])
def test_a_clip_of_a_few_samples_still_makes_a_token(project, encoder):
    task, model = build(project, {"encoder_cache": False}, encoder=encoder, model={"encoder_window": "trim"})
    clips = task.builder.clips_from_waves([tiny.tone(0.001)])
    batch = task.builder.batch(clips, 0, [([0], [task.builder.chat.question(""), [5]])], Settings(device="cpu"))
    assert len(batch.audio_places) == 1
    assert task.loss(model, batch).isfinite()


@pytest.mark.parametrize(("quantization", "layer"), [("int8", "FrozenInt8Linear"), ("nf4", "Linear4bit")])
def test_quantized_layers_are_really_quantized(project, quantization, layer):
    _, model = build(project, {"quantization": quantization})
    linear = model.llm.model.layers[0].mlp.up_proj
    assert type(linear).__name__ == layer
    assert linear.weight.nbytes == 64 * 128 // (1 if quantization == "int8" else 2)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_frozen_weights_are_half_and_trainable_ones_fp32(project, tuning):
    _, model = build(project, {"dtype": "fp16", "tuning": tuning, "encoder_cache": False})
    assert {(value.requires_grad, value.dtype) for value in model.parameters()} == {
        (True, torch.float32),
        (False, torch.float16),
    }


@pytest.mark.parametrize(("checkpointing", "runs"), [(False, 1), (True, 2)])
def test_checkpointing_recomputes_the_layers(project, checkpointing, runs):
    task, model = build(project, {"gradient_checkpointing": checkpointing})
    calls = []
    for layer in model.llm.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    task.loss(
        model.train(), task.dummy_batch((4000, 9, 3, 1), 2, Settings(device="cpu", encoder_cache=True))
    ).backward()
    assert len(calls) == 2 * runs


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"lora": {"targets": ["q_proj", "v_prj"]}},
            r"stage\.yaml:\d+: .*`v_prj` matches no(.|\n)*did you mean `v_proj`",
        ),
        ({"encoder": "llama"}, "not a supported audio encoder"),
        ({"llm": "wav2vec2"}, "not a causal language model"),
        ({"llm": "whisper"}, "not a causal language model"),
        ({"llm": "."}, r"stage\.yaml:\d+: cannot load the config"),
        ({"data": {"max_seconds": 2}}, "the 1 s that this encoder accepts"),
    ],
)
def test_a_model_that_cannot_work_is_refused_when_planning(project, changes, expected):
    with pytest.raises(LowresError, match=expected):
        project.plan(project.stage(**changes))


def test_weights_missing_from_a_model_are_not_left_random(project):
    folder = shutil.copytree(project.assets / "whisper", project.folder / "whisper")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: value for name, value in tensors.items() if "conv2" not in name}, folder / "model.safetensors")
    task = AudioLlmTask(project.plan(project.stage(encoder=folder), **FIXED).stage, None)
    with pytest.raises(LowresError, match=r"conv2\.weight"):
        task.build(Settings(device="cpu"), CPU)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_no_part_reaches_for_flash_attention_whatever_its_config_says(project, key):
    for name in ("whisper", "llama"):
        config = shutil.copytree(project.assets / name, project.folder / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {key: "flash_attention_2"}))
    stage = project.stage(encoder=project.folder / "whisper", llm=project.folder / "llama")
    plan = project.plan(stage, profile="2x32g-v100", packing=False, encoder_cache=False)
    model = AudioLlmTask(plan.stage, plan.record.lora).build(plan, torch.device("cpu"))
    assert {module.config._attn_implementation for module in model.modules() if hasattr(module, "config")} == {"sdpa"}


def test_an_unsupported_audio_llm_gets_the_list_of_supported_ones(project):
    model = {"pretrained": str(project.assets / "llama"), "projector": {"stack": 5}}
    with pytest.raises(LowresError, match=r"`model\.encoder` does not go with `model\.pretrained`"):
        project.plan(project.stage(model=model))
    with pytest.raises(LowresError, match="qwen2_audio, voxtral, audioflamingo3, qwen3_asr, gemma3n, gemma4"):
        project.plan(project.stage(model=model | {"encoder": None, "llm": None}))


REMOTE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path("ran").touch()
class Config(LlamaConfig):
    model_type = "own"
class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_if_the_stage_allows_it(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    llm = shutil.copytree(project.assets / "llama", project.folder / "own")
    (llm / "own.py").write_text(REMOTE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (llm / "config.json").write_text(json.dumps(json.loads((llm / "config.json").read_text()) | own))
    with pytest.raises(LowresError, match=r"set `model\.trust_remote_code: true`"):
        project.plan(project.stage(llm=llm))
    assert not (project.folder / "ran").exists()
    plan = project.plan(project.stage(llm=llm, model={"trust_remote_code": True}))
    assert type(AudioLlmTask.of(plan.stage, plan.record).build(plan, CPU).llm).__name__ == "Model"
    write_final(plan.run, plan.record, {}, {})
    with pytest.raises(LowresError, match="trust_remote_code=True"):
        lowres.load(plan.run.path)
