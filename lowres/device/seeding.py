"""Seed the global random generators, which models draw from."""

import random

import numpy as np
import torch


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    """Seed Python, torch and NumPy. transformers' SpecAugment draws from NumPy's generator."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
