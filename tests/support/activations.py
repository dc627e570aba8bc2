"""The activations of a real training pass through a deep, checkpointed LLM."""

from lowres.config.loading import load_stage
from lowres.device import cuda
from lowres.device.meters import make_meter
from lowres.device.precision import autocast
from lowres.tasks.audio_llm.task import AudioLlmTask
from scripts.model_shapes import llama, save_random_model, save_stage, whisper


def activation_bytes(folder, settings, quantizations, layers=8):
    """For each quantization, the peak above what was there before the pass."""
    encoder = save_random_model(folder / "encoder", whisper(32, 1, 2, vocab_size=8, pad_token_id=0))
    llm = save_random_model(folder / "llm", llama(128, 384, layers, 4, 4, 64))
    stage = load_stage(save_stage(folder / "stage.yaml", encoder, llm, data={"train": "unread"}), need_data=False).stage
    task, device = AudioLlmTask(stage, stage.lora), cuda.torch_device(settings.device)
    for quantization in quantizations:
        own = settings.changed(quantization=quantization, gradient_checkpointing=1.0, packing=True, encoder_cache=True)
        meter = make_meter(device)
        model = task.build(own, device).to(device).train()
        batch = task.dummy_batch((16_000, 8, 60, 1), 4, own).to(device)
        for _ in range(2):  # the first makes the gradients, and cuBLAS's workspace
            with cuda.cudnn_settings(), meter.watching() as reading:
                with autocast(device, own.dtype):
                    loss = task.loss(model, batch)
                loss.backward()
                del loss
        yield reading.peak - reading.before
