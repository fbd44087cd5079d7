"""The writer of each framework that has settings, by its name in `FRAMEWORKS`."""

from runner.stages.auto_settings.writers import megatron, nanotron, torchtitan, trainer

WRITERS = {
    "megatron": megatron.MEGATRON,
    "mindspeed": megatron.MINDSPEED,
    "nanotron": nanotron.NANOTRON,
    "fsdp": trainer.FSDP,
    "deepspeed": trainer.DEEPSPEED,
    "torchtitan": torchtitan.TORCHTITAN,
}
