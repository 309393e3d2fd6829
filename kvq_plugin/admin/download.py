"""Streams a large HTTP response."""

from collections.abc import Iterator, Mapping

from fastapi.responses import StreamingResponse

_CHUNK_BYTES = 2**18


def in_chunks(
    body: bytes, status: int, headers: Mapping[str, str], media_type: str | None
) -> StreamingResponse:
    """Other requests are served between chunks, and a slow client holds no copy of the body."""

    def chunks() -> Iterator[bytes]:
        for start in range(0, len(body), _CHUNK_BYTES):
            yield body[start : start + _CHUNK_BYTES]

    headers = {**headers, "Content-Length": str(len(body))}
    return StreamingResponse(chunks(), status, headers, media_type)
