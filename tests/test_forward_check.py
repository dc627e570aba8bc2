"""An LLM trains only if lowres's forward pass through it equals the stock model's from token ids."""

import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers as hf

from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.device.precision import autocast
from lowres.errors import LowresError
from lowres.models import causal_lm
from lowres.models.batches import Questions
from lowres.models.forward_check import require_stock_forward
from lowres.models.model_builder import ModelBuilder
from tests.support import native_models, replicas, tiny
from tests.support.project import FIXED, set_flags

CPU = torch.device("cpu")
SIZES = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_llm(folder, config):
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def built(assets, llm, **settings):
    """A composed model, and a function that checks it."""
    builder = ModelBuilder(ModelSpec(encoder=str(assets / "whisper"), llm=str(llm)), LoraSpec())
    settings = Settings(device="cpu", **settings)
    model = builder.build(settings, ["llm"], 0, CPU).eval()
    clips = builder.dummy_clips(1, 0, settings)

    def check():
        with autocast(CPU, settings.dtype):
            require_stock_forward(model, builder.llm, clips, settings, CPU)

    return builder, model, check


def test_a_launch_refuses_an_llm_that_is_not_causal_before_any_step(project):
    llm = save_llm(project.folder / "bert", hf.BertConfig(**SIZES, intermediate_size=32, initializer_range=0.1))
    stage = project.stage(llm=llm, train=["projector"])
    done = project.lowres("launch", "--profile=cpu", stage, *set_flags(**FIXED), code=1)
    assert "`bert` model that lowres would train wrongly: it is not causal" in done.stderr
    assert "step 1" not in done.stderr


def test_a_plan_refuses_an_llm_that_needs_token_ids(project):
    llm = save_llm(project.folder / "cpmant", hf.CpmAntConfig(**SIZES, dim_head=8, dim_ff=32))
    with pytest.raises(LowresError, match="`cpmant` LLM fails on embeddings in place of token ids"):
        project.plan(project.stage(llm=llm, train=["projector"]), **FIXED)


def test_logits_that_a_model_changes_after_its_head_are_noticed(assets):
    _, model, check = built(assets, assets / "llama")
    check()
    model.llm.register_forward_hook(lambda _, __, output: type(output)(logits=2 * output.logits))
    with pytest.raises(LowresError, match="the loss from its logits at the targets alone differs"):
        check()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_dropping_gemmas_per_layer_embeddings_is_noticed(assets, tmp_path, monkeypatch, dtype):
    *_, check = built(assets, replicas.save("gemma3n", tmp_path / "gemma"), dtype=dtype, quantization="int8")
    check()
    monkeypatch.setattr(causal_lm, "with_token_ids", lambda *_: nullcontext())
    with pytest.raises(LowresError, match="embeddings in place of token ids, its last hidden states differ"):
        check()


@pytest.mark.parametrize("name", ["gemma3n", "gemma4"])
@pytest.mark.parametrize("with_towers", [True, False])
def test_gemma_as_the_llm_gives_the_stock_models_loss_and_beams(assets, tmp_path, name, with_towers):
    folder = replicas.save(name, tmp_path / name)
    stock, ids = native_models.load(name, folder), torch.tensor([[5, 80, 200, 9, 17]])
    if not with_towers:
        text = hf.AutoModelForCausalLM.from_config(stock.config.text_config)
        text.model.load_state_dict(stock.model.language_model.state_dict())
        folder = shutil.copytree(folder, tmp_path / "text", ignore=shutil.ignore_patterns("model*"))
        text.save_pretrained(folder)
    builder, model, check = built(assets, folder)
    check()
    assert not any("tower" in name for name, _ in model.llm.named_modules())
    settings = Settings(device="cpu")
    clips, (first, *rest) = builder.dummy_clips(1, 0, settings), ids[0].tolist()
    loss = model(builder.batch(clips, 0, [([], [[first], rest])], settings))
    assert loss.item() / len(rest) == pytest.approx(stock(ids, labels=ids).loss.item(), rel=1e-5)
    rows = builder.batch(clips, 0, [([], [[first, *rest]]), ([], [rest[2:]])], settings)
    stock.generation_config = hf.GenerationConfig(num_beams=3, max_new_tokens=4, eos_token_id=1)
    expected = [stock.generate(it)[0, -4:].tolist() for it in (ids, ids[:, 3:])]
    assert model(Questions(rows, [5, 2], [4, 4], [1], beams=3)).tolist() == expected
