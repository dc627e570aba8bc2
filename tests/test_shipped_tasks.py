"""The four tasks of the recipes: the same model on any engine, and each one's own claim."""

import itertools

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

from lowres.config.loading import load_profile, load_stage
from lowres.device.meters import CpuMeter
from lowres.errors import LowresError
from lowres.launch.configs import prepare_launch
from lowres.launch.planning import plan_stages
from lowres.launch.task_check import check_rules
from lowres.train.control import Control
from lowres.train.stage_run import run
from tests.support import shipped_tasks
from tests.support.many_plans import launch_together
from tests.support.project import REPOSITORY, Project, final_weights, log_lines
from tests.support.selection import selected_parameters
from tests.support.shipped_tasks import KINDS, module, stage

ENGINES = {
    "one": {},
    "ddp": {"devices": 2, "micro_batch_size": 2, "gradient_checkpointing": True},
    "zero3": {"devices": 2, "micro_batch_size": 2, "zero_stage": 3},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, request):
    project, found = Project(tmp_path_factory.mktemp("tasks"), assets), {}
    for engine in sorted({"one", *(given["engine"] for given in selected_parameters(request))}):
        plans = {
            kind: project.plan_alike(stage(project, kind, f"{kind}-{engine}"), optimizer="sgd", **ENGINES[engine])
            for kind in KINDS
        }
        output = launch_together(list(plans.values()))
        assert all(plan.run.finished for plan in plans.values()), output
        found |= {(kind, engine): plan for kind, plan in plans.items()}
    return found


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_train_the_model_of_one_process(runs, kind, engine):
    one, two = runs[kind, "one"].run.path, runs[kind, engine].run.path
    torch.testing.assert_close(final_weights(two), final_weights(one), atol=1e-5, rtol=0)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in log_lines(two)] == pytest.approx([line[key] for line in log_lines(one)], rel=1e-4)
    assert all(line["grad_norm"] > 0.01 for line in log_lines(one))
    assert log_lines(two, "eval")[0]["metrics"] == pytest.approx(log_lines(one, "eval")[0]["metrics"], rel=1e-4)
    assert not [note for note in runs[kind, engine].notes if "step cannot be traced" in note or "meta device" in note]


@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_the_contract(project, kind):
    rules = dict(check_rules(load_stage(stage(project, kind))))
    assert len(rules) == 8 + (kind == "flow")  # one more for a front end
    assert not any(rules.values())


def test_ctc_gives_the_stock_models_loss_and_its_weights_load_there(runs, assets):
    task = module("ctc").Ctc(str(assets / "ctc"))
    examples = [
        {"audio": soundfile.read(assets / f"{n}.wav", dtype="float32")[0], "text": "Two  low"} for n in range(3)
    ]
    weights = final_weights(runs["ctc", "one"].run.path)
    stock, own = hf.AutoModelForCTC.from_pretrained(assets / "ctc").eval(), task.build().eval()
    for model in (stock, own):
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
    inputs = [
        task.processor(audio=it["audio"], text="TWO LOW", sampling_rate=16_000, return_tensors="pt") for it in examples
    ]
    expected = sum(stock(it["input_values"], labels=it["labels"]).loss for it in inputs)
    torch.testing.assert_close(task.loss(own, task.collate(examples)), expected)


def test_ctc_names_a_row_that_it_cannot_spell(project):
    rows = [{"audio": str(project.assets / "0.wav"), "response": text} for text in ("low", "no 7", "a" * 150)]
    data = shipped_tasks.tiny.write_rows(project.folder / "rows.jsonl", rows)
    with pytest.raises(LowresError, match=r"(?s)rows.jsonl:2.*no label for `7`.*rows.jsonl:3.*too short"):
        project.plan(stage(project, "ctc", data={"train": str(data)}))


def test_the_transducer_equals_a_sum_over_every_alignment():
    torch.manual_seed(0)
    task = module("transducer").Transducer(list("abcde"), width=8, layers=1, dropout=0.0, piece_frames=2)
    model = task.build()
    features, labels = [torch.randn(5, 320), torch.randn(2, 320)], [torch.tensor([4, 2]), torch.tensor([1, 5, 5])]

    def brute_force(clip, words):
        heard = model.encode(clip[None], torch.tensor([len(clip)]))[0]
        predicted = model.decoder.predictor(model.decoder.embedding(torch.tensor([0, *words])))[0]
        scores = model.decoder.joint(heard[:, None] + predicted).log_softmax(-1)
        paths = []
        # An alignment is the frame at which each word is said.
        for at in itertools.combinations_with_replacement(range(len(clip)), len(words)):
            blanks = sum(scores[frame, sum(it <= frame for it in at), 0] for frame in range(len(clip)))
            paths.append(blanks + sum(scores[frame, said, words[said]] for said, frame in enumerate(at)))
        return -torch.stack(paths).logsumexp(0)

    losses = task.loss(model, task.padded(features, labels)), sum(map(brute_force, features, labels))
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


def test_a_transducer_of_21800_words_plans_onto_16_gb(tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(map(str, range(21_800))))
    file = load_stage(
        REPOSITORY / "recipes/transducer/large.yaml", [f"task_args.words={tmp_path}/words.txt"], need_data=False
    )
    (planned,) = plan_stages([file], load_profile("1x16g"), rehearse=False, dry_run=True, no_data=True)
    (probe,) = planned.plan.probes
    assert planned.plan.fits
    assert probe.sizes == [512 * 640, 100]
    assert probe.predicted_bytes / probe.examples < 512 * 101 * 21_800 * 4 / 4


def test_wakeword_counts_every_window_of_a_stream(assets):
    task = module("wakeword").WakeWord(span=8)
    files = [assets / f"{name}.npy" for name in ("positive", "negative", "stream")]
    batch = task.collate([example | {"file": str(file)} for file in files for example in task.examples(file)])
    positive, negative, stream = map(np.load, files)
    windows = np.concatenate([positive, negative, [stream[at : at + 16] for at in range(30)]])
    accepted = windows[:, 0, 0] + windows[:, -1, -1] >= 0
    metrics = task.metrics(lambda given: given[:, 0, 0] + given[:, -1, -1], batch)
    assert [float(it) for it in metrics["recall"]] == [accepted[:4].sum(), 4]
    hours = (3 * 1.28 + 30 * 0.08) / 3600
    assert [float(it) for it in metrics["false_accepts_per_hour"]] == pytest.approx([accepted[4:].sum(), hours])


@pytest.mark.parametrize("content", [np.zeros((5, 32)), np.array([{"pickled": 1}]), b"", b"PK\x03\x04"])
def test_wakeword_refuses_other_files(project, content):
    path = project.folder / "odd.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(LowresError, match=r"odd\.npy: it.*(shape|not a whole)"):
        project.plan(stage(project, "wakeword", data={"train": str(path)}))


def test_wakeword_has_the_same_peak_with_ten_times_the_validation(project):
    from accelerate.state import AcceleratorState

    peaks = []
    for frames in (2_000, 20_000):
        np.save(stream := project.folder / f"{frames}.npy", np.ones((frames, 96), "float32"))
        changes = {"data": {"eval": str(stream)}, "task_args": {"span": 64}, "max_steps": 1}
        plan = project.plan(stage(project, "wakeword", f"of-{frames}", **changes))
        prepare_launch(plan, plan.run.path).write()
        with CpuMeter(None).watching() as reading:
            run(plan.run.path / "plan.json", Control())
        AcceleratorState._reset_state(True)
        peaks.append(reading.peak - reading.before)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)
    assert peaks[1] < 20_000 * 16 * 96 * 4 / 10  # the windows alone, were they one batch
