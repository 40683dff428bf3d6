"""Prints where a daemon with no flags would keep its state and its cache, for the doctor."""

import os
import sys
from pathlib import Path

from inferd.errors import Error
from inferd_daemon.config import loading

try:
    config = os.environ.get("INFERD_CONFIG")
    chosen = loading.load({}, Path(config) if config else None)
except Error as error:
    sys.exit(str(error))
sys.stdout.buffer.write(bytes(chosen.state_dir) + b"\0" + bytes(chosen.cache_dir))
