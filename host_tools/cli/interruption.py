"""What a command says after Ctrl-C: the state that it leaves things in."""

from collections.abc import Sequence

_REPEAT = "Run the same command again to finish it."
_UNCHANGED = "Nothing was changed."
_UNSENT = "It had given no device anything new to do."
_WHOLE = "Its output is written whole or not at all, and its input is as it was."

# For an interrupt that carries no note from the place where the command was.
AFTERMATH = {
    **dict.fromkeys(("deploy", "rollback", "remove"), _UNSENT),
    **dict.fromkeys(("build", "simplify", "extract", "split", "edit"), _WHOLE),
    **dict.fromkeys(("convert", "quantize"), _WHOLE),
    **dict.fromkeys(("status", "logs", "doctor", "dashboard", "inspect", "compare"), _UNCHANGED),
    **dict.fromkeys(("device list", "key list"), _UNCHANGED),
    "bench": "Devices stop the benchmark, and their models are as they were.",
    "hub": "The hub is not running.",
    "hub init": f"The hub may not be set up yet. {_REPEAT}",
    "init": f"The new settings may not be saved yet. {_REPEAT}",
    "device add": f"The device may be installed and not yet enrolled or supplied. {_REPEAT}",
    "device approve": f"Devices that were approved stay so. {_REPEAT}",
    "device remove": "If `edge device list` still shows the device, remove it again.",
    "device image": "If `edge key list` shows the token and you have no file for it, revoke it.",
    "key add": "If `edge key list` shows the key and you have no file for it, revoke it.",
    "key revoke": f"Devices may still accept the key. {_REPEAT}",
    "key replace": f"Devices may still accept the old keys. {_REPEAT}",
}


def aftermath(arguments: Sequence[str], interrupt: BaseException) -> str:
    commands = (" ".join(arguments[:2]), *arguments[:1])
    general = next((AFTERMATH[each] for each in commands if each in AFTERMATH), _UNCHANGED)
    notes = getattr(interrupt, "__notes__", [])
    # Enrolling and revoking go on after their devices have been told.
    said = notes if notes and general == _UNSENT else [*notes, general]
    return " ".join(["Interrupted.", *said])
