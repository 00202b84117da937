"""The files of a multipart form, one after another, with none of them spooled to a disk."""

from collections import deque
from collections.abc import Iterable, Iterator
from http import HTTPStatus

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from qatforge.errors import InputError
from qatforge.service.errors import Refusal

Token = str | bytes | None
"""A file's name, some of its bytes, or its end."""


def read_form(content_type: str, body: Iterable[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each file's name and chunks. Read a file to its end before asking for the next."""
    tokens = _tokens(content_type, body)

    def chunks() -> Iterator[bytes]:
        while isinstance(token := next(tokens), bytes):
            yield token

    for name in tokens:
        assert isinstance(name, str)
        yield name, chunks()


def _tokens(content_type: str, body: Iterable[bytes]) -> Iterator[Token]:
    ready: deque[Token] = deque()
    headers = bytearray()
    ended: list[bool] = []

    def begin_file() -> None:
        ready.append(_file_name(bytes(headers)))
        headers.clear()

    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1][b"boundary"],
            {
                "on_header_field": lambda data, start, end: headers.extend(data[start:end]),
                "on_header_value": lambda data, start, end: headers.extend(data[start:end]),
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_headers_finished": begin_file,
                "on_part_data": lambda data, start, end: ready.append(bytes(data[start:end])),
                "on_part_end": lambda: ready.append(None),
                "on_end": lambda: ended.append(True),
            },
        )
        for chunk in body:
            parser.write(chunk)
            while ready:
                yield ready.popleft()
    except (FormParserError, KeyError):
        ended.clear()
    if not ended:
        raise Refusal(HTTPStatus.BAD_REQUEST, "The multipart form is malformed or cut short.")


def _file_name(headers: bytes) -> str:
    """`headers` has a line for each, with the value straight after the name."""
    field = b"content-disposition"
    value = next((line for line in headers.split(b"\n") if line.lower().startswith(field)), b"")
    options = parse_options_header(value[len(field) :])[1]
    if options.get(b"name") != b"file" or not options.get(b"filename"):
        raise InputError(
            'The form may hold only files, in the field "file", as with `curl -F file=@train.csv`.'
        )
    return options[b"filename"].decode(errors="replace")
