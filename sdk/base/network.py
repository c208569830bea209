"""What clients of a broker or a blob store share: loopback addresses, and TLS settings."""

from __future__ import annotations

import ipaddress
import ssl

# OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID and X509_V_FLAG_NO_CHECK_TIME, for a clock that is behind.
NOT_YET_VALID, NO_CHECK_TIME = 9, 0x200000
# OpenSSL's X509_V_FLAG_PARTIAL_CHAIN, which `ssl` names only from Python 3.10.
_PARTIAL_CHAIN = 0x80000


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is resolved."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def client_context(authority: str | None = None) -> ssl.SSLContext:
    """Return a context that trusts `authority`, which is PEM text, or else the system's.

    The host tries a server on behalf of devices with other Pythons, whose defaults differ. From
    3.13 on, the default refuses an authority without a key usage, such as `openssl req -x509`
    makes. Before 3.13, the default refuses to trust an intermediate authority without its root.
    """
    context = ssl.create_default_context(cadata=authority)
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | _PARTIAL_CHAIN
    context.minimum_version = max(context.minimum_version, ssl.TLSVersion.TLSv1_2)
    return context
