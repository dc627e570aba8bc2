"""One contract for every family: a launch gives the stock model's weights and answers, and so does its export.

A native model is a replica of its released repository. It is fetched from a Hub on loopback, which is then shut down.
"""

import json
import os
import warnings
from functools import cache
from itertools import product

import peft
import pytest
import torch

import lowres
from lowres.cli.export import export
from lowres.errors import LowresError
from tests.support import native_models, tiny
from tests.support.families import (
    ALL_PARTS,
    COMPOSED,
    MAX_TOKENS,
    MERGED_ONLY,
    NATIVE,
    save_model,
    three_rows,
    trained_stock,
)
from tests.support.hub import serving
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, Project, final_weights, log_lines, merged
from tests.support.selection import selected_parameters, slow_unless

# The stage's keys, and the profile's.
WAYS = {
    "cached": ({}, {}),
    "sharded": (ALL_PARTS, {"devices": 2, "zero_stage": 3, "gradient_checkpointing": True}),
    "whole": (ALL_PARTS, {}),
    "adapted": (ALL_PARTS | {"encoder_lora": {"rank": 2, "dropout": 0}}, {"gradient_checkpointing": True}),
    "projector": ({"train": ["projector"]}, {"encoder_cache": False, "packing": False}),
    "streamed": ({}, {"layer_streaming": True, "encoder_cache": False, "gradient_checkpointing": True}),
    "full": ({"tuning": "full"}, {}),
    "nf4": ({}, {"quantization": "nf4"}),
}
CASES = [
    *((family, way) for family in [*NATIVE, "ltu-as"] for way in ("cached", "sharded")),
    *((family, "adapted") for family in ("qwen2_audio", "gemma3n", "gemma4", "glmasr", "granite_speech_3")),
    *((family, "streamed") for family in ("gemma3n", "gemma4", "glmasr", "granite_speech_3")),
    ("qwen2_5_omni", "projector"),
    ("gemma3n", "projector"),
    ("granite_speech_3", "full"),
    ("ltu", "whole"),
    *((family, way) for family in COMPOSED for way in ("sharded", "adapted")),
]
QUICK = [case for case in CASES if case[1] != "sharded" or case[0] in ("qwen2_audio", "voxtral")]
QUICK = [case for case in QUICK if case not in product(("gemma3n", "glmasr"), ("adapted", "streamed"))]
QUANTIZED = "qwen3_asr", "nf4"


@pytest.fixture(scope="module")
def rows(assets):
    return three_rows(assets)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the models, and the Hub's cache."""
    folder = tmp_path_factory.mktemp("families")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HOME", "HF_HUB_CACHE"):
            patch.setenv(name, str(folder / "hf"))
        yield folder


@pytest.fixture(scope="module")
def runs(folder, assets, rows, request):
    project = Project(folder, assets)
    data = str(tiny.write_rows(project.folder / "rows.jsonl", rows))

    @cache
    def model_of(family):
        return merged(
            save_model(family, folder), {"model": {"pretrained": f"lab/{family}"}} if family in NATIVE else {}
        )

    def stage_of(family, way):
        keys = (
            {"max_steps": 2, "schedule": "constant", "eval": {"metrics": ["loss", "wer"]}}
            | model_of(family)
            | WAYS[way][0]
        )
        # CAV-MAE has no small size, and ZeRO-3 is slow to answer, which it does alike for every family.
        slow = family == "ltu" or (way == "sharded" and family != "qwen2_audio")
        splits = {"train": data, "eval": None if slow else data}
        return project.stage(f"{family}-{way}", data=splits | {"max_seconds": 0.8, "max_tokens": MAX_TOKENS}, **keys)

    def plan(family, way):
        # Once for each family, the planner is left to choose.
        made = project.plan(stages[family, way], optimizer="sgd", **({} if way == "cached" else FIXED) | WAYS[way][1])
        # The probe would take CAV-MAE through a second step.
        return made.changed(probes=[]) if family == "ltu" else made

    selected = [given["case"] for given in selected_parameters(request)]
    stages = {case: stage_of(*case) for case in [*selected, QUANTIZED]}
    with serving(folder, folder) as (environment, _):
        # As on a real Hub, each repository has its own commit, which lowres's caches are keyed by.
        commits = {f"{family}@main": f"{at:040}" for at, family in enumerate(NATIVE)}
        (folder / "branches.json").write_text(json.dumps(commits))
        kept = {name: os.environ[name] for name in ("XDG_CACHE_HOME", "HF_HUB_CACHE")}
        project.lowres("fetch", *{family: it for (family, _), it in stages.items()}.values(), env=environment | kept)
    assert not [path for path in folder.glob("hf/**/*") if path.name in ("consolidated.safetensors", "spk_dict.pt")]
    plans = {case: plan(*case) for case in stages}
    outputs = {
        ranks: launch_together([plan for plan in plans.values() if plan.world_size == ranks])
        for ranks in {plan.world_size for plan in plans.values()}
    }

    def finished(case):
        assert plans[case].run.finished, outputs[plans[case].world_size]
        return plans[case]

    return finished


@pytest.mark.parametrize("case", slow_unless(QUICK, CASES), ids="-".join)
def test_a_launch_and_its_export_equal_the_stock_model(runs, folder, rows, tmp_path, case):
    plan, (family, way) = runs(case), case
    stock, losses, norms = trained_stock(plan, family, rows, folder / family)
    assert [line["loss"] for line in log_lines(plan.run.path)] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in log_lines(plan.run.path)] == pytest.approx(norms, rel=1e-4)
    expected = {name: value.detach() for name, value in stock.parameters.items()}
    torch.testing.assert_close(final_weights(plan.run.path), expected, rtol=0, atol=1e-5)
    assert (plan.packing, plan.encoder_cache) == (way != "projector", way in ("cached", "full") or family == "ltu-as")

    if plan.eval_data:
        saved = [json.loads(line) for line in plan.run.predictions(plan.steps).read_text().splitlines()]
        assert [line["prediction"] for line in saved] == [stock.answer(row, MAX_TOKENS) for row in rows]
    if family in MERGED_ONLY:
        with pytest.raises(LowresError, match="pass --merge"):
            export(plan.run.path, tmp_path / "adapter")
    for merge in [True] if way in ("sharded", "whole") or family in MERGED_ONLY else [False, True]:
        export(plan.run.path, folder := tmp_path / f"{merge}", merge)
        assert "lowres" in (folder / "README.md").read_text()
        if family not in NATIVE:
            assert str(plan.run.path.parent) not in (folder / "lowres.json").read_text()
            assert_same_logits(lowres.load(folder.rename(tmp_path / f"moved-{merge}")), stock, rows[0])
            continue
        reloaded = native_models.load(family, folder if merge else stock.folder)
        reloaded = reloaded if merge else peft.PeftModel.from_pretrained(reloaded, folder)
        given = native_models.inputs(family, folder if merge else stock.folder, rows[0])
        torch.testing.assert_close(reloaded(**given).logits, stock.model(**given).logits, rtol=0, atol=1e-4)
    if family in NATIVE and way == "cached":
        with warnings.catch_warnings(action="ignore"):
            answer = lowres.load(plan.run.path).generate(rows[0]["audio"], rows[0]["prompt"], max_new_tokens=4)
        assert stock.answer(rows[0], MAX_TOKENS).startswith(answer.rstrip("\ufffd"))


def assert_same_logits(loaded, stock, row):
    seen = []
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda _, __, output: seen.append(getattr(output, "logits", None))
    )
    with hook, warnings.catch_warnings(action="ignore"):
        loaded.generate(row["audio"], row["prompt"], max_new_tokens=1)
    expected = stock.llm(inputs_embeds=stock.embedded(row, "")[0]).logits
    torch.testing.assert_close(seen[-2][0, -1], expected[0, -1], rtol=0, atol=1e-4)


def test_a_native_llm_is_quantized(runs, folder, rows):
    _, losses, norms = trained_stock(
        runs(QUANTIZED).changed(quantization="none"), QUANTIZED[0], rows, folder / QUANTIZED[0]
    )
    steps = log_lines(runs(QUANTIZED).run.path)
    assert 1e-4 < abs(steps[0]["loss"] / losses[0] - 1) < 0.05
    # The stock model is not quantized, which alone moves it by about a tenth. Later steps start from other weights.
    assert steps[0]["grad_norm"] == pytest.approx(norms[0], rel=0.15)
