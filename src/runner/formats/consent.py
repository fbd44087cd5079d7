"""What a user accepts with `--allow NAME`. A change that no check at each use can prove needs one of these."""

from collections.abc import Collection

OTHER_DROPOUT = "other_dropout"
# Each text ends the sentence "It assumes that ...".
ASSUMPTIONS = {
    "no_grad": "the program takes no gradients through its packaged modules",
    "fp16": "results may differ as much as float16 makes them",
    "bf16": "results may differ as much as bfloat16 makes them",
    "int8": "results may differ as much as 8-bit weights make them",
    "tf32": "matrix products may round their inputs to TF32",
    "workers": "the data set may be copied into workers, which miss its later changes, lose their own, "
    "and draw other random numbers",
    "persistent_workers": "the data set, its transforms and the collate function do not change between epochs, "
    "and the workers need no new seed",
    "prefetch": "the sampler and the data set may be read further ahead of the training",
    "pin_memory": "batches may be copies, which the script does not write to while they move to the GPU",
    "channels_last": "the script does not depend on the strides of activations, as a `view` does",
    "padding": "columns that are padding in every row may be dropped from a training batch, and get zeros as outputs",
    "no_checkpointing": "activations may be kept, which needs more memory, and that each layer may run once in a step",
    OTHER_DROPOUT: "dropout may draw other masks, as with another seed, and may get activations with other strides",
    "compile": "torch.compile also runs the model's later calls correctly, and no second derivative is taken",
    "freeze_gc": "cycles of objects that exist after the first step may stay in memory until the script ends",
    "ddp_buckets": "the script keeps no `.grad` beyond its step, and does not depend on DDP's buckets",
}


def missing_consent(change: str, other_masks: Collection[str], given: Collection[str]) -> list[str]:
    """For a change to a training script. `other_masks` are the changes that draw other dropout masks in it."""
    names = [change] if change in ASSUMPTIONS else []
    if change in other_masks:
        # Other strides are all that `channels_last` assumes, and they are the cause of its other masks.
        names = [OTHER_DROPOUT] if change == "channels_last" else [*names, OTHER_DROPOUT]
    return [name for name in names if name not in given]
