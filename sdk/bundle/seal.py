"""A bundle's signature. It signs the version, which is the hash of the manifest's bytes."""

from __future__ import annotations

from typing import Collection, Tuple

from msgspec import Struct

from sdk.base.formats import decode_versioned
from sdk.bundle.signing import Scope, Signed, SigningKey
from sdk.errors import BundleError, TrustError

# A seal without a `format` has format 1, as a message does.
SEAL_FORMAT = 1


class Seal(Struct, frozen=True):
    fleet: str
    signed: Signed
    # The fleet's key lists, for a device behind an air gap.
    keys: Tuple[Signed, ...] = ()

    @classmethod
    def of(cls, version: str, fleet: str, key: SigningKey, keys: Tuple[Signed, ...] = ()) -> Seal:
        return cls(fleet, key.sign(Scope("bundle", fleet), version), keys)

    def verify(self, version: str, fleet: str, trusted: Collection[str]) -> None:
        if self.signed.verified(Scope("bundle", fleet), trusted) != version.encode():
            raise TrustError("the bundle's signature is for another manifest")


def decode_seal(data: bytes, subject: str) -> Seal:
    return decode_versioned(data, Seal, SEAL_FORMAT, subject, BundleError)
