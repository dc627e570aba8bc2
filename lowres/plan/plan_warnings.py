"""Warnings about effects of a plan that the user may not expect."""

from collections.abc import Iterator

from lowres.config.profile import Profile
from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.engines.registry import engine_spec
from lowres.run.folder import ModelRecord

# In a record's `contents`: the data before `data.eval_fraction` split it.
UNSPLIT = "data.unsplit"


def warnings_on_split(record: ModelRecord, parent: ModelRecord) -> Iterator[str]:
    now, before = record.contents, parent.contents
    same_data = UNSPLIT in now and now[UNSPLIT] == before.get(UNSPLIT, before.get("data.train"))
    if same_data and now["data.train"] != before.get("data.train"):
        yield (
            "warning: `init_from` was trained on this data with another split or none, so it may have seen the dev set"
            "; give both stages the same `data.eval_fraction` and `data.eval_split_by`"
        )


def plan_warnings(stage: Stage, profile: Profile, settings: Settings, steps: int | None) -> Iterator[str]:
    if settings.quantization != "none":
        yield f"the frozen model is quantized to {settings.quantization}, which is lossy"
    if settings.optimizer_spec.eight_bit:
        yield f"{settings.optimizer} keeps the optimizer's state in 8 bits, which is lossy"
    if profile.deepspeed and engine_spec(settings).library != "deepspeed":
        yield "the profile's `deepspeed` options are not used, since this plan has no ZeRO"
    elif "zero_optimization" in profile.deepspeed:
        yield "memory is planned without the profile's `deepspeed.zero_optimization`, which may change it"
    if stage.eval.steps and not stage.data.has_eval:
        yield "`eval.steps` is ignored, since there is no `data.eval` or `data.eval_fraction`"
    if stage.max_steps and stage.epochs:
        yield "`max_steps` is set, so `epochs` is ignored"
    if steps and stage.warmup_steps > steps:
        yield f"the stage ends at step {steps}, inside its warm-up, so it never reaches `learning_rate`"
    for token in (token for token in stage.model.new_tokens if token.isascii() and token.isalpha()):
        yield f'warning: the new token `{token}` will also match inside words; to keep brackets, write `["[{token}]"]`'
    if stage.encoder_lora and "encoder" not in stage.train:
        yield "`encoder_lora` is ignored, since `train` does not list the encoder"
    generates = not stage.task and stage.data.has_eval and stage.eval.generation_metrics
    if generates and engine_spec(settings).shards_weights:
        yield "ZeRO-3 gathers every weight for each token of an answer; `eval.metrics: [loss]` is much quicker"
    if generates and settings.layer_streaming:
        yield "each token of an answer copies every streamed layer; `eval.metrics: [loss]` is much quicker"
