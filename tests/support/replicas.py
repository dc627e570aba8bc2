"""Tiny random replicas of released audio-LLMs' repositories: their files, config nesting, tensor names and tokens.

Each function's docstring names the repository, and the public source that its layout was checked against. The chat
templates are our own, and put the same tokens around turns and clips as the released ones.
Their default system prompts differ.
"""

import base64
import json
import re

import torch
import transformers as hf
from safetensors.torch import save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import tiny

SPREAD = {"initializer_range": 0.1}
TEXT = {"vocab_size": 340, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, **SPREAD}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOWER = {"num_mel_bins": 16, "max_source_positions": 100, **SPREAD}
WHISPER_NAMES = {"d_model": 32, "encoder_layers": 4, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
PLAIN_NAMES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 128}
MELS = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 16, "chunk_length": 2}
# Two layers read the keys and values of earlier ones, and the window is shorter than a row.
GEMMA = TEXT | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 12, "pad_token_id": 0}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 8}
GEMMA |= {"final_logit_softcapping": 30.0}
# From the names of transformers 5 to those in the files of models that were saved before it.
OLDER_NAMES = {r"model\.language_model\.": "language_model.model.", r"lm_head\.": "language_model.lm_head."}
OLDER_NAMES |= {r"model\.": ""}
THINKER_NAMES = {r"model\.language_model\.": "thinker.model.", r"model\.": "thinker.", "": "thinker."}
FIRST_ADDED = 320


def content(clip, text="part.text"):
    """Jinja for the content of the message `m`, which is text or a list of parts."""
    return (
        "{% for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}"
        f"{{{{ ({clip}) if part.type == 'audio' else {text} }}}}{{% endfor %}}"
    )


def chatml(body):
    system = "{% if messages[0].role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n{% endif %}"
    return system + tiny.CHATML.replace("{{ m.content }}", body)


def gemma_template(start, end, clip):
    body = content(repr(clip), "part.text | trim")
    return (
        f"{{{{ bos_token }}}}{{% for m in messages %}}{start}{{{{ m.role | replace('assistant', 'model') }}}}\n"
        f"{body}{end}\n{{% endfor %}}{{% if add_generation_prompt %}}{start}model\n{{% endif %}}"
    )


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)
        (folder / "LICENSE").write_text("A licence")

    def write(self, name, values):
        (self.folder / name).write_text(values if isinstance(values, str) else json.dumps(values))

    def tokenizer(self, tokens, files, tokenizer_class="TokenizersBackend", **config):
        """Write these `files` of a tokenizer with these added tokens, and return their ids."""
        backend = tiny.tokenizer().backend_tokenizer
        backend.add_special_tokens(tokens)
        if "tokenizer.json" in files:
            backend.save(str(self.folder / "tokenizer.json"))
        if "vocab.json" in files:
            backend.model.save(str(self.folder))
        added = {at: {"content": it.content, "special": True} for at, it in backend.get_added_tokens_decoder().items()}
        self.write(
            "tokenizer_config.json", config | {"tokenizer_class": tokenizer_class, "added_tokens_decoder": added}
        )
        return list(map(backend.token_to_id, tokens))

    def weights(self, tensors, renames=None, shards=1):
        def renamed(name):
            return next((re.sub(old, new, name, count=1) for old, new in renames.items() if re.match(old, name)), name)

        tensors = {renamed(name) if renames else name: value.clone() for name, value in tensors.items()}
        files = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
        places = {name: files[at * shards // len(tensors)] for at, name in enumerate(sorted(tensors))}
        for file in files:
            own = {name: value for name, value in tensors.items() if places[name] == file}
            save_file(own, self.folder / (file if shards > 1 else "model.safetensors"), {"format": "pt"})
        if shards > 1:
            self.write("model.safetensors.index.json", {"metadata": {}, "weight_map": places})

    def model(self, stock_class, config):
        """Write the config, and return random tensors for it."""
        self.write("config.json", {"architectures": [stock_class.__name__], **SPREAD, **config})
        return random_tensors(stock_class, stock_config(self.folder))


def stock_config(folder):
    config = hf.AutoConfig.from_pretrained(folder)
    if config.model_type == "gemma3n":  # its vision tower needs timm, so the stock model gets another
        sizes = {name: getattr(config.vision_config, name) for name in ("hidden_size", "vocab_size", "vocab_offset")}
        vars(config)["vision_config"] = hf.LlamaConfig(num_hidden_layers=0, num_attention_heads=1, **sizes)
    return getattr(config, "thinker_config", config)


def random_tensors(stock_class, config):
    """Norms, biases and buffers are random too, so that a test notices one that is not loaded."""
    torch.manual_seed(0)
    model = stock_class(config)
    tensors = {name: it for name, it in model.state_dict().items() if name not in model.all_tied_weights_keys}
    for name, value in tensors.items():
        if name.endswith(("_min", "_max")):
            value.fill_(2 if name.endswith("_max") else -2)
        elif value.is_floating_point() and value.dim() < 2:
            value += 0.2 * torch.rand_like(value)
            value *= 0.25 if "q_norm" in name else 1  # Gemma scales its attention scores in no other way
    return tensors


QWEN_FILES = "tokenizer.json", "vocab.json"
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
QWEN_AUDIO = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}


def qwen2_audio(repo):
    """Qwen/Qwen2-Audio-7B-Instruct, by a copy of its config and transformers' tests. Its processor has the template."""
    audio, *_ = repo.tokenizer(list(QWEN_AUDIO.values()), QWEN_FILES, **QWEN)
    config = {"model_type": "qwen2_audio", "audio_token_index": audio}
    config["audio_config"] = TOWER | WHISPER_NAMES | {"model_type": "qwen2_audio_encoder"}
    config["text_config"] = TEXT | {"model_type": "qwen2", "tie_word_embeddings": True}  # the stock model ignores this
    repo.weights(repo.model(hf.Qwen2AudioForConditionalGeneration, config), OLDER_NAMES, shards=5)
    repo.write("preprocessor_config.json", MELS | {"processor_class": "Qwen2AudioProcessor"})
    repo.write("generation_config.json", {"do_sample": True, "eos_token_id": [0, 2], "repetition_penalty": 1.1})


def audioflamingo3(repo):
    """nvidia/audio-flamingo-3-hf, by transformers' convert_audioflamingo3_to_hf.py. The sound comes first."""
    (audio,) = repo.tokenizer(["<sound>"], QWEN_FILES, **QWEN)
    config = {"model_type": "audioflamingo3", "audio_token_id": audio, "text_config": TEXT | {"model_type": "qwen2"}}
    config["audio_config"] = TOWER | PLAIN_NAMES | {"model_type": "audioflamingo3_encoder"}
    repo.weights(repo.model(hf.AudioFlamingo3ForConditionalGeneration, config), OLDER_NAMES)
    sound = "{{ '<sound>' if m.content is not string and 'audio' in m.content | map(attribute='type') }}"
    repo.write("chat_template.jinja", chatml(sound + content("''")))
    repo.write("processor_config.json", {"processor_class": "AudioFlamingo3Processor", "feature_extractor": MELS})
    repo.write("generation_config.json", {"eos_token_id": 2, "max_new_tokens": 2048})


TEKKEN_TOKENS = {0: "<unk>", 1: "<s>", 2: "</s>", 9: "[TOOL_CALLS]", 11: "<pad>", 19: "[TOOL_CONTENT]", 24: "[AUDIO]"}
TEKKEN_TOKENS |= {14: "[PREFIX]", 15: "[MIDDLE]", 16: "[SUFFIX]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
for rank, tag in {3: "INST", 5: "AVAILABLE_TOOLS", 7: "TOOL_RESULTS", 17: "SYSTEM_PROMPT"}.items():
    TEKKEN_TOKENS |= {rank: f"[{tag}]", rank + 1: f"[/{tag}]"}


def voxtral(repo):
    """mistralai/Voxtral-Mini-3B-2507, by mistral-common and transformers. Its only tokenizer file is tekken.json."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    words = sorted(it for it in tiny.tokenizer().get_vocab() if len(it) > 1 and "|" not in it)
    spelt = [bytes([byte]) for byte in range(256)] + [bytes(map(byte_of.get, it)) for it in sorted(words, key=len)]
    special = [TEKKEN_TOKENS.get(at, f"<SPECIAL_{at}>") for at in range(35)]
    sizes = {"default_vocab_size": len(special) + len(spelt), "default_num_special_tokens": len(special)}
    encoding = {"num_mel_bins": 16, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r" ?\p{L}+| ?[^\s\p{L}]+|\s+", "num_vocab_tokens": len(spelt), "version": "v7", **sizes},
        "vocab": [
            {"rank": at, "token_bytes": base64.b64encode(it).decode(), "token_str": None} for at, it in enumerate(spelt)
        ],
        "special_tokens": [{"rank": at, "token_str": it, "is_control": True} for at, it in enumerate(special)],
        "audio": {"sampling_rate": 16_000, "frame_rate": 12.5, "audio_encoding_config": encoding, "chunk_length_s": 2},
    }
    repo.write("tekken.json", tekken)
    config = {"model_type": "voxtral", "audio_token_id": 24}
    config["audio_config"] = TOWER | PLAIN_NAMES | {"model_type": "voxtral_encoder"}
    config["text_config"] = TEXT | {"model_type": "llama", "vocab_size": sizes["default_vocab_size"]}
    repo.weights(repo.model(hf.VoxtralForConditionalGeneration, config), OLDER_NAMES, shards=2)
    repo.write("params.json", {"dim": 64})
    repo.write("consolidated.safetensors", "the same weights under Mistral's names, which must not be read")
    repo.write("preprocessor_config.json", MELS | {"processor_class": "VoxtralProcessor"})
    repo.write("generation_config.json", {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 11})


ASR_TOKENS = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
ASR_TOWER = WHISPER_NAMES | {"num_mel_bins": 16, "downsample_hidden_size": 4, "output_dim": 64, **SPREAD}
ASR_TEXT = TEXT | {"model_type": "qwen3", "tie_word_embeddings": True}
# It prints the system turn and the clips, and drops the rest.
ASR_TEMPLATE = (
    "<|im_start|>system\n{% for m in messages if m.role == 'system' %}" + content("''") + "{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n{% for m in messages %}"
    + content("'<|audio_start|><|audio_pad|><|audio_end|>'", "''")
    + "{% endfor %}<|im_end|>\n{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def asr_tensors(repo, files):
    audio, *_ = repo.tokenizer([*ASR_TOKENS.values(), "<asr_text>"], files, **QWEN, extra_special_tokens=ASR_TOKENS)
    repo.write("generation_config.json", {"eos_token_id": [0, 2], "pad_token_id": 0, "do_sample": False})
    config = {"model_type": "qwen3_asr", "audio_token_id": audio, "pad_token_id": 0}
    config["audio_config"] = ASR_TOWER | {"model_type": "qwen3_asr_encoder"}
    config["text_config"] = ASR_TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000}}
    return repo.model(hf.Qwen3ASRForConditionalGeneration, config)


def qwen3_asr(repo):
    """Qwen/Qwen3-ASR-0.6B-hf, by a copy of its config and transformers' convert_qwen3_asr_to_hf.py."""
    repo.weights(asr_tensors(repo, ["tokenizer.json"]))
    repo.write("chat_template.jinja", ASR_TEMPLATE)
    extractor = {"feature_extractor_type": "Qwen3ASRFeatureExtractor", "feature_size": 16}
    repo.write("processor_config.json", {"processor_class": "Qwen3ASRProcessor", "feature_extractor": extractor})


def qwen3_asr_original(repo):
    """Qwen/Qwen3-ASR-0.6B, by the same converter. It has the weights of `qwen3_asr`, and stores its tied head."""
    tensors = asr_tensors(repo, ["vocab.json"])
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"]
    repo.weights(tensors, {r"model\.multi_modal_projector\.linear_": "thinker.audio_tower.proj"} | THINKER_NAMES)
    rope = {"rope_type": "default", "type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    thinker = {"model_type": "qwen3_asr", "audio_token_id": FIRST_ADDED}
    thinker["audio_config"] = ASR_TOWER | {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500}
    thinker["text_config"] = ASR_TEXT | {"rope_theta": 1000, "rope_scaling": rope}
    architectures = ["Qwen3ASRForConditionalGeneration"]
    repo.write("config.json", {"architectures": architectures, "model_type": "qwen3_asr", "thinker_config": thinker})
    repo.write("chat_template.json", {"chat_template": ASR_TEMPLATE})
    repo.write("preprocessor_config.json", MELS | {"processor_class": "Qwen3ASRProcessor"})


def qwen2_5_omni(repo):
    """Qwen/Qwen2.5-Omni-3B, by copies of its config and of the 7B's index. Its generation config has no EOS."""
    template = chatml(content("'<|audio_bos|><|AUDIO|><|audio_eos|>'"))
    named = QWEN_AUDIO | {f"{it}_token": f"<|{it}|>" for it in ("image", "video", "vision_bos", "vision_eos")}
    audio, start, end, *_, vision, _ = repo.tokenizer(
        list(named.values()), QWEN_FILES, **QWEN, extra_special_tokens=named, chat_template=template
    )
    rope = {"rope_theta": 1e4, "rope_scaling": {"rope_type": "default", "type": "default", "mrope_section": [2, 3, 3]}}
    thinker = {
        "model_type": "qwen2_5_omni_thinker",
        "audio_config": TOWER | WHISPER_NAMES | {"output_dim": 64, "n_window": 10},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
        "text_config": TEXT | rope | {"model_type": "qwen2_5_omni_text"},
        **{"audio_token_index": audio, "audio_start_token_id": start, "audio_end_token_id": end},
        **{"vision_start_token_id": vision, **SPREAD},
    }
    config = {"architectures": ["Qwen2_5OmniModel"], "model_type": "qwen2_5_omni", "thinker_config": thinker}
    tensors = repo.model(hf.Qwen2_5OmniThinkerForConditionalGeneration, config)
    others = {"talker.model.norm.weight": torch.ones(8), "token2wav.code2wav_dit_model.proj_out.bias": torch.ones(8)}
    repo.weights(tensors | others, {"(talker|token2wav)": r"\1"} | THINKER_NAMES, shards=3)
    repo.write("chat_template.json", {"chat_template": template})
    repo.write("preprocessor_config.json", MELS | {"processor_class": "Qwen2_5OmniProcessor"})
    repo.write("generation_config.json", {"_from_model_config": True})
    repo.write("spk_dict.pt", "the talker's voices, which must not be read")


def with_unused_keys(tensors):
    """Google's files have keys and values for the layers that share another's."""
    pattern = r"(.*language_model\.layers\.)([01])(\.self_attn\.[kv]_.*)"
    found = filter(None, (re.fullmatch(pattern, name) for name in tensors))
    return tensors | {f"{it[1]}{int(it[2]) + 2}{it[3]}": tensors[it[0]] for it in found}


def gemma3n(repo):
    """google/gemma-3n-E2B-it, by transformers' convert_gemma3n_weights.py. The towers' tokens end its vocabulary."""
    named = {"boi_token": "<start_of_image>", "boa_token": "<start_of_audio>", "eoi_token": "<end_of_image>"}
    named |= {"image_token": "<image_soft_token>", "eoa_token": "<end_of_audio>", "audio_token": "<audio_soft_token>"}
    tokens = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<unused0>", *named.values()]
    bos, eos, _, end, _, boi, boa, eoi, image, eoa, audio = repo.tokenizer(
        tokens, ["tokenizer.json"], bos_token="<bos>", eos_token="<eos>", add_bos_token=True, extra_special_tokens=named
    )
    text = GEMMA | {"model_type": "gemma3n_text", "vocab_size": eoa + 4, "vocab_size_per_layer_input": eoi}
    text |= {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0], "rope_local_base_freq": 100.0}
    tower = {"model_type": "gemma3n_audio", "hidden_size": 32, "conf_num_hidden_layers": 2, "input_feat_size": 16}
    tower |= {"conf_num_attention_heads": 2, "sscp_conv_channel_size": [8, 4], "vocab_offset": eoa, "vocab_size": 4}
    config = {
        **{"model_type": "gemma3n", "text_config": text, "audio_config": tower | SPREAD},
        "vision_config": {"model_type": "gemma3n_vision", "hidden_size": 8, "vocab_offset": eoi, "vocab_size": 2},
        **{"boi_token_id": boi, "eoi_token_id": eoi, "image_token_id": image, "audio_soft_tokens_per_image": 8},
        **{"boa_token_id": boa, "eoa_token_id": eoa, "audio_token_id": audio},
    }
    tensors = with_unused_keys(repo.model(hf.Gemma3nForConditionalGeneration, config))
    tensors["model.language_model.embed_tokens.weight"][eoi:] = 0  # so that, as in the real one, no answer has these
    repo.weights(tensors, {r"model\.vision_tower\.": "model.vision_tower.timm_model."}, shards=3)
    repo.write("chat_template.jinja", gemma_template("<start_of_turn>", "<end_of_turn>", "<audio_soft_token>"))
    extractor = {"feature_extractor_type": "Gemma3nAudioFeatureExtractor", "feature_size": 16}
    repo.write("preprocessor_config.json", extractor | {"image_processor_type": "SiglipImageProcessorFast"})
    repo.write("processor_config.json", {"processor_class": "Gemma3nProcessor", "audio_seq_length": 8})
    sampling = {"do_sample": True, "top_k": 64, "cache_implementation": "hybrid"}
    repo.write("generation_config.json", sampling | {"bos_token_id": bos, "eos_token_id": [eos, end]})


def gemma4(repo):
    """google/gemma-4-E2B-it, by copies of its config, processor config and list of tensors."""
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokens = ["<bos>", "<eos>", "<|turn>", "<turn|>", "<unused0>", "<|video|>", *named.values()]
    bos, eos, _, end, _, video, _, _, image, boa, eoa, audio = repo.tokenizer(
        tokens, ["tokenizer.json"], bos_token="<bos>", eos_token="<eos>", pad_token="<|endoftext|>", **named
    )
    text = GEMMA | {"model_type": "gemma4_text", "vocab_size": audio + 1, "vocab_size_per_layer_input": audio + 1}
    tower = {"model_type": "gemma4_audio", "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 4}
    config = {
        "model_type": "gemma4",
        "text_config": text | {"global_head_dim": 32, "use_double_wide_mlp": True, "tie_word_embeddings": True},
        "audio_config": tower | {"subsampling_conv_channels": [16, 4], "output_proj_dims": 24, **SPREAD},
        "vision_config": vision | {"model_type": "gemma4_vision", "patch_size": 2, "head_dim": 4},
        **{"image_token_id": image, "video_token_id": video, "audio_token_id": audio},
        **{"boa_token_id": boa, "eoa_token_id": eoa, "eoa_token_index": eoa},
    }
    repo.weights(with_unused_keys(repo.model(hf.Gemma4ForConditionalGeneration, config)))
    repo.write("chat_template.jinja", gemma_template("<|turn>", "<turn|>", "<|audio|>"))
    extractor = {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16}
    repo.write("processor_config.json", {"processor_class": "Gemma4Processor", "feature_extractor": extractor})
    repo.write("generation_config.json", {"do_sample": True, "bos_token_id": bos, "eos_token_id": [eos, end]})


def glmasr(repo):
    """zai-org/GLM-ASR-Nano-2512, by a copy of its config and transformers' convert_glmasr_weights_to_hf.py."""
    tokens = ["<|pad|>", "<|user|>", "<|system|>", "<|assistant|>", "<|begin_of_audio|>", "<|end_of_audio|>"]
    audio, user, *_ = repo.tokenizer(tokens, ["tokenizer.json"], eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    config = {"model_type": "glmasr", "audio_token_id": audio, "text_config": TEXT | {"model_type": "llama"}}
    tower = {"model_type": "glmasr_encoder", "num_mel_bins": 16, "max_position_embeddings": 100}
    tensors = repo.model(hf.GlmAsrForConditionalGeneration, config | {"audio_config": PLAIN_NAMES | tower | SPREAD})
    # By default its config ties the head, but the files have one of their own.
    repo.weights(tensors | {"lm_head.weight": 0.1 * torch.randn(340, 64)}, OLDER_NAMES)
    body = content(r"'<|begin_of_audio|><|pad|><|end_of_audio|><|user|>\n'")
    turns = f"{{% for m in messages %}}<|{{{{ m.role }}}}|>\n{{% filter trim %}}{body}{{% endfilter %}}{{% endfor %}}"
    repo.write("chat_template.jinja", turns + "{% if add_generation_prompt %}<|assistant|>\n{% endif %}")
    repo.write("processor_config.json", {"processor_class": "GlmAsrProcessor", "feature_extractor": MELS})
    repo.write("generation_config.json", {"eos_token_id": [0, user]})


def granite_tensors(repo, text, **keys):
    tokens = ["<|audio|>", "<|start_of_role|>", "<|end_of_role|>"]
    audio, *_ = repo.tokenizer(
        tokens, QWEN_FILES, "GPT2Tokenizer", eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
    scales = {
        "logits_scaling": 2.0,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.8,
        "attention_multiplier": 0.2,
    }
    encoder = {"hidden_dim": 32, "num_layers": 2, "num_heads": 2, "context_size": 16, "max_pos_emb": 32, "dropout": 0.1}
    qformer = PLAIN_NAMES | {"num_hidden_layers": 2, "encoder_hidden_size": 32, "cross_attention_frequency": 1}
    config = {
        **{"model_type": "granite_speech", "audio_token_index": audio, "downsample_rate": 5, "window_size": 15},
        "encoder_config": encoder | {"model_type": "granite_speech_encoder", "input_dim": 160, **SPREAD},
        "projector_config": qformer | {"model_type": "blip_2_qformer", "hidden_dropout_prob": 0.1, **SPREAD},
        "text_config": TEXT | scales | {"model_type": "granite", "eos_token_id": 0, **text},
    }
    return repo.model(hf.GraniteSpeechForConditionalGeneration, config | keys)


def granite_speech(repo):
    """ibm-granite/granite-4.0-1b-speech, by transcribe.cpp's converter. It has no generation config or end of turn."""
    repo.weights(granite_tensors(repo, {}, has_lora_adapter=False, tie_word_embeddings=False), OLDER_NAMES, shards=3)
    asks = r"{{ 'USER: ' + m.content + '\n ASSISTANT:' if m.role == 'user' else m.content }}"
    repo.write("chat_template.jinja", f"{{% for m in messages if m.role != 'system' %}}{asks}{{% endfor %}}")
    repo.write("preprocessor_config.json", {"feature_extractor_type": "GraniteSpeechFeatureExtractor"})
    repo.write("processor_config.json", {"processor_class": "GraniteSpeechProcessor", "audio_token": "<|audio|>"})


def granite_speech_3(repo):
    """ibm-granite/granite-speech-3.3-2b, by copies of its configs and list of files. It has an adapter of its own."""
    tensors = granite_tensors(repo, {"tie_word_embeddings": True}, has_lora_adapter=True)
    repo.weights(tensors, OLDER_NAMES, shards=4)
    adapter = {}
    for name, value in tensors.items():
        if found := re.fullmatch(r"model\.language_model\.(.*\.[qv]_proj)\.weight", name):
            layer = f"base_model.model.language_model.model.{found[1]}"
            adapter[f"{layer}.lora_A.weight"] = 0.2 * torch.randn(4, value.shape[1])
            adapter[f"{layer}.lora_B.weight"] = 0.2 * torch.randn(len(value), 4)
    save_file(adapter, repo.folder / "adapter_model.safetensors")
    lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 2, "inference_mode": True}
    lora |= {"target_modules": ["v_proj", "q_proj"], "base_model_name_or_path": "lab/granite_speech_3"}
    repo.write("adapter_config.json", lora)
    template = tiny.CHATML.replace("<|im_start|>", "<|start_of_role|>").replace("<|im_end|>", "<|endoftext|>")
    repo.write("chat_template.jinja", re.sub(r"(role \}\}|assistant)\n", r"\1<|end_of_role|>", template))
    repo.write("preprocessor_config.json", {})
    repo.write("generation_config.json", {"eos_token_id": 0})


REPLICAS = {
    write.__name__: write
    for write in (
        *(qwen2_audio, voxtral, audioflamingo3, qwen3_asr, qwen3_asr_original, qwen2_5_omni),
        *(gemma3n, gemma4, glmasr, granite_speech, granite_speech_3),
    )
}


def save(name, folder):
    REPLICAS[name](Repository(folder))
    return folder
