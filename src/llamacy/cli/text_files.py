"""Reading text from a file or a pipe."""

import codecs
import select
import sys
import time
from contextlib import suppress
from pathlib import Path

from llamacy._support.warn import warn

# A program may leave its child a pipe that it never writes to or closes.
PIPE_SECONDS = 5

_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_bytes(path: str) -> bytes:
    return sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()


def read_text(path: str) -> str:
    """Returns the text of a file, or of standard input for "-", with Unix line ends.

    The encoding is UTF-8, unless a byte order mark says otherwise.
    """
    data = read_bytes(path)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise ValueError(f"{path} is a workbook or another binary file; give its --format")
    encoding = next(
        (name for marks, name in _BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8-sig"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None
    if text[:4096].count("\0") > len(text[:4096]) // 4:
        raise ValueError(f"{path} looks like UTF-16 with no byte order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _has_input(descriptor: int) -> bool:
    """Waits a while for a file to have something to read, or to end."""
    if sys.platform != "win32":
        return bool(select.select([descriptor], [], [], PIPE_SECONDS)[0])
    # There select takes only sockets. Peeking fails on a pipe that has ended, and on any other
    # file.
    import _winapi
    import msvcrt

    deadline = time.monotonic() + PIPE_SECONDS
    while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def piped_text() -> str:
    """Returns what is piped in, or nothing if standard input is a terminal or is closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    # Standard input need not be a real file, when the command is called from Python.
    with suppress(OSError):
        if not _has_input(sys.stdin.fileno()):
            warn(f"nothing was piped in within {PIPE_SECONDS} s; a PROMPT of - waits for it")
            return ""
    with suppress(OSError):
        return read_text("-")
    return ""
