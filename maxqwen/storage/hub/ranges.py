"""Reads parts of a file on the hub, by HTTP range. Nothing is written to disk.

`HfFileSystem` also reads ranges, but it does not check that the server honoured one, so a mirror that sends the whole
file would give wrong weights. It also sends every range through the hub, whose rate limit a large model would reach.
"""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from maxqwen.errors import UserError
from maxqwen.storage.hub.failures import explain, status_of

_STREAMS = 8
_ATTEMPTS = 4


class HubFile:
    """One file of a model on the hub, at one commit. `size` is its length in bytes."""

    def __init__(self, repo_id: str, commit: str, filename: str) -> None:
        import huggingface_hub

        self.path = f"{repo_id}/{filename}"
        self._repo_id = repo_id
        self._commit = commit
        self._filename = filename
        self._url = huggingface_hub.hf_hub_url(repo_id, filename, revision=commit)
        with self._explained():
            self.size = self._locate()

    def read_ranges(self, ranges: list[tuple[int, int]]) -> bytes:
        """Returns the bytes of these (start, end) ranges, joined in order. The requests run in parallel."""
        with self._explained(), ThreadPoolExecutor(_STREAMS) as pool:
            return b"".join(pool.map(lambda span: self._read(*span), ranges))

    def _locate(self) -> int:
        """Finds the store that the hub redirects to, which then gets the ranges, and returns the file's size."""
        import huggingface_hub

        metadata = huggingface_hub.get_hf_file_metadata(self._url, retry_on_errors=True)
        if metadata.size is None:
            raise self._no_ranges()
        self._location = metadata.location
        return metadata.size

    def _read(self, start: int, end: int) -> bytes:
        from huggingface_hub.utils import httpx

        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._request(start, end)
            except httpx.HTTPError as error:
                if status_of(error) in (401, 403, 404, 410):
                    self._locate()  # The store's signed address expires, as it will have by a long run's export.
                elif isinstance(error, httpx.TransportError):
                    time.sleep(2**attempt)
                else:
                    raise
        return self._request(start, end)

    def _request(self, start: int, end: int) -> bytes:
        from huggingface_hub import constants, utils
        from huggingface_hub.utils import httpx

        at_hub = urlsplit(location := self._location)[:2] == urlsplit(self._url)[:2]
        headers = utils.build_hf_headers(token=None if at_hub else False)
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        # The client would also retry a broken body, which it cannot do once it has handed the response over.
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT, "retry_on_exceptions": ()}
        with utils.http_stream_backoff("GET", location, **options) as response:  # type: ignore[arg-type]
            utils.hf_raise_for_status(response)
            sent = response.headers.get("Content-Range", "") if response.status_code == 206 else ""
            if not sent.startswith(f"bytes {start}-{end - 1}/") and (start, end) != (0, self.size):
                raise self._no_ranges()
            data = response.read()
        if len(data) != end - start:
            raise httpx.ReadError(f"{len(data):,} of {end - start:,} bytes arrived")
        return data

    def _no_ranges(self) -> UserError:
        return UserError(
            f"{self.path}: {urlsplit(self._url).hostname} does not send parts of a file, so a host cannot read only "
            f"its share. Run `hf download {self._repo_id} --revision {self._commit}` on every host, or copy the "
            "model to a bucket"
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors
        from huggingface_hub.utils import httpx

        try:
            yield
        except errors.RemoteEntryNotFoundError:
            raise UserError(f"{self._repo_id} has no {self._filename} at commit {self._commit}") from None
        except (OSError, httpx.HTTPError) as error:
            raise UserError(f"{self._repo_id}: {self._filename} was not read: {explain(error)}") from None
