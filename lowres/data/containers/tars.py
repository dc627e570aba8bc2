"""Read WebDataset's and WeNet's tar files, in which the members that share a name are one record."""

import gzip
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lowres.data.audio_folders import has_audio_suffix
from lowres.data.containers import json_records
from lowres.data.containers.base import Choose, Manifest, sampled, with_layout
from lowres.data.embedded_audio import cache_audio
from lowres.data.fields import Fields, normalize_name
from lowres.data.layouts.tools import AUDIO_NAMES
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import MAX_ROW_CHARACTERS

SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXT_MEMBER = re.compile(r"(.*\.)?(txt|text|lab|transcript|cls)")
_NOT_DATA = re.compile(r"(^|/)(\.[^/]|__\w+__)")


def open_tar(path: Path, encoding: str | None, choose: Choose) -> Manifest:
    sample, records = sampled(_records(path, encoding))
    if "audio" not in sample.names or len(sample.names) < 2:
        fix = "pack each clip with a .txt or .json member of the same name"
        raise LowresError("this tar file has no audio with text", fix=fix)
    return replace(with_layout(path, records, choose(sample), sample.names), format="webdataset")


def _records(path: Path, encoding: str | None) -> Iterator[tuple[int, Fields | BadRowError]]:
    try:
        with tarfile.open(path) as archive:
            for number, (key, members) in enumerate(_grouped(archive).items(), start=1):
                try:
                    yield number, _fields(archive, members, encoding)
                except BadRowError as error:
                    yield number, BadRowError(f"{key}: {error}")
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, OSError) as error:
        raise LowresError(f"cannot read the tar file: {error}", where=shown(path), fix="copy it again") from error


def _grouped(archive: tarfile.TarFile) -> dict[str, list[tuple[str, tarfile.TarInfo]]]:
    """Return each record's members, with their endings. A name may have dots, as its audio member shows."""
    members = archive.getmembers()
    # tarfile takes the file's end for the archive's, so a cut between two members would go unnoticed.
    assert archive.fileobj
    archive.fileobj.seek(end := archive.offset)
    if members and archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it is damaged or cut short at byte {end:,}")
    files = [it for it in members if not it.isdir() and not _NOT_DATA.search(it.name.removeprefix("./"))]
    keys = {it.name.rpartition(".")[0] for it in files if has_audio_suffix(it.name)}
    groups = defaultdict(list)
    for member in files:
        key = first = member.name.rpartition(".")[0] or member.name
        while key and key not in keys:
            key = key.rpartition(".")[0]
        groups[key or first].append((member.name[len(key or first) + 1 :], member))
    return groups


def _fields(archive: tarfile.TarFile, members: list[tuple[str, tarfile.TarInfo]], encoding: str | None) -> Fields:
    """Return the keys of a record's JSON member, and then its other members by their endings."""
    inner: Fields = {}
    fields: Fields = {}
    for ending, member in members:
        name = "audio" if has_audio_suffix(f".{ending}") else normalize_name(ending)
        if name in fields:
            raise BadRowError(f"it has two members for `{name}`")
        if name == "audio":
            fields[name] = str(cache_audio(_content(archive, member)))
        elif name.rpartition(".")[2] == "json":
            inner |= json_records.parse(_text(archive, member, None))
        else:  # only text is opened: other members may be pickles
            fields[name] = _text(archive, member, encoding).strip() if _TEXT_MEMBER.fullmatch(name) else ...
    if "audio" not in fields:
        raise BadRowError("it has no audio member")
    # The JSON may name the file that the audio member was packed from.
    return {key: it for key, it in inner.items() if not (key in AUDIO_NAMES and has_audio_suffix(str(it)))} | fields


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member) if member.isfile() or member.islnk() else None
    if file is None:
        raise BadRowError(f"{member.name} is a link, and not a file; pack with `tar --dereference`")
    return file.read()


def _text(archive: tarfile.TarFile, member: tarfile.TarInfo, encoding: str | None) -> str:
    if member.size > MAX_ROW_CHARACTERS:
        raise BadRowError(f"{member.name} has over {MAX_ROW_CHARACTERS:,} bytes, which is the limit")
    try:
        return _content(archive, member).decode(encoding or "utf-8-sig")
    except UnicodeError:
        raise BadRowError(f"{member.name} is not {encoding or 'UTF-8'} text; see `data.encoding`") from None
