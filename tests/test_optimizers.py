"""Each row of the table of optimizers, against the optimizer that it describes."""

from types import SimpleNamespace

import pytest
import torch
from transformers.training_args import OptimizerNames

from lowres.config.optimizers import OPTIMIZERS
from lowres.engines.optimizers import make_optimizer, read_moment, set_learning_rate, steps_taken, write_moment

pytestmark = pytest.mark.parametrize("spec", OPTIMIZERS.values(), ids=OPTIMIZERS)
STAGE = SimpleNamespace(learning_rate=0.01, learning_rates=(), weight_decay=0.1)


def started(spec, weights):
    layer = torch.nn.Linear(512, 512, bias=False)
    layer.weight.data = weights.detach().clone()
    optimizer = make_optimizer(spec, layer, STAGE)
    set_learning_rate(optimizer, STAGE.learning_rate)
    return layer.weight, optimizer


def step(weights, optimizer, seed):
    weights.grad = torch.randn(weights.shape, generator=torch.Generator().manual_seed(seed))
    optimizer.step()


def test_its_state_takes_the_bytes_that_the_planner_counts(spec):
    weights, optimizer = started(spec, torch.ones(512, 512))
    step(weights, optimizer, 0)
    held = sum(value.nbytes for value in optimizer.state[weights].values() if torch.is_tensor(value))
    assert held / weights.numel() == pytest.approx(spec.state_bytes, rel=0.005)


def test_its_moments_are_all_that_a_resume_needs(spec):
    weights, optimizer = started(spec, torch.ones(512, 512))
    for seed in range(3):
        step(weights, optimizer, seed)
    resumed, other = started(spec, weights)
    for name in spec.moments if steps_taken(optimizer) else ():
        write_moment(spec, other, resumed, name, read_moment(spec, optimizer, weights, name), steps_taken(optimizer))
    before = weights.detach().clone()
    step(weights, optimizer, 3)
    step(resumed, other, 3)
    assert (resumed - weights).norm() <= 0.01 * spec.eight_bit * (weights - before).norm()


def test_trainer_knows_its_name(spec):
    assert spec.trainer_name in (None, *(name.value for name in OptimizerNames))
