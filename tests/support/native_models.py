"""The stock way to use each replica of a released audio-LLM: transformers' own processor and model."""

import json
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import peft
import soundfile
import torch
import transformers as hf
from transformers.audio_utils import mel_filter_bank

from tests.support import replicas

CLASSES = {
    "qwen2_audio": "Qwen2AudioForConditionalGeneration",
    "voxtral": "VoxtralForConditionalGeneration",
    "audioflamingo3": "AudioFlamingo3ForConditionalGeneration",
    "qwen3_asr": "Qwen3ASRForConditionalGeneration",
    "qwen3_asr_original": "Qwen3ASRForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniThinkerForConditionalGeneration",
    "gemma3n": "Gemma3nForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "glmasr": "GlmAsrForConditionalGeneration",
    "granite_speech": "GraniteSpeechForConditionalGeneration",
    "granite_speech_3": "GraniteSpeechForConditionalGeneration",
}
ENDS = {"voxtral": "</s>", "gemma3n": "<end_of_turn>", "gemma4": "<turn|>", "glmasr": "<|user|>"}
PROJECTORS = {"qwen2_5_omni": "model.audio_tower.proj", "gemma3n": "model.embed_audio", "gemma4": "model.embed_audio"}
PROJECTORS |= {"granite_speech": "model.projector", "granite_speech_3": "model.projector"}
# Their processors take images too, and that part needs torchvision.
WITH_IMAGES = {"qwen2_5_omni": "qwen2_5_omni.Qwen2_5Omni", "gemma3n": "gemma3n.Gemma3n", "gemma4": "gemma4.Gemma4"}


class GraniteFeatures(hf.SequenceFeatureExtractor):
    """Stands for the stock feature extractor, which needs torchaudio, with the calls that torchaudio would make."""

    def __call__(self, waves, device):
        (wave,) = waves
        window = torch.hann_window(400)
        power = torch.stft(torch.as_tensor(wave), 512, 160, 400, window, return_complex=True).abs() ** 2
        logs = (power.T @ torch.tensor(mel_filter_bank(257, 80, 0, 8000, 16_000)).float()).clamp(min=1e-10).log10()
        pairs = (logs.clamp(min=logs.max() - 8) / 4 + 1)[: len(logs) // 2 * 2].reshape(1, -1, 160)
        tokens = -(-pairs.shape[1] // 15) * 3
        mask = torch.ones(1, tokens, dtype=torch.bool)
        return {"input_features": pairs, "input_features_mask": mask, "audio_embed_sizes": [tokens]}


def unchecked(processor_class):
    """The processor's class, but that it takes any object, or None, for a part."""
    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})


@cache
def processor(name, folder):
    if name.startswith("granite"):
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        return unchecked(hf.GraniteSpeechProcessor)(GraniteFeatures(80, 16_000, 0), tokenizer)
    if name not in WITH_IMAGES:
        return hf.AutoProcessor.from_pretrained(folder)
    module, prefix = WITH_IMAGES[name].split(".")
    code = __import__(f"transformers.models.{module}.processing_{module}", fromlist=["_"])
    parts = {"image_processor": None} | ({} if name == "gemma3n" else {"video_processor": None})
    parts |= {"audio_seq_length": 8} if name == "gemma3n" else {}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    extractor = hf.AutoFeatureExtractor.from_pretrained(folder)
    made = unchecked(getattr(code, f"{prefix}Processor"))
    return made(feature_extractor=extractor, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts)


@cache
def tokenizer_of(name, folder):
    return (hf.TokenizersBackend if name == "voxtral" else hf.AutoTokenizer).from_pretrained(folder)


def prompt_inputs(name, folder, row):
    """The model's inputs at inference. `<audio>` marks the clip's place in the prompt, which by default it begins."""
    wave, _ = soundfile.read(row["audio"], dtype="float32")
    before, _, after = row["prompt"].rpartition("<audio>")
    if name == "voxtral":  # its processor needs mistral-common; these are the tokens of its version 1.13.1
        asks = f"[/INST]lang:{row['language']}[TRANSCRIBE]" if "language" in row else f"{after}[/INST]"
        text = f"<s>[INST]{before}[BEGIN_AUDIO]{'[AUDIO]' * 25}{asks}"
        mels = hf.AutoFeatureExtractor.from_pretrained(folder)(wave, sampling_rate=16_000, return_tensors="pt")
        return {"input_ids": tokenizer_of(name, folder)(text, return_tensors="pt").input_ids, **mels}
    stock = processor(name, folder)
    if name.startswith("granite"):
        messages = [{"role": "user", "content": f"{before}<|audio|>{after}"}]
        text = stock.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return dict(stock(text, wave, return_tensors="pt"))
    parts = [{"type": "text", "text": before}, {"type": "audio", "audio": wave}, {"type": "text", "text": after}]
    messages = [{"role": "user", "content": [it for it in parts if it["type"] == "audio" or it["text"]]}]
    if name.startswith("qwen3_asr"):
        messages = [{"role": "system", "content": parts[2:]}, {"role": "user", "content": parts[1:2]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    return dict(stock.apply_chat_template(messages, **options))


def end_of_turn(name, folder):
    return ENDS.get(name, tokenizer_of(name, folder).eos_token)


def inputs(name, folder, row):
    """The inputs at inference, and then the answer with its labels."""
    given = {key: it for key, it in prompt_inputs(name, folder, row).items() if "token_type" not in key}
    text = "language None<asr_text>" * name.startswith("qwen3_asr") + row["response"] + end_of_turn(name, folder)
    answer = tokenizer_of(name, folder)(text, add_special_tokens=False, return_tensors="pt").input_ids
    given["labels"] = torch.cat([torch.full_like(given["input_ids"], -100), answer], dim=1)
    given["input_ids"] = torch.cat([given["input_ids"], answer], dim=1)
    return given | {"attention_mask": torch.ones_like(given["input_ids"])}


def load(name, folder):
    return getattr(hf, CLASSES[name]).from_pretrained(folder, config=replicas.stock_config(folder)).eval()


class Stock:
    """The stock model under peft, with its parameters by the names of a weights file."""

    def __init__(self, name, folder, start, alpha):
        if name == "qwen3_asr_original":  # transformers loads only its conversion
            name, folder = "qwen3_asr", replicas.save("qwen3_asr", Path(mkdtemp(dir=folder.parent), "converted"))
        self.name, self.folder = name, folder
        prefixes = {
            "projector.stock": PROJECTORS.get(name, "model.multi_modal_projector"),
            "encoder.stock": "model.encoder" if name.startswith("granite") else "model.audio_tower",
            "llm.model": "model.language_model",
        }
        theirs = {
            own: next(new + own.removeprefix(old) for old, new in prefixes.items() if own.startswith(old))
            for own in start
        }
        ranks = {theirs[own].removesuffix(".lora_A.weight"): len(start[own]) for own in start if ".lora_A." in own}
        self.model = load(name, folder)
        if ranks:
            config = peft.LoraConfig(target_modules=list(ranks), rank_pattern=ranks, lora_alpha=alpha)
            self.model.add_adapter(config, "trained")
            self.model.set_adapter(list(self.model.peft_config))  # with the one that it came with
        held = {
            name.replace(".trained", "").replace(".base_layer", ""): value
            for name, value in self.model.named_parameters()
        }
        self.parameters = {own: held[theirs[own]].requires_grad_() for own in start}
        for own in (own for own in start if ".lora_" in own):
            self.parameters[own].data.copy_(start[own])

    def summed_loss(self, row):
        given = inputs(self.name, self.folder, row)
        count = int((given["labels"] >= 0).sum())
        return self.model(**given).loss * count, count

    def answer(self, row, limit):
        given, tokenizer = prompt_inputs(self.name, self.folder, row), tokenizer_of(self.name, self.folder)
        asked = given["input_ids"][0]
        # lowres counts `<end_of_audio>` among Gemma 3n's audio tokens.
        room = limit - int((asked != self.model.config.audio_token_id).sum()) + (self.name == "gemma3n")
        stated = self.folder / "generation_config.json"
        ends = json.loads(stated.read_text()).get("eos_token_id", []) if stated.exists() else []
        ends = [tokenizer.convert_tokens_to_ids(end_of_turn(self.name, self.folder)), *torch.tensor(ends).view(-1)]
        self.model.generation_config = hf.GenerationConfig(eos_token_id=list(map(int, ends)), pad_token_id=0)
        ids = self.model.generate(**given, do_sample=False, max_new_tokens=room)[0, len(asked) :]
        text = tokenizer.decode([it for it in ids if it not in ends])
        return (text.rpartition("<asr_text>")[2] if self.name == "qwen3_asr" else text).strip()
