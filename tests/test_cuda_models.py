"""Every family and shipped task on a GPU, in each dtype. The GPU is simulated, unless pytest is given --cuda."""

import json
from functools import cache, partial
from itertools import product

import pytest

import lowres
from tests.support import codec_oracle, shipped_tasks, tiny
from tests.support.against_plain_loop import distance
from tests.support.families import ALL_PARTS, COMPOSED, NATIVE, save_model, three_rows, trained_stock
from tests.support.many_plans import launch_together
from tests.support.on_gpu import gpu_profile, launch_on
from tests.support.project import FIXED, Project, final_weights, log_lines, merged
from tests.support.selection import selected_parameters, slow

# The relative error allowed in a step's loss and gradient norm.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}
FAMILIES = [*COMPOSED, *NATIVE, "ltu-as", "ltu"]


def with_dtype(plan, dtype):
    """Planning takes longer than training, so one plan serves all dtypes. test_cuda.py plans each."""
    stage = plan.stage.model_copy(update={"output_dir": f"{plan.stage.output_dir}-{dtype}"})
    return plan.changed(dtype=dtype, stage=stage, record=plan.record.model_copy(update={"dtype": dtype}), probes=[])


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets, gpu, request):
    project, rows = Project(tmp_path_factory.mktemp("cuda-models"), assets), three_rows(assets)
    data = str(tiny.write_rows(project.folder / "rows.jsonl", rows))
    model_of = cache(partial(save_model, folder=project.folder))

    @cache
    def planned(name, learns_to_hear):
        if name in shipped_tasks.KINDS:
            return project.plan(shipped_tasks.stage(project, name, max_steps=2), **gpu_profile(**FIXED))
        splits = {"train": data, "eval": None if name == "ltu" else data, "max_seconds": 0.8, "max_tokens": 80}
        keys = {"max_steps": 1, "schedule": "constant", "eval": {"metrics": ["loss"]}, **model_of(name)}
        stage = project.stage(f"{name}-{learns_to_hear}", data=splits, **keys | (ALL_PARTS if learns_to_hear else {}))
        return project.plan(stage, **gpu_profile(**FIXED))

    cases = [(given["name"], given["dtype"]) for given in selected_parameters(request)]
    # In one dtype the encoder learns, and in the others it fills the cache.
    plans = {
        (name, dtype): with_dtype(planned(name, dtype == "fp16" and name in FAMILIES), dtype) for name, dtype in cases
    }
    extras = {
        plan.run.path.name: {"ask": rows[0]}
        for (name, _), plan in plans.items()
        if name == "flow" or not plan.stage.task
    }
    finished = launch_on(gpu, list(plans.values()), extras)
    tasks = {name: planned(name, False).changed(device="cpu") for name, _ in cases if name in shipped_tasks.KINDS}
    output = launch_together(list(tasks.values())) if tasks else ""
    assert all(plan.run.finished for plan in tasks.values()), output
    return lambda name, dtype: tasks[name] if dtype is None else finished(plans[name, dtype])


# LTU's encoder has a fixed size, and takes as long as all the other families together. The others are second layouts.
SLOW = [("ltu", "fp32"), ("ltu", "fp16"), *product(["qwen3_asr_original", "granite_speech"], TOLERANCES)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [slow(*case) if case in SLOW else case for case in product(FAMILIES, TOLERANCES)],
)
def test_a_family_trains_answers_and_exports_as_its_stock_model(runs, assets, name, dtype):
    plan, rows = runs(name, dtype), three_rows(assets)
    stock, (loss,), (norm,) = trained_stock(plan, name, rows)
    (step,) = log_lines(plan.run.path)
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss, norm), rel=TOLERANCES[dtype])
    expected = {key: value.detach() for key, value in stock.parameters.items()}
    rate = max(plan.stage.learning_rate, plan.stage.learning_rates.llm or 0)
    assert distance(final_weights(plan.run.path), expected) < 2 * TOLERANCES[dtype] * rate * norm
    assert bool(log_lines(plan.run.path, "cache")) == (name == "ltu-as" or (dtype != "fp16" and name != "ltu"))

    answers = json.loads((plan.run.path / "answers.json").read_text())
    assert answers == answers[:1] * (1 if name in NATIVE else 2)
    if dtype == "fp32":  # rounding may change a random model's choice of words
        assert stock.answer(rows[0], 80).startswith(answers[0].rstrip("\ufffd"))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", shipped_tasks.KINDS)
def test_a_task_learns_what_it_does_on_the_cpu(runs, assets, name, dtype):
    on_gpu, on_cpu = runs(name, dtype).run.path, runs(name, None).run.path
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in log_lines(on_cpu)]
        assert [line[key] for line in log_lines(on_gpu)] == pytest.approx(expected, rel=TOLERANCES[dtype])
    (found,), (expected,) = (log_lines(run, "eval") for run in (on_gpu, on_cpu))
    assert found["metrics"]["loss"] == pytest.approx(expected["metrics"]["loss"], rel=TOLERANCES[dtype])
    if name == "flow":  # it has a front end, and generates
        sound = json.loads((on_gpu / "answers.json").read_text())
        same_on_cpu = lowres.load(on_gpu, cpu=True, trust_remote_code=True).generate(three_rows(assets)[0]["audio"])
        assert sound == pytest.approx(same_on_cpu.samples.tolist(), abs=1e-3 * max(sound))


@pytest.mark.filterwarnings("ignore:the sound for text")
def test_a_codec_lm_speaks_as_on_the_cpu(project, gpu):
    changes = {"data": {"eval": str(project.assets / "eval.jsonl")}, "eval": {"samples": 2}, "max_steps": 1}
    plan = project.plan(project.stage(**merged(codec_oracle.keys(project.assets), changes)), **gpu_profile(**FIXED))
    asked = {"text": "low", "speaker": "ann", "seed": 1, "max_seconds": 0.4}
    run = launch_on(gpu, [plan], {plan.run.path.name: {"ask": asked}})(plan).run
    assert run.predictions(1).read_text().count("generated_flac") == 2
    expected = lowres.load(run.path, cpu=True).speak(**asked).samples
    assert json.loads((run.path / "answers.json").read_text()) == pytest.approx(expected.tolist(), abs=1e-4)
