"""Load Hugging Face models by name or folder, and turn failures into errors that tell the user what to do."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

from lowres.config.stage import ModelSpec
from lowres.errors import LowresError, first_few
from lowres.files.hub_cache import Location, model_files, model_location
from lowres.libraries import silence_bitsandbytes
from lowres.models.stored_nf4 import BadNf4Error, Nf4Config, dequantized, from_stored, quantization_name, weight_of
from lowres.run.base_models import weight_files

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*")


@dataclass(frozen=True)
class Pretrained:
    name: str
    key: str  # the stage key that names it
    trusted: bool = False  # whether the model's own code may be run
    has_own_adapter: bool = False  # a peft adapter is beside its weights, and the caller loads that itself

    @property
    def location(self) -> Location:
        return model_location(self.name)

    def commit(self) -> str:
        """Return the commit that this Hub name stands for. The Hub's cache names each folder by its commit."""
        return self.file("config.json").parent.name

    def file(self, name: str) -> Path:
        with self._load_errors(name):
            return Path(_file(self.location, name))

    def config(self) -> PreTrainedConfig:
        """Load the config, and let transformers pick SDPA. The file may ask for FlashAttention, which a V100 lacks."""
        folder = Path(self.name)
        if (
            folder.is_absolute()
            and (folder / "adapter_config.json").is_file()
            and not (folder / "config.json").exists()
        ):
            fix = "name its base model here, and the adapter in `init_from`"
            raise LowresError(f"{self.name} is a peft adapter, not a model", key=self.key, fix=fix)
        return self.load(AutoConfig, "config.json", attn_implementation=None)

    def load(self, auto_class: Any, what: str, **options: Any) -> Any:
        path, revision = self.location
        with self._load_errors(what):
            return auto_class.from_pretrained(path, revision=revision, trust_remote_code=self.trusted, **options)

    def model(
        self,
        model_class: Any,
        config: PreTrainedConfig,
        dtype: torch.dtype | Literal["auto"],
        unused: tuple[str, ...] = (),
        *,
        keep_codes: bool = False,
        **options: Any,
    ) -> Any:
        """Load the model with its weights. Only those named in `unused` may be missing from its files.

        Files in NF4 give an ordinary model, dequantized. With `keep_codes`, its inner layers stay as they are stored.
        """
        self.require_loadable()
        with self._load_errors("weights"):
            if self.nf4:
                model, report = self._from_nf4(model_class, config, dtype, keep_codes=keep_codes, **options)
            else:
                model, report = model_class.from_pretrained(
                    self.location.path,
                    revision=self.location.revision,
                    config=config,
                    dtype=dtype,
                    output_loading_info=True,
                    use_kernels=False,  # on CUDA it would download and run kernels from the Hub
                    trust_remote_code=self.trusted,
                    # transformers has no switch for the adapter that it finds, so it is sent to look elsewhere.
                    adapter_kwargs={"subfolder": "no-adapter"} if self.has_own_adapter else {},
                    **options,
                )
        # A sharded load does not tie weights, and reports a tied weight as missing.
        missing = sorted(set(report["missing_keys"]) - set(model.all_tied_weights_keys) - set(unused))
        if missing or report["error_msgs"]:
            raise LowresError(
                f"these weights of {self.name} did not load, and would be random:"
                f"{first_few(missing + list(report['error_msgs']))}",
                key=self.key,
                fix="use a complete model, saved by save_pretrained()",
            )
        return model

    def _from_nf4(
        self,
        model_class: Any,
        config: PreTrainedConfig,
        dtype: torch.dtype | Literal["auto"],
        *,
        keep_codes: bool,
        key_mapping: dict[str, str] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        dtype, stored = self.declared_dtype() if dtype == "auto" else dtype, self.stored_tensors(lambda _: True)
        model, report = from_stored(
            model_class, config, dtype, stored, key_mapping, keep_codes=keep_codes, trusted=self.trusted
        )
        if model.can_generate():
            path, revision = self.location
            with suppress(OSError):  # a model need not have one
                model.generation_config = GenerationConfig.from_pretrained(path, revision=revision or "main")
        return model, report

    def tensors(self, wanted: Callable[[str], object]) -> dict[str, Tensor]:
        """Read the weights whose names in the model's files are `wanted`. Those in NF4 are dequantized."""
        stored = self.stored_tensors(lambda name: wanted(weight_of(name)))
        with self._load_errors("weights"):
            return dequantized(stored)

    def stored_tensors(self, wanted: Callable[[str], object]) -> dict[str, Tensor]:
        """Map the `wanted` tensors as they are stored. Only the files that hold them are read."""
        found: dict[str, Tensor] = {}
        with self._load_errors("weights"):
            for path in _weight_files(self.location, wanted):
                found |= read_tensors(Path(path), wanted)
        return found

    def local_weight_files(self) -> list[Path]:
        """Return the files of weights that can be read without a download."""
        return [path for file in model_files(self.name)[:1] for path in weight_files(file.parent)]

    def declared_dtype(self) -> torch.dtype:
        """Return the dtype that the config gives for the weights, for planning without them."""
        config = self.config()  # read anew, since building a model overwrites its dtype
        declared = config.dtype or config.get_text_config().dtype
        return declared if isinstance(declared, torch.dtype) else torch.float32

    def weight_names(self) -> list[str]:
        names: list[str] = []
        self.stored_tensors(names.append)
        return list(dict.fromkeys(map(weight_of, names)))

    def download(self) -> list[str]:
        """Download the small files, and the weights in one format. Return the paths of the config and weights."""
        with self._load_errors("files"):
            name, revision = Location.parse(self.name)
            patterns = [*SMALL_FILES, "adapter_model.safetensors", *["*.py"] * self.trusted]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
            return [str(folder / "config.json"), *_weight_files(Location(name, folder.name), lambda _: True)]

    @property
    def nf4(self) -> Nf4Config | None:
        """How the files are quantized, if they are in bitsandbytes's NF4."""
        if quantization_name(settings := self._quantization) != "nf4":
            return None
        skipped = tuple(settings.get("llm_int8_skip_modules") or ())
        return Nf4Config(skipped, double=bool(settings.get("bnb_4bit_use_double_quant")))

    @cached_property
    def _quantization(self) -> dict[str, Any]:
        with self._load_errors("config.json"):
            config = json.loads(Path(_file(self.location, "config.json")).read_bytes())
        return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}

    def require_loadable(self) -> None:
        """Refuse files that are quantized in any other way than NF4."""
        if self._quantization and not self.nf4:
            raise LowresError(
                f"{self.name} is quantized already, with `{quantization_name(self._quantization)}`; "
                "of quantized checkpoints, only those in bitsandbytes's NF4 can be trained",
                key=self.key,
                fix="use an NF4 version of it, or the unquantized model with `quantization` in the profile",
            )

    def stored_bytes(self, model: nn.Module, in_nf4: Iterable[nn.Module]) -> int:
        """Estimate the bytes that a model takes in the files. `in_nf4` are its quantized layers, if it has any."""
        width = self.declared_dtype().itemsize
        quantized = sum(layer.get_parameter("weight").numel() for layer in in_nf4)
        saved = quantized * (width - self.nf4.bytes_per_weight) if self.nf4 else 0
        return round(width * sum(parameter.numel() for parameter in model.parameters()) - saved)

    def require_weights(self) -> None:
        folder = Path(self.name)
        if folder.is_absolute() and not weight_files(folder):
            fix = "add model.safetensors; only a dry run works without weights"
            raise LowresError(f"{self.name} holds no weights", key=self.key, fix=fix)

    @contextmanager
    def _load_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            if "trust_remote_code" in str(error):
                fix = "if you trust the code that comes with it, set `model.trust_remote_code: true`"
            elif isinstance(error, BadNf4Error):
                fix = "use the files as save_pretrained() wrote them; an unquantized model has no `quantization_config`"
            elif Path(self.name).is_absolute():
                fix = "the folder must hold a model that transformers supports, as save_pretrained() writes it"
            else:
                reason, fix = self._explain_hub_error(error) or (reason, "check the name, and the network")
            raise LowresError(f"cannot load the {what} of {self.name}: {reason}", key=self.key, fix=fix) from error

    def _explain_hub_error(self, error: BaseException | None) -> tuple[str, str] | None:
        """Return the reason and the fix for a Hub error, which transformers may have wrapped in its own."""
        page = f"https://huggingface.co/{Location.parse(self.name).path}"
        if isinstance(error, GatedRepoError):
            return "it is gated", f"accept its terms at {page}, then run `hf auth login`"
        if isinstance(error, RevisionNotFoundError):
            return "the Hub has no such revision", f"after the `@`, give a branch, tag or commit of {page}"
        if isinstance(error, RepositoryNotFoundError):
            return "the Hub has no such model", "check the name, or run `hf auth login` if it is private"
        if isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled):
            fix = "run `lowres fetch STAGE.yaml` where there is a network, with the same HF_HOME"
            reason = "it is not downloaded, and the Hub is out of reach"
            return self._explain_hub_error(error.__cause__) or (reason, fix)
        return self._explain_hub_error(error.__cause__ or error.__context__) if error else None


def source_of(spec: ModelSpec, key: str) -> Pretrained:
    return Pretrained(spec.sources[key], f"model.{key}", spec.trust_remote_code)


def _file(location: Location, name: str) -> str:
    return cached_file(location.path, name, revision=location.revision) or ""


def _weight_files(location: Location, wanted: Callable[[str], object]) -> list[str]:
    cause = None
    for name in ("model.safetensors", "pytorch_model.bin"):
        with suppress(OSError):
            return [_file(location, name)]
        try:
            index = json.loads(Path(_file(location, f"{name}.index.json")).read_bytes())
            files = {file for tensor, file in index["weight_map"].items() if wanted(tensor)}
            return [_file(location, file) for file in sorted(files)]
        except OSError as error:
            cause = cause or error
    raise OSError("it has no complete model.safetensors or pytorch_model.bin") from cause


def read_tensors(path: Path, wanted: Callable[[str], object]) -> dict[str, Tensor]:
    """Read the `wanted` tensors of one file. A `.bin` file is read with `weights_only`, so no code in it is run."""
    if path.suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.keys() if wanted(name)}  # noqa: SIM118
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError("it is damaged, or holds more than tensors") from error
    if not isinstance(loaded, dict) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise ValueError("it is not a dict of tensors")
    return {name: value for name, value in loaded.items() if wanted(name)}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars inside the block, for calls in a user's own process."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda bar, values, options: bar(*values, **options | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        transformers.logging.set_verbosity(before)


def silence_transformers() -> None:
    """Turn off load reports and progress bars, which every rank would print. `Pretrained.model` checks the reports."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    silence_bitsandbytes()
