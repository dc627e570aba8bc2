"""A tiny random Mimi, with the real one's sample rate and frame rate."""

import torch
import transformers as hf

CODEBOOKS, CODEBOOK_SIZE, FRAME_SAMPLES, RATE = 8, 16, 1920, 24_000


def save_tiny_mimi(folder):
    config = hf.MimiConfig(
        hidden_size=16,
        num_filters=2,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        intermediate_size=16,
        upsample_groups=16,
        codebook_dim=8,
        vector_quantization_hidden_dimension=8,
        codebook_size=CODEBOOK_SIZE,
        num_quantizers=CODEBOOKS,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = hf.MimiModel(config).eval()
        for name, weight in model.named_parameters():
            if name.endswith("conv.bias"):
                weight.zero_()  # or the biases would drown the sound, and every frame would get the same codes
        # The codebooks start as zeros.
        for name, buffer in model.named_buffers():
            if name.endswith("embed_sum"):
                buffer.copy_(torch.nn.functional.normalize(torch.randn_like(buffer), dim=1) * 0.1)
    model.save_pretrained(folder)
    hf.EncodecFeatureExtractor(sampling_rate=RATE).save_pretrained(folder)
    return folder
