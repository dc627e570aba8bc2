"""The CPU's count of live tensors, and the probe that uses it."""

import pytest
import torch

from lowres.device.meters import CpuMeter
from tests.support.many_plans import launch_together
from tests.support.project import final_weights, log_lines

MIB = 2**20


def test_each_storage_counts_once_while_it_lives():
    older = torch.zeros(MIB)
    meter = CpuMeter(cap=None)
    weights = torch.zeros(MIB // 4)
    with meter.watching() as reading:
        for _ in range(3):
            torch.zeros(MIB // 2).view(2, -1).add_(weights[0])
    del older
    assert (reading.before, reading.peak // MIB) == (MIB, 3)


def test_the_cap_raises_out_of_memory():
    with CpuMeter(cap=2 * MIB).watching():
        held = torch.zeros(MIB // 4)
        with pytest.raises(torch.OutOfMemoryError, match="LOWRES_MEMORY_CAP"):
            held.repeat(2)


def test_the_probe_shrinks_batches_to_a_device_smaller_than_planned_and_changes_nothing_learnt(project):
    changes = {"batch_size": 11, "lora": {"dropout": 0.0}, "data": {"eval": str(project.assets / "eval.jsonl")}}
    roomy, short, unprobed = (project.plan_alike(project.stage(name, **changes), optimizer="sgd") for name in "abc")
    activations = roomy.memory.parts["activations"]
    launch_together([roomy, unprobed.model_copy(update={"probes": []})])
    output = launch_together(
        [short], {"LOWRES_MEMORY_CAP": f"{(roomy.memory.peak_bytes - activations * 0.6) / MIB}MiB"}
    )
    assert short.run.finished, output

    probes = log_lines(roomy.run.path, "probe")
    assert [(line["phase"], line["examples"]) for line in probes] == [("training", 11), ("evaluation", 3)]
    for line in probes:
        assert line["predicted_bytes"] == pytest.approx(line["measured_bytes"], rel=0.05)
    assert not log_lines(roomy.run.path, "budget")
    torch.testing.assert_close(final_weights(roomy.run.path), final_weights(unprobed.run.path), rtol=0, atol=0)

    assert log_lines(short.run.path, "probe")[0]["examples"] < 11
    assert log_lines(short.run.path, "budget")[0]["room_bytes"] < activations / 2
    torch.testing.assert_close(final_weights(short.run.path), final_weights(roomy.run.path), rtol=0, atol=1e-5)
