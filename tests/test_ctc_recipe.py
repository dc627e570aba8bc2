"""The ctc recipe's new alphabets, transcripts and export."""

import json
import re
from unicodedata import normalize

import pytest
import soundfile
import torch
import transformers as hf

import lowres
from lowres.cli.export import export
from lowres.errors import LowresError
from tests.support import tiny
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, Project, final_weights, log_lines, merged, set_flags
from tests.support.shipped_tasks import module, stage

TEXTS = ["Grüße , ab", normalize("NFD", "Über"), "ẹ́ 語"]
ALPHABET = ", a b e g r ß ü \u0301 ẹ 語"
Ctc = module("ctc").Ctc


def manifest(project):
    soundfile.write(project.folder / "clip.wav", tiny.tone(0.5), 16_000)
    rows = [{"audio": "clip.wav", "response": text} for text in TEXTS]
    return str(tiny.write_rows(project.folder / "rows.jsonl", rows))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, assets):
    """It has no head and no tokenizer, and the layer norms of XLS-R."""
    folder = tmp_path_factory.mktemp("encoder")
    config = hf.AutoConfig.from_pretrained(assets / "ctc", feat_extract_norm="layer", do_stable_layer_norm=True)
    torch.manual_seed(0)
    hf.Wav2Vec2ForPreTraining(config).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, encoder):
    project = Project(tmp_path_factory.mktemp("ctc"), assets)
    # Hardly trained, a model says many labels and not only blanks.
    brief = {"max_steps": 1, "learning_rate": 1e-4}
    new = {
        "task_args": {"pretrained": encoder, "alphabet": ALPHABET},
        "data": {"train": manifest(project), "eval": None},
    }
    stages = {"head": stage(project, "ctc", "head", **brief, **merged(new, {"task_args": {"head_only": True}}))}
    reordered = merged(new, {"task_args": {"alphabet": ALPHABET[::-1]}})
    stages["new"] = stage(project, "ctc", "new", **brief, **reordered, init_from="runs/head")
    stages["own"] = stage(project, "ctc", "own", **brief)
    plans = dict(zip(stages, project.plans(*stages.values(), **FIXED), strict=True))
    output = launch_together(list(plans.values()))
    assert all(plan.run.finished for plan in plans.values()), output
    return {name: plan.run.path for name, plan in plans.items()}


@pytest.mark.parametrize("alphabet", ["own", "new"])
def test_the_pipeline_gives_lowres_transcripts(runs, assets, tmp_path, alphabet):
    export(runs[alphabet], tmp_path / "export", trusted=True)
    _, loading = hf.AutoModelForCTC.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(loading.values())
    pipeline = hf.pipeline("automatic-speech-recognition", str(tmp_path / "export"))
    trained = final_weights(runs[alphabet])
    torch.testing.assert_close({name: pipeline.model.state_dict()[name] for name in trained}, trained, atol=0, rtol=0)
    clips = [soundfile.read(assets / f"{number}.wav", dtype="float32")[0] for number in range(3)]
    model = lowres.load(runs[alphabet], trust_remote_code=True)
    texts = model.generate(clips)
    assert texts == [pipeline(clip)["text"] for clip in clips]
    assert len("".join(texts)) > 10
    if alphabet == "new":
        assert pipeline.tokenizer.decode(pipeline.tokenizer("grüße , ab").input_ids) == "grüße , ab"
    with pytest.raises(LowresError, match="shorter than one frame"):
        model.generate(clips[0][:50])


def test_the_head_can_train_alone_before_the_encoder(runs):
    head, whole = final_weights(runs["head"]), final_weights(runs["new"])
    assert set(head) == {"lm_head.weight", "lm_head.bias"} < set(whole)


def test_the_order_of_an_alphabet_does_not_change_the_labels(encoder):
    assert Ctc(encoder, alphabet="abc").ids == Ctc(encoder, alphabet="cab").ids


def test_eval_prints_the_tasks_own_wer(runs, project):
    printed = project.lowres("eval", runs["own"], "--trust-remote-code", *set_flags(**FIXED)).stdout
    assert re.search(rf"wer +{log_lines(runs['own'], 'eval')[0]['metrics']['wer']:.4f}", printed)


@pytest.mark.parametrize("letters", [28, 3])  # with 28, the new head has the old one's shape
def test_a_new_alphabet_keeps_the_encoder_and_replaces_the_head(assets, letters):
    stock = hf.AutoModelForCTC.from_pretrained(assets / "ctc")
    model = Ctc(str(assets / "ctc"), alphabet="".join(chr(0x430 + at) for at in range(letters))).build()
    torch.testing.assert_close(model.base_model.encoder.state_dict(), stock.base_model.encoder.state_dict())
    assert (len(model.lm_head.weight), len(stock.lm_head.weight)) == (letters + 3, 31)
    assert not torch.allclose(model.lm_head.weight, stock.lm_head.weight[: letters + 3])


@pytest.mark.parametrize(
    ("alphabet", "text", "spelt"),
    [
        (normalize("NFD", "éa"), "É\u00a0 A\te\u0301", "é a é"),
        ("ÉA", "é a", "É A"),
        ("aA", "Aa a", "Aa a"),
        ("e \u0323 \u0301 ẹ", "E\u0301\u0323", "ẹ\u0301"),
        ("i\u0131", "İI", "i\u0131"),
        ("İI", "i\u0131", "İI"),
        ("a|.", "a a .", "a a ."),
    ],
)
def test_text_is_spelt_in_the_alphabets_form_and_case(encoder, alphabet, text, spelt):
    task = Ctc(encoder, alphabet=alphabet)
    assert task.processor.decode(task.labels({"text": text}), group_tokens=False) == spelt


def test_the_errors_lead_to_the_datas_alphabet(project, encoder):
    def plan(**arguments):
        return project.plan(stage(project, "ctc", task_args=arguments, data={"train": manifest(project), "eval": None}))

    with pytest.raises(LowresError, match=r'jsonl:1: .*no label for `ß` \(U\+00DF\); .*alphabet: ""'):
        plan(alphabet="grüeab,")
    for arguments in ({"alphabet": ""}, {"pretrained": encoder}):
        with pytest.raises(LowresError, match="needs an alphabet") as caught:
            plan(**arguments)
        assert json.loads(re.search(r"alphabet: (.*)`", caught.value.fix)[1]) == ALPHABET
    with pytest.raises(lowres.BadRowError, match="label of a space"):
        Ctc(encoder, alphabet="a|").labels({"text": "a|a"})
