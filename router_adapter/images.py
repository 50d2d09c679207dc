"""Turns a request's image URLs into bytes: data URIs are decoded, and the rest fetched."""

import asyncio
import base64
import io
import socket
import ssl
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import httpx

from router_adapter.errors import InvalidRequestError, RouterError
from router_adapter.jobs import ContentPart, ImageUrl, Job
from router_adapter.settings import Settings
from router_adapter.workers import in_worker

MAX_REDIRECTS = 5

_SLICE_CHARACTERS = 1 << 18
_NAT64 = IPv6Network("64:ff9b::/96")
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "tgi-eagle"}


class _UnusableError(Exception):
    """Says what is wrong with an image, as the end of a sentence about it."""


def image_urls(job: Job) -> list[ImageUrl]:
    return [part for part in job.parts if isinstance(part, ImageUrl)]


async def with_images(job: Job, settings: Settings, claim_bytes: Callable[[int], None]) -> Job:
    """`claim_bytes` raises if the router has no room for more of what is fetched."""
    fetcher = _Fetcher(settings, claim_bytes)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = {
                image: group.create_task(fetcher.read(image.url, number))
                for number, image in enumerate(image_urls(job), 1)
            }
    except* RouterError as errors:
        raise errors.exceptions[0] from None

    def filled(parts: Sequence[ContentPart]) -> list[ContentPart]:
        return [tasks[part].result() if isinstance(part, ImageUrl) else part for part in parts]

    messages = [replace(message, parts=filled(message.parts)) for message in job.messages]
    return replace(job, prompt=filled(job.prompt), messages=messages)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


class _Fetcher:
    """Reads the images of one request, which share one allowance of bytes."""

    def __init__(self, settings: Settings, claim_bytes: Callable[[int], None]) -> None:
        self._claim_bytes = claim_bytes
        self._settings = settings
        self._bytes_left = settings.payload_limit

    async def read(self, url: str, number: int) -> bytes:
        seconds = self._settings.image_fetch_seconds
        try:
            if url[:5].lower() == "data:":
                return await in_worker(_decode_data_uri, url)
            if not seconds:
                raise _UnusableError("must be a data URI: this server fetches no URLs")
            async with asyncio.timeout(seconds):
                return await self._fetch(httpx.URL(url))
        except _UnusableError as error:
            problem = str(error)
        except TimeoutError:
            problem = f"took longer than the limit of {seconds:g} seconds (--image-fetch-seconds)"
        except (httpx.InvalidURL, ValueError, OverflowError):
            problem = "has an invalid URL"
        except (httpx.HTTPError, OSError) as error:
            problem = f"could not be fetched: {str(error)[:200] or type(error).__name__}"
        raise InvalidRequestError(f"image {number} {problem}")

    async def _fetch(self, url: httpx.URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            addresses = await self._allowed_addresses(url)
            # A bare transport reads no proxy settings, follows no redirect and keeps no cookie.
            async with httpx.AsyncHTTPTransport(verify=_tls()) as transport:
                response = await _get(transport, url, addresses)
                try:
                    if not response.has_redirect_location:
                        return await self._body(response)
                    url = url.join(response.headers["Location"])
                finally:
                    await response.aclose()
        raise _UnusableError(f"is behind more than {MAX_REDIRECTS} redirects")

    async def _allowed_addresses(self, url: httpx.URL) -> list[str]:
        if url.scheme not in ("http", "https") or not url.host:
            raise _UnusableError("must be a data URI, or an http or https URL")
        if url.userinfo:
            raise _UnusableError("has a user name in its URL, which is not supported")
        if not 0 <= (url.port or 0) < 2**16:
            raise ValueError("no such port")
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = [ip_address(entry[4][0]) for entry in found]
        networks = self._settings.allow_image_network
        allowed = [a for a in addresses if is_public(a) or any(a in each for each in networks)]
        if not allowed:
            raise _UnusableError("is at an address that is not public (--allow-image-network)")
        return [str(address) for address in allowed]

    async def _body(self, response: httpx.Response) -> bytes:
        if response.status_code != httpx.codes.OK:
            raise _UnusableError(f"could not be fetched: status {response.status_code}")
        content = bytearray()
        async for chunk in response.aiter_raw():
            self._bytes_left -= len(chunk)
            if self._bytes_left < 0:
                limit = self._settings.payload_limit
                raise _UnusableError(f"exceeds the limit of {limit:,} bytes (--payload-limit)")
            self._claim_bytes(len(chunk))
            content += chunk
        return bytes(content)


async def _get(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str]
) -> httpx.Response:
    """Connects to an address that was checked: a second look-up of the name could differ."""
    request = httpx.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={**_HEADERS, "Host": url.netloc.decode()},
        extensions={"sni_hostname": url.raw_host.decode()},
    )
    try:
        return await transport.handle_async_request(request)
    except httpx.ConnectError:
        if len(addresses) == 1:
            raise
    return await _get(transport, url, addresses[1:])


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _decode_data_uri(url: str) -> bytes:
    """Its media type is not trusted, so not read. In slices, which each hold the GIL briefly."""
    comma = url.find(",")
    if url[max(comma - 7, 0) : comma].lower() != ";base64":
        raise _UnusableError("is a data URI, but not in base64")
    content, digits = io.BytesIO(), ""
    try:
        for start in range(comma + 1, len(url), _SLICE_CHARACTERS):
            digits += "".join(url[start : start + _SLICE_CHARACTERS].split())
            whole = len(digits.partition("=")[0]) // 4 * 4  # padding waits for the end
            content.write(base64.b64decode(digits[:whole], validate=True))
            digits = digits[whole:]
            if len(digits) > 4:
                raise ValueError("there is more after the padding")
        content.write(base64.b64decode(digits, validate=True))
    except ValueError as error:
        raise _UnusableError("is not valid base64") from error
    return content.getvalue()
