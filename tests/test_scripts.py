"""The scripts behind the manual's figures, at toy size."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import tiny_whisper
from tests.support.broken_cuda import ILLEGAL_ACCESS, broken_workers
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.slow


def run_script(name, *arguments, cwd, code=0, **variables):
    command = [sys.executable, REPOSITORY / "scripts" / name, *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def test_gpu_check_predicts_what_it_measures(tmp_path):
    run_script("gpu_check.py", "--toy", cwd=tmp_path)
    alone, sharded, absent = json.loads((tmp_path / "gpu_check.json").read_text())["cases"]
    assert alone["predicted_bytes"] == pytest.approx(alone["measured_bytes"], rel=0.03)
    assert sharded["predicted_bytes"] == pytest.approx(sharded["measured_bytes"], rel=0.1)
    assert alone["samples_per_second"] > 0
    assert absent["outcome"].startswith("skipped")
    for case in (alone, sharded):
        assert case["first_loss"] == pytest.approx(case["stock"]["losses"][0], rel=1e-5)


def test_gpu_check_gives_a_failures_reason(tmp_path):
    output = run_script(
        "gpu_check.py", "--toy", "cpu", cwd=tmp_path, code=1, **broken_workers(tmp_path, ILLEGAL_ACCESS)
    )
    (case,) = json.loads((tmp_path / "gpu_check.json").read_text())["cases"]
    assert ILLEGAL_ACCESS in case["reason"]
    assert "FAILED: RuntimeError: CUDA error: an illegal memory access |" in output
    assert case["stock"]["samples_per_second"] > 0


def test_the_whisper_benchmark_finds_the_losses_of_trainer_and_peft(tmp_path, assets):
    model = f"--model={assets / tiny_whisper.FOLDER}", "--set=data.max_seconds=1", "--set=learning_rate=0.01"
    output = run_script("whisper_benchmark.py", assets / "train.jsonl", *model, "--micro-batches=2", cwd=tmp_path)
    assert output.count("The losses agree") == 2


def test_the_benchmark_finds_the_losses_of_trainer_and_peft(tmp_path, assets):
    models = f"--encoder={assets / 'whisper'}", f"--llm={assets / 'llama'}"
    stage = "--set=data.max_seconds=1", "--set=learning_rate=0.01", "--batch-size=4", "--group-by-audio"
    brief = "--micro-batches=2", "--memory-micro-batch=2", "--skip", "gains", "memory", "compile"
    output = run_script("benchmark.py", assets / "questions.jsonl", *models, *stage, *brief, cwd=tmp_path)
    assert "lowres, warm cache" in output
    assert "The losses agree" in output


def test_the_segment_benchmark_times_each_format(tmp_path):
    output = run_script("segment_benchmark.py", "--minutes=1", "--segments=10", cwd=tmp_path)
    assert [line.count("x)") for line in output.splitlines()[2:]] == [3, 3]
