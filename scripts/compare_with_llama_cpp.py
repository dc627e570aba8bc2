"""Export a run as GGUF, and count the rows on which llama.cpp's `llama-mtmd-cli` gives lowres's answer.

    python scripts/compare_with_llama_cpp.py runs/stage2 test.jsonl

Each line of the manifest has `audio` and `response`, and may have `prompt`. llama.cpp gets each file as it is, and
resamples it itself. Where the answers differ, it also gets lowres's samples at 16 kHz, to show whether that is why.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile

import lowres
from lowres.data.audio import SAMPLE_RATE, read_clip, whole
from lowres.run.saved_model import open_saved

PROGRAM = "llama-mtmd-cli"
MAX_NEW_TOKENS = 32
ATTEMPTS = 5


def llama_cpp_answer(export: Path, clip: Path, prompt: str, flags: list[str]) -> str:
    command = [PROGRAM, "--model", export / "model.gguf", "--mmproj", export / "mmproj.gguf", "--jinja", "--temp", "0"]
    command += ["--audio", clip, "--no-escape", "--prompt", f"<__media__>{prompt}", "--predict", str(MAX_NEW_TOKENS)]
    for _ in range(ATTEMPTS):
        done = subprocess.run([*command, "--no-warmup", *flags], capture_output=True, text=True, errors="replace")
        # It prints two line ends last. On a busy machine it may exit before its printing thread gets that far.
        if done.returncode == 0 and done.stdout.endswith("\n\n"):
            return done.stdout.strip()
    sys.exit(f"{PROGRAM} failed on {clip}:\n{done.stderr[-2000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Any other flags go to {PROGRAM}.")
    parser.add_argument("run", type=Path)
    parser.add_argument("manifest", type=Path)
    arguments, flags = parser.parse_known_args()
    if not shutil.which(PROGRAM):
        sys.exit(f"{PROGRAM} is not on the PATH; conda-forge's llama.cpp has it")
    rows = [json.loads(line) for line in arguments.manifest.read_text().splitlines()]
    clips = [arguments.manifest.parent / row["audio"] for row in rows]
    usual = open_saved(arguments.run.absolute(), print).record.prompt
    prompts = [row.get("prompt", usual) for row in rows]
    ours = lowres.load(arguments.run).generate(clips, prompts, max_new_tokens=MAX_NEW_TOKENS)
    print(f"lowres: {count_equal(ours, [row['response'] for row in rows])} right", flush=True)
    with TemporaryDirectory() as name:
        export, resampled, theirs = Path(name, "export"), Path(name, "resampled.wav"), []
        command = [sys.executable, "-m", "lowres", "export", arguments.run, export, "--format", "gguf"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for clip, prompt, our in zip(clips, prompts, ours, strict=True):
            theirs.append(their := llama_cpp_answer(export, clip, prompt, flags))
            line = f"{clip.name}: {our!r}"
            if their != our:
                soundfile.write(resampled, read_clip(whole(clip)), SAMPLE_RATE, subtype="FLOAT")
                again = llama_cpp_answer(export, resampled, prompt, flags)
                line += f", but {their!r} from llama.cpp, and {again!r} with lowres's samples"
            print(line, flush=True)
    right = count_equal(theirs, [row["response"] for row in rows])
    print(f"llama.cpp: {right} right, and lowres's answer on {count_equal(theirs, ours)}")


def count_equal(first: list[str], second: list[str]) -> str:
    equal = sum(one == other for one, other in zip(first, second, strict=True))
    return f"{equal} of {len(first)} ({equal / len(first):.1%})"


if __name__ == "__main__":
    main()
