"""Says why this computer cannot read or make TFLite files."""

import platform
import sysconfig

from host_tools.converters.base import NotApplicableError
from host_tools.converters.tools import needs_extra

# The oldest macOS for which the converter's ONNX Runtime has a wheel.
_OLDEST_MACOS = 14


def missing_extra() -> NotApplicableError:
    if host := _without_litert():
        return _refusal(f"LiteRT has no build for {host}")
    return needs_extra("TFLite")


def require_converter_wheels() -> None:
    if host := _without_litert():
        raise _refusal(f"LiteRT has no build for {host}")
    macos = platform.mac_ver()[0]
    if macos and int(macos.partition(".")[0]) < _OLDEST_MACOS:
        raise _refusal(f"The TFLite converter needs macOS {_OLDEST_MACOS}, and this is {macos}")


def _without_litert() -> str | None:
    # Go by Python's own platform, since an x86 Python also runs on Arm Macs and Arm Windows.
    system, build = platform.system(), sysconfig.get_platform()
    if system == "Darwin":
        return None if platform.machine() == "arm64" else "Intel Macs, or Intel Python on a Mac"
    if system == "Windows":
        return None if build == "win-amd64" else f"Python for {build}"
    if system != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        return f"{system} on {platform.machine()}"
    return None if platform.libc_ver()[0] == "glibc" else "Linux without glibc"


def _refusal(cause: str) -> NotApplicableError:
    return NotApplicableError(
        f"{cause}. Build on another computer, or in a Debian or Ubuntu container."
    )
