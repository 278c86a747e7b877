"""Checks the options in the environment, for `probe run`."""

import sys

from .._native import DumpError
from .._recording.config import ConfigError
from .._recording.session import Session
from . import load_config

try:
    Session(load_config())
except (ConfigError, DumpError) as error:
    sys.exit(str(error))
