"""LoRA as peft has it: `all-linear` adapts the same layers, and an adapter in `init_from` gives the same loss."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from lowres.cli.export import export
from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec
from lowres.errors import LowresError
from lowres.launch.importing import with_checkpoint_imported
from lowres.launch.parents import find_parent
from lowres.models.lora import by_stored_name
from lowres.models.stock import StockModel
from lowres.run.folder import RunFolder
from lowres.run.lineage import encoder_in_use, lora_in_use
from lowres.tasks.registry import open_built_in
from tests.support import families, native_models, oracle, tiny, tiny_whisper
from tests.support.families import MERGED_ONLY
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, Project, final_weights, log_lines
from tests.support.selection import slow_unless

SETTINGS, CPU = Settings(device="cpu"), torch.device("cpu")
WHISPER = hf.WhisperForConditionalGeneration


@pytest.fixture
def project(tmp_path, assets):
    tiny.write_rows(tmp_path / "row.jsonl", families.three_rows(assets)[:1])
    return Project(tmp_path, assets)


def stage_of(project, name="stage", **keys):
    return project.stage(name, **{"lora": {"dropout": 0.0}, "data": {"train": "row.jsonl", "max_seconds": 0.8}} | keys)


def save_adapter(model, folder, **config):
    """Returns the adapter as peft loads it."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | config))
    for name, value in adapted.named_parameters():
        value.data += 0.05 * ("modules_to_save" in name or "trainable_tokens_delta" in name) * torch.randn_like(value)
    adapted.save_pretrained(folder)
    return adapted.eval()


def llama(project):
    return hf.AutoModelForCausalLM.from_pretrained(project.assets / "llama")


def imported(file):
    """The stage's model with the adapter's tensors, and its loss on the row."""
    stage = with_checkpoint_imported(load_stage(file))[0].stage
    parent = find_parent(stage, {}, print, resumes=False)
    stage = stage.changed(model=parent.record.model)
    task = open_built_in(stage, lora_in_use(stage, "full", parent), encoder_in_use(stage, parent))
    model = task.build(SETTINGS, CPU).eval()
    for name, value in final_weights(stage.init_from).items():
        by_stored_name(model)[name].data.copy_(value)
    batch = task.collate(task.read("train").index.take([0]), SETTINGS)
    return model, model(batch).item() / len(batch.target_ids)


def adapted_layers(model):
    return {
        name.removeprefix("base_model.model.").partition(".lora_A")[0]
        for name, _ in model.named_parameters()
        if ".lora_A" in name
    }


@pytest.mark.parametrize("name", ["llama", "gpt2", tiny_whisper.FOLDER])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_all_linear_is_pefts(assets, name):
    ours = StockModel(str(assets / name)).meta_model(SETTINGS, LoraSpec(targets=["all-linear"]))
    stock = (WHISPER if name == tiny_whisper.FOLDER else hf.AutoModelForCausalLM).from_pretrained(assets / name)
    assert adapted_layers(ours) == adapted_layers(
        peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear"))
    )


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1], "modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [2, 1]},
    ],
)
def test_an_adapter_of_the_bare_llm_gives_pefts_loss(project, config):
    theirs = save_adapter(llama(project), project.folder / "adapter", **config)
    stage = stage_of(project, init_from="adapter", train=["projector"])
    model, loss = imported(stage)
    examples = oracle.read_examples(load_stage(stage).stage, project.folder / "row.jsonl")
    projector = oracle.Projector(load_stage(stage).stage.model.projector, 32, 64)
    projector.load_state_dict(model.projector.state_dict())
    assert loss == pytest.approx(oracle.mean_loss(theirs, projector, examples).item(), abs=1e-4)


@pytest.mark.parametrize(
    "family", slow_unless(["qwen2_audio"], [it for it in families.NATIVE if it not in MERGED_ONLY])
)
def test_an_adapter_of_a_native_model_gives_pefts_loss_under_its_old_names_too(project, family):
    keys, folder = families.save_model(family, project.folder), project.folder / "adapter"
    base, row = keys["model"]["pretrained"], families.three_rows(project.assets)[0]
    config = {"target_modules": r".*(audio_tower|language_model).*\.[qv]_proj", "rank_pattern": {".*audio_tower.*": 2}}
    if family == "gemma4":  # its tower's projections are wrappers of linear layers
        config["target_modules"] = r".*(audio_tower.*\.[qv]_proj\.linear|language_model.*\.[qv]_proj)"
    projector = native_models.PROJECTORS.get(family, "multi_modal_projector").removeprefix("model.")
    theirs = save_adapter(native_models.load(family, base), folder, modules_to_save=[projector], **config)
    stage = stage_of(
        project, init_from="adapter", **keys | {"train": ["projector"]}, data={"train": "row.jsonl", "max_seconds": 1}
    )
    expected = pytest.approx(theirs(**native_models.inputs(family, base, row)).loss.item(), abs=1e-4)
    assert imported(stage)[1] == expected
    tensors = load_file(folder / "adapter_model.safetensors")
    older = {
        name.replace(".model.model.", ".model.").replace(".language_model.", ".language_model.model."): it
        for name, it in tensors.items()
    }
    save_file(older, folder / "adapter_model.safetensors")
    assert older.keys() != tensors.keys()
    assert imported(stage)[1] == expected


def test_an_adapter_is_not_added_to_the_one_that_a_model_comes_with(project):
    keys = families.save_model("granite_speech_3", project.folder)
    shutil.copytree(
        keys["model"]["pretrained"], project.folder / "adapter", ignore=shutil.ignore_patterns("config*", "model*")
    )
    with pytest.raises(LowresError, match="has an adapter of its own"):
        with_checkpoint_imported(load_stage(stage_of(project, init_from="adapter", **keys)))


@pytest.mark.parametrize("family", slow_unless(["voxtral"], ["voxtral", "qwen3_asr"]))
def test_all_linear_of_a_whole_native_model_is_merged_into_its_projector(project, family):
    keys, row = families.save_model(family, project.folder), families.three_rows(project.assets)[0]
    base = keys["model"]["pretrained"]
    theirs = save_adapter(native_models.load(family, base), project.folder / "adapter", target_modules="all-linear")
    stage = stage_of(
        project, init_from="adapter", **keys, train=["projector"], data={"train": "row.jsonl", "max_seconds": 1}
    )
    assert imported(stage)[1] == pytest.approx(theirs(**native_models.inputs(family, base, row)).loss.item(), abs=1e-4)


def test_an_adapter_of_whisper_is_trained_on_with_more_targets_and_comes_back_from_its_export(project):
    base = project.assets / tiny_whisper.FOLDER
    config = {"target_modules": ["q_proj", "fc1"], "alpha_pattern": {r"model\.encoder.*": 3}}
    theirs = save_adapter(WHISPER.from_pretrained(base), project.folder / "adapter", **config)
    keys = tiny_whisper.keys(base) | {"max_steps": 1, "data": {"train": "row.jsonl", "max_seconds": 1}}
    more = {
        "train": ["encoder", "decoder"],
        "lora": {"targets": "all-linear"},
        "encoder_lora": {"targets": "all-linear"},
    }
    plan = project.plan(stage_of(project, init_from="adapter", **keys | more), **FIXED)
    assert RunFolder(plan.parent.path).read_record().labels is None
    output = launch_together([plan])
    assert plan.run.finished, output
    expected = oracle.whisper_loss(theirs, oracle.whisper_examples(plan.stage, theirs, plan.stage.data.train))
    assert log_lines(plan.run.path)[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)

    export(plan.run.path, project.folder / "export")
    all_linear = peft.get_peft_model(WHISPER.from_pretrained(base), peft.LoraConfig(target_modules="all-linear"))
    exported = peft.PeftModel.from_pretrained(WHISPER.from_pretrained(base), project.folder / "export")
    assert adapted_layers(exported) == adapted_layers(all_linear)
    again = project.plan(stage_of(project, "again", init_from="export", **keys), **FIXED)
    torch.testing.assert_close(final_weights(again.parent.path), final_weights(plan.run.path), atol=0, rtol=0)
    assert (again.record.lora.alpha, again.record.encoder.lora.alpha) == (8, 3)
    assert RunFolder(again.parent.path).read_record().labels == plan.record.labels


def test_the_idle_matrices_of_an_exported_projector_are_left_out(project):
    keys, folder = families.save_model("voxtral", project.folder), project.folder / "adapter"
    model = native_models.load("voxtral", keys["model"]["pretrained"])
    save_adapter(model, folder, r=1, target_modules=["layers.0.mlp.up_proj"], modules_to_save=["multi_modal_projector"])
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file({name: it * (".lora_" not in name) for name, it in tensors.items()}, folder / "adapter_model.safetensors")
    file, (note,) = with_checkpoint_imported(load_stage(stage_of(project, init_from="adapter", **keys)))
    assert "are all zero, and are left out" in note
    assert RunFolder(file.path.parent / file.stage.init_from).read_record().lora is None
    assert {name.partition(".")[0] for name in final_weights(file.stage.init_from)} == {"projector"}


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"use_dora": True}, "`use_dora: true`"),
        ({"bias": "all"}, '`bias: "all"`'),
        ({"init_lora_weights": "pissa"}, '`init_lora_weights: "pissa"`'),
        ({"rank_pattern": {"q_proj": 2}}, "`rank_pattern` or `alpha_pattern` makes the layers of its llm differ"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.lora_A.weight has no place here"),
        ({"trainable_token_indices": [40]}, "has 40, which is no added token"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_held_exactly_is_refused_by_name(project, config, problem):
    save_adapter(llama(project), project.folder / "adapter", **config)
    with pytest.raises(LowresError, match="merge it first") as error:
        project.plan(stage_of(project, init_from="adapter"))
    assert problem in str(error.value)


def test_other_models_and_bad_files_are_refused(project):
    def refusal(**keys):
        with pytest.raises(LowresError) as error:
            project.plan(stage_of(project, **{"init_from": "adapter"} | keys))
        return str(error.value)

    folder = project.folder / "adapter"
    save_adapter(llama(project), folder, use_rslora=True, r=2)
    assert f"set it to {8 * 2**0.5}, or leave it out" in refusal(lora={"rank": 2, "alpha": 8})
    assert "does not match this model" in refusal(llm="gpt2")
    assert "or the folder of a peft adapter" in refusal(init_from="adapter/adapter_model.safetensors")
    shutil.move(folder / "adapter_model.safetensors", folder / "adapter_model.bin")
    assert "adapter_model.bin is a pickle" in refusal()
    for values, problem in [({"peft_type": "IA3"}, '`peft_type: "IA3"`'), ({"r": 0}, "r: "), ([], "cannot read")]:
        (folder / "adapter_config.json").write_text(json.dumps(values))
        assert problem in refusal()
