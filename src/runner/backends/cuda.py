"""NVIDIA GPUs. cuDNN keeps its plans in the process, so an eager pass leaves nothing on disk."""

from typing import Any

from runner.backends.backend import Backend, TorchDevice


def _library_versions(torch: Any) -> dict[str, str]:
    return {"runtime": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}


CUDA = Backend(
    "cuda",
    TorchDevice("cuda", version_fields={"hip": False}),
    library_versions=_library_versions,
    has_convolution_library=True,
)
