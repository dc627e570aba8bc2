"""`hf://` data sets, against a Hub of our own on loopback."""

import json
import subprocess
import sys

from tests.support.hub import COMMIT
from tests.support.manifests import as_parquet, lines, save, tar

# One new process checks them all, since the Hub's client reads its address on import.
CHECK = """
import json, sys
from lowres.config.stage import DataSpec
from lowres.data.checking import check
from lowres.errors import LowresError
for name in sys.argv[1:]:
    try:
        data = check(DataSpec(train="hf://" + name), "train", keeps_text=True)
        texts = [row["reference"] for row in data.index.take(range(len(data.index)))]
        print(json.dumps(str(data.refusal() or "") or texts))
    except LowresError as error:
        print(json.dumps(error.fix))
"""


def publish(folder, assets):
    clip = (assets / "0.wav").read_bytes()
    shards = {
        f"data/{name}.parquet": as_parquet([{"audio": {"bytes": clip}, "text": name}])
        for name in ("train-0", "train-1", "test-0")
    }
    others = {
        "folder/train/metadata.csv": "file_name,text\nclips/a b.wav,folder",
        "folder/train/clips/a b.wav": clip,
        "folder/test/a.wav": clip,
        "paths/a.parquet": as_parquet([{"audio": "a.wav", "text": "paths"}]),
        "paths/a.wav": clip,
        "kaldi/wav.scp": "u a.wav",
        "kaldi/text": "u kaldi",
        "kaldi/a.wav": clip,
        "shards/en/0.tar": tar({"a.wav": clip, "a.txt": "tar"}),
    }
    save(folder / COMMIT / "set", shards | others)
    save(
        folder / COMMIT / "listed",
        {"lists/a.jsonl": lines([{"audio": "audio/a.wav", "text": "listed"}]), "audio/a.wav": clip},
    )
    save(folder / ("1" * 40) / "set", {"data/train-0.parquet": shards["data/test-0.parquet"]})


def test_only_the_named_files_and_their_audio_are_downloaded_and_each_fix_works(hub, tmp_path, assets):
    environment, asked = hub
    publish(tmp_path, assets)
    expected = {
        "datasets/lab/set": "write it as `hf://datasets/OWNER/NAME/PATTERN`",
        "datasets/lab/set/data/trian-*": "with a pattern such as `data/train-*.parquet`",
        "datasets/lab/set/../listed": "write it as",
        "lab/set/data": "write it as",
        "datasets/lab/sett/data": "check its name and revision",
        "datasets/lab/set@gone/data": "check its name and revision",
        "datasets/lab/gated/data": "accept its terms",
        "datasets/lab/set/data/train-*.parquet": ["train-0", "train-1"],
        f"datasets/lab/set@{'1' * 40}/data/train-*.parquet": ["test-0"],
        "datasets/lab/set/folder/train/metadata.csv": ["folder"],
        "datasets/lab/set/folder/train": ["folder"],
        "datasets/lab/set/paths/a.parquet": ["paths"],
        "datasets/lab/set/kaldi/wav.scp": ["kaldi"],
        "datasets/lab/set/shards/*/*.tar": ["tar"],
        "datasets/lab/listed/lists/a.jsonl": ["listed"],
    }
    done = subprocess.run([sys.executable, "-c", CHECK, *expected], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (name, wanted), found in zip(expected.items(), map(json.loads, done.stdout.splitlines()), strict=True):
        assert wanted in found if isinstance(wanted, str) else wanted == found, name
    assert [path for path in asked if "/resolve/" in path and "test" in path.rpartition("/resolve/")[2]] == []


def test_a_fetched_data_set_needs_no_network(project, hub, assets):
    environment, asked = hub
    publish(project.folder, assets)
    stage = project.stage(data={"train": "hf://datasets/lab/set/data/train-*.parquet"})
    refused = project.lowres("data", "check", stage, code=2, env=environment | {"HF_HUB_OFFLINE": "1"})
    assert "fix: run `lowres fetch`" in refused.stderr
    project.lowres("fetch", stage, env=environment)
    asked.clear()
    assert json.loads(project.lowres("data", "check", stage, "--json", env=environment).stdout)["rows"] == 2
    assert not asked
