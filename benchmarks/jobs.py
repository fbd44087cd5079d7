"""A job as the command line would compose it."""

from runner.config.reading.overrides import parse_arguments
from runner.config.request import read_request


def compose(*words):
    return read_request(parse_arguments(list(words))).work.job
