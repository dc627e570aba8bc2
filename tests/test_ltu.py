"""LTU's published sizes, and its users' files. tests/test_families.py trains both models."""

import os
import shutil

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import lowres
from lowres.config.loading import load_profile, load_stage
from lowres.config.settings import Settings
from lowres.data.recordings import AudioFinder
from lowres.data.rows import AudioSource
from lowres.errors import LowresError
from lowres.launch.importing import with_checkpoint_imported
from lowres.launch.planning import plan_stages
from lowres.models.encoders.cav_mae import fbank
from lowres.tasks.audio_llm.task import AudioLlmTask
from scripts.model_shapes import SHAPES, save_config
from tests.support import ltu_reference, tiny
from tests.support.families import three_rows
from tests.support.project import REPOSITORY, final_weights

LTU_AS = {"model": {"architecture": "ltu-as", "projector": {"stack": 5}}}
CUT = {"max_seconds": 0.8, "too_long": "truncate"}


@pytest.mark.parametrize(
    ("recipe", "number", "profile", "trainable"),
    [("ltu-as", 1, "1x24g", 5_246_976), ("ltu-as", 3, "1x8g", 48_793_600), ("ltu", 2, "1x24g", 93_065_216)],
)
def test_the_recipes_have_the_published_sizes_and_fit(tmp_path, recipe, number, profile, trainable):
    models = {"llm": "Vicuna-7B"} | ({"encoder": "whisper-large-v1"} if recipe == "ltu-as" else {})
    keys = [f"model.{key}={save_config(tmp_path / name, SHAPES[name])}" for key, name in models.items()]
    file = load_stage(REPOSITORY / "recipes" / recipe / f"stage{number}.yaml", keys, need_data=False)
    (planned,) = plan_stages([file], load_profile(profile), rehearse=False, dry_run=True, no_data=True)
    assert (planned.plan.parameters.trainable, planned.plan.fits) == (trainable, True)
    assert any("the encoder is random and stays frozen" in note for note in planned.notes) == (number == 1)


@pytest.mark.parametrize("samples", [400, 16_001, 164_080])
def test_the_fbank_is_kaldis(samples):
    wave = (np.random.default_rng(0).normal(0.1, 0.05, samples) + tiny.tone(samples / 16_000)).astype("float32")
    np.testing.assert_allclose(fbank(wave), ltu_reference.kaldi_fbank(wave), atol=5e-3)


def test_users_features_give_the_loss_that_the_audio_does(project):
    folder = project.folder / "features"
    folder.mkdir()
    wave, _ = soundfile.read(project.assets / "0.wav", dtype="float32")
    np.savez_compressed(folder / "b_c_d_0.npz", ltu_reference.whisper_layers(project.assets / "whisper", wave).numpy())
    np.savez(folder / "b_c_d_1.npz", np.zeros((3, 2, 32)))
    np.savez(folder / "b_c_d_2.npz", np.array([os.getcwd], dtype=object))
    tiny.write_rows(
        project.folder / "rows.json", [{"audio_id": f"/a/b/c/d/{at}.wav", "output": "low"} for at in range(4)]
    )
    tiny.write_rows(project.folder / "heard.json", [{"audio_id": str(project.assets / "0.wav"), "output": "low"}])
    losses = []
    for data in ({"train": "heard.json"}, {"train": "rows.json", "features": "features", "bad_rows": "skip"}):
        plan = project.plan(project.stage(**LTU_AS, data=data | CUT))
        task = AudioLlmTask.of(plan.stage, plan.record)
        losses.append(
            task.build(plan, torch.device("cpu")).eval()(task.collate(task.read("train").index.take([0]), plan))
        )
    torch.testing.assert_close(*losses)
    assert not plan.encoder_cache
    assert all(
        words in "".join(plan.notes)
        for words in ("3 rows are unusable", "holds [3, 2, 32]", "of object", "b_c_d_3.npz")
    )


@pytest.mark.parametrize(
    ("audio", "name"),
    [
        ("/data/clips/x.wav", "_data_clips_x.npz"),
        ("/data/clips/x.wav", "data_clips_x.npz"),
        ("x.wav", "_x.npz"),
        ("x.wav", "x.npz"),
        ("./clips/x.1.wav", "._clips_x.1.npz"),
        ("/a/b/c/d/x.wav", "b_c_d_x.npz"),
    ],
)
def test_features_are_found_by_the_authors_name_and_by_the_one_without_an_empty_folder(tmp_path, audio, name):
    np.savez(tmp_path / name, np.zeros((2, 2, 32)))
    found = AudioFinder([], {}, False, str(tmp_path), [2, 2, 32]).probe(AudioSource(audio)).found
    assert found.path == str(tmp_path / name)


@torch.no_grad()
def test_a_fully_tuned_checkpoint_answers_with_its_own_llm(project):
    audio = {name: value for name, value in ltu_reference.checkpoint("ltu-as").items() if "lora" not in name}
    llm = {
        name: value + 0.05 * torch.randn_like(value)
        for name, value in load_file(project.assets / "llama" / "model.safetensors").items()
    }
    held = audio | {f"base_model.model.{name}": value for name, value in llm.items()}
    held[f"{ltu_reference.PREFIX}layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(held, project.folder / "full.bin")
    file = load_stage(project.stage(**LTU_AS, init_from="full.bin", data=CUT))
    imported, notes = with_checkpoint_imported(file)
    assert "21 of the fully tuned LLM; the other 1 " in notes[0]
    assert f"lowres generate {imported.stage.init_from} " in notes[1]
    reference, row = ltu_reference.Reference(file.stage, audio), three_rows(project.assets)[0]
    pretrained = reference.answer(row, 60)
    for name, value in reference.llm.named_parameters():
        value.copy_(llm.get(name.replace(".base_layer", ""), value))
    answer = lowres.load(imported.stage.init_from).generate
    with pytest.warns(UserWarning, match="cut at the token limit"):
        found = answer(row["audio"], row["prompt"], input="", max_new_tokens=60 - len(reference.embedded(row, "")[1]))
    assert found == reference.answer(row, 60) != pretrained
    with pytest.raises(LowresError, match=r"cannot transcribe the audio(.|\n)*give the `input`"):
        answer(row["audio"], row["prompt"])  # this Whisper has no tokenizer

    del held["base_model.model.lm_head.weight"]
    torch.save(held, project.folder / "full.bin")
    with pytest.raises(LowresError, match=r"lm_head\.weight is missing"):
        with_checkpoint_imported(file)


def test_ltus_input_and_cut_are_as_published(project):
    rows = [{"audio_id": str(project.assets / "0.wav"), "instruction": "a", "input": "b", "output": "low " * 40}]
    stage = load_stage(
        project.stage(
            **LTU_AS, data={"train": str(tiny.write_rows(project.folder / "a.json", rows)), "max_tokens": 60} | CUT
        )
    ).stage
    ((given, predicted),) = (row["pieces"] for row in AudioLlmTask(stage, None).read("train").index.take([0]))
    text = "### Instruction:\na\n\n### Input:\nb\n\n### Response:\n" + "low " * 40
    assert (len(given), given[1:] + predicted) == (2, tiny.tokenizer()(text).input_ids[:60])


def test_a_base_folder_gives_its_audio_weights_and_the_rest_is_accounted_for(project):
    base = shutil.copytree(project.assets / "llama", project.folder / "base")
    audio = {
        name.removeprefix("base_model.model."): value
        for name, value in ltu_reference.checkpoint("ltu-as").items()
        if "audio_enc" in name
    }
    torch.save(load_file(base / "model.safetensors") | audio, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    file = load_stage(project.stage(**LTU_AS, llm=base, train="projector", init_from="base", data=CUT))
    (planned,) = plan_stages([file], load_profile("cpu"), rehearse=False, dry_run=False)
    assert "30 tensors: 30 of the encoder; the other 21 are an LLM's" in planned.notes[0]
    assert not any("random" in note for note in planned.notes)
    expected = {name.replace("model.audio_", ""): value for name, value in audio.items()}
    torch.testing.assert_close(final_weights(planned.plan.parent.path), expected)


def test_a_random_encoder_that_stays_frozen_is_saved_as_it_was_used(project):
    task = AudioLlmTask(load_stage(project.stage(**LTU_AS, train="projector", data=CUT, seed=3)).stage, None)
    used = task.build(Settings(device="cpu"), torch.device("cpu")).encoder.state_dict(prefix="encoder.")
    torch.testing.assert_close(task.options.untrained_tensors(), dict(used))


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: held | {"extra": torch.zeros(1)}, "extra is .* has no place here"),
        (lambda held: held | {f"{ltu_reference.PREFIX}audio_proj.1.bias": torch.zeros(3)}, r"here it is \[64\]"),
        (lambda held: dict(list(held.items())[:-1]), "lora_B.weight is missing"),
        (lambda held: held | {"x": Payload()}, "holds more than tensors"),
    ],
)
def test_a_checkpoint_with_a_key_unaccounted_for_is_refused(project, monkeypatch, change, message):
    monkeypatch.chdir(project.folder)
    torch.save(change(ltu_reference.checkpoint("ltu-as")), project.folder / "theirs.bin")
    with pytest.raises(LowresError, match=message):
        project.plan(project.stage(**LTU_AS, init_from="theirs.bin", data=CUT))
    assert not (project.folder / "ran").exists()
