"""w2v-BERT as an encoder, against the stock model on the stock feature extractor's output."""

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers as hf

import lowres
from lowres.cli.export import export
from lowres.config.settings import Settings
from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.encoders.registry import find_encoder
from lowres.models.lora import by_stored_name
from lowres.tasks.audio_llm.task import AudioLlmTask
from tests.support import oracle, tiny
from tests.support.families import ALL_PARTS, MAX_TOKENS, three_rows
from tests.support.on_gpu import gpu_profile, launch_on
from tests.support.project import FIXED, Project, final_weights, log_lines
from tests.support.selection import selected_parameters, slow_unless

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
SIZES |= {"conv_depthwise_kernel_size": 5, "left_max_position_embeddings": 6, "initializer_range": 0.1}
KINDS = {
    "released": {},
    "adapter": {"add_adapter": True},
    "deep-adapter": {
        "add_adapter": True,
        "num_adapter_layers": 3,
        "output_hidden_size": 16,
        "use_intermediate_ffn_before_adapter": True,
    },
    "wide-adapter": {"add_adapter": True, "adapter_kernel_size": 5, "num_adapter_layers": 2},
    "rotary": {"position_embeddings_type": "rotary"},
    "relative": {"position_embeddings_type": "relative", "max_source_positions": 20},
}


def save(folder, kind):
    """With an adapter it is saved under a CTC head, as fine-tuned checkpoints are."""
    torch.manual_seed(0)
    config = hf.Wav2Vec2BertConfig(vocab_size=8, **SIZES | KINDS[kind])
    (hf.Wav2Vec2BertForCTC if config.add_adapter else hf.Wav2Vec2BertModel)(config).save_pretrained(folder)
    hf.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(folder)
    return folder


def stock_frames(model, wave):
    given = hf.SeamlessM4TFeatureExtractor(padding_value=1)(wave, sampling_rate=16_000, return_tensors="pt")
    return model(**given).last_hidden_state[0]


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_clip_in_a_batch_gets_the_frames_that_the_stock_model_gives_it_alone(tmp_path, kind):
    family = find_encoder(ModelSpec(encoder=str(save(tmp_path, kind)), llm="unused"))
    stock, random = hf.AutoModel.from_pretrained(tmp_path), np.random.default_rng(0)
    # Every remainder of a pair and of three strides. The stock model gives NaN or fails for a clip under `least`.
    least = 2_320 if kind == "wide-adapter" else 560
    lengths = [1, 399, 559, 560, 719, 720, *range(least, least + 17 * 160, 160), 16_001]
    waves = [random.normal(0, 0.1, length).astype("float32") for length in lengths]
    frames = family.build(torch.float32, weights=True).train()(family.features(waves), lengths)
    for wave, row in zip(waves, frames, strict=True):
        expected = stock_frames(stock, np.pad(wave, (0, max(0, least - len(wave)))))
        assert expected.shape == (family.frames(len(wave)), family.width)
        torch.testing.assert_close(row[: len(expected)], expected, rtol=0, atol=2e-5)


def test_spec_augment_masks_a_clip_alike_in_any_batch(project):
    augment = {"augment": {"spec_augment": True}}
    plan = project.plan(project.stage(encoder=save(project.folder / "bert", "released"), data=augment), **FIXED)
    task, settings = AudioLlmTask.of(plan.stage, plan.record), Settings(device="cpu")
    plain = task.read("train").index.take(range(tiny.ROWS))
    rows = [row | {"epoch": 0} for row in plain]
    together = task.collate(rows, settings).clips.values
    assert not torch.equal(together, task.collate(plain, settings).clips.values)
    for row, in_batch in zip(rows, together, strict=True):
        (alone,) = task.collate([row], settings).clips.values
        assert torch.equal(alone, in_batch[:, : alone.shape[1]])


def test_another_front_end_is_refused(tmp_path):
    save(tmp_path, "released")
    hf.SeamlessM4TFeatureExtractor(stride=4, num_mel_bins=40).save_pretrained(tmp_path)
    with pytest.raises(LowresError, match="has `num_mel_bins: 40`, and the model needs 80"):
        find_encoder(ModelSpec(encoder=str(tmp_path), llm="unused")).features([tiny.tone(0.1)])


def test_the_released_size_plans_from_its_config_alone(project):
    hf.Wav2Vec2BertConfig().save_pretrained(project.folder / "bert")  # its defaults are facebook/w2v-bert-2.0's
    stage = project.stage(encoder=project.folder / "bert")
    plan = project.plan(stage, profile="1x8g", quantization="none", layer_streaming=False, **FIXED)
    assert (plan.fits, plan.encoder_cache, plan.parameters.cached) == (True, True, 580_493_120)


# The stage's keys, and the profile's.
ADAPTED = ALL_PARTS | {"encoder_lora": {"rank": 2, "dropout": 0}}
SHARDED = {"devices": 2, "zero_stage": 3, "gradient_checkpointing": True}
WAYS = {
    "cached": ({}, gpu_profile()),
    "whole": (ALL_PARTS, gpu_profile(gradient_checkpointing=True)),
    "adapted": (ADAPTED, gpu_profile(layer_streaming=True)),
    "bf16": ({}, gpu_profile("bf16")),
    "fp16": (ALL_PARTS, gpu_profile("fp16")),
    "sharded": (ALL_PARTS, SHARDED),
    "sharded-adapted": (ADAPTED, SHARDED),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, gpu, request):
    project = Project(tmp_path_factory.mktemp("w2v-bert"), assets)
    encoder = save(project.folder / "bert", "adapter")
    data = {"train": str(tiny.write_rows(project.folder / "rows.jsonl", three_rows(assets)))}
    plans = {}
    for way in (given["way"] for given in selected_parameters(request)):
        stage = project.stage(way, encoder=encoder, data=data, max_steps=1, schedule="constant", **WAYS[way][0])
        plans[way] = project.plan(stage, **{"optimizer": "sgd"} | FIXED | WAYS[way][1]).changed(probes=[])
    finished = launch_on(gpu, list(plans.values()))
    return lambda way: finished(plans[way])


class Stock(oracle.WithEncoder):
    def __init__(self, stage, start):
        self.stage, self.tokenizer = stage, hf.AutoTokenizer.from_pretrained(stage.model.llm)
        self.hearing = hf.AutoModel.from_pretrained(stage.model.encoder)
        if stage.encoder_lora:
            lora = peft.LoraConfig(r=2, lora_alpha=stage.encoder_lora.alpha, target_modules=["linear_q", "linear_v"])
            peft.inject_adapter_in_model(lora, self.hearing)
        rest = {name: value for name, value in start.items() if not name.startswith("encoder.")}
        self.llm, self.projector, named = oracle.stock_model(stage, rest, 32)
        for name, value in self.hearing.named_parameters(prefix="encoder.stock"):
            named[name := name.replace(".default", "")] = value
            if ".lora_" in name:
                value.data.copy_(start[name])
        self.parameters = {name: named[name] for name in start}

    def pieces(self, row):
        frames = stock_frames(self.hearing.eval(), soundfile.read(row["audio"], dtype="float32")[0])
        return oracle.pieces_of(self.tokenizer, oracle.as_conversation(row)[0], [frames])


@pytest.mark.parametrize("way", slow_unless(["cached", "whole", "adapted"], WAYS))
def test_a_launch_and_its_export_equal_the_stock_model(runs, assets, tmp_path, way):
    plan, rows = runs(way), three_rows(assets)
    stage, tolerance = plan.stage, {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}[plan.dtype]
    model = AudioLlmTask.of(stage, plan.record).build(Settings(device="cpu"), torch.device("cpu"))
    stock = Stock(stage, {name: it.detach() for name, it in by_stored_name(model).items() if it.requires_grad})
    totals, counts = zip(*map(stock.summed_loss, rows), strict=True)
    loss = sum(totals) / sum(counts)
    gradients = torch.autograd.grad(loss, list(stock.parameters.values()))
    (step,) = log_lines(plan.run.path)
    expected = loss.item(), torch.nn.utils.get_total_norm(gradients).item()
    assert (step["loss"], step["grad_norm"]) == pytest.approx(expected, rel=tolerance)
    assert bool(log_lines(plan.run.path, "cache")) == ("encoder" not in stage.train)
    if plan.dtype != "fp32":
        return
    for (name, value), gradient in zip(stock.parameters.items(), gradients, strict=True):
        value.data -= (getattr(stage.learning_rates, name.partition(".")[0]) or stage.learning_rate) * gradient
    weights = {name: value.detach() for name, value in stock.parameters.items()}
    torch.testing.assert_close(final_weights(plan.run.path), weights, rtol=0, atol=1e-5)
    export(plan.run.path, tmp_path / "export", False)
    answer = lowres.load(tmp_path / "export", cpu=True).answer(rows[0]["audio"], rows[0]["prompt"], 6).text
    assert stock.answer(rows[0], MAX_TOKENS).startswith(answer.rstrip("\ufffd"))
