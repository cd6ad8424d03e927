"""Opening the local cluster to other machines."""

import os
import socket
from ipaddress import ip_address
from urllib.parse import quote, urlsplit

from ....events.errors import Refused


def parse_listen(written: str) -> tuple[str, int]:
    """The IP address and port that `HOST:PORT` names. With no host, it is every IPv4 address."""
    try:
        parts = urlsplit("//" + written.strip())
        if parts.port is None or parts.netloc != written.strip():
            raise ValueError("no port")
        found = socket.getaddrinfo(parts.hostname or "0.0.0.0", None, type=socket.SOCK_STREAM)
    except ValueError:
        raise Refused(f"--listen {written!r} must be HOST:PORT, such as 0.0.0.0:6390.") from None
    except socket.gaierror as error:
        raise Refused(f"--listen {written}: the host can't be looked up ({error.strerror}).") from None
    return str(min(found)[4][0]), parts.port


def bindable_port(host: str, port: int) -> int:
    """The port, or a free one for 0, if a server could listen there now."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Refused(f"Nothing can listen on {host}:{port}: {cause}. Give `cohortq up` another --listen.") from None


def reachable_address(host: str) -> str:
    """The address that other machines should use: `host`, or one of ours if `host` is a wildcard."""
    if not ip_address(host).is_unspecified:
        return host
    import psutil

    interfaces = psutil.net_if_stats()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    addresses = [
        ip_address(address.address)
        for name, its_addresses in psutil.net_if_addrs().items()
        for address in its_addresses
        if address.family == family and name in interfaces and interfaces[name].isup
    ]
    return str(min(addresses, key=lambda each: (each.is_loopback, each.is_link_local), default=host))


def network_url(host: str, port: int, password: str = "") -> str:
    """The URL by which other machines reach a server that listens there."""
    address, credentials = reachable_address(host), password and f":{quote(password, safe='')}@"
    return f"redis://{credentials}{f'[{address}]' if ':' in address else address}:{port}"


def join_line(host: str, port: int, password: str, cluster: str) -> str:
    """The shell command that makes another machine a node. The password stays out of its arguments."""
    named = "" if cluster == "default" else f" COHORTQ_CLUSTER={cluster}"
    return f"COHORTQ_URL={network_url(host, port, password)}{named} cohortq worker node"
