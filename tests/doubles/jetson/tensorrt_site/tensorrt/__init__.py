"""TensorRT, in the version that DOUBLE_TENSORRT names: only what that version has is here."""

from ._building import *  # noqa: F403
from ._running import *  # noqa: F403
from ._types import *  # noqa: F403
from ._types import VERSION as __version__  # noqa: F401
