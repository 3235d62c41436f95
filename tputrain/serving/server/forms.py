"""Finds the images in a multipart/form-data body."""

from __future__ import annotations

from typing import NamedTuple

from aiohttp import BodyPartReader, hdrs, web

from hparams.errors import printable
from tputrain.data import images
from tputrain.serving.server.errors import HttpError
from tputrain.serving.server.uploads import Write

_CHUNK_BYTES = 2**18
_MAX_TEXT_FIELDS = 1000


class Field(NamedTuple):
    """The size and headers of a form field. Its content is stored apart."""

    size: int
    file_name: str | None
    name: str = "image"
    content_type: str = ""
    charset: str = "utf-8"


async def copy_fields(request: web.Request, write: Write, max_images: int) -> list[Field]:
    """Passes the contents of all fields to `write`, in order, and returns the fields."""
    fields: list[Field] = []
    async for part in await request.multipart():
        if not isinstance(part, BodyPartReader):
            raise HttpError("Nested forms are not supported. Give each image its own field.")
        if len(fields) >= max_images + _MAX_TEXT_FIELDS:
            raise HttpError(f"The form has over {len(fields):,} fields. Send fewer at a time.", 413)
        size = 0
        while not part.at_eof():
            async for chunk in part.decode_iter(await part.read_chunk(_CHUNK_BYTES)):
                write(bytes(chunk))
                size += len(chunk)
        content_type = part.headers.get(hdrs.CONTENT_TYPE, "").lower()
        charset = part.get_charset("utf-8")
        fields.append(Field(size, part.filename, part.name or "image", content_type, charset))
    return fields


def image_files(fields: list[Field], contents: list[bytes]) -> list[tuple[str, bytes]]:
    """Returns the name and content of every field that is an image, or was meant as one."""
    pairs = list(zip(fields, contents, strict=True))
    file_field_names = {field.name for field, content in pairs if _is_file(field, content)}
    if not file_field_names:
        raise HttpError(
            "The form holds no file. With curl, put @ before its name: -F file=@cat.jpg. The "
            "server opens no path and fetches no URL."
        )
    files = []
    for field, content in pairs:
        # Text such as a path, under the same name as a file, was meant as an image and should get
        # an error. An empty field is what a browser sends when no file was chosen.
        is_in_place_of_file = bool(content) and field.name in file_field_names
        if field.file_name or is_in_place_of_file:
            files.append((printable(field.file_name or field.name), content))
    return files


def _is_file(field: Field, content: bytes) -> bool:
    """Whether a field holds a file and not text. Some clients send a file without its name."""
    if field.file_name:
        return True
    if not content:
        return False
    if field.content_type.startswith("image/"):
        return True
    if content.startswith(b"data:image/") or not _is_text(content, field.charset):
        return True
    try:
        images.read_header(content)  # A PPM file may be all text.
    except images.Unreadable as error:
        return isinstance(error, images.TooLarge)
    return True


def _is_text(content: bytes, charset: str) -> bool:
    try:
        return "\0" not in content.decode(charset)
    except (ValueError, LookupError):
        return False
