"""Turns a request's images and videos into bytes: data URIs are decoded, and other URLs fetched."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import httpx

from router_adapter.data_uris import DataUriError, decode_data_uri, decode_frame_list
from router_adapter.errors import InvalidRequestError, RouterError
from router_adapter.jobs import ContentPart, ImageUrl, Job, VideoFile, VideoUrl
from router_adapter.settings import Settings
from router_adapter.workers import in_worker

MAX_REDIRECTS = 5

_NAT64 = IPv6Network("64:ff9b::/96")
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "tgi-eagle"}


class _UnusableError(Exception):
    """Says what is wrong with an image or a video, as the end of a sentence about it."""


def image_urls(job: Job) -> list[ImageUrl]:
    return [part for part in job.parts if isinstance(part, ImageUrl)]


def video_urls(job: Job) -> list[VideoUrl]:
    return [part for part in job.parts if isinstance(part, VideoUrl)]


async def with_media(
    job: Job, settings: Settings, payload_limit: int, claim_bytes: Callable[[int], None]
) -> Job:
    """`claim_bytes` raises if the router has no room for more of what is fetched."""
    fetcher = _Fetcher(settings, payload_limit, claim_bytes)
    tasks: dict[ImageUrl | VideoUrl, asyncio.Task[bytes | VideoFile]] = {}
    try:
        async with asyncio.TaskGroup() as group:
            for number, image in enumerate(image_urls(job), 1):
                tasks[image] = group.create_task(fetcher.read_image(image, number))
            for number, video in enumerate(video_urls(job), 1):
                tasks[video] = group.create_task(fetcher.read_video(video, number))
    except* RouterError as errors:
        raise errors.exceptions[0] from None

    def filled(parts: Sequence[ContentPart]) -> list[ContentPart]:
        return [tasks[p].result() if isinstance(p, ImageUrl | VideoUrl) else p for p in parts]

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
    """Reads the images and videos of one request, which share one allowance of bytes."""

    def __init__(
        self, settings: Settings, payload_limit: int, claim_bytes: Callable[[int], None]
    ) -> None:
        self._claim_bytes = claim_bytes
        self._settings = settings
        self._payload_limit = self._bytes_left = payload_limit

    async def read_image(self, image: ImageUrl, number: int) -> bytes:
        with self._naming(f"image {number}"):
            return await self._read(image.url, "image/*")

    async def read_video(self, video: VideoUrl, number: int) -> VideoFile:
        content: bytes | tuple[bytes, ...]
        with self._naming(f"video {number}"):
            if video.lists_frames:
                content = await in_worker(decode_frame_list, video.url)
            else:
                content = await self._read(video.url, "video/*, image/gif")
        return VideoFile(content, video.fps, video.max_frames)

    @contextmanager
    def _naming(self, label: str) -> Iterator[None]:
        try:
            yield
        except (_UnusableError, DataUriError) as error:
            problem = str(error)
        except TimeoutError:
            seconds = self._settings.image_fetch_seconds
            problem = f"took longer than the limit of {seconds:g} seconds (--image-fetch-seconds)"
        except (httpx.InvalidURL, ValueError, OverflowError):
            problem = "has an invalid URL"
        except (httpx.HTTPError, OSError) as error:
            problem = f"could not be fetched: {str(error)[:200] or type(error).__name__}"
        else:
            return
        raise InvalidRequestError(f"{label} {problem}")

    async def _read(self, url: str, accept: str) -> bytes:
        if url[:5].lower() == "data:":
            return await in_worker(decode_data_uri, url)
        if not self._settings.image_fetch_seconds:
            raise _UnusableError("must be a data URI: this server fetches no URLs")
        async with asyncio.timeout(self._settings.image_fetch_seconds):
            return await self._fetch(httpx.URL(url), accept)

    async def _fetch(self, url: httpx.URL, accept: str) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            addresses = await self._allowed_addresses(url)
            # A bare transport reads no proxy settings, follows no redirect and keeps no cookie.
            async with httpx.AsyncHTTPTransport(verify=_tls()) as transport:
                response = await _get(transport, url, addresses, accept)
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
        self._check_room(int(response.headers.get("Content-Length", 0)))
        content = bytearray()
        async for chunk in response.aiter_raw():
            self._check_room(len(chunk))
            self._bytes_left -= len(chunk)
            self._claim_bytes(len(chunk))
            content += chunk
        return bytes(content)

    def _check_room(self, size: int) -> None:
        if size > self._bytes_left:
            limit = self._payload_limit
            raise _UnusableError(f"exceeds the limit of {limit:,} bytes (--payload-limit)")


async def _get(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str], accept: str
) -> httpx.Response:
    """Connects to an address that was checked: a second look-up of the name could differ."""
    request = httpx.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={**_HEADERS, "Accept": accept, "Host": url.netloc.decode()},
        extensions={"sni_hostname": url.raw_host.decode()},
    )
    try:
        return await transport.handle_async_request(request)
    except httpx.ConnectError:
        if len(addresses) == 1:
            raise
    return await _get(transport, url, addresses[1:], accept)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
