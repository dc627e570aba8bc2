"""LTU-AS answers with the spoken words as its input."""

import pytest
import soundfile
import torch
import transformers as hf

import lowres
from lowres.cli.export import export
from lowres.cli.generate import generate
from lowres.errors import LowresError
from lowres.inference.transcripts import as_input
from lowres.run.folder import ModelRecord, read_stored
from lowres.train.weights import write_final
from tests.support import tiny, tiny_whisper
from tests.support.project import FIXED, REPOSITORY, Project

pytestmark = pytest.mark.filterwarnings("ignore:the answer was cut", "ignore:the clip lasts")
ASKED = "### Instruction:\nPitch?\n\n{}### Response:\n"


def save_whisper(folder, seed):
    """A random Whisper that is sure of its words, so that for a plain tone it neither skips a window nor samples."""
    model = hf.WhisperForConditionalGeneration.from_pretrained(tiny_whisper.save(folder, max_target_positions=32))
    torch.manual_seed(seed)
    model.model.decoder.layer_norm.weight.data.normal_(0, 30)
    model.save_pretrained(folder)
    return folder


def stock_transcript(folder, wave):
    model, words = hf.WhisperForConditionalGeneration.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    ids = words.get_vocab()
    model.generation_config.lang_to_id = {
        f"<|{code}|>": ids[f"<|{code}|>"] for code in list(tiny_whisper.LANGUAGES)[:99]
    }
    model.generation_config.task_to_id = {"transcribe": ids["<|transcribe|>"]}
    model.generation_config.no_timestamps_token_id = ids["<|notimestamps|>"]
    mels = hf.AutoFeatureExtractor.from_pretrained(folder)(wave, sampling_rate=16_000, return_tensors="pt")
    options = {"return_timestamps": True, "condition_on_prev_tokens": True, "max_new_tokens": 13}
    tokens = model.generate(mels.input_features, task="transcribe", **options)[0]
    return words.backend_tokenizer.decode([it for it in tokens.tolist() if it < words.eos_token_id]).strip()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    """Runs whose rows had inputs or none. Only their records matter here, so they are not trained."""
    project = Project(tmp_path_factory.mktemp("transcripts"), assets)
    whisper, found = save_whisper(project.folder / "whisper", 0), {}
    for name, spoken in {"spoken": "low", "silent": ""}.items():
        rows = [
            {"audio_id": str(assets / "0.wav"), "instruction": "a", "input": it, "output": "b"} for it in ("", spoken)
        ]
        data = {"train": str(tiny.write_rows(project.folder / f"{name}.json", rows)), "max_seconds": 0.8}
        model = {"architecture": "ltu-as", "projector": {"stack": 5}}
        plan = project.plan(
            project.stage(name, encoder=whisper, model=model, data=data | {"too_long": "truncate"}), **FIXED
        )
        write_final(plan.run, plan.record, {}, {})
        found[name] = plan.run.path
    return found | {"whisper": whisper}


@pytest.fixture
def prompts():
    """The text of each row that the LLM is given."""
    seen = []

    def record(module, given):
        if type(module).__name__ == "ComposedModel":
            rows = zip(given[0].rows.input_ids, given[0].lengths, strict=True)
            seen.extend(tiny.tokenizer().decode(ids[2:length]) for ids, length in rows)  # after two audio tokens

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield seen


def asked(spoken):
    return ASKED.format(f"### Input:\n{spoken}\n\n" if spoken else "")


def test_the_input_is_whispers_transcript_only_if_the_run_was_trained_with_inputs(runs, prompts, tmp_path):
    wave, other = tiny.tone(1.0), save_whisper(tmp_path / "other", 1)
    own, others = stock_transcript(runs["whisper"], wave), stock_transcript(other, wave)
    assert len({own, others, ""}) == 3
    export(runs["spoken"], tmp_path / "export", False)
    spoken, silent, exported = map(lowres.load, (runs["spoken"], runs["silent"], tmp_path / "export"))
    cases = [
        (spoken, {}, own),
        (exported, {}, own),
        (spoken, {"input": "two tones"}, "two tones"),
        (spoken, {"input": ""}, ""),
        (spoken, {"transcriber": str(other)}, others),
        (silent, {}, ""),
        (silent, {"transcriber": str(runs["whisper"])}, own),
    ]
    state = torch.get_rng_state()
    for model, options, expected in cases:
        model.generate(wave, "Pitch?", max_new_tokens=1, **options)
        assert prompts.pop() == asked(expected), options
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(LowresError, match="llama is not a Whisper"):
        spoken.generate(
            wave, "Pitch?", transcriber=str(read_stored(ModelRecord, runs["spoken"] / "final/model.json").model.llm)
        )
    with pytest.raises(LowresError, match="nothing is left for `transcriber`"):
        spoken.generate(wave, "Pitch?", transcriber=str(other), input="")


@pytest.mark.parametrize("keys", [("audio_id", "instruction"), ("audio", "prompt")])
def test_a_rows_own_input_wins_even_if_it_is_empty(runs, prompts, tmp_path, capsys, keys):
    soundfile.write(tmp_path / "a.wav", tiny.tone(1.0), 16_000, "FLOAT")
    row = dict(zip(keys, (str(tmp_path / "a.wav"), "Pitch?"), strict=True))
    manifest = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"input": "high"}, row | {"input": ""}, row])
    generate(runs["spoken"], [manifest], max_new_tokens=1)
    assert prompts == list(map(asked, ["high", "", stock_transcript(runs["whisper"], tiny.tone(1.0))]))
    notes = capsys.readouterr().err
    assert "its transcript by" in notes
    assert "`input`" not in notes
    generate(runs["spoken"], [manifest], max_new_tokens=1, spoken="low")
    assert prompts[3:] == list(map(asked, ["high", "", "low"]))


def test_other_models_refuse_an_input(project):
    plan = project.plan(project.stage(), **FIXED)
    write_final(plan.run, plan.record, {}, {})
    with pytest.raises(LowresError, match="only for LTU-AS"):
        generate(plan.run.path, [project.assets / "0.wav"], prompt="", spoken="low")


@pytest.mark.slow
@pytest.mark.parametrize("cap", ["", "1MiB"])
def test_on_a_gpu_whisper_moves_to_the_cpu_if_it_does_not_fit(runs, project, gpu, cap):
    soundfile.write(project.folder / "a.wav", tiny.tone(1.0), 16_000, "FLOAT")
    command = "generate", runs["spoken"], "a.wav", "--prompt", "Pitch?", "--max-new-tokens", 4
    done = project.lowres(*command, variables=gpu("h100-80g") | {"LOWRES_MEMORY_CAP": cap})
    assert ("transcribes on the CPU" in done.stderr) == bool(cap)
    assert done.stdout == project.lowres(*command, "--cpu").stdout


def test_whispers_sign_off_is_removed():
    assert [as_input(it) for it in (" Thanks for watching!", " Hi. THANK YOU FOR WATCHING.")] == ["", "Hi."]


def test_a_record_of_version_5_opens():
    record = read_stored(ModelRecord, REPOSITORY / "tests" / "fixtures" / "transcript-v5" / "model.json")
    assert (record.format_version, record.needs_transcript) == (5, True)
