"""Packing, shared beginnings, chunked logits and selective checkpointing, against the stock model."""

import random
import threading

import pytest
import torch
import transformers as hf
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.device.meters import CpuMeter
from lowres.device.precision import autocast
from lowres.models.chunked_head import CHUNK, ChunkedHead
from lowres.models.llm import SPEEDUP_FAMILIES
from lowres.models.lora import by_stored_name
from lowres.models.packing import attention
from lowres.models.packing.rows import pack
from lowres.tasks.audio_llm.task import AudioLlmTask
from lowres.tasks.protocol import MainThreadOnlyError
from lowres.train.dataloader import in_background
from tests.support import oracle, tiny
from tests.support.activations import activation_bytes
from tests.support.packed_rows import assert_rows_attend_alone, random_rows

CPU = torch.device("cpu")
PACKED = Settings(device="cpu", packing=True)
WINDOW = {"sliding_window": 7}
ODDITIES = {
    "gemma3_text": WINDOW | {"final_logit_softcapping": 0.5, "layer_types": ["sliding_attention", "full_attention"]},
    # As in its large sizes: no per-layer embeddings, and wider heads that use their keys as values.
    "gemma4_text": WINDOW | {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "attention_k_eq_v": True},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.7},
    "mistral": WINDOW,
    "opt": {"word_embed_proj_dim": 32},
    "phi3": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "smollm3": WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2},
}


def stage_with_llm(project, model_type, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type not in ("falcon", "gpt2", "gpt_neox", "opt"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    config = hf.AutoConfig.for_model(model_type, **sizes, **tokens, **changes)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(project.folder / "llm")
    tiny.tokenizer().save_pretrained(project.folder / "llm")
    return project.stage(llm=project.folder / "llm")


def questions(project, stage_file, settings):
    stage = load_stage(stage_file, [f"data.train={project.assets / 'questions.jsonl'}"]).stage
    task = AudioLlmTask(stage, None if settings.tuning == "full" else stage.lora)
    examples = next(task.read("train").index.in_chunks())
    return stage, task.build(settings, CPU), task.collate(examples, settings)


def assert_stock_loss_and_gradients(project, stage_file, settings):
    stage, model, batch = questions(project, stage_file, settings.changed(tuning="full"))
    loss = model.eval()(batch) / len(batch.target_ids)
    loss.backward()

    start = {f"projector.{name}": value for name, value in model.projector.state_dict().items()}
    llm, projector, named = oracle.stock_model(stage, start, width=32, tuning="full")
    expected = oracle.mean_loss(llm, projector, oracle.read_examples(stage, project.assets / "questions.jsonl"))
    expected.backward()
    torch.testing.assert_close(loss, expected)
    gradients = {name: value.grad for name, value in by_stored_name(model).items() if value.requires_grad}
    torch.testing.assert_close(gradients, {name: value.grad for name, value in named.items()}, rtol=1e-4, atol=1e-5)


# This oracle has no per-layer embeddings, so test_families.py packs Gemma 3n's rows.
@pytest.mark.parametrize("model_type", [name for name in SPEEDUP_FAMILIES if name not in ("gemma2", "gemma3n_text")])
def test_packed_rows_give_the_stock_loss_and_gradients(project, model_type):
    assert_stock_loss_and_gradients(
        project, stage_with_llm(project, model_type, **ODDITIES.get(model_type, {})), PACKED
    )


@pytest.mark.parametrize(("model_type", "reason"), [("gemma2", "caps its attention"), ("cohere", "not known to")])
def test_other_llms_are_padded_and_the_plan_says_so(project, model_type, reason):
    stage = stage_with_llm(project, model_type)
    plan = project.plan(stage, encoder_cache=False)
    assert not plan.packing
    assert any(reason in note for note in plan.notes)
    assert_stock_loss_and_gradients(project, stage, plan)


def test_a_packed_token_attends_to_its_own_row_and_no_other():
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        assert_rows_attend_alone(random_rows(chance), chance, CPU, varlen=False)


def test_rows_that_share_only_their_opening_need_no_mask():
    """A mask would rule out FlashAttention."""
    packed = pack([[0] * 20 + [clip] * (60 + clip) for clip in range(1, 40)], share=True)
    assert not attention.Packing.of(packed, 20, varlen=False).attention.masked


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_chunked_loss_has_the_gradients_of_the_whole(dtype, tolerance, cap):
    torch.manual_seed(0)
    stock = torch.nn.Linear(16, 500)
    hidden, targets = torch.randn(2 * CHUNK + 5, 16, requires_grad=True), torch.randint(500, (2 * CHUNK + 5,))
    logits = stock(hidden) / 0.3
    expected = functional.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum")
    with autocast(CPU, dtype):
        loss = ChunkedHead(stock, 0.3, cap)(hidden, targets)
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    inputs = hidden, stock.weight, stock.bias
    for found, wanted in zip(*(torch.autograd.grad(7 * total, inputs) for total in (loss, expected)), strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


def test_the_logits_of_all_targets_never_exist_together():
    head = ChunkedHead(torch.nn.Linear(8, 2000).requires_grad_(False), 1, None)
    hidden, targets = torch.randn(20 * CHUNK, 8, requires_grad=True), torch.zeros(20 * CHUNK, dtype=torch.long)
    with CpuMeter(cap=None).watching() as reading:
        head(hidden, targets).backward()
    assert reading.peak - reading.before < 1.5 * CHUNK * 2000 * 4


def test_selective_checkpointing_keeps_less_and_repeats_no_large_product(project):
    def measured(**changes):
        stage, meter = project.stage(lora={"dropout": 0.1}), CpuMeter(cap=None)
        _, model, batch = questions(project, stage, PACKED.changed(shared_prefixes=False, **changes))
        torch.manual_seed(0)
        with FlopCounterMode(display=False) as counter:
            with meter.watching():
                loss = model.train()(batch)
            with meter.watching() as backward:
                loss.backward()
        return backward.before, counter.get_total_flops(), [p.grad for p in model.parameters() if p.requires_grad]

    plain, selective, whole = measured(), measured(selective_checkpointing=True), measured(gradient_checkpointing=1.0)
    assert whole[0] < selective[0] < plain[0]
    assert selective[1] - plain[1] < 0.05 * (whole[1] - plain[1])
    torch.testing.assert_close(selective[2], plain[2])


def test_checkpointing_frees_the_inputs_of_int8_layers_as_it_does_nf4s(tmp_path):
    int8, nf4 = activation_bytes(tmp_path, Settings(device="cpu"), ["int8", "nf4"])
    assert int8 <= 1.5 * nf4


def test_generation_after_a_training_pass_runs_the_last_layer_everywhere(project):
    _, model, batch = questions(project, project.stage(), Settings(device="cpu"))
    before = model.eval().fill_kv_cache(batch).logits
    model(batch)
    assert model.fill_kv_cache(batch).logits.equal(before)


def test_a_pass_never_reads_a_value_from_the_device(project):
    """On the meta device, whatever would wait for a GPU raises."""
    settings, meta = PACKED.changed(encoder_cache=True), torch.device("meta")
    stage = load_stage(project.stage()).stage
    task = AudioLlmTask(stage, stage.lora)
    model = task.build(settings, meta).train()
    task.loss(model, task.dummy_batch((4000, 9, 3, 1), 3, settings).to(meta)).backward()
    assert model.projector.output.weight.grad.is_meta


def test_loading_runs_ahead_and_fails_in_its_turn():
    reached = threading.Event()

    def load(number):
        if number == 1 and threading.current_thread() is not threading.main_thread():
            raise MainThreadOnlyError
        if number == 2:
            reached.set()
            raise ValueError(number)
        return number

    loaded = in_background(load, range(5))
    assert next(loaded) == 0
    assert reached.wait(30)
    assert next(loaded) == 1
    with pytest.raises(ValueError, match="2"):
        next(loaded)
