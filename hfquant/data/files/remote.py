"""Fetches remote data: a file at an https URL, or a dataset on the Hub."""

import hashlib
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

from huggingface_hub import cached_assets_path, get_session

from hfquant.common.atomic import replacing
from hfquant.data.tables import MAX_BYTES, Table, rest_unread, with_json_parsed
from hfquant.errors import InputError, optional_package

DATASET_ROWS = {"text": 10_000, "image": 1_000, "audio": 1_000}


def download(url: str) -> Path:
    """Fetches what the URL holds now, over its last copy in the Hugging Face assets cache. No token is sent."""
    address = urlsplit(url)
    if address.scheme != "https":
        raise InputError(f"Data is fetched over https only, and this address is {address.scheme}. Download it first.")
    name = PurePosixPath(unquote(address.path).replace("\\", "/")).name.strip(".")[-100:] or "data"
    path = cached_assets_path("hfquant", "data", hashlib.sha256(url.encode()).hexdigest()[:32]) / name
    options: dict[str, Any] = {"headers": {"Cache-Control": "no-cache"}, "follow_redirects": True, "timeout": 30}
    try:
        with replacing(path) as partial, get_session().stream("GET", url, **options) as reply:
            if reply.status_code != 200:
                raise InputError(f"{address.hostname} answered {reply.status_code} for {name}. Check the address.")
            if "html" in reply.headers.get("content-type", ""):
                raise InputError(f"{address.hostname} sent a web page for {name}. Give the address of the raw file.")
            declared = int(reply.headers.get("content-length", 0))
            with partial.open("wb") as file:
                for chunk in reply.iter_bytes():
                    if max(declared, file.tell() + len(chunk)) > MAX_BYTES:
                        raise InputError(f"{name} is over the limit of {MAX_BYTES:,} bytes. Use a part of it.")
                    file.write(chunk)
    except InputError:
        raise
    except Exception as error:  # the HTTP library behind huggingface_hub differs by version
        raise InputError(f"Cannot fetch {name} from {address.hostname}: {error}") from None
    return path


def read_dataset(reference: str, modality: str, splits: tuple[str, ...]) -> Table:
    """Streams the first rows of `owner/name[:config][@split]`. The default split is the first of `splits` found."""
    datasets = optional_package("datasets", "datasets")
    rest, _, split = reference.partition("@")
    name, _, config = rest.partition(":")
    try:
        with TemporaryDirectory() as empty:
            # If the Hub does not answer, `datasets` would read whatever older copy its cache holds.
            cache = None if datasets.config.HF_HUB_OFFLINE else empty
            available = datasets.load_dataset(name, config or None, streaming=True, cache_dir=cache)
            split = split or next((known for known in splits if known in available), next(iter(available)))
            if split not in available:
                raise ValueError(f"it has no split {split!r}, only {', '.join(available)}")
            rows = available[split]
            rows = rows.decode(False) if rows.features else rows
            records = list(islice(rows, DATASET_ROWS[modality] + 1))
    except Exception as error:  # datasets raises many types for a wrong name
        raise InputError(f"{reference} is no file or folder, and does not load as a Hub dataset: {error}") from None
    records = with_json_parsed(records, rows.features.arrow_schema) if rows.features else records
    notes = rest_unread(len(records) > DATASET_ROWS[modality])
    return Table.of_records(records[: DATASET_ROWS[modality]], notes, rows.features)
