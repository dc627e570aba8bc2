"""Checkpoints that are already in NF4, against the stock model loaded from the same files."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers as hf
from bitsandbytes.nn import Linear4bit
from safetensors.torch import save_file

import lowres
from lowres.cli.export import export
from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.engines.base import QUANTIZABLE
from lowres.errors import LowresError
from lowres.models.builders import make_builder
from lowres.models.encoders.registry import find_encoder
from lowres.models.llm import LanguageModel
from lowres.models.lora import by_stored_name
from lowres.models.pretrained import Pretrained
from lowres.models.streamed_loading import load_for_streaming
from lowres.plan.plan import CONVERTED_WEIGHTS
from lowres.plan.trace.model_size import model_size_of
from lowres.run.folder import TrainedEncoder
from lowres.tasks.registry import reopen_task
from lowres.train.weights import write_final
from tests.support import native_models, oracle, tiny, tiny_whisper
from tests.support.families import save_model, three_rows
from tests.support.on_gpu import gpu_profile, launch_on
from tests.support.project import FIXED, Project, final_weights, log_lines
from tests.support.selection import selected_parameters, slow_unless

CPU = torch.device("cpu")
PLAIN = Settings(device="cpu", quantization="nf4")
# As unsloth's dynamic checkpoints, which leave some layers unquantized.
DYNAMIC = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "model.layers.4.self_attn.q_proj"]}
# The tiny model, the dtype of its files, and its settings.
CHECKPOINTS = {
    "double": ("deep", torch.float32, {"bnb_4bit_use_double_quant": True}),
    "dynamic": ("deep", torch.float32, DYNAMIC),
    "half": (
        "deep",
        torch.bfloat16,
        DYNAMIC | {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"},
    ),
    "float-storage": ("llama", torch.bfloat16, {"bnb_4bit_quant_storage": "bfloat16"}),
    "quantized-head": ("llama", torch.float32, {"llm_int8_skip_modules": ["down_proj"]}),
    "conv1d": ("gpt2", torch.float32, {}),
}


def save_nf4(model_class, source, folder, dtype=torch.float32, **settings):
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    # Small shards part some weights from their scales.
    model_class.from_pretrained(source, dtype=dtype, quantization_config=config).save_pretrained(
        folder, max_shard_size="40KB"
    )
    return folder


def load_stock(model_class, folder):
    return in_fp32(model_class.from_pretrained(folder))


def in_fp32(model):
    """The stock loader keeps the files' dtypes, whatever it is asked for."""
    for parameter in model.parameters():
        parameter.data = parameter.data if hasattr(parameter, "quant_state") else parameter.data.float()
    for layer in nf4_layers(model).values():
        layer.compute_dtype, layer.support_avx512bf16_for_cpu = torch.float32, False
    return model


def nf4_layers(model):
    return {name: it for name, it in model.named_modules() if isinstance(it, Linear4bit)}


def marked(model):
    return {name for name, it in model.named_modules() if getattr(it, QUANTIZABLE, False)}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory, assets):
    folder = tmp_path_factory.mktemp("nf4")

    @cache
    def save(name):
        model, dtype, settings = CHECKPOINTS[name]
        return save_nf4(hf.AutoModelForCausalLM, assets / model, folder / name, dtype, **settings)

    return save


@pytest.mark.parametrize("name", CHECKPOINTS)
@torch.no_grad()
def test_an_llm_keeps_its_stored_codes_in_the_layers_that_were_planned(saved, tmp_path, name):
    part, stock = (
        LanguageModel(Pretrained(str(saved(name)), "model.llm")),
        load_stock(hf.AutoModelForCausalLM, saved(name)),
    )
    ids, theirs = torch.arange(9)[None], nf4_layers(stock)
    streamed = load_for_streaming(part, PLAIN.changed(layer_streaming=1.0), CPU)
    for model in (part.load(torch.float32, "nf4", CPU), part.load(torch.float32, "nf4", None), streamed):
        ours = nf4_layers(model)
        assert ours.keys() == theirs.keys() - {"lm_head"} == marked(part.meta_model(torch.float32))
        for layer in ours:
            assert torch.equal(*(it[layer].weight.data.view(torch.uint8).flatten() for it in (ours, theirs)))
        torch.testing.assert_close(model(ids).logits, stock(ids).logits, rtol=0, atol=1e-5)
    with torch.device("meta"):
        planned = model_size_of(part.meta_model(torch.float32).requires_grad_(False), "nf4")
    scales = [it.quant_state.absmax for it in ours.values()]
    held = sum(it.nbytes for it in (*model.parameters(), *model.buffers(), *scales))
    assert planned.frozen_bytes + planned.unshardable_bytes == pytest.approx(held, rel=0.001)
    if name != "quantized-head":
        tensors = part.source.stored_tensors(lambda it: not it.endswith(("quant_map", "__nf4")))
        assert part.stored_bytes() == pytest.approx(sum(it.nbytes for it in tensors.values()), rel=0.002)

    # What a merge starts from.
    part.source.model(hf.AutoModelForCausalLM, part.config, torch.float32).save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(ids).logits, stock(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("saved_with", "written"),
    [
        (["lm_head", "model.language_model.layers.1.mlp"], None),
        # The names that transformers 4 gave the modules, which the stock loader no longer finds.
        (["lm_head", "model.language_model.layers.1.mlp"], ["lm_head", "language_model.model.layers.1.mlp"]),
        (["model.audio_tower", "model.multi_modal_projector"], None),
    ],
)
def test_a_native_model_has_the_stock_loss_and_gradients(project, saved_with, written):
    keys, model_class = save_model("qwen2_audio", project.folder), hf.Qwen2AudioForConditionalGeneration
    folder = save_nf4(
        model_class, keys["model"]["pretrained"], project.folder / "nf4", llm_int8_skip_modules=saved_with
    )
    keys["model"]["pretrained"], rows = str(folder), three_rows(project.assets)[:1]
    data = {"train": str(tiny.write_rows(project.folder / "rows.jsonl", rows)), "max_seconds": 0.8}
    stock_folder = shutil.copytree(folder, project.folder / "stock")
    edit_config(folder, llm_int8_skip_modules=written or saved_with)
    plan = project.plan(project.stage(**keys, train=["llm"], data=data), **FIXED, encoder_cache=False)
    task = reopen_task(plan.stage, plan.record)
    model = task.build(plan, CPU)
    kept = {name.removesuffix(".base_layer") for name in nf4_layers(model)}
    assert kept == {name.removesuffix(".base_layer") for name in marked(task.build(plan, torch.device("meta")))}
    assert ("llm.model.layers.1.mlp.up_proj" in kept) == ("lm_head" not in saved_with)
    learning = {name: it for name, it in by_stored_name(model).items() if it.requires_grad}
    stock = native_models.Stock("qwen2_audio", stock_folder, learning, plan.stage.lora.alpha)
    in_fp32(stock.model)
    loss, (expected, _) = model(task.collate(task.read("train").index.take([0]), plan)), stock.summed_loss(rows[0])
    torch.testing.assert_close(loss, expected)
    theirs = torch.autograd.grad(expected, [stock.parameters[name] for name in learning])
    torch.testing.assert_close(torch.autograd.grad(loss, list(learning.values())), theirs, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_whisper_loads_whole_and_as_an_encoder(assets, tmp_path):
    whisper = hf.WhisperForConditionalGeneration
    skipped = ["proj_out", "model.decoder.layers.0.fc1", "model.encoder.layers.0.fc2"]
    folder = save_nf4(whisper, assets / tiny_whisper.FOLDER, tmp_path / "nf4", llm_int8_skip_modules=skipped)
    stock, wave, ids = load_stock(whisper, folder).model, tiny.tone(0.5), torch.arange(5)[None]
    family = find_encoder(ModelSpec(encoder=str(folder), llm="unused"))
    mels = family.features([wave])
    expected = stock(mels, decoder_input_ids=ids)
    frames = family.build(torch.float32, weights=True)(mels, [len(wave)])
    torch.testing.assert_close(frames, expected.encoder_last_hidden_state[:, :25], rtol=0, atol=1e-5)
    for encoder in (None, TrainedEncoder(lora=LoraSpec())):
        builder = make_builder(ModelSpec(pretrained=str(folder)), None, encoder)
        model = builder.build(PLAIN, (), 0, CPU).eval()
        assert nf4_layers(model).keys() == marked(builder.build(PLAIN, (), 0, torch.device("meta")))
        assert bool(nf4_layers(model.encoder)) == bool(encoder)
        found = model.decoder(ids, encoder_hidden_states=model.encoder(mels).last_hidden_state)
        torch.testing.assert_close(found.last_hidden_state, expected.last_hidden_state, rtol=0, atol=1e-4)


def test_the_plan_says_that_it_uses_nf4_and_what_cannot_go_with_it(project, saved):
    stage = project.stage(llm=saved("half"))
    plan = project.plan(stage, **FIXED, layer_streaming=True, dtype="bf16")
    assert (plan.quantization, plan.disk_parts[CONVERTED_WEIGHTS]) == ("nf4", 0)
    assert "`model.llm` is stored in NF4, so the plan uses nf4, and not the profile's none" in "".join(plan.notes)
    # In another dtype, only the MLP and the projection that are not quantized need converting.
    other = project.plan(stage, **FIXED, layer_streaming=True, dtype="fp16")
    assert other.disk_parts[CONVERTED_WEIGHTS] == 2 * (3 * 64 * 128 + 64 * 64)
    with pytest.raises(LowresError, match=r"stage\.yaml:\d+: `model\.llm` is stored in NF4(.|\n)*tuning=lora"):
        project.plan(stage, tuning="full")


@pytest.mark.filterwarnings("ignore:the answer was cut")
def test_a_merge_keeps_the_answers_and_an_adapter_needs_an_unquantized_projector(project, saved, capsys):
    plan, row = project.plan(project.stage(llm=saved("dynamic")), **FIXED), three_rows(project.assets)[0]
    learning = by_stored_name(reopen_task(plan.stage, plan.record).build(plan, CPU))
    tensors = {name: it.detach() + 0.1 * torch.randn_like(it) for name, it in learning.items() if it.requires_grad}
    write_final(plan.run, plan.record, tensors, {})
    export(plan.run.path, project.folder / "merged", True)
    of_run, of_export = (
        lowres.load(it).generate(row["audio"], row["prompt"], max_new_tokens=8)
        for it in (plan.run.path, project.folder / "merged")
    )
    assert of_run == of_export

    keys, model_class = save_model("qwen2_audio", project.folder), hf.Qwen2AudioForConditionalGeneration
    keys["model"]["pretrained"] = str(save_nf4(model_class, keys["model"]["pretrained"], project.folder / "nf4"))
    plan = project.plan(project.stage("native", **keys), **FIXED)
    learning = by_stored_name(reopen_task(plan.stage, plan.record).build(plan, CPU))
    write_final(plan.run, plan.record, {name: it.detach() for name, it in learning.items() if it.requires_grad}, {})
    with pytest.raises(LowresError, match="holds in NF4"):
        export(plan.run.path, project.folder / "adapter", False)
    export(plan.run.path, project.folder / "whole", True)
    given = native_models.inputs("qwen2_audio", project.folder / "whole", row)
    merged, stock = (
        model_class.from_pretrained(project.folder / "whole"),
        load_stock(model_class, project.folder / "nf4"),
    )
    assert not nf4_layers(merged)
    torch.testing.assert_close(merged(**given).logits, stock(**given).logits, rtol=0, atol=1e-4)
    assert "may differ" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "settings", "method"),
    [
        ("llm", {"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "nf4"}, "int8"),
        ("llm", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "fp4"),
        ("llm", {"quant_method": "gptq", "bits": 4}, "gptq"),
        ("encoder", {"quant_method": "fp8"}, "fp8"),
    ],
)
def test_any_other_quantization_is_refused_by_name(project, key, settings, method):
    folder = shutil.copytree(project.assets / {"llm": "llama", "encoder": "whisper"}[key], project.folder / key)
    with pytest.raises(LowresError, match=f"quantized already, with `{method}`"):
        project.plan(project.stage(**{key: edit_config(folder, **settings)}))


@pytest.mark.parametrize("lost", ["absmax", "bitsandbytes__nf4", None])
def test_files_that_do_not_match_their_config_are_refused(project, saved, lost):
    folder = shutil.copytree(project.assets / "llama", project.folder / "llm")
    shutil.copy(saved("float-storage") / "config.json", folder)
    if lost:
        tensors = Pretrained(str(saved("float-storage")), "").stored_tensors(lambda name: not name.endswith(lost))
        save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LowresError, match="not a complete weight in NF4" if lost else "none of its weights is quant"):
        LanguageModel(Pretrained(str(folder), "model.llm")).load(torch.float32, "nf4", CPU)


# The checkpoint, and the profile's keys.
WAYS = {
    "gpu": ("double", gpu_profile()),
    "streamed": ("dynamic", gpu_profile(layer_streaming=True, gradient_checkpointing=True)),
    "zero3": ("dynamic", {"devices": 2, "zero_stage": 3}),
    "zero3-bf16": ("double", {"devices": 2, "zero_stage": 3, "dtype": "bf16"}),
    "zero2": ("double", {"devices": 2, "zero_stage": 2}),
    "streamed-fp16": ("half", gpu_profile("fp16", layer_streaming=True)),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, saved, gpu, request):
    project, plans = Project(tmp_path_factory.mktemp("nf4-runs"), assets), {}
    data = {"eval": str(assets / "eval.jsonl")}
    for way in (given["way"] for given in selected_parameters(request)):
        stage = project.stage(way, llm=saved(WAYS[way][0]), data=data, max_steps=2, learning_rate=0.03)
        plans[way] = project.plan(stage, **{"optimizer": "sgd"} | FIXED | WAYS[way][1])
    ask = {"ask": three_rows(assets)[0]}
    finished = launch_on(gpu, list(plans.values()), {way: ask for way, plan in plans.items() if not plan.zero_stage})
    return lambda way: finished(plans[way])


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("way", slow_unless(["gpu", "streamed"], WAYS))
def test_a_launch_trains_what_peft_does_on_the_same_files(runs, way):
    plan = runs(way)
    model = reopen_task(plan.stage, plan.record).build(PLAIN, CPU)
    start = {name: it.detach() for name, it in by_stored_name(model).items() if it.requires_grad}
    its_own = hf.BitsAndBytesConfig.from_dict(hf.AutoConfig.from_pretrained(plan.stage.model.llm).quantization_config)
    llm, projector, named = oracle.stock_model(plan.stage, start, 32, quantization=its_own)
    in_fp32(llm)
    read = lambda manifest: oracle.read_examples(plan.stage, manifest)  # noqa: E731
    expected = oracle.loop(plan.stage, start, named, read, lambda rows: oracle.mean_loss(llm, projector, rows), "sgd")
    tolerance = {"fp32": 1e-4, "bf16": 0.08, "fp16": 0.02}[plan.dtype]
    steps = log_lines(plan.run.path)
    assert [line["loss"] for line in steps] == pytest.approx(expected.losses, rel=tolerance)
    assert [line["grad_norm"] for line in steps] == pytest.approx(expected.norms, rel=tolerance)
    assert log_lines(plan.run.path, "eval")[-1]["metrics"]["loss"] == pytest.approx(expected.eval_loss, rel=tolerance)
    if plan.dtype == "fp32":
        torch.testing.assert_close(final_weights(plan.run.path), expected.weights, rtol=0, atol=1e-5)
    if not plan.zero_stage:
        of_run, of_export = json.loads((plan.run.path / "answers.json").read_text())
        assert of_run == of_export
