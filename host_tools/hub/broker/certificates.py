"""Makes X.509 certificates and revocation lists for the hub's broker. No I/O.

A certificate is for a key that its holder already has, so there is no second secret to carry.
Certificates are valid from 1970 and never expire, because a board may have no clock and may be out
of reach for years.
"""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sdk.bundle.signing import SigningKey
from sdk.errors import TrustError
from sdk.protocol.hub_names import server_names

Role = Literal["device", "operator", "token", "owner", "hub"]

_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC)
# RFC 5280's date for "no end". Mosquitto locks everyone out once a revocation list has expired.
_FOR_EVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def login_name(role: Role, public_key: str) -> str:
    """The certificate's common name, which the broker takes as the user's."""
    return f"{role}-{public_key[:32]}"


class Authority:
    def __init__(self, key: SigningKey, fleet: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(key.reveal()))
        self._public = key.public
        self._fleet = fleet
        self._name = f"edgeship fleet {fleet}"

    def own_certificate(self) -> str:
        return self._certify(self._name, self._public, None)

    def client_certificate(self, role: Role, public_key: str) -> str:
        name = login_name(role, public_key)
        return self._certify(name, public_key, ExtendedKeyUsageOID.CLIENT_AUTH)

    def server_certificate(self, public_key: str, generation: int) -> str:
        names = server_names(self._fleet, generation)
        return self._certify(names[-1], public_key, ExtendedKeyUsageOID.SERVER_AUTH, names)

    def revocation_list(self, number: int, logins: Iterable[str]) -> bytes:
        """Return the signed list in DER, which fits the most logins into one message."""
        revoked = [
            x509.RevokedCertificateBuilder(serial_of(login), _ALWAYS).build() for login in logins
        ]
        builder = x509.CertificateRevocationListBuilder(
            _subject(self._name), _ALWAYS, _FOR_EVER, [], revoked
        )
        builder = builder.add_extension(x509.CRLNumber(number), critical=False)
        builder = builder.add_extension(self._identifier(), critical=False)
        return builder.sign(self._key, None).public_bytes(Encoding.DER)

    def _certify(
        self,
        name: str,
        public_key: str,
        purpose: x509.ObjectIdentifier | None,
        hosts: Iterable[str] = (),
    ) -> str:
        """Sign a certificate, the authority's own if `purpose` is None. It is deterministic."""
        key, is_own = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)), purpose is None
        serves = purpose == ExtendedKeyUsageOID.SERVER_AUTH
        usage = x509.KeyUsage(
            digital_signature=not is_own,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_own,
            crl_sign=is_own,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            x509.CertificateBuilder()
            .issuer_name(_subject(self._name))
            .subject_name(_subject(name))
            .public_key(key)
            .serial_number(serial_of(public_key if serves else name))
            .not_valid_before(_ALWAYS)
            .not_valid_after(_FOR_EVER)
            .add_extension(x509.BasicConstraints(is_own, 0 if is_own else None), critical=True)
            .add_extension(usage, critical=True)
        )
        if purpose is None:
            builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
        else:
            builder = builder.add_extension(self._identifier(), critical=False)
            builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if serves:
            builder = builder.add_extension(
                x509.SubjectAlternativeName(map(x509.DNSName, hosts)), False
            )
        return builder.sign(self._key, None).public_bytes(Encoding.PEM).decode()

    def _identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())


class Revocations(NamedTuple):
    number: int
    pem: str
    serials: frozenset[int]


def read_revocations(data: bytes, authority: str) -> Revocations:
    """Parse a revocation list, and verify that the certificate `authority` signed it."""
    key = x509.load_pem_x509_certificate(authority.encode()).public_key()
    try:
        found = x509.load_der_x509_crl(data)
        if isinstance(key, Ed25519PublicKey) and found.is_signature_valid(key):
            number = found.extensions.get_extension_for_class(x509.CRLNumber).value.crl_number
            serials = frozenset(each.serial_number for each in found)
            return Revocations(number, found.public_bytes(Encoding.PEM).decode(), serials)
    except (ValueError, x509.InvalidVersion, x509.ExtensionNotFound) as cause:
        raise TrustError(f"a revocation list is malformed: {cause}") from cause
    raise TrustError("a revocation list is not signed by the fleet's certificate authority")


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


@lru_cache(maxsize=2**16)
def serial_of(name: str) -> int:
    """Derive a serial number from the name, so that revoking needs no record of what was issued."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big") >> 1 or 1
