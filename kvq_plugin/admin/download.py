"""Streams a large HTTP response."""

from collections.abc import Mapping

from fastapi.responses import StreamingResponse

_CHUNK_BYTES = 2**18


def in_chunks(
    body: bytes, status: int, headers: Mapping[str, str], media_type: str | None
) -> StreamingResponse:
    """Other requests are served between chunks, and a slow client holds no copy of the body."""
    chunks = (body[at : at + _CHUNK_BYTES] for at in range(0, len(body), _CHUNK_BYTES))
    headers = {**headers, "Content-Length": str(len(body))}
    return StreamingResponse(chunks, status, headers, media_type)
