"""The shapes of each native family's smallest released size, from its config.json. Other keys have their defaults."""

from scripts.model_shapes import llama

BF16 = {"dtype": "bfloat16"}
TOWER = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
WHISPER_TOWER = {"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_layers": 32, "encoder_attention_heads": 20}
QWEN2 = {"model_type": "qwen2"}

RELEASED = {
    "Qwen3-ASR-0.6B": {
        "model_type": "qwen3_asr",
        "audio_config": {
            **{"d_model": 896, "encoder_ffn_dim": 3584, "encoder_layers": 18, "encoder_attention_heads": 14},
            "output_dim": 1024,
        },
        "text_config": llama(1024, 3072, 28, 16, 8, 151_936) | {"model_type": "qwen3", "head_dim": 128},
        **BF16,
    },
    "GLM-ASR-Nano": {
        "model_type": "glmasr",
        "audio_config": TOWER,
        "text_config": llama(2048, 6144, 28, 16, 4, 59_264),
        **BF16,
    },
    "granite-4.0-1b-speech": {
        **{"model_type": "granite_speech", "has_lora_adapter": False, "tie_word_embeddings": False},
        "encoder_config": {"hidden_dim": 1024, "num_layers": 16, "num_heads": 8, "output_dim": 348},
        "projector_config": {
            **{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 16},
            **{"encoder_hidden_size": 1024, "cross_attention_frequency": 1},
        },
        "text_config": llama(2048, 4096, 40, 16, 4, 100_353) | {"model_type": "granite", "logits_scaling": 8.0},
        **BF16,
    },
    "Qwen2.5-Omni-3B": {
        "model_type": "qwen2_5_omni_thinker",
        "audio_config": WHISPER_TOWER | {"output_dim": 2048},
        "text_config": llama(2048, 11008, 36, 16, 2, 151_936) | {"model_type": "qwen2_5_omni_text"},
        **BF16,
    },
    "Voxtral-Mini-3B": {
        "model_type": "voxtral",
        "audio_config": TOWER,
        "text_config": llama(3072, 8192, 30, 32, 8, 131_072) | {"head_dim": 128},
        **BF16,
    },
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "audio_config": {"hidden_size": 1024, "num_hidden_layers": 12, "output_proj_dims": 1536},
        "text_config": llama(1536, 6144, 35, 8, 1, 262_144)
        | {"model_type": "gemma4_text", "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "final_logit_softcapping": 30.0},
        **BF16,
    },
    "gemma-3n-E2B": {
        "model_type": "gemma3n",
        "text_config": {"num_hidden_layers": 30, "intermediate_size": 8192, "num_kv_shared_layers": 10},
        **BF16,
    },
    "audio-flamingo-3": {
        "model_type": "audioflamingo3",
        "audio_config": TOWER,
        "text_config": llama(3584, 18944, 28, 28, 4, 151_672) | QWEN2,
        "dtype": "float32",
    },
    "Qwen2-Audio-7B": {
        "model_type": "qwen2_audio",
        "audio_config": WHISPER_TOWER,
        "text_config": llama(4096, 11008, 32, 32, 32, 156_032) | QWEN2,
        **BF16,
    },
}
