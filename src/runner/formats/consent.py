"""What a user accepts with `--allow NAME`. A change that no check at each use can prove needs one of these."""

from collections.abc import Iterable

from ..errors import Refused

# Each text ends the sentence "It assumes that ...".
ASSUMPTIONS = {
    "no_grad": "the program takes no gradients through its packaged modules",
    "fp16": "results may differ as much as float16 makes them",
    "bf16": "results may differ as much as bfloat16 makes them",
    "int8": "results may differ as much as 8-bit weights make them",
    "tf32": "matrix products may round their inputs to TF32",
    "workers": "the data set may be copied into workers, which miss its later changes and lose their own",
    "persistent_workers": "the script does not change its data set, transforms or collate function between epochs",
}


def check_names(names: Iterable[str], option: str) -> None:
    for name in names:
        if name not in ASSUMPTIONS:
            raise Refused(f"{option}: unknown name '{name}'; the names are {', '.join(ASSUMPTIONS)}")
