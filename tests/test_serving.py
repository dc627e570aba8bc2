"""Exports against their servers: llama.cpp itself, and for vLLM the stock modules that its classes copy."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache

import pytest
import soundfile
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import lowres
from lowres.cli.export import export
from lowres.config.settings import Settings
from lowres.config.stage import LoraSpec, ModelSpec, ProjectorSpec
from lowres.data.rows import Exchange
from lowres.errors import LowresError
from lowres.inference.export.chat_template import served_template
from lowres.inference.export.model_card import native_card
from lowres.inference.export.native_servers import NATIVE_SERVING, Serving
from lowres.models.chat import ChatFormat
from lowres.models.chat_rendering import JinjaTemplate, Renderer
from lowres.models.chat_template import read_chat_spec
from lowres.models.families.composed import Composed
from lowres.models.families.registry import NATIVE
from lowres.models.model_builder import ModelBuilder
from lowres.models.pretrained import Pretrained
from lowres.run.folder import ModelRecord
from tests.support import native_models, oracle, replicas, served_models, tiny
from tests.support.families import ALL_PARTS, three_rows, trained_stock
from tests.support.hub import COMMIT
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, final_weights, log_lines, set_flags
from tests.support.selection import slow_unless
from tests.support.served_models import END, PROMPT, save_clip, save_run
from tests.support.templates import THINKING

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-mtmd-cli"), reason="llama.cpp is not installed")
ULTRAVOX = {"type": "ultravox", "stack": 100}
SYSTEM = 'Say "it" }} {% in \\ é\n'
TOKENS = 8


@pytest.fixture(scope="module")
def model_of(tmp_path_factory, assets):
    """Gives the keys of `model` for one of the LLMs."""
    folder = tmp_path_factory.mktemp("served")
    encoder = served_models.save_encoder(folder / "whisper", assets)
    llm = cache(lambda name: served_models.save_llm(folder / name, name))
    return lambda name, **keys: {"encoder": str(encoder), "llm": str(llm(name)), "projector": ULTRAVOX} | keys


def exported(run, kind):
    export(run, run / kind, kind=kind)
    return run / kind


def answers(run, clips, prompt=PROMPT):
    with warnings.catch_warnings(action="ignore"):
        return lowres.load(run).generate(clips, prompt, max_new_tokens=TOKENS)


def by_the_card(folder, clip, flags=""):
    """Run the model card's own command in a shell."""
    (command,) = re.findall(r"^    (llama-mtmd-cli .*)", (folder / "README.md").read_text(), re.M)
    shutil.copy(clip, folder / "clip.wav")
    command += f" --predict {TOKENS} --threads 1 --no-warmup --ctx-size 256 {flags}"
    for attempt in range(50):
        done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        # On a busy machine it may exit before it has printed all, and then looks as if its answer were empty.
        if done.stdout.endswith("\n\n") and (done.stdout.strip() or attempt >= 8):
            return done.stdout.strip()
    pytest.fail("llama-mtmd-cli never printed a whole answer")


@needs_llama_cpp
@pytest.mark.parametrize("llm", slow_unless(["llama3", "mistral", "qwen2", "qwen3"], served_models.LLMS))
def test_llama_cpp_gives_the_runs_answers(model_of, tmp_path, llm):
    keys = {"llama3": {"new_tokens": ["[laugh]"]}, "mistral": {"new_tokens": ["[laugh]"], "system_prompt": SYSTEM}}
    lora = LoraSpec(rank=2) if llm == "qwen2" else None
    run = save_run(tmp_path / "run", model_of(llm, **keys.get(llm, {})), encoder_lora=lora)
    # The second is so quiet that llama.cpp's floor under the spectrogram decides its features.
    clips = [save_clip(tmp_path / "loud.wav", 25, 500), save_clip(tmp_path / "quiet.wav", 9, 3000, volume=1e-3)]
    folder, expected = exported(run, "gguf"), answers(run, clips)
    assert {path.name for path in folder.iterdir()} == {"README.md", "model.gguf", "mmproj.gguf"}
    assert len(set(expected)) == 2, "the clip does not matter, so agreeing shows too little"
    assert [by_the_card(folder, clip) for clip in clips] == expected


@needs_llama_cpp
def test_llama_cpp_takes_another_system_prompt_and_stops_at_the_end_of_a_turn(model_of, tmp_path):
    run, other = (
        save_run(tmp_path / name, model_of("llama3", system_prompt=name), train=["llm"]) for name in ("low", "high")
    )
    folder, clip = exported(run, "gguf"), save_clip(tmp_path / "a.wav", 1, 500)
    assert [by_the_card(folder, clip, "--system-prompt high")] == answers(other, [clip]) != answers(run, [clip])
    end = hf.AutoTokenizer.from_pretrained(model_of("llama3")["llm"]).convert_tokens_to_ids(END)
    assert by_the_card(folder, clip, f"--logit-bias {end}+100") == ""


@pytest.mark.parametrize("system", [None, SYSTEM])
def test_the_served_template_prints_a_conversation_as_the_llms_own_does(model_of, system):
    chat = ModelBuilder(ModelSpec(**model_of("llama3", system_prompt=system)), None).chat.spec
    served, own = Renderer(JinjaTemplate(source=served_template(chat), variables={})), Renderer(chat.jinja)
    turns = [("user", "a"), ("assistant", "b"), ("user", "c")]
    for given in ([], [("system", "mine")]):
        trained = own.render([*(given or [("system", system)] * bool(system)), *turns, ("assistant", "ANSWER")])
        assert served.render([*given, *turns], asks=True) == trained.partition(" ANSWER")[0]


def logits_as_in_vllm(folder, clip):
    """What UltravoxModel computes, from the folder alone."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    audio, text = hf.WhisperConfig(**config["audio_config"]), hf.AutoConfig.for_model(**config["text_config"])
    stack = ProjectorSpec(type="ultravox", stack=config["stack_factor"])
    model = torch.nn.ModuleDict(
        {
            "audio_tower": WhisperEncoder(audio),
            "multi_modal_projector": oracle.Projector(stack, audio.d_model, config["hidden_size"] // 2),
            "language_model": getattr(hf, text.architectures[0])(text),
        }
    ).eval()
    tied = ["language_model.lm_head.weight"] * config["tie_word_embeddings"]
    assert tuple(model.load_state_dict(tensors, strict=False)) == (tied, [])
    processor = hf.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    messages = [{"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": PROMPT}]}]
    prompt = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    wave = soundfile.read(clip, dtype="float32")[0]
    given = processor(text=prompt, audios=[wave], sampling_rate=16_000, include_audio_num_chunks=True)
    assert isinstance(processor.audio_processor, hf.WhisperFeatureExtractor)
    assert given.audio_num_chunks.tolist() == [len(given.audio_values)]
    tower, tokens = model.audio_tower, []
    for mels, length, count in zip(given.audio_values, given.audio_lens, given.audio_token_len, strict=True):
        audio.max_source_positions = int(length) // 2
        tower.embed_positions = torch.nn.Embedding.from_pretrained(tower.embed_positions.weight[: length // 2])
        tokens.append(model.multi_modal_projector(tower(mels[None, :, :length]).last_hidden_state[0])[:count])
    is_audio = given.input_ids == config["audio_token_index"]
    embeddings = model.language_model.get_input_embeddings()(given.input_ids * ~is_audio)
    embeddings[is_audio] = torch.cat(tokens)
    return model.language_model(inputs_embeds=embeddings).logits[0, -1]


@pytest.mark.parametrize(("llm", "window"), [("mistral", "trim"), ("smollm", "full")])
def test_the_folder_for_vllm_computes_the_run(model_of, tmp_path, monkeypatch, llm, window):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = save_run(tmp_path / "run", model_of(llm, encoder_window=window, new_tokens=["[laugh]"], system_prompt=SYSTEM))
    folder, clip = exported(run, "vllm"), save_clip(tmp_path / "a.wav", 4.51, 700, volume=1e-2)
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: seen.append(getattr(call[2], "logits", 0))):
        answers(run, [clip])
    first = next(logits for logits in seen if torch.is_tensor(logits))
    torch.testing.assert_close(logits_as_in_vllm(folder, clip), first[0, -1], rtol=0, atol=1e-4)
    stops = hf.AutoTokenizer.from_pretrained(folder).decode(hf.GenerationConfig.from_pretrained(folder).eos_token_id)
    assert re.findall("<.*?>", stops) == ["</s>", END if llm == "mistral" else "<|im_end|>"]
    assert "vllm serve" in (folder / "README.md").read_text()
    assert not any(str(tmp_path.parent) in path.read_text() for path in folder.glob("*.json"))


def test_the_ultravox_projector_trains_as_the_plain_loop_does(project):
    rows = three_rows(project.assets)
    data = {"train": str(tiny.write_rows(project.folder / "rows.jsonl", rows))}
    keys = {"model": {"projector": {"type": "ultravox", "stack": 5}}, "max_steps": 2, "schedule": "constant"}
    plan = project.plan(project.stage(data=data, **keys | ALL_PARTS), optimizer="sgd", **FIXED)
    output = launch_together([plan])
    assert plan.run.finished, output
    stock, _, norms = trained_stock(plan, "whisper", rows)
    assert [line["grad_norm"] for line in log_lines(plan.run.path)] == pytest.approx(norms, rel=1e-4)
    expected = {name: value.detach() for name, value in stock.parameters.items()}
    torch.testing.assert_close(final_weights(plan.run.path), expected, rtol=0, atol=1e-5)
    assert [note for note in plan.notes if note.startswith("no export as gguf: llama.cpp's Whisper has a window")]


def test_the_plan_and_the_export_give_one_reason(model_of, assets, tmp_path):
    other = shutil.copytree(model_of("llama3")["llm"], tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace("{1,3}", "{1,2}"))
    linear = served_models.save_llm(tmp_path / "linear", "qwen3", rope_parameters={"rope_type": "linear", "factor": 2})
    cases = [
        ({"projector": {"type": "mlp"}}, "gguf or vllm", "`model.projector.type: ultravox`"),
        ({"encoder": str(assets / "wav2vec2")}, "gguf or vllm", "not Whisper"),
        ({"llm": str(assets / "gpt2")}, "gguf or vllm", "`gpt2` LLM"),
        ({"projector": ULTRAVOX | {"stack": 8}}, "gguf or vllm", "`model.projector.stack: 10`"),
        ({"encoder_window": "trim"}, "gguf", "`model.encoder_window: full`"),
        ({"llm": str(linear)}, "gguf", "`linear` rope scaling"),
        ({"llm": str(other.parent)}, "gguf", "tokenizer"),
    ]
    for number, (keys, kinds, words) in enumerate(cases):
        (note,) = Composed(spec := ModelSpec(**model_of("llama3", **keys))).notes(Settings(device="cpu"))
        assert note.startswith(f"no export as {kinds}: ")
        assert words in note
        run = save_run(tmp_path / str(number), spec.model_dump(), train=["projector"], lora=None)
        for kind in kinds.split(" or "):
            with pytest.raises(LowresError) as refusal:
                exported(run, kind)
            assert refusal.value.problem.partition(": ")[2] in note
            assert refusal.value.fix.removesuffix(", and train again") in note
            assert not (run / kind).exists()
    assert not list(Composed(ModelSpec(**model_of("llama3"))).notes(Settings(device="cpu")))
    other.unlink()  # a dry run without data needs only the configs
    assert not list(Composed(ModelSpec(**model_of("llama3", llm=str(other.parent)))).notes(Settings(device="cpu")))


def test_gguf_needs_its_library_and_a_quantized_run_gets_a_note(model_of, tmp_path, monkeypatch, capsys):
    run = save_run(tmp_path / "run", model_of("qwen2"), train=["projector"], lora=None, quantization="nf4")
    exported(run, "vllm")
    assert "trained in nf4" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(LowresError, match="pip install gguf"):
        exported(run, "gguf")


def test_a_composed_models_merged_llm_stops_at_the_end_of_a_turn(model_of, tmp_path):
    export(save_run(tmp_path / "run", model_of("llama3"), train=["llm"]), tmp_path / "merged", merge=True)
    stops = hf.GenerationConfig.from_pretrained(tmp_path / "merged/llm").eos_token_id
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "merged/llm").convert_ids_to_tokens(stops) == ["</s>", END]


def native_run(tmp_path, family):
    base = replicas.save(family, tmp_path / "base")
    return base, save_run(tmp_path / "run", {"pretrained": str(base)}, train=["projector", "llm"])


def test_every_native_family_has_its_row():
    assert NATIVE.keys() - NATIVE_SERVING.keys() == {"qwen2_5_omni"}  # it is exported as its thinker


# The beginnings of the tensors' names that vLLM's class, or its `hf_to_vllm_mapper`, has a place for.
_PLAIN = r"audio_tower\.|multi_modal_projector\.|language_model\.(model|lm_head)\.(?!model)"
_GEMMA = r"model\.(language_model|(audio|vision)_tower|embed_(audio|vision))\."
VLLM_NAMES = {
    "qwen2_audio": _PLAIN,
    "audioflamingo3": _PLAIN,
    "qwen3_asr": r"model\.(audio_tower|language_model|multi_modal_projector)\.",
    "glmasr": _PLAIN,
    "gemma3n": _GEMMA,
    "gemma4": _GEMMA,
    "granite_speech_3": r"(encoder|projector|language_model\.(model\.(layers|norm|embed_tokens)|lm_head))\.",
    "qwen2_5_omni": r"thinker\.(audio_tower|visual|lm_head|model\.(layers|norm|embed_tokens))\.",
}


@pytest.mark.parametrize("family", slow_unless(["qwen2_5_omni"], VLLM_NAMES))
def test_a_merged_native_model_stops_and_has_vllms_names(tmp_path, family):
    _, run = native_run(tmp_path, family)
    export(run, folder := tmp_path / "merged", merge=True)
    end = hf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(native_models.end_of_turn(family, folder))
    assert end in native_models.load(family, folder).generation_config.eos_token_id
    assert [name for name in load_file(folder / "model.safetensors") if not re.match(VLLM_NAMES[family], name)] == []
    assert "vllm serve FOLDER" in (folder / "README.md").read_text()
    with pytest.raises(LowresError, match="only for a composed model"):
        exported(run, "gguf")


def test_voxtral_has_mistrals_names_and_config_only_for_vllm(tmp_path):
    base, run = native_run(tmp_path, "voxtral")
    (base / "params.json").unlink(missing_ok=True)
    with pytest.raises(LowresError, match=r"params\.json"):
        exported(run, "vllm")
    for name in {"params.json", "tekken.json"} - {path.name for path in base.iterdir()}:
        (base / name).write_text("{}")
    export(run, merged := tmp_path / "merged", merge=True)
    folder, stock = exported(run, "vllm"), native_models.load("voxtral", merged)
    assert [(it / "params.json").exists() for it in (merged, folder)] == [False, True]
    tensors = load_file(folder / "consolidated.safetensors")
    layer = r"layers\.\d+\.(attention\.w[qkvo]|attention_norm|ffn_norm|feed_forward\.w[123])"
    encoder = rf"whisper_encoder\.(conv_layers\.[01]|transformer\.(norm|{layer}))"
    audio = rf"mm_whisper_embeddings\.(tok_embeddings|audio_language_projection\.[02]|{encoder})"
    assert [name for name in tensors if not re.fullmatch(rf"({audio}|{layer}|norm|output)\.(weight|bias)", name)] == []
    assert len(tensors) == len(stock.state_dict()) - 1  # the table of positions
    own, width = stock.model.language_model.layers[1], stock.config.text_config.head_dim
    assert torch.equal(tensors["layers.1.feed_forward.w3.weight"], own.mlp.up_proj.weight)
    # Mistral's rotary embedding pairs neighbouring rows, and transformers' pairs rows half a head apart.
    rows = own.self_attn.k_proj.weight[[width, width + width // 2, width + 1]]
    assert torch.equal(tensors["layers.1.attention.wk.weight"][width : width + 3], rows)


@pytest.mark.slow
def test_an_export_after_a_fetch_needs_no_network_and_has_the_licence(project, hub):
    environment, asked = hub
    repository = shutil.copytree(project.assets / "llama", project.folder / COMMIT / "llama")
    for name in ("LICENSE", "README.md", "modeling.py"):
        (repository / name).write_text(name)
    stage = project.stage(model={"llm": "lab/llama"}, max_steps=1)
    project.lowres("fetch", stage, env=environment)
    asked.clear()
    project.lowres("launch", "--profile=cpu", *set_flags(**FIXED), stage, env=environment)
    project.lowres("export", "runs/stage", "exported", "--merge", env=environment | {"HF_HUB_OFFLINE": "1"})
    assert asked == []
    assert (project.folder / "exported/llm/LICENSE").read_text() == "LICENSE"


def test_a_served_thinking_template_asks_with_the_tokens_of_training(tmp_path):
    (tokenizer := tiny.tokenizer(THINKING["r1-distill"][0])).save_pretrained(tmp_path)
    chat = ChatFormat(read_chat_spec(Pretrained(str(tmp_path), "model.llm"), None))
    options = {"chat_template": served_template(chat.spec), "add_generation_prompt": True}
    served = tokenizer.apply_chat_template([{"role": "user", "content": "Pitch?"}], **options)["input_ids"]
    assert served == chat.pieces([Exchange(("Pitch?",), "low")])[0]


@pytest.mark.parametrize(("keys", "said"), [({"system_prompt": "Be brief."}, "Send the"), ({"language": "de"}, "mode")])
def test_a_native_models_card_has_what_each_request_needs(keys, said):
    record = ModelRecord(
        model=ModelSpec(pretrained="lab/a", **keys),
        dtype="fp32",
        quantization="none",
        prompt=None,
        max_tokens=9,
        learnt={},
    )
    card = native_card(record, "vllm", Serving(), merged=True)
    assert said in card
    assert json.dumps(*keys.values()) in card
