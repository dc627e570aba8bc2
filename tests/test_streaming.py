"""Layer streaming on the CPU. test_engines.py has it against the plain loop, and the simulated GPU its streams."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lowres
from lowres.cli import cache as cache_command
from lowres.config.settings import Settings
from lowres.engines.spec import streamed_among
from lowres.engines.streaming import LayerStreamer
from lowres.files import locations
from lowres.models import streamed_loading
from scripts.model_shapes import llama, save_random_model
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, Project, final_weights, log_lines
from tests.support.streamed_passes import LAYERS, are_equal, build, deep_task, gradients
from tests.support.tiny import write_rows

CPU = torch.device("cpu")
NF4, WHOLE = {"quantization": "nf4"}, {"gradient_checkpointing": 1.0}
ADAPTED_ENCODER = {"encoder": "wav2vec2", "train": ["encoder", "projector", "llm"], "encoder_lora": {"rank": 2}}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def streamed(share=1.0, **values):
    return Settings(device="cpu", layer_streaming=share, **values)


def gradients_under(task, settings):
    return gradients(task, build(task, settings, CPU)[0], settings, CPU)


@pytest.mark.parametrize(
    ("kind", "stage", "settings"),
    [
        ("llama", {}, streamed()),
        ("llama", {}, streamed(0.5, dtype="bf16", packing=True, **WHOLE)),
        ("llama", {}, streamed(**NF4)),
        ("llama", {}, streamed(dtype="bf16", **NF4, **WHOLE)),
        ("llama", {}, streamed(0.7, dtype="fp16", gradient_checkpointing=0.3, selective_checkpointing=True, **NF4)),
        ("llama", {"train": ["llm"]}, streamed(**NF4, **WHOLE)),  # the first layer's input needs no gradient
        ("llama", ADAPTED_ENCODER, streamed(**WHOLE)),  # its layers run once for each clip
        ("gpt2", {}, streamed(**NF4)),
        ("gemma", {"mixed": "norm"}, streamed()),
        ("falcon", {}, streamed(**NF4)),
        ("olmo", {}, streamed(**NF4)),
        ("experts", {"mixed": r"gate\."}, streamed(dtype="bf16", **NF4)),
    ],
    ids=lambda value: getattr(value, "summary", str(value)),
)
def test_the_gradients_equal_the_unstreamed_ones_to_the_bit(project, kind, stage, settings):
    task = deep_task(project, kind, **stage)
    expected = gradients_under(task, settings.reset("layer_streaming"))
    assert sum(bool(value.any()) for value in expected.values()) >= 2 * LAYERS
    assert are_equal(gradients_under(task, settings), expected)


def test_without_the_backward_hook_nf4_has_the_right_loss_and_wrong_gradients(project, monkeypatch):
    task, settings = deep_task(project), streamed(**NF4, **WHOLE)
    expected = gradients_under(task, settings)
    monkeypatch.setattr(LayerStreamer, "_enter_again_for_backward", lambda *_: None)
    found = gradients_under(task, settings)
    assert found["loss"] == expected["loss"]
    assert not are_equal(found, expected)


def test_streamed_layers_are_evenly_spaced():
    assert streamed_among(range(8), 0.25) == [3, 7]
    for count in range(81):
        assert len(set(streamed_among(range(80), count / 80))) == count


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return Path(line.split()[-1])


@pytest.mark.parametrize(
    ("values", "pickled", "converted"),
    [({"dtype": "bf16"}, False, False), ({"dtype": "bf16"}, True, False), ({}, False, True), (NF4, False, True)],
)
def test_the_hosts_copy_is_mapped_from_the_models_files_or_the_cache(project, values, pickled, converted):
    task, folder = deep_task(project), project.folder / "llama"
    if pickled:
        files = list(folder.glob("model*.safetensors"))
        torch.save({name: it for file in files for name, it in load_file(file).items()}, folder / "pytorch_model.bin")
        for file in folder.glob("model*"):
            file.unlink()
    model = task.build(streamed(**values), CPU)
    weights = [layer.mlp.up_proj.weight for layer in model.llm.model.layers]
    assert all(mapped_file(it).is_relative_to(locations.converted_weights() if converted else folder) for it in weights)
    assert locations.converted_weights().exists() == converted


def test_weights_are_quantized_once_and_again_if_their_file_is_damaged(project, monkeypatch, capsys):
    task, settings, calls, quantize = deep_task(project), streamed(**NF4), [], streamed_loading._quantize
    monkeypatch.setattr(streamed_loading, "_quantize", lambda *given: (calls.append(1), quantize(*given))[1])
    expected = gradients_under(task, settings)
    assert len(calls) == 7 * LAYERS
    cut, flipped, *_ = sorted(locations.converted_weights().glob("*/*.safetensors"))
    cut.write_bytes(cut.read_bytes()[:-1])
    data = flipped.read_bytes()
    flipped.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert are_equal(gradients_under(task, settings), expected)
    assert len(calls) == 7 * LAYERS + 2

    torch.manual_seed(1)
    save_random_model(project.folder / "llama", json.loads((project.folder / "llama/config.json").read_text()))
    assert not are_equal(gradients_under(task, settings), expected)

    cache_command.show()
    assert capsys.readouterr().out.count("quantization nf4: streamed weights") == 2
    cache_command.clear()
    assert not any(locations.converted_weights().iterdir())


CAP = 9 * 2**20


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    """An LLM of 18 MiB, trained with room and under a cap of half of that; then from a fully tuned one."""
    project = Project(tmp_path_factory.mktemp("streaming"), assets)
    torch.manual_seed(0)
    llm = save_random_model(project.folder / "llm", llama(192, 1152, 6, 4, 4, 8))
    rows = [{"audio": str(assets / f"{at}.wav"), "prompt": "a", "response": "b a"} for at in range(2)]
    data = {"train": str(write_rows(project.folder / "rows.jsonl", rows)), "max_tokens": 14}
    keys = {"llm": llm, "max_steps": 2, "learning_rate": 0.01, "data": data}
    answering = keys | {
        "data": data | {"eval": data["train"]},
        "eval": {"metrics": ["loss", "wer"]},
    }
    usual = FIXED | {"optimizer": "sgd"}
    capped = {"optimizer": "sgd", "memory": "9MiB", "layer_streaming": "auto", "selective_checkpointing": False}
    child = keys | {"init_from": str(project.folder / "runs/full")}
    plans = {
        name: project.plan_alike(project.stage(name, **stage), **settings)
        for name, stage, settings in [
            ("roomy", answering, usual),
            ("capped", answering, capped),
            ("full", keys, usual | {"tuning": "full"}),
            ("child", child, usual),
            ("streamed-child", child, usual | {"layer_streaming": True}),
        ]
    }
    output = launch_together(list(plans.values()), extras={"capped": {"cap": "9MiB"}})
    assert all(plan.run.finished for plan in plans.values()), output
    yield plans
    shutil.rmtree(project.folder)


def test_a_model_trains_and_is_evaluated_in_less_memory_than_its_weights(runs):
    plan, roomy = runs["capped"], runs["roomy"].run.path
    assert 4 * plan.parameters.total > 2 * CAP
    assert plan.layer_streaming > 0.5
    (memory,) = log_lines(plan.run.path, "memory")
    assert memory["measured_bytes"] < CAP
    assert not log_lines(plan.run.path, "oom")
    for probe in log_lines(plan.run.path, "probe"):
        assert probe["measured_bytes"] == pytest.approx(probe["predicted_bytes"], rel=0.03)
    torch.testing.assert_close(final_weights(plan.run.path), final_weights(roomy), rtol=0, atol=1e-6)
    assert plan.run.predictions(2).read_text() == runs["roomy"].run.predictions(2).read_text()


def test_the_weights_of_a_fully_tuned_parent_are_streamed_in_place_of_the_models_own(runs):
    assert are_equal(final_weights(runs["streamed-child"].run.path), final_weights(runs["child"].run.path))


def test_a_trained_model_that_does_not_fit_is_streamed_to_answer(runs, assets, monkeypatch):
    def answer(model):
        # Some CPUs round differently with unaligned weights, as mapped ones are. The buffers' views are aligned.
        for weight in model._model.parameters():
            if weight.data_ptr() % 64:
                weight.data = weight.data.clone()
        seen = []
        model._model.llm.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits))
        model.answer(assets / "0.wav", "a", 3)
        return torch.cat(seen)

    expected = answer(lowres.load(runs["child"].run.path))
    monkeypatch.setenv("LOWRES_MEMORY_CAP", "9MiB")
    with pytest.warns(UserWarning, match=r"does not fit whole in 9.0 MiB, so \d+% of its layers are streamed"):
        model = lowres.load(runs["child"].run.path)
    assert torch.equal(answer(model), expected)


def test_the_run_reports_its_speed_against_the_plans(runs):
    plan = runs["roomy"]
    (event,) = log_lines(plan.run.path, "speed")
    assert event["predicted_seconds"] == plan.time.step_seconds
    assert event["measured_seconds"] == pytest.approx(log_lines(plan.run.path)[1]["seconds"])
