"""The hosts and IP addresses that media may be fetched from."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from triptych.core.settings import Settings

_NAT64_NETWORK = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST_NETWORK = ip_network("2000::/3")
_NON_PUBLIC_NETWORKS = (
    ip_network("192.0.0.0/24"),
    ip_network("192.88.99.0/24"),
    ip_network("224.0.0.0/4"),
    ip_network("168.63.129.16/32"),  # Azure's host agent.
)
"""Networks that are not public, though some or all versions of Python call them global."""


class AddressPolicy:
    """Decides which hosts and IP addresses media may be fetched from."""

    def __init__(self, settings: Settings) -> None:
        self._allowed_domains = set(settings.allowed_media_domains)
        self._allowed_networks = list(map(ip_network, settings.allowed_media_networks))

    def allows_host(self, host: str) -> bool:
        """Returns whether --allowed-media-domains is empty or lists `host`."""
        return not self._allowed_domains or host.lower().rstrip(".") in self._allowed_domains

    def allows_address(self, text: str) -> bool:
        """Returns whether an IP address is public or within --allowed-media-networks."""
        address = _unwrap_ipv4(ip_address(text))
        return _is_public(address) or any(address in network for network in self._allowed_networks)


def _unwrap_ipv4(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Returns the IPv4 address that an IPv6 address leads to, if any, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64_NETWORK:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST_NETWORK
    return address.is_global and not any(address in network for network in _NON_PUBLIC_NETWORKS)
