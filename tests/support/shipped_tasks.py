"""The recipes' tasks, at toy size."""

import importlib.util
import json

import numpy as np
import transformers as hf

from tests.support import tiny
from tests.support.project import REPOSITORY, merged

KINDS = {"ctc": "Ctc", "transducer": "Transducer", "flow": "Flow", "wakeword": "WakeWord"}
WORDS = sorted({word for text in tiny.RESPONSES for word in text.split()})


def module(name):
    spec = importlib.util.spec_from_file_location(name, REPOSITORY / "recipes" / name / f"{name}_task.py")
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    return loaded


def save_assets(folder):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder / "ctc")
    dropouts = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final")}
    shape = tiny.WAV2VEC2 | {"conv_stride": (5, 4, 4), "vocab_size": len(tokens), "ctc_loss_reduction": "sum"}
    hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**shape, **dropouts)).save_pretrained(folder / "ctc")
    random = np.random.default_rng(0)
    np.save(folder / "positive.npy", random.normal(0.5, 1, (4, 16, 96)).astype("float32"))
    np.save(folder / "negative.npy", random.normal(0, 1, (3, 16, 96)).astype("float16"))
    np.save(folder / "stream.npy", random.normal(0, 1, (45, 96)).astype("float32"))


def stage(project, kind, name=None, **changes):
    """As `Project.stage`: 11 examples in steps of 5, 5, 1 and 5."""
    assets = project.assets
    arguments = {
        "ctc": {"pretrained": str(assets / "ctc")},
        "transducer": {"words": WORDS, "width": 16, "dropout": 0.0, "piece_frames": 5},
        # A released flow, which a test names in `task`, has no codec.
        "flow": {"width": 16} | ({} if "task" in changes else {"codec": str(assets / "mimi")}),
        "wakeword": {"width": 8, "span": 8},
    }
    data = {"train": str(assets / "train.jsonl"), "eval": str(assets / "eval.jsonl")}
    if kind == "wakeword":
        data = {split: [str(assets / f"{name}.npy") for name in ("positive", "negative", "stream")] for split in data}
    values = {
        "task": f"{REPOSITORY}/recipes/{kind}/{kind}_task:{KINDS[kind]}",
        "task_args": arguments[kind],
        "data": data,
        "batch_size": 5,
        "max_steps": 4,
        "learning_rate": 0.02,
        "output_dir": f"runs/{name or kind}",
    }
    path = project.folder / f"{name or kind}.yaml"
    path.write_text(json.dumps(merged(values, changes), indent=1))
    return path
