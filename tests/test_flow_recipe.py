"""The flow recipe, on a tiny random Mimi."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

import lowres
from lowres.config.loading import load_profile, load_stage
from lowres.config.settings import Settings
from lowres.launch.planning import plan_stages
from lowres.tasks.registry import open_task
from tests.support import tiny
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, REPOSITORY, Project, log_lines, profile_overrides
from tests.support.shipped_tasks import module, stage

SECONDS = (30, 0.2, 1, 7, 0.5, 2, 0.3, 1.5)


def released_stage(project):
    """The stage file of the first release, whose flow was conditioned on text, beside today's task file."""
    command = ["git", "show", "3070851:recipes/flow/stage1.yaml"]
    (file := project.folder / "stage1.yaml").write_bytes(subprocess.check_output(command, cwd=REPOSITORY))
    shutil.copy(REPOSITORY / "recipes/flow/flow_task.py", project.folder)
    paths = {"task_args.codec": "mimi", "data.train": "train.jsonl", "data.eval": "eval.jsonl"}
    loaded = load_stage(file, ["max_steps=12", *(f"{key}={project.assets / name}" for key, name in paths.items())])
    return plan_stages([loaded], load_profile("cpu", profile_overrides(**FIXED)), rehearse=False, dry_run=True)[0].plan


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("flow"), assets)
    for number, seconds in enumerate(SECONDS):
        soundfile.write(project.folder / f"{number}.wav", tiny.tone(seconds, 200 + 300 * number), 16_000)
    rows = [{"audio": f"{number}.wav", "response": "a tone"} for number in range(len(SECONDS))]
    data = {"train": str(tiny.write_rows(project.folder / "rows.jsonl", rows)), "eval": None}
    long = stage(project, "flow", "long", data=data, task_args={"layers": 1}, max_steps=200, batch_size=2)
    plans = {"long": project.plan(long, **FIXED), "released": released_stage(project)}
    output = launch_together(list(plans.values()), extras={"long": {"cap": "1GiB"}})
    assert all(plan.run.finished for plan in plans.values()), output
    return plans


def test_it_learns_and_its_live_memory_stays_flat_on_clips_of_up_to_30_s(runs):
    lines = log_lines(runs["long"].run.path)
    losses, live = [line["loss"] for line in lines], [line["live_bytes"] for line in lines]
    assert (len(lines), max(probe.sizes[0] for probe in runs["long"].probes)) == (200, 30 * 16_000)
    assert np.mean(losses[-20:]) < 0.8 * np.mean(losses[:20])
    assert max(live[100:]) <= max(live[:100]) < 1.01 * min(live)


def test_noise_belongs_to_the_example_and_the_step(project):
    task = open_task(load_stage(stage(project, "flow")).stage)
    first, second = task.read("train").index.take(np.arange(2))

    def noise(examples, step):
        batch = task.collate([example | {"step": step} for example in examples], Settings(device="cpu"))
        return batch.data["noise"][-1, :2]

    assert noise([second], 1).equal(noise([first, second], 1))
    assert not noise([second], 1).equal(noise([second], 2))
    assert not noise([second], 1).equal(noise([first], 1))


@torch.no_grad()
def test_the_features_are_what_the_stock_codec_quantizes_and_decodes(assets):
    recipe, mimi = module("flow"), hf.MimiModel.from_pretrained(assets / "mimi")
    task, wave = recipe.Flow(str(assets / "mimi")), torch.tensor(tiny.tone(0.7, rate=24_000))
    first, latents = task.frozen_front_end().build()(wave).chunk(2, 1)
    codes, rest = mimi.encode(wave[None, None]).audio_codes, mimi.quantizer.acoustic_residual_vector_quantizer
    assert rest.layers[0].encode(latents.T[None] / recipe.LATENT_SCALE).equal(codes[:, 1])
    rounded = sum(layer.decode(codes[:, at]) for at, layer in enumerate(rest.layers, 1))[0].T * recipe.LATENT_SCALE
    for count, given in ((1, torch.zeros_like(latents)), (None, rounded)):
        torch.testing.assert_close(task.decode(first, given), mimi.decode(codes[:, :count]).audio_values[0, 0])


@torch.no_grad()
def test_generate_integrates_the_velocity_and_never_sees_the_clips_latents(assets):
    task = module("flow").Flow(str(assets / "mimi"), width=16, steps=3)
    model, first = task.build().eval(), torch.randn(1, 5, 8)
    latents = torch.randn(1, 5, 8, generator=torch.Generator().manual_seed(7))
    for time in torch.arange(3) / 3:
        predicted = model(latents, time[None], first, None, torch.zeros(1, 5, dtype=torch.bool))
        latents = latents + (predicted - latents) / (1 - time) / 3
    features = torch.cat([first[0], torch.full((5, 8), torch.nan)], 1)
    samples, rate = task.generate(model, {"features": features, "samples": 6_000, "seed": 7, "text": "unused"})
    torch.testing.assert_close((samples, rate), (task.decode(first[0], latents[0])[:9_000], 24_000))


def test_the_released_stage_still_trains_a_flow_that_reads_text(runs, assets, project):
    run, clip = runs["released"].run.path, str(assets / "0.wav")
    rows = [{"audio": clip, "response": "low"}, {"audio": clip, "response": "high"}, {"audio": clip}]
    manifest = tiny.write_rows(project.folder / "rows.jsonl", rows)
    paths = project.lowres("generate", run, manifest, "--output", "sounds", "--trust-remote-code").stdout.split()[1::2]
    low, high, neither = (soundfile.read(project.folder / path)[0] for path in paths)
    assert not np.array_equal(low, high)
    assert neither == pytest.approx(lowres.load(run, trust_remote_code=True).generate(clip).samples, abs=1e-4)
    assert len(neither) == pytest.approx(1.5 * soundfile.info(clip).frames, abs=1)
