"""Which proxy the environment names for an address. aiohttp's own lookup takes a thread for each request."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies

from yarl import URL

from cope_data._util.errors import InputError


def proxy_for(url: URL) -> URL | None:
    """`HTTP_PROXY`, `HTTPS_PROXY` or else `ALL_PROXY`, unless `NO_PROXY` has the host."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(_covers(entry.strip().lower(), url) for entry in proxies.get("no", "").split(",")):
        return None
    try:
        return URL(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:  # whose words may quote the password
        name = url.scheme.upper() if url.scheme in proxies else "ALL"
        raise InputError(f"{name}_PROXY is not an address. Percent-encode any password in it.") from None


def _covers(entry: str, url: URL) -> bool:
    """An entry is `*`, a network, or a domain that may have a scheme and a port."""
    scheme, _, name = entry.rpartition("://")
    if not name or scheme not in ("", "all", url.scheme):
        return False
    with suppress(ValueError):
        return ip_address(url.host or "") in ip_network(name, strict=False)
    host, suffix = url.host_subcomponent or "", "." + name.lstrip("*.")
    return name == "*" or any(
        place == name or place.endswith(suffix) for place in (host, f"{host}:{url.port}")
    )
