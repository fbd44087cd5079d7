"""Every framework that `memory.framework` can name."""

from runner.stages.auto_settings.frameworks.framework import Framework
from runner.stages.auto_settings.frameworks.fsdp import FSDP
from runner.stages.auto_settings.frameworks.megatron import MEGATRON, MINDSPEED
from runner.stages.auto_settings.frameworks.nanotron import NANOTRON

_PLAIN_TORCH = Framework("torch", write_settings=None)
FRAMEWORKS = {framework.name: framework for framework in (MEGATRON, MINDSPEED, NANOTRON, FSDP, _PLAIN_TORCH)}
