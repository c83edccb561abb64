"""Who may ask: the address, the Host header, other sites' pages, and API keys."""

import hashlib
import re
from collections.abc import Collection
from ipaddress import ip_address

from starlette.datastructures import Headers

from ...sparse_ops import BadInput
from .errors import Refusal

OPEN_PATHS = ("/health",)  # for a load balancer, which has no key


def _digest(key: str) -> str:
    """Keys are compared by their digests, so the time taken says nothing of them."""
    return hashlib.sha256(key.encode()).hexdigest()


class Guard:
    def __init__(self, address: str, keys: Collection[str], hosts: Collection[str]) -> None:
        """`address` is the one that is bound."""
        self.is_local = ip_address(address).is_loopback
        if not self.is_local and not keys:
            raise BadInput(f"other machines can reach {address}, so it needs --api_key or SAMEBITS_API_KEY")
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise BadInput(
                "each key of --api_key and SAMEBITS_API_KEY must be printable ASCII, with no spaces, and not empty"
            )
        self._keys, self._hosts = {*map(_digest, keys)}, {"localhost", *map(str.lower, hosts)}

    def _knows(self, header: str) -> bool:
        """A page can point its own name at this machine, but not an address."""
        if not (found := re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", header.lower())):
            return False
        if (host := found[1] or found[2]) in self._hosts:
            return True
        try:
            return ip_address(host).is_loopback or not self.is_local
        except ValueError:
            return False

    def admit(self, path: str, headers: Headers) -> str:
        """The caller, as the digest of its key."""
        if not self._knows(headers.get("host", "")):
            raise Refusal(403, "the Host header is not a name of this server; start it with --allow_host NAME")
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise Refusal(403, "web pages may not call this server")
        if not self._keys or path in OPEN_PATHS:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (caller := _digest(key.strip())) not in self._keys:
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        return caller
