from double_driver import *  # noqa: F403
