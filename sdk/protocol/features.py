"""The features that an agent lists in its report. The first release's agent lists none."""

from __future__ import annotations

from sdk.bundle.manifest import Manifest

# It sends a call outside a variant's checked range to the fallback.
GUARD = "guard"
# It keeps a model that needs 64-bit integers off the runtimes that narrow them.
WIDE_INTEGERS = "wide_integers"
# Its report carries its key lists.
KEY_LISTS = "key_lists"
# Its report lists a finished removal whenever the desired state names the model.
REMOVALS = "removals"
# It takes the later of two entries, even if that one's signer had an older key list.
LATEST_WINS = "latest_wins"
# It holds a model's random numbers still for the replay.
HELD_NOISE = "held_noise"
# It runs the hardware checks for `edge doctor --deep`.
HARDWARE_CHECKS = "hardware_checks"
# It installs a release of several models, or one with side files.
RELEASES = "releases"
# It audits a lossy variant on live calls, and demotes one that loses too much.
AUDIT = "audit"
# It compares live calls with the baseline of the samples.
DRIFT = "drift"
# It installs a shadow, and compares a shadow or a canary with another version on live calls.
SHADOWS = "shadows"
# It holds kept and captured inputs, and gives them to a key with the right to collect.
COLLECTION = "collection"
# It runs under the launcher, and so takes upgrades. Only such an agent adds this to `FEATURES`.
UPGRADES = "upgrades"
FEATURES = (
    GUARD,
    WIDE_INTEGERS,
    KEY_LISTS,
    REMOVALS,
    LATEST_WINS,
    HELD_NOISE,
    HARDWARE_CHECKS,
    RELEASES,
    AUDIT,
    DRIFT,
    COLLECTION,
    SHADOWS,
)


def features_used(manifest: Manifest) -> tuple[str, ...]:
    """Return the features without which an agent would race this version differently."""
    is_used = {
        GUARD: any(variant.guard for variant in manifest.variants),
        WIDE_INTEGERS: manifest.wide_integers is not None,
        HELD_NOISE: manifest.draws_noise,
    }
    return tuple(feature for feature, used in is_used.items() if used)
