"""The stages by name. Importing this is cheap: a stage's heavy code is in its `run` module, for the child."""

from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.stages.embed.settings import EmbedJob
from runner.stages.job import Job
from runner.stages.profile.job import ProfileJob
from runner.stages.warm.settings import WarmJob

JOB_TYPES: dict[str, type[Job]] = {
    "warm": WarmJob,
    "profile": ProfileJob,
    "auto_settings": AutoSettingsJob,
    "embed": EmbedJob,
}
