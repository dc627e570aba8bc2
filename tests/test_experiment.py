"""One CSV, taken through Python and the commands: a split, a baseline, error analysis and a transcribed folder."""

import csv
import json
import signal
import threading
import time
from contextlib import chdir

import jiwer
import numpy as np
import pytest
import soundfile
import transformers

import lowres
from lowres.cli.export import export
from lowres.run.checkpoints import newest_first
from lowres.run.folder import RunFolder
from tests.support import oracle, tiny, tiny_whisper
from tests.support.forked import TRACES_VARIABLE, forking
from tests.support.mishaps import line_stage
from tests.support.on_gpu import CARDS
from tests.support.project import FIXED, REPOSITORY, Project, final_weights, log_lines, set_flags

SAID = {200: "低い", 3000: "high"}  # by the tone's pitch
PROFILE = {f"profile.{key}": value for key, value in FIXED.items()}
EVAL = "eval", "--json", "--profile=cpu", *set_flags(**FIXED)


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def project(tmp_path_factory, assets):
    """Its run is trained by `launch_stages`, from a dict with relative paths."""
    project = Project(tmp_path_factory.mktemp("experiment"), assets)
    (project.folder / "clips").mkdir()
    lines = ["file_name,text,speaker,row"]
    for at in range(12):
        hertz = list(SAID)[at % 2]
        soundfile.write(project.folder / f"clips/{at:02}.wav", tiny.tone(0.45 + at / 50, hertz), 16_000)
        lines.append(f"clips/{at:02}.wav,{SAID[hertz]},s{at // 4},front")
    (project.folder / "all.csv").write_text("\n".join(lines), encoding="utf-8")
    (project.folder / "wrong.csv").write_text("\n".join([lines[0], lines[2], "clips/03.wav,very high,s9,back"]))
    data = {"train": "all.csv", "eval_fraction": 0.3, "eval_split_by": "speaker", "prompt": "Pitch?", "max_tokens": 40}
    changes = {"eval": {"at_start": True, "metrics": ["loss", "wer", "chrf"]}, "batch_size": 8, "max_grad_norm": 1}
    stage = json.loads(project.stage(data=data, **changes, lora={"rank": 8}).read_text())
    with chdir(project.folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv(*forking().popitem())
        runs = lowres.launch_stages([stage], "cpu", overrides=PROFILE | {"max_steps": 60, "learning_rate": 0.01})
    assert runs == [project.folder / "runs" / "stage"]
    return project


@pytest.fixture
def forked(monkeypatch, traces_folder):
    for name, value in {**forking(), TRACES_VARIABLE: str(traces_folder)}.items():
        monkeypatch.setenv(name, value)


def test_the_baseline_of_a_stage_file_is_its_evaluation_at_the_start(project):
    start, end = log_lines(project.folder / "runs/stage", "eval")
    assert (start["step"], start["cut_answers"], end["cut_answers"], end["metrics"]["wer"]) == (0, 1, 0, 0)
    found = json.loads(project.lowres(*EVAL, "stage.yaml").stdout)
    assert {name: found[name] for name in start["metrics"]} == pytest.approx(start["metrics"], rel=1e-5)
    saved = rows_of(project.folder / "runs/stage/predictions/all.held-out.step-0.jsonl")
    assert len({row["speaker"] for row in saved}) == 1
    assert found["wer"] == jiwer.wer(
        *([row[f"normalized_{it}"] for row in saved] for it in ("reference", "prediction"))
    )


def test_each_test_set_is_scored_in_all_and_by_a_column(project):
    flags = "--data=wrong.csv", "--data=all.csv", "--by=speaker", "--predictions=both.jsonl", "--set=profile.devices=2"
    done = project.lowres(*EVAL, "runs/stage", *flags)
    assert "`data.train` also has the audio of 8 clips" in done.stderr
    wrong, right = map(json.loads, done.stdout.splitlines())
    counts = "data", "rows", "wer", "substitutions", "deletions", "insertions", "words"
    assert [[it[name] for name in counts] for it in (wrong, right)] == [
        ["wrong.csv", 2, 1 / 3, 0, 1, 0, 3],
        ["all.csv", 12, 0, 0, 0, 0, 18],
    ]
    assert {name: it["wer"] for name, it in wrong["by"].items()} == {"s0": 0, "s9": 0.5}
    assert wrong["by"]["s0"]["loss"] < wrong["loss"] < wrong["by"]["s9"]["loss"]
    assert wrong["intervals"]["wer"] == [0, 0.5]
    held_out = rows_of(project.folder / "runs/stage/predictions/step-60.jsonl")[0]["speaker"]
    end = log_lines(project.folder / "runs/stage", "eval")[-1]
    assert right["by"][held_out]["loss"] == pytest.approx(end["metrics"]["loss"], rel=1e-4)
    saved = rows_of(project.folder / "both.jsonl")
    assert (len(saved), "低い" in (project.folder / "both.jsonl").read_text("utf-8")) == (14, True)
    assert saved[1] == saved[1] | {"row": 3, "manifest_row": "back", "speaker": "s9", "wer": 0.5, "deletions": 1}


def test_answers_never_replace_the_training_data(project):
    for command in ([*EVAL, "--data=wrong.csv", "--predictions"], ["generate", "--output"]):
        paths = ["runs/stage", *["clips"] * ("generate" in command)]
        assert "would overwrite" in project.lowres(*command, "all.csv", *paths, code=2).stderr


def test_an_export_is_evaluated_as_its_run_is(project):
    export(project.folder / "runs/stage", project.folder / "exported")
    table = project.lowres(EVAL[0], *EVAL[2:], "exported", "--data=wrong.csv", "--by=row").stdout
    cells = {line.split()[0]: " ".join(line.split()[1:]) for line in table.splitlines() if line}
    assert cells["wer"] == (
        "0.3333 0.0000 to 0.5000 0 substitutions, 1 deletion, 0 insertions in 3 words; "
        "0 of 2 answers cut at the token limit"
    )
    assert {"chrf", "front", "back"} < cells.keys()
    assert len(rows_of(project.folder / "exported-predictions" / "wrong.jsonl")) == 2


def test_generate_goes_on_past_bad_inputs_and_cuts_a_long_recording(project):
    (folder := project.folder / "new" / "deeper").mkdir(parents=True)
    pause = np.zeros(6_400, "float32")
    long = np.concatenate([part for hertz in (200, 3000, 200) for part in (tiny.tone(0.6, hertz), pause)])
    soundfile.write(folder / "long.flac", long, 16_000)
    (folder / "broken.wav").write_text("not audio")
    (project.folder / "asked.csv").write_text("audio,speaker\nclips/01.wav,ann\ngone.wav,bo\nclips/00.wav,cy\n")
    done = project.lowres("generate", "runs/stage", "new", "asked.csv", "--output=out/a.csv", code=2)
    assert all(text in done.stderr for text in ("broken.wav: cannot read", "asked.csv:3: no such", "2 of 5 inputs"))
    with (project.folder / "out/a.csv").open(encoding="utf-8") as file:
        assert [(row["audio"], row["speaker"], row["prediction"]) for row in csv.DictReader(file)] == [
            ("new/deeper/long.flac", "", "低い high 低い"),
            ("clips/01.wav", "ann", "high"),
            ("clips/00.wav", "cy", "低い"),
        ]
    project.lowres("generate", "runs/stage", folder / "long.flac", "--output=long.vtt")
    cues = (project.folder / "long.vtt").read_text("utf-8").split("\n\n")
    assert cues[2] == "2\n00:00:00.900 --> 00:00:01.700\nhigh"


@pytest.mark.slow
def test_a_gpu_scores_by_a_column_and_searches_beams_in_batches(project, gpu):
    card, flags = gpu(CARDS["fp16"]), set_flags(gpu=CARDS["fp16"], dtype="fp16")
    asked = "runs/stage", "--data=wrong.csv", "--by=speaker", "--json", "--profile=1x24g", "--predictions=gpu.jsonl"
    found = json.loads(project.lowres("eval", *asked, *flags, variables=card).stdout)
    assert {name: it["wer"] for name, it in found["by"].items()} == {"s0": 0, "s9": 0.5}
    lines = project.lowres("generate", "runs/stage", "clips", "--num-beams=3", variables=card).stdout.splitlines()
    assert lines == [f"clips/{at:02}.wav\t{[*SAID.values()][at % 2]}" for at in range(12)]


def test_a_list_is_answered_quietly_as_its_clips_are_alone(project, capfd):
    clips = [*sorted(project.folder.glob("clips/*"))[:3], tiny.tone(0.5, 3000)]
    transformers.logging.enable_progress_bar()  # as in a user's process
    model = lowres.load(project.folder / "runs/stage")
    assert model.generate(clips, batch_size=3) == list(map(model.generate, clips)) == [*SAID.values()] * 2
    assert capfd.readouterr() == ("", "")
    for audio, options in [(np.full(9, np.nan), {}), ({"array": []}, {}), (clips, {"beams": 2}), (project.folder, {})]:
        with pytest.raises(lowres.LowresError, match=r"not finite|not audio|`num_beams`|a folder"):
            model.generate(audio, **options)


@pytest.mark.filterwarnings("ignore:.*cut at the token limit")
def test_beam_search_is_the_stock_models(project):
    """The questions are new to the model, so it is unsure enough for beams to matter."""
    run = project.folder / "runs/stage"
    stock = oracle.WithEncoder(project.plan(project.folder / "stage.yaml", **FIXED).stage, final_weights(run))
    rows = [{"audio": str(project.assets / f"{at}.wav"), "prompt": "low " * at, "response": ""} for at in range(2, 9)]
    end, expected = stock.tokenizer.eos_token_id, []
    for row in rows:
        ids = stock.llm.generate(
            inputs_embeds=stock.embedded(row, "")[0], num_beams=4, max_new_tokens=8, eos_token_id=end
        )
        expected.append(stock.tokenizer.decode(ids[0], skip_special_tokens=True).strip())
    asked = [row["audio"] for row in rows], [row["prompt"] for row in rows]
    model = lowres.load(run)
    assert model.generate(*asked, max_new_tokens=8, num_beams=4) == expected != model.generate(*asked, max_new_tokens=8)


def test_plan_stage_gives_the_dry_runs_plan_or_its_error(project, forked):
    stage = project.folder / "stage.yaml"
    printed = project.lowres("launch", "--profile=cpu", "--dry-run", "--json", stage, "--set=seed=3", *EVAL[3:]).stdout
    with chdir(project.folder / "clips"):
        inner = {"extends": stage, "output_dir": "../runs/stage"}
        assert lowres.plan_stage(inner, "cpu", overrides={"seed": np.int64(3)} | PROFILE) == json.loads(printed)
    with pytest.raises(lowres.LowresError, match=r"stage 1: unknown key `lr`\n.*`learning_rate`"):
        lowres.plan_stage({"extends": stage, "lr": 1}, "cpu")


def test_an_interrupt_in_python_saves_a_checkpoint(tmp_path, assets, forked):
    run = RunFolder(tmp_path / "runs" / "stage")

    def interrupt_once_it_trains():
        while not (run.metrics.exists() and b'"loss"' in run.metrics.read_bytes()):
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_once_it_trains, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        lowres.launch_stages(line_stage(Project(tmp_path, assets)), "cpu", {"max_steps": 10**4})
    assert [it.step for it in newest_first(run)] == [log_lines(run.path)[-1]["step"]]


@pytest.mark.filterwarnings("ignore:.*cut at the token limit")
def test_the_notebook_runs(project, forked, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as Jupyter does
    whisper, names = project.assets / tiny_whisper.FOLDER, {}
    with chdir(project.folder):
        for cell in json.loads((REPOSITORY / "docs" / "notebook.ipynb").read_bytes())["cells"]:
            tags = cell["metadata"].get("tags", [])
            if cell["cell_type"] == "code" and "install" not in tags:
                exec("".join(cell["source"]), names)
            if "parameters" in tags:
                names |= {"CSV": "all.csv", "MODEL": str(whisper), "PROFILE": "cpu"}
    shown = capsys.readouterr()
    assert all(text in shown.out for text in ("fits: True, 3 steps", "step 0: WER", "step 3: WER", ".wav "))
    assert ("step 3/3" in shown.err, "\x1b" in shown.err) == (True, False)
