"""Tiny random audio-LLMs of transformers' own classes, and the stock way to use each."""

import peft
import soundfile
import torch
import transformers as hf

from tests.support import tiny

TEXT = {"vocab_size": 340, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOWER = {"num_mel_bins": 16, "max_source_positions": 100, "initializer_range": 0.1}
WHISPER_NAMES = {"d_model": 32, "encoder_layers": 4, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
PLAIN_NAMES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 128}
CLASSES = {
    "qwen2_audio": "Qwen2AudioForConditionalGeneration",
    "voxtral": "VoxtralForConditionalGeneration",
    "audioflamingo3": "AudioFlamingo3ForConditionalGeneration",
    "qwen3_asr": "Qwen3ASRForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniThinkerForConditionalGeneration",
}
NAMED = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}


def chatml(audio):
    parts = f"{{% for c in m.content %}}{{{{ '{audio}' if c.type == 'audio' else c.text }}}}{{% endfor %}}"
    return tiny.CHATML.replace(
        "{{ m.content }}", f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    )


def save(name, folder):
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(
        [*NAMED.values(), "<sound>", "<asr_text>", "<s>", "</s>", "[INST]", "[/INST]", "[BEGIN_AUDIO]", "[AUDIO]"],
        special_tokens=True,
    )
    tokenizer.save_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=NAMED, chat_template=None)
    extractor = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    token = {"voxtral": "[AUDIO]", "audioflamingo3": "<sound>"}.get(name, "<|AUDIO|>")
    shared = {"audio_token_id": tokenizer.convert_tokens_to_ids(token), "initializer_range": 0.1}
    wrapped = chatml("<|audio_bos|><|AUDIO|><|audio_eos|>")
    if name == "qwen2_audio":
        # The stock model ignores this tie.
        text = TEXT | {"model_type": "qwen2", "tie_word_embeddings": True}
        config = hf.Qwen2AudioConfig(audio_config=TOWER | WHISPER_NAMES, text_config=text, **shared)
        files = [hf.Qwen2AudioProcessor(extractor, tokenizer)]
    elif name == "audioflamingo3":
        config = hf.AudioFlamingo3Config(
            audio_config=TOWER | PLAIN_NAMES, text_config=TEXT | {"model_type": "qwen2"}, **shared
        )
        files = [hf.AudioFlamingo3Processor(extractor, tokenizer, chatml("<sound>"))]
    elif name == "voxtral":
        config = hf.VoxtralConfig(
            audio_config=TOWER | PLAIN_NAMES, text_config=TEXT | {"model_type": "llama"}, **shared
        )
        tokenizer.eos_token = "</s>"
        files = [extractor, tokenizer]
    elif name == "qwen3_asr":
        tower = WHISPER_NAMES | {
            "num_mel_bins": 16,
            "downsample_hidden_size": 4,
            "output_dim": 64,
            "initializer_range": 0.1,
        }
        config = hf.Qwen3ASRConfig(
            audio_config=tower, text_config=TEXT | {"model_type": "qwen3"}, pad_token_id=0, **shared
        )
        files = [hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(feature_size=16), tokenizer, wrapped)]
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        config = hf.Qwen2_5OmniThinkerConfig(
            audio_config=TOWER | WHISPER_NAMES | {"output_dim": 64, "n_window": 10},
            vision_config={
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 2,
                "out_hidden_size": 64,
            },
            text_config=TEXT | {"rope_parameters": rope},
            audio_start_token_id=tokenizer.audio_bos_token_id,
            audio_end_token_id=tokenizer.audio_eos_token_id,
            vision_start_token_id=339,
            **shared,
        )
        tokenizer.chat_template = wrapped
        files = [extractor, tokenizer]
    for part in (getattr(hf, CLASSES[name])(config), *files):
        part.save_pretrained(folder)
    return folder


def inputs(name, folder, row, *, answered=True):
    """By the model's own processor, where that runs without mistral-common or torchvision."""
    wave, _ = soundfile.read(row["audio"], dtype="float32")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    content = [{"type": "audio", "audio": "x"}, {"type": "text", "text": row["prompt"]}]
    messages = [{"role": "user", "content": content}]
    if name == "qwen3_asr":
        messages = [{"role": "system", "content": row["prompt"]}, {"role": "user", "content": content[:1]}]
    if name in ("voxtral", "qwen2_5_omni"):
        extractor = hf.AutoFeatureExtractor.from_pretrained(folder)
        mels = extractor(wave, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt")
        given = {"input_features": mels.input_features}
        if name == "voxtral":
            text = f"<s>[INST][BEGIN_AUDIO]{'[AUDIO]' * 25}{row['prompt']}[/INST]"
        else:
            given["feature_attention_mask"] = mels.attention_mask
            count = ((int(mels.attention_mask.sum()) - 1) // 2 + 1 - 2) // 2 + 1
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            text = text.replace("<|AUDIO|>", "<|AUDIO|>" * count)
        given["input_ids"] = tokenizer(text, return_tensors="pt").input_ids
    else:
        processor = hf.AutoProcessor.from_pretrained(folder)
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        given = dict(processor(text=[text], audio=[wave], sampling_rate=16_000, return_tensors="pt"))
    if answered:
        answer = tokenizer(
            "language None<asr_text>" * (name == "qwen3_asr") + row["response"] + tokenizer.eos_token,
            return_tensors="pt",
        ).input_ids
        given["labels"] = torch.cat([torch.full_like(given["input_ids"], -100), answer], dim=1)
        given["input_ids"] = torch.cat([given["input_ids"], answer], dim=1)
    return given | {"attention_mask": torch.ones_like(given["input_ids"])}


def load(name, folder):
    return getattr(hf, CLASSES[name]).from_pretrained(folder).eval()


class Stock:
    """The stock model under peft, with its parameters by the names of a weights file."""

    def __init__(self, name, folder, start, alpha):
        self.name, self.folder = name, folder
        projector = "model.audio_tower.proj" if name == "qwen2_5_omni" else "model.multi_modal_projector"
        prefixes = {
            "projector.stock": projector,
            "encoder.stock": "model.audio_tower",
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
            peft.inject_adapter_in_model(config, self.model)
        held = {
            name.replace(".default", "").replace(".base_layer", ""): value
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
        given, tokenizer = (
            inputs(self.name, self.folder, row, answered=False),
            hf.AutoTokenizer.from_pretrained(self.folder),
        )
        asked = given["input_ids"][0]
        room = limit - int((asked != self.model.config.audio_token_id).sum())
        ids = self.model.generate(**given, do_sample=False, max_new_tokens=room, eos_token_id=tokenizer.eos_token_id)
        text = tokenizer.decode(ids[0, len(asked) :]).removesuffix(tokenizer.eos_token)
        return (text.rpartition("<asr_text>")[2] if self.name == "qwen3_asr" else text).strip()
