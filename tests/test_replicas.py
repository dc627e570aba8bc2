"""What is particular to each released audio-LLM, on its replica: its prompt, its audio tokens and its limits."""

import json
import warnings
from functools import cache

import pytest
import soundfile
import torch

import lowres
from lowres.cli.generate import generate
from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.data.rows import BadRowError, Exchange, Row
from lowres.engines.base import QUANTIZABLE
from lowres.errors import LowresError
from lowres.models.chat import AUDIO
from lowres.models.lora import by_stored_name
from lowres.models.model_builder import ModelBuilder
from tests.support import native_models, replicas, tiny
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, log_lines

# Text after the clip, before it, around it, and none; with spaces that some templates trim.
PROMPTS = ["Pitch?", "Say it: <audio>", " What <audio> is it? \n", "", " é"]


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    return cache(lambda name: replicas.save(name, folder / name))


def trained_ids(builder, row, **fields):
    """The ids of the context, with those of the clip as the stock processor writes them, and of the targets."""
    before, _, after = row["prompt"].rpartition("<audio>")
    (context, targets), _ = builder.chat.tokenize(Row((), (Exchange((before, after), row["response"]),), **fields))
    config, at = builder.family.config, context.index(AUDIO)
    clip = [config.audio_token_id] * builder.audio_tokens(soundfile.info(row["audio"]).frames)
    if config.model_type == "gemma3n":  # its projector embeds this token
        clip[-1] = config.eoa_token_id
    return context[:at] + clip + context[at + 1 :], targets


def stock_ids(name, folder, row):
    given = native_models.inputs(name, folder, row)
    ids, is_target = given["input_ids"][0], given["labels"][0] >= 0
    return ids[~is_target].tolist(), ids[is_target].tolist()


@pytest.mark.parametrize("name", replicas.REPLICAS)
def test_a_row_has_the_stock_processors_tokens(replica, assets, name):
    builder, stock = ModelBuilder(ModelSpec(pretrained=str(replica(name))), None), name.removesuffix("_original")
    for at, prompt in enumerate(PROMPTS):
        if not (name.startswith("qwen3_asr") and "<audio>" in prompt):
            row = {"audio": assets / f"{at}.wav", "prompt": prompt, "response": "two low tones"}
            assert trained_ids(builder, row) == stock_ids(stock, replica(stock), row), prompt


@pytest.mark.parametrize("name", ["gemma3n", "gemma4", "glmasr", "granite_speech"])
def test_a_clip_of_any_length_gives_the_stock_models_audio_tokens(replica, tmp_path, name):
    folder, seen = replica(name), []
    builder, stock = ModelBuilder(ModelSpec(pretrained=str(folder)), None), native_models.load(name, folder)
    encoder, projector = (
        builder.build_frozen(torch.float32, torch.device("cpu")),
        builder.family.projector(64, weights=True),
    )
    stock.model.language_model.register_forward_pre_hook(lambda _, __, it: seen.append(it), with_kwargs=True)
    noise = torch.randn(20_000, generator=torch.manual_seed(0)).numpy() / 10
    lengths = [1280, 1281, 1440, 2559, 2561, 4799, 4800, 9601, 20_000]
    clips = builder.clips_from_waves([noise[:length] for length in [1, *lengths]])
    tiniest, *encoded = encoder(clips.values, clips.samples)
    assert builder.audio_tokens(1) > 0
    assert tiniest.isfinite().all()
    for length, frames in zip(lengths, encoded, strict=True):
        soundfile.write(tmp_path / "a.wav", noise[:length], 16_000, "FLOAT")
        given = native_models.prompt_inputs(name, folder, {"audio": tmp_path / "a.wav", "prompt": "a"})
        stock(**given)
        ids = given["input_ids"][0]
        is_audio = (ids == stock.config.audio_token_id) | (ids == stock.config.eoa_token_id if name == "gemma3n" else 0)
        tokens = projector(frames[None, : builder.encoder.frames(length)])[0]
        torch.testing.assert_close(tokens, seen[-1]["inputs_embeds"][0, is_audio.bool()], rtol=0, atol=2e-4)


def test_voxtral_transcribes_in_the_rows_language_or_the_stages(replica, assets):
    folder, row = replica("voxtral"), {"audio": assets / "0.wav", "prompt": "", "response": "low"}
    builder = ModelBuilder(ModelSpec(pretrained=str(folder), language="German"), None)
    for named, code in {None: "de", "sv-SE": "sv", "EN": "en"}.items():
        assert trained_ids(builder, row, language=named) == stock_ids("voxtral", folder, row | {"language": code})
    with pytest.raises(BadRowError, match="`Elvish` is not a two-letter code"):
        trained_ids(builder, row, language="Elvish")
    with pytest.raises(LowresError, match="`Elvish` is not a two-letter code"):
        _ = ModelBuilder(ModelSpec(pretrained=str(folder), language="Elvish"), None).chat


def test_a_template_without_an_end_of_turn_gets_one_after_every_answer(replica):
    chat = ModelBuilder(ModelSpec(pretrained=str(replica("granite_speech"))), None).chat
    pieces = chat.pieces([Exchange(("a",), "low"), Exchange(("b",), "high")])
    expected = ["USER: a\n ASSISTANT:", "low<|endoftext|>", "USER: b\n ASSISTANT:", "high<|endoftext|>"]
    assert list(map(chat.spell, pieces)) == expected


def test_what_gemma_cannot_take_is_refused(replica, tmp_path):
    spec = ModelSpec(pretrained=str(replica("gemma4")), new_tokens=["<unused0>"])
    assert ModelBuilder(spec, None).new_tokens.ids
    with pytest.raises(LowresError, match="per-layer embeddings have no rows"):
        _ = ModelBuilder(spec.changed(new_tokens=["[laugh]"]), None).new_tokens
    config = json.loads((replica("gemma4") / "config.json").read_text())
    tiny.write_rows(tmp_path / "config.json", [config | {"audio_config": None}])
    with pytest.raises(LowresError, match="has no audio encoder"):
        ModelBuilder(ModelSpec(pretrained=str(tmp_path)), None)


@pytest.mark.parametrize("name", ["gemma3n", "gemma4", "glmasr", "granite_speech_3"])
def test_a_quantized_llm_has_the_planned_layers_and_nearly_the_same_loss(replica, name):
    builder, losses = ModelBuilder(ModelSpec(pretrained=str(replica(name))), LoraSpec()), []
    with torch.device("meta"):
        planned = {
            it for it, layer in builder.llm.meta_model(torch.float32).named_modules() if hasattr(layer, QUANTIZABLE)
        }
    assert not any("altup" in it or "laurel" in it for it in planned)
    for way in ({}, {"quantization": "int8"}, {"quantization": "nf4"}, {"quantization": "nf4", "layer_streaming": 1}):
        settings = Settings(device="cpu", **way)
        model = builder.build(settings, ["llm"], 0, torch.device("cpu"))
        weights = {it: type(weight).__name__ for it, weight in by_stored_name(model.llm).items()}
        assert {it.removesuffix(".weight") for it in weights if weights[it] != "Parameter"} == (
            planned if way else set()
        )
        clips = builder.clips_from_waves([tiny.tone(0.5)])
        losses.append(model.eval()(builder.batch(clips, 0, [([0], [[5, AUDIO], list(range(9, 49))])], settings)).item())
    assert losses[1:] == pytest.approx(losses[:1] * 3, rel=0.03)
    assert losses[2] == pytest.approx(losses[3], rel=1e-5)


def test_a_plan_says_what_gemma_3n_cannot_take(project, replica):
    keys = {"pretrained": str(replica("gemma3n")), "encoder": None, "llm": None, "projector": {"stack": 5}}
    stage = project.stage(model=keys, data={"max_tokens": 80})
    notes = "\n".join(project.plan(stage, profile="1x32g-v100", quantization="nf4", **FIXED).notes)
    assert "Gemma 3n's activations overflow in fp16" in notes
    assert "per-layer embeddings take" in notes
    assert not list(ModelBuilder(ModelSpec(**keys), None).llm.notes(Settings(device="cuda", dtype="bf16")))


def test_voxtral_trains_and_answers_in_transcription_mode(project, replica):
    folder = replica("voxtral")
    rows = [
        {"audio": str(project.assets / "0.wav"), "prompt": "", "response": "low", "language": it} for it in ("de", "sv")
    ]
    data = tiny.write_rows(project.folder / "rows.jsonl", [rows[0] | {"language": None}, rows[1]])
    keys = {"pretrained": str(folder), "encoder": None, "llm": None, "projector": {"stack": 5}, "language": "de"}
    stage = project.stage(model=keys, data={"train": str(data)}, max_steps=1, learning_rate=1e-9)
    plan = project.plan(stage, **FIXED)
    output, stock = launch_together([plan]), native_models.Stock("voxtral", folder, {}, 16)
    assert plan.run.finished, output
    totals, counts = zip(*map(stock.summed_loss, rows), strict=True)
    assert log_lines(plan.run.path)[0]["loss"] == pytest.approx(sum(totals).item() / sum(counts), rel=1e-5)
    generate(plan.run.path, [data], output=project.folder / "answers.jsonl", max_new_tokens=6)
    answers = [json.loads(it)["prediction"] for it in (project.folder / "answers.jsonl").read_text().splitlines()]
    assert all(stock.answer(row, 40).startswith(it.rstrip("\ufffd")) for row, it in zip(rows, answers, strict=True))
    with warnings.catch_warnings(action="ignore"):
        model = lowres.load(plan.run.path)
        assert model.generate(rows[1]["audio"], language="Swedish", max_new_tokens=6) == answers[1] != answers[0]
    with pytest.raises(LowresError, match="takes no prompt"):
        model.generate(rows[0]["audio"], "Pitch?")
