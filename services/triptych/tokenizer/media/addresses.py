"""Which hosts and addresses media may be fetched from."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from triptych.core.settings import Settings

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Python calls these global, in some versions or in all. The last is Azure's host agent.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "224.0.0.0/4", "168.63.129.16/32")))


class AddressPolicy:
    def __init__(self, settings: Settings) -> None:
        self._domains = set(settings.allowed_media_domains)
        self._networks = list(map(ip_network, settings.allowed_media_networks))

    def allows_host(self, host: str) -> bool:
        return not self._domains or host.lower().rstrip(".") in self._domains

    def allows_address(self, text: str) -> bool:
        address = _unwrapped(ip_address(text))
        return _is_public(address) or any(address in network for network in self._networks)


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one leads to, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)
