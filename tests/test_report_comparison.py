"""Comparing runs in the report. The run folders are written by hand."""

import json
import re
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pytest
from matplotlib.figure import Figure

from lowres.data.index import IndexPart, store
from lowres.plan.plan import Plan
from lowres.report import charts
from lowres.report.comparison import alternatives, compare
from lowres.report.history import read_histories
from lowres.report.page import render
from lowres.report.scores import scores_of, which_weights
from lowres.report.worst_rows import worst_rows
from lowres.run.folder import RunFolder
from tests.support.project import REPOSITORY
from tests.support.report_page import Page
from tests.support.tiny import write_rows

PLAN = json.loads((REPOSITORY / "tests/fixtures/v1/run/plan.json").read_text())


def evaluation(step, details=None, **metrics):
    return {"event": "eval", "step": step, "metrics": metrics, "rows": 50} | (details or {})


def answer(row, reference, prediction, **more):
    texts = {"prompt": None, "reference": reference, "prediction": prediction, "complete": True}
    return {"file": "/data/dev.jsonl", "row": row, "audio": [f"/data/clips/{row}.wav"]} | texts | more


def save_record(run, record):
    run.final.mkdir(parents=True)
    (run.final / "model.json").write_text(record.model_dump_json())


@pytest.fixture
def write(tmp_path):
    """Writes a finished run of 10 steps. `changes` are to its plan, by dotted key; `contents` to its record."""

    def write(name, *events, parent=None, at=None, contents=None, changes=None):
        run, values = RunFolder(tmp_path / name), json.loads(json.dumps(PLAN))
        values["stage"] |= {"output_dir": str(run.path), "init_from": parent and str(parent.path)}
        values["record"]["learnt"]["init_from"] = parent and parent.read_record().fingerprint
        values["record"]["contents"] = {"data.eval": "dev"} | (contents or {})
        for key, value in (changes or {}).items():
            *sections, last = key.split(".")
            owner = values
            for section in sections:
                owner = owner.setdefault(section, {})
            owner[last] = value
        if at:
            values["stage"]["init_from"] += f"/checkpoints/step-{at}"
            save_record(run.initial, parent.read_record().at_step(at))
        save_record(run, (plan := Plan.model_validate(values)).record)
        (run.path / "plan.json").write_text(plan.model_dump_json())
        write_rows(run.metrics, [*({"step": step, "loss": 1 / step} for step in range(1, 11)), *events])
        run.predictions(0).parent.mkdir()
        return run

    return write


def read(*runs):
    return read_histories(runs, pytest.fail)


def test_each_curve_starts_where_its_parents_weights_were_taken(write):
    first = write("first")
    patient = write(
        "patient", {"event": "best", "step": 10, "best_step": 6}, parent=first, changes={"stage.eval.patience": 2}
    )
    extended = write("extended", {"event": "extend", "step": 3})
    save_record(aside := RunFolder(extended.set_aside / "1"), extended.read_record())
    stages = read(
        write("a/next", parent=first),
        write("b/next", parent=first, at=4),
        write("third", parent=patient),
        write("_early", parent=aside),
    )
    figure = Figure()
    charts._plot_over_steps(stages, lambda it: it.log.loss.points(), axes := figure.add_subplot())
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    starts = {name: line.get_xdata()[0] - 1 for name, line in zip(names, axes.lines, strict=False)}
    assert starts == {"first": 0, "a/next": 10, "b/next": 4, "patient": 10, "third": 16, "extended": 0, "_early": 3}


def test_only_alternatives_are_compared_and_ten_are_told_apart(write):
    second = write("second", parent=(first := write("first")))
    third = write("third", parent=second)
    assert alternatives(read(third)) == []
    stages = read(third, *(write(f"seed-{seed}", parent=first) for seed in range(7)))
    assert [it.name for it in stages if it not in alternatives(stages)] == ["first"]
    assert len({charts.pen_of(stages, it)[:2] for it in stages}) == 10


def test_only_the_settings_that_differ_are_listed(write):
    same = {"data.train": "same", "model.llm": "old"}
    changes = {
        "stage.learning_rate": 0.5,
        "stage.data.augment.speed": [0.9, 1.0],
        "stage.data.train": "/moved/train.jsonl",
        "stage.save_steps": 7,
        "micro_batch_size": 64,
    }
    stages = read(write("a", contents=same), write("b", contents=same | {"model.llm": "new"}, changes=changes))
    settings = compare(stages).settings
    assert [text[-11:] for text in settings.pop("model.llm")] == ["(version 1)", "(version 2)"]
    assert settings == {
        "data.augment.speed": ["1.0", "0.9, 1.0"],
        "learning_rate": ["0.001", "0.5"],
        "profile.micro_batch_size": [str(PLAN["micro_batch_size"]), "64"],
    }


@pytest.mark.parametrize("logged", [True, False])
def test_scores_and_worst_rows_are_those_of_the_final_weights(write, logged):
    details = {"intervals": {"wer": [0.15, 0.25]}, "cut_answers": 3}
    events = [evaluation(0, wer=0.9), evaluation(4, wer=0.7), evaluation(4, details, wer=0.2), evaluation(10, wer=0.6)]
    events += [{"event": "best", "step": 10, "best_step": 4}] * logged
    run = write("run", *events, changes={"stage.eval.patience": 1, "stage.eval.best": "wer"})
    if not logged:
        run.best.final.mkdir(parents=True)
        (run.best.final / "best.json").write_text('{"step": 4}')
    for step in (4, 10):
        write_rows(run.predictions(step), [answer(step, "yes", "no")])
    (stage,) = read(run)
    assert scores_of(stage) == {"wer": (0.2, "20.00%", "15.00% to 25.00%", "90.00%", "3 of 50 answers cut")}
    assert which_weights(stage) == "step 4, best wer"
    assert [it.record["row"] for it in worst_rows(stage)] == [4]
    run.final.rename(run.path / "gone")
    assert which_weights(*read(run)) == "step 10, unfinished"


@pytest.mark.parametrize(
    ("other", "best", "warning"),
    [
        ({}, [1.0, 0.2, 40.0], ""),
        ({"contents": {"data.eval": "test"}}, [None, None, None], "different rows"),
        ({"changes": {"stage.eval.normalizer": "none"}}, [1.0, None, None], "a (default) against b (none)"),
        ({"changes": {"record.learnt": {"model.llm": "other"}}}, [None, 0.2, 40.0], "different models"),
        ({"changes": {"stage.task": "mine:Task"}}, [1.0, None, None], ""),
    ],
)
def test_the_best_is_marked_only_among_scores_that_compare(write, other, best, warning):
    a = write("a", evaluation(10, loss=1.0, wer=0.3, bleu=40.0))
    b = write("b", evaluation(10, loss=2.0, wer=0.2, bleu=30.0), **other)
    diverged = write("c", evaluation(10, loss=None))
    comparison = compare(read(a, b, diverged, write("not evaluated")))
    assert [row.best for row in comparison.metrics] == best
    assert warning in comparison.warnings[-1] if warning else not comparison.warnings


def test_a_comparison_marks_words_and_keeps_text_as_text(write):
    old = write("a/<b>", {"event": "eval", "step": 10, "metrics": {"loss": 1.0, "wer": 0.5}})
    write_rows(old.predictions(10), [answer(7, "One two, three four!", "two tree four <script>", complete=False)])
    counts = {"substitutions": 0, "deletions": 0, "insertions": 1}
    new = write("b/<b>", evaluation(10, counts, loss=2.0, wer=0.1), changes={"stage.data.prompt": "<i>"})
    scored = {"normalized_reference": "שלום", "normalized_prediction": "oh שלום"}
    write_rows(new.predictions(10), [answer(8, "not", "scored", **scored, **counts)])
    page = Page(html := render(read(old, new)))
    assert not {"script", "b", "i"} & page.tags
    assert re.findall(r'<p class="words" dir="(\w+)">(.*?) </p>', re.sub("</?bdi>", "", html)) == [
        (
            "ltr",
            '<del>one</del> two <span class="swap"><del>three</del> <ins>tree</ins></span> '
            "four <ins>&lt;script&gt;</ins>",
        ),
        ("rtl", "<ins>oh</ins> שלום"),
    ]
    for words in ("a/<b> vs b/<b>", "3 errors in 4 words · 7.wav · dev.jsonl:7 · cut", "<i>", "an earlier release"):
        assert words in page.text
    assert re.findall(r"\S+ ★", page.text) == ["1.000 ★"]


def test_the_worst_rows_are_found_in_little_memory(write):
    run = write("run", evaluation(10, {"substitutions": 1}, wer=0.1))
    counts = [{"substitutions": 0, "deletions": row % 1000, "insertions": 0} for row in range(5000)]
    write_rows(run.predictions(10), [answer(row, "word " * 40, "", **it) for row, it in enumerate(counts)])
    with run.predictions(10).open("a") as file:
        file.write('{"file": "cut sh')
    (stage,) = read(run)
    tracemalloc.start()
    try:
        worst = worst_rows(stage)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [it.errors for it in worst] == [999] * 5 + [998] * 5
    assert peak < 400_000  # the file has 2 MB


def test_a_manifests_column_is_not_taken_for_a_count_of_errors(write):
    run = write("run", evaluation(10, cer=0.1))
    write_rows(run.predictions(10), [answer(1, "a b", "A b.", substitutions="many"), answer(2, "", "a b")])
    assert [(it.record["row"], it.errors) for it in worst_rows(*read(run))] == [(2, 2)]


def test_clip_lengths_count_each_row_once_at_its_recorded_speed(write, tmp_path):
    parts = []
    for speed in (0.5, 1.0, 2.0):
        table = pa.table({"samples": [int(16_000 * seconds / speed) for seconds in (1, 3)]})
        with pa.ipc.new_file(path := str(tmp_path / f"{speed}.arrow"), table.schema) as file:
            file.write_table(table)
        parts.append(IndexPart(path, "train.jsonl"))
    changes = {"train_data.index": str(store(parts, 3)), "stage.data.augment.speed": [0.5, 1.0, 2.0]}
    assert read(write("run", changes=changes))[0].clip_seconds().tolist() == [1, 3]


def test_the_report_imports_no_torch():
    code = "import sys, lowres.cli.report, lowres.report.page; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=REPOSITORY)
