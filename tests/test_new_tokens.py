"""`model.new_tokens` trains what a plain loop over a resized stock model does, and tokens without rows are named."""

import json
import shutil
import warnings
from functools import partial

import peft
import pytest
import soundfile
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import lowres
from lowres.cli.export import export
from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.batches import Questions
from lowres.models.builders import builder_of, make_builder
from lowres.models.chat import AUDIO
from lowres.models.lora import by_stored_name
from lowres.run.folder import ModelRecord, read_stored
from lowres.tasks.registry import open_built_in
from tests.support import families, native_models, oracle, tiny, tiny_whisper
from tests.support.against_plain_loop import NF4
from tests.support.hub import COMMIT
from tests.support.many_plans import launch_together
from tests.support.on_gpu import gpu_profile, launch_on
from tests.support.project import FIXED, REPOSITORY, Project, final_weights, log_lines, merged
from tests.support.selection import selected_parameters, slow_unless

TOKENS = ["[laugh]", "<|im_start|>", "<ŋ>"]
RESPONSES = ["low [laugh]", "[laugh] high<ŋ>", "<|im_start|>two low tones", "high"]
ZERO = {stage: {"devices": 2, "zero_stage": stage} for stage in range(4)}
# The stage's keys, and the profile's. GPT-2 is tied, and Phi's head has a bias. Cohere has no chunked head.
CASES = {
    "llama": ({"lora": {"targets": "all-linear"}}, {"gradient_checkpointing": True}),
    "frozen-gemma": ({"llm": "gemma2", "train": ["projector"]}, {}),
    "full-gpt2": ({"llm": "gpt2"}, {"tuning": "full"}),
    "cohere": ({"llm": "cohere"}, {}),
    "whisper": ({}, {}),
    "phi": ({"llm": "phi"}, {"packing": False}),
    "streamed": ({}, {"layer_streaming": True}),
    "ddp": ({}, ZERO[0]),
    **{f"zero{stage}": ({}, ZERO[stage]) for stage in (1, 2, 3)},
    "zero3-gpt2": ({"llm": "gpt2"}, ZERO[3]),
    "zero3-cohere": ({"llm": "cohere"}, ZERO[3]),
    "zero3-full": ({}, ZERO[3] | {"tuning": "full"}),
    "whisper-zero3": ({}, ZERO[3]),
    "whisper-streamed": ({}, {"layer_streaming": True}),
}
QUICK = list(CASES)[:5]


@pytest.fixture(scope="module")
def project(tmp_path_factory, assets):
    folder = tmp_path_factory.mktemp("tokens")
    for name in ("llama", "gpt2", "whisper", tiny_whisper.FOLDER):
        (folder / name).symlink_to(assets / name)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 320, "initializer_range": 0.1}
    sizes |= {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    for name in ("gemma2", "cohere", "phi"):
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes))
        if model.lm_head.bias is not None:
            model.lm_head.bias.data.normal_()
        model.save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    rows = [
        {"audio": str(assets / f"{at}.wav"), "prompt": "Pitch? [laugh]", "response": RESPONSES[at % 4]}
        for at in range(7)
    ]
    tiny.write_rows(folder / "train.jsonl", rows)
    tiny.write_rows(folder / "eval.jsonl", rows[:1])
    return Project(folder, folder)


def stage_of(project, name, tokens=TOKENS, **keys):
    own = tiny_whisper.keys(project.folder / tiny_whisper.FOLDER) if name.startswith("whisper") else {}
    return project.stage(name, **merged(own | {"max_steps": 2}, merged({"model": {"new_tokens": tokens}}, keys)))


def first_row(project):
    return json.loads((project.folder / "eval.jsonl").read_text())


@pytest.fixture(scope="module")
def runs(project, request):
    def plan(case):
        keys, settings = CASES[case]
        answers = {"data": {"eval": "eval.jsonl", "max_tokens": 36}, "eval": {"metrics": ["wer"]}}
        stage = stage_of(project, case, **keys | (answers if "zero3" in case else {}))
        return project.plan(stage, optimizer="sgd", **FIXED | settings)

    cases = {"llama", "full-gpt2", "whisper", *(given["case"] for given in selected_parameters(request))}
    plans, launches = {case: plan(case) for case in sorted(cases)}, {}
    for made in plans.values():
        launches.setdefault((made.world_size, made.zero_stage > 0), []).append(made)
    output = "".join(map(launch_together, launches.values()))

    def finished(case):
        assert plans[case].run.finished, output
        return plans[case]

    return finished


def resized(plan, folder):
    """Saves the stock model with the new tokens, as people do it by hand. Returns their ids."""
    spec = plan.stage.model
    if spec.pretrained:
        words = builder_of(plan.record).files.tokenizer
        model = hf.WhisperForConditionalGeneration.from_pretrained(spec.pretrained)
        known, new = words.convert_tokens_to_ids("<|endoftext|>"), words.convert_tokens_to_ids(TOKENS)
    else:
        words, model = hf.AutoTokenizer.from_pretrained(spec.llm), hf.AutoModelForCausalLM.from_pretrained(spec.llm)
        known = len(words)
        words.add_tokens(TOKENS[::2])
        model.resize_token_embeddings(len(words), mean_resizing=False)
        new = list(range(known, len(words)))
    for matrix in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        matrix.data[new] = matrix.data[:known].mean(0)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return words.convert_tokens_to_ids(TOKENS)


def plain_loop(plan, folder):
    ids, is_whisper = resized(plan, folder), bool(plan.stage.model.pretrained)
    stage = plan.stage.changed(model=plan.stage.model.changed(**{"pretrained" if is_whisper else "llm": str(folder)}))
    built = builder_of(plan.record).build(Settings(device="cpu"), stage.train, stage.seed, torch.device("cpu"))
    start = {name: it.detach() for name, it in by_stored_name(built).items() if ".lora_" in name or "projector" in name}
    if is_whisper:
        model, named = tiny_whisper.stock_model(stage, start)
        read, loss = partial(oracle.whisper_examples, stage, model), partial(oracle.whisper_loss, model)
    else:
        options = {"int8": {"load_in_8bit": True}, "nf4": NF4}.get(plan.quantization)
        model, projector, named = oracle.stock_model(
            stage, start, 32, plan.tuning, options and hf.BitsAndBytesConfig(**options)
        )
        model.train()  # otherwise NF4 computes in bf16 on some CPUs
        read, loss = partial(oracle.read_examples, stage), partial(oracle.mean_loss, model, projector)
    for matrix in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        if not matrix.requires_grad:
            mask = torch.zeros(len(matrix), 1).index_fill_(0, torch.tensor(ids), 1)
            matrix.requires_grad_().register_hook(mask.mul)
    return oracle.loop(stage.changed(data=stage.data.changed(eval=None)), start, named, read, loss, "sgd"), ids


def assert_as_plain_loop(plan, folder, tolerance=1e-5, norms=1e-4):
    expected, ids = plain_loop(plan, folder)
    assert [line["grad_norm"] for line in log_lines(plan.run.path)] == pytest.approx(expected.norms, rel=norms)
    weights = final_weights(plan.run.path)
    assert {int(name.rpartition(".")[2]) for name in weights if ".new_rows." in name} == set(ids)
    for name, value in weights.items():
        layer, is_row, number = name.partition(".new_rows.")
        theirs = expected.weights[f"{layer}.weight"][int(number)] if is_row else expected.weights[name]
        if len(theirs) > 320 and not is_row:  # the rows of the new tokens are saved apart
            others = sorted(set(range(320)) - set(ids))
            value, theirs = value[others], theirs[others]
        torch.testing.assert_close(value, theirs, atol=tolerance, rtol=0, msg=name)


@pytest.mark.parametrize("case", slow_unless(QUICK, CASES))
def test_training_is_that_of_a_resized_stock_model(runs, case, tmp_path):
    assert_as_plain_loop(runs(case), tmp_path)


@pytest.mark.slow
def test_on_a_simulated_gpu_in_each_precision(project, gpu, tmp_path):
    ways = {
        "gpu": gpu_profile(),
        "whisper-gpu": gpu_profile("fp16"),
        "gpu-nf4": gpu_profile("bf16", quantization="nf4", layer_streaming=True),
        "gpu-int8": gpu_profile("fp16", quantization="int8"),
    }
    plans = [
        project.plan(stage_of(project, name, learning_rate=0.01), **FIXED | settings) for name, settings in ways.items()
    ]
    finished = launch_on(gpu, plans, {name: {"ask": first_row(project) | {"prompt": "[laugh]"}} for name in ways})
    for plan, name in zip(plans, ways, strict=True):
        allowed = (1e-5, 1e-3) if name == "gpu" else (0.005, 0.08)
        assert_as_plain_loop(finished(plan), tmp_path / name, *allowed)


@pytest.mark.slow
def test_a_paused_run_resumes_with_its_rows(project, tmp_path):
    plan = project.plan(stage_of(project, "paused"), optimizer="sgd", **FIXED)
    launch_together([plan], extras={"paused": {"pause_after": 1}})
    assert not plan.run.finished
    output = launch_together([plan])
    assert plan.run.finished, output
    assert_as_plain_loop(plan, tmp_path)


def test_a_later_stage_keeps_its_rows_and_starts_more_from_the_tuned_embeddings(project, runs):
    parent = runs("full-gpt2").run.path
    stage = stage_of(
        project,
        "later",
        ["[cough]", "<|im_end|>", "<ŋ>"],
        llm="gpt2",
        init_from=str(parent),
        max_steps=1,
        learning_rate=1e-12,
    )
    plan = project.plan(stage, optimizer="sgd", **FIXED)
    assert plan.stage.model.new_tokens == [*TOKENS, "[cough]", "<|im_end|>"]
    output = launch_together([plan])
    assert plan.run.finished, output
    before, after, rows = final_weights(parent), final_weights(plan.run.path), "llm.transformer.wte.new_rows."
    matrix = before["llm.transformer.wte.weight"]
    expected = {320: before[f"{rows}320"], 321: before[f"{rows}321"], 322: matrix.mean(0), 2: matrix[2]}
    for number, row in expected.items():
        torch.testing.assert_close(after[f"{rows}{number}"], row, atol=1e-7, rtol=0)


def test_other_tokens_make_another_run(project, runs):
    runs("llama")
    stage = stage_of(project, "fewer", [], output_dir="runs/llama", **CASES["llama"][0])
    with pytest.raises(LowresError, match=r"`model.new_tokens` is \[\]"):
        project.plan(stage, dry_run=False, **FIXED)


def answer(folder, row, **options):
    with warnings.catch_warnings(action="ignore"):
        return lowres.load(folder).generate(row["audio"], **options, max_new_tokens=4)


def saying(run, number, folder):
    """A copy of a run in which this token's output row is far longer, so that a random model says it."""
    shutil.copytree(run, folder)
    weights = final_weights(folder)
    name = max((name for name in weights if name.endswith(f".new_rows.{number}")), key=lambda name: "lm_head" in name)
    for sign in (1, -1):
        weights[name] = sign * 100 * weights[name] / weights[name].norm()
        save_file(weights, folder / "final" / "weights.safetensors")
        yield folder


def test_a_composed_model_answers_with_them_and_so_do_its_exports(project, runs, tmp_path):
    ask = partial(answer, row=first_row(project), prompt="<|im_start|>[laugh]")
    run = next(it for it in saying(runs("llama").run.path, 320, tmp_path / "run") if "[laugh]" in ask(it))
    for merge in (False, True):
        export(run, tmp_path / str(merge), merge=merge)
        assert ask(tmp_path / str(merge)) == ask(run)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "True" / "llm")("[laugh]<ŋ>").input_ids == [320, 321]


def test_beam_search_knows_the_larger_vocabulary(runs):
    builder, settings = builder_of(runs("llama").record), Settings(device="cpu")
    model = builder.build(settings, (), 0, torch.device("cpu")).eval()
    rows = builder.batch(builder.dummy_clips(1, 1600, settings), 0, [([0], [[AUDIO, 320]])], settings)
    assert model(Questions(rows, [rows.input_ids.shape[1]], [3], [2], beams=2)).shape == (1, 3)
    assert builder.llm.rows == 320


def test_whisper_says_them_as_text_and_so_do_its_exports(project, runs, tmp_path):
    plan, row = runs("whisper"), first_row(project)
    number = builder_of(plan.record).new_tokens.ids[0]
    assert any("take the places of its rarest tokens" in note for note in plan.notes)
    run = next(it for it in saying(plan.run.path, number, tmp_path / "run") if "[laugh]" in answer(it, row))
    for merge in (False, True):
        export(run, folder := tmp_path / str(merge), merge=merge)
        model = hf.WhisperForConditionalGeneration.from_pretrained(folder if merge else plan.stage.model.pretrained)
        model = model if merge else peft.PeftModel.from_pretrained(model, folder)
        words, mels = (
            hf.AutoTokenizer.from_pretrained(folder),
            tiny_whisper.mels(model, soundfile.read(row["audio"])[0]),
        )
        config = hf.GenerationConfig.from_pretrained(folder)
        ids = model.generate(
            input_features=mels, generation_config=config, max_new_tokens=4, force_unique_generate_call=True
        )
        assert words.decode(ids[0], skip_special_tokens=True).strip() == answer(run, row)
        assert words("[laugh]", add_special_tokens=False).input_ids == [number]
    further = make_builder(ModelSpec(pretrained=str(folder), new_tokens=["[cough]"]), None, None)
    assert set(further.new_tokens.ids).isdisjoint(builder_of(plan.record).new_tokens.ids)
    again = project.plan(stage_of(project, "whisper-again", [], init_from=str(tmp_path / "False")), **FIXED)
    assert again.stage.model.new_tokens == TOKENS
    torch.testing.assert_close(final_weights(again.parent.path), final_weights(run), atol=0, rtol=0)


def test_whisper_keeps_every_other_id_and_can_still_spell_any_text(project):
    spec = ModelSpec(pretrained=str(project.folder / tiny_whisper.FOLDER))
    stock, one, three = (make_builder(spec.changed(new_tokens=TOKENS[:count]), None, None) for count in (0, 1, 3))
    ids, before, after = three.new_tokens.ids, stock.files.tokenizer.get_vocab(), three.files.tokenizer.get_vocab()
    assert ids[:1] == one.new_tokens.ids
    assert max(ids) < three.files.vocabulary.end
    assert {number for token, number in before.items() if after.get(token) != number} == set(ids)
    text = "".join(three.files.given_up)
    spelt = three.files.tokenizer(text, add_special_tokens=False).input_ids
    assert three.files.tokenizer.decode(spelt) == text
    assert not set(spelt) & set(ids)


@pytest.mark.parametrize("family", slow_unless(["qwen3_asr"], [it for it in families.NATIVE if "original" not in it]))
def test_a_native_models_exports_load_in_stock_transformers_and_peft(project, family, tmp_path):
    keys, row = families.save_model(family, tmp_path), first_row(project)
    base, spare = keys["model"]["pretrained"], ["<unused0>"] if "gemma" in family else ["[laugh]", "[INST]"]
    # Gemma's embeddings cannot grow.
    lists = {"spare": spare, "beyond": [f"<{number}>" for number in range(20) if "gemma" not in family] + spare}
    data = {"data": {"train": "eval.jsonl", "max_tokens": 80}, "learning_rate": 0.5}
    plans = [
        project.plan(stage_of(project, f"{family}-{name}", it, **keys, **data), optimizer="sgd", **FIXED)
        for name, it in lists.items()
    ]
    output = launch_together(plans)
    if family == "voxtral":
        with pytest.raises(LowresError, match=r"tekken\.json, which cannot hold"):
            export(plans[0].run.path, tmp_path / "refused", merge=True)
        return
    only_merged = family in ("glmasr", "granite_speech_3")
    for plan in [] if "gemma" in family else plans[not only_merged :]:
        with pytest.raises(LowresError, match="pass --merge"):
            export(plan.run.path, tmp_path / "refused")
    for plan, merge in [(plans[0], False), (plans[1], True)][only_merged:]:
        assert plan.run.finished, output
        export(plan.run.path, folder := tmp_path / str(merge), merge=merge)
        model = native_models.load(family, folder if merge else base)
        if not merge:
            model = peft.PeftModel.from_pretrained(model, folder)
            again = project.plan(stage_of(project, "again", [], **keys, **data, init_from=str(folder)), **FIXED)
            torch.testing.assert_close(final_weights(again.parent.path), final_weights(plan.run.path), atol=0, rtol=0)
            # The base model's processor, with the adapter's tokenizer.
            shutil.copytree(folder, folder := shutil.copytree(base, tmp_path / "processor"), dirs_exist_ok=True)
        task = open_built_in(plan.stage, plan.record.lora)
        ours, settings = task.build(Settings(device="cpu"), torch.device("cpu")), Settings(device="cpu")
        for name, value in final_weights(plan.run.path).items():
            by_stored_name(ours)[name].data = value
        batch = task.collate(task.read("train").index.take([0]), settings)
        loss = model(**native_models.inputs(family, folder, row)).loss.item()
        assert ours(batch).item() / len(batch.target_ids) == pytest.approx(loss, abs=1e-4)


def changed_llm(project, folder, tokens=(), template=tiny.CHATML, rows=None):
    shutil.copytree(project.folder / "llama", folder)
    words = tiny.tokenizer(template)
    words.add_tokens(list(tokens[:1]))
    words.add_tokens(list(tokens[1:]), special_tokens=True)
    words.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for number, value in (rows or {}).items():
        weights["lm_head.weight"][number] = value
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def read(project, tokens, **keys):
    return open_built_in(load_stage(stage_of(project, "read", tokens, **keys)).stage).read("train")


def test_tokens_without_rows_and_spelt_out_ones_are_named_and_listing_them_mends_it(project, tmp_path):
    llm = changed_llm(project, tmp_path / "llm", ["[laugh]", "<unused>", "<ŋ>"])
    data = read(project, [], llm=llm)
    assert "train.jsonl:1: its token `[laugh]` is beyond the LLM's embeddings; add it to" in str(data.refusal())
    data = read(project, ["[laugh]"], llm=llm)
    assert not data.refusal()
    assert "spelt out as ordinary text in 4 rows" in data.notes[-1]
    assert ":2: its text holds `<ŋ>`" in data.notes[-1]
    data = read(project, TOKENS, llm=llm)
    assert not data.notes
    assert [data.index.take([at])[0]["pieces"][1][place] for at, place in ((1, -2), (2, 0))] == [322, 1]

    llm = changed_llm(project, tmp_path / "other", ["<think>"], tiny.CHATML.replace("\n", "<think>"))
    with pytest.raises(LowresError, match="the chat template puts `<think>` in every row"):
        read(project, [], llm=llm)
    assert not read(project, ["<think>"], llm=llm).refusal()


@pytest.mark.parametrize(("tokens", "problem"), [(["[ä]"], "would decode it as"), (["a", "a"], "listed once")])
def test_a_token_that_cannot_work_is_refused(project, tokens, problem):
    with pytest.raises(LowresError, match=problem):
        read(project, tokens)


@pytest.mark.parametrize(("rows", "sign"), [({2: 0}, "it is zero"), ({2: 0.1, 319: 0.1001}, "the same as 1 other")])
def test_an_untrained_end_of_turn_row_gets_a_warning_while_it_is_frozen(project, tmp_path, rows, sign):
    def notes(llm, tokens=(), tuning="lora"):
        task = open_built_in(load_stage(stage_of(project, "ends", list(tokens), llm=llm)).stage)
        return "".join(it for it in task.options.notes(Settings(device="cpu", tuning=tuning), None) if "warning" in it)

    llm = changed_llm(project, tmp_path / "llm", rows=rows)
    assert sign in notes(llm)
    assert 'add it to `model.new_tokens`: ["<|im_end|>"]' in notes(llm)
    assert notes("llama") == notes(llm, ["<|im_end|>"]) == notes(llm, tuning="full") == ""


@pytest.mark.slow
def test_a_hub_models_row_is_checked_by_a_launch_since_a_dry_run_downloads_no_weights(project, hub, tmp_path):
    environment, asked = hub
    changed_llm(project, tmp_path / COMMIT / "base", rows={2: 0})
    command = ["launch", "--profile", "cpu", stage_of(project, "hub", [], model={"llm": "lab/base"}, max_steps=1)]
    assert "never trained" not in project.lowres(*command, "--dry-run", env=environment).stderr
    assert not any("safetensors" in path for path in asked)
    assert project.lowres(*command, env=environment).stderr.count("never trained") == 1


def test_a_record_of_version_4_opens():
    record = read_stored(ModelRecord, REPOSITORY / "tests" / "fixtures" / "tokens-v4" / "model.json")
    assert (record.format_version, record.model.new_tokens, record.fingerprint) == (4, TOKENS, "3ba9d83a720b746a")
