"""Decodes text files a chunk at a time. A fault in one is reported with its line."""

import codecs
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import webencodings

from hfquant.errors import InputError

MAX_PADDING = 512  # NULs at the end, as some tools add to fill a sector. More are what a failed copy leaves.
CHUNK_BYTES = 1 << 18
_NOT_TEXT = re.compile(r"\x00.?[\x00-\x08\x0e-\x19]", re.DOTALL)  # a NUL that is not a lone, stray one


class TextFile:
    """An open file's text, with every line end as a line feed. Each pass over it starts from the top."""

    def __init__(self, file: IO[bytes], name: str, encoding: str, advice: str) -> None:
        self._file, self.name, self._advice = file, name, advice
        # webencodings' own labels are only those of the web, so it is given Python's codec.
        self._encoding = webencodings.Encoding(encoding, codecs.lookup(encoding))

    def chunks(self) -> Iterator[str]:
        """Yields the decoded text in pieces. A lone NUL is dropped, and a run of NULs or a bad byte is refused."""
        self._file.seek(0)
        blocks, line, held = iter(lambda: self._file.read(CHUNK_BYTES), b""), 1, ""
        try:
            for text in webencodings.iter_decode(blocks, self._encoding, errors="strict")[0]:
                # Held back: half a line end, and the padding or end-of-file mark that is dropped if nothing follows it.
                body = (text := held + text).rstrip("\r\0\x1a")
                held = text[len(body) :]
                body = body.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
                if damage := _NOT_TEXT.search(body + held if len(held) > MAX_PADDING else body):
                    line += body.count("\n", 0, damage.start())
                    fault = f"has a run of NUL bytes: it is damaged, or is not {self._encoding.name} text"
                    raise InputError(f"{self.name}, line {line} {fault}. {self._advice}")
                yield body.replace("\0", "")
                line += body.count("\n")
        except UnicodeDecodeError as error:
            line += max(error.object.count(end, 0, error.start) for end in (b"\n", b"\r"))
            fault = f"the byte {error.object[error.start]:#04x} is not {self._encoding.name}"
            raise InputError(f"{self.name}, line {line}: {fault}. {self._advice}") from None
        except UnicodeError as error:
            raise InputError(f"{self.name} is not {self._encoding.name}: {error}. {self._advice}") from None

    def lines(self, longest: int) -> Iterator[str]:
        """Yields each line with its line feed.

        A line of over `longest` characters comes in pieces, cut at spaces where possible. Only the last piece ends in a
        line feed.
        """
        pending: list[str] = []
        length = 0
        for chunk in self.chunks():
            *whole, rest = chunk.split("\n")
            for line in whole:
                if pending:
                    line, pending, length = "".join([*pending, line]), [], 0
                yield line + "\n"
            if length + len(rest) > longest:
                cut = rest.rfind(" ") + 1 or len(rest)
                yield "".join([*pending, rest[:cut]])
                pending, length, rest = [], 0, rest[cut:]
            pending.append(rest)
            length += len(rest)
        if length:
            line, pending = "".join(pending), []
            yield line + "\n"


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"{name!r} is not a text encoding. Give one such as cp1251, gbk or shift_jis.") from None


@contextmanager
def open_text(
    path: Path, limit: int, encoding: str | None = None, advice: str = "Save it as UTF-8."
) -> Iterator[TextFile]:
    """Opens a file of at most `limit` bytes. `advice` is what to tell the user about one that does not decode.

    A byte-order mark for UTF-8 or UTF-16 overrides `encoding`, which is UTF-8 by default.
    """
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            size = path.stat().st_size
            if not path.is_file():  # a pipe has no size, and can be read only once
                pipe, file, size = file, stack.enter_context(TemporaryFile()), 0
                while size <= limit and (block := pipe.read(CHUNK_BYTES)):
                    size += file.write(block)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if size > limit:
            raise InputError(f"{path.name} is over the limit of {limit:,} bytes. Use a part of it.")
        yield TextFile(file, path.name, encoding or "UTF-8", advice)


def read_text(path: Path, limit: int) -> str:
    """Returns the whole text of a file of at most `limit` bytes."""
    with open_text(path, limit) as file:
        return "".join(file.chunks())
