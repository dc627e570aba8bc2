"""Atomic writes, and the encodings of users' text files."""

import codecs
import gzip
import os

import pytest

from lowres.config.stage import Source
from lowres.data.sources import manifests_in
from lowres.errors import LowresError
from lowres.files.atomic import atomic_write, cache_file
from lowres.files.text import numbered_lines


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write_folder(path, text, *, fails=False):
    with atomic_write(path, path.with_name("partial"), durable=True) as partial:
        partial.mkdir()
        (partial / text).write_text(text)
        if fails:
            raise KeyboardInterrupt


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with atomic_write(tmp_path / "file") as first, atomic_write(tmp_path / "file") as second:
        first.write_text("first")
        second.write_text("second")
        assert not (tmp_path / "file").exists()
    assert contents(tmp_path) == {"file": "first"}


def test_a_durable_folder_is_replaced_only_by_a_whole_one(tmp_path):
    write_folder(tmp_path / "final", "old")
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path / "final", "new", fails=True)
    assert contents(tmp_path) == {"final/old": "old"}
    (tmp_path / "partial").mkdir()
    (tmp_path / "partial" / "left by a kill").touch()
    write_folder(tmp_path / "final", "new")
    assert contents(tmp_path) == {"final/new": "new"}


def test_any_other_folder_is_never_replaced(tmp_path):
    write_folder(tmp_path / "export", "the user's")
    with pytest.raises(OSError, match="not empty"), atomic_write(tmp_path / "export") as partial:
        partial.mkdir()
    assert contents(tmp_path) == {"export/the user's": "the user's"}


def test_a_cache_that_cannot_be_written_says_how_to_move_it(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(LowresError, match="XDG_CACHE_HOME"), cache_file(tmp_path / "cache" / "index"):
        pass


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("mark", ["", codecs.BOM_UTF8.decode()])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_each_unicode_encoding_reads_alike(tmp_path, encoding, mark, pack):
    (tmp_path / "file").write_bytes(pack(f"{mark}text: grüß\r\n音声\r\n".encode(encoding)))
    assert list(numbered_lines(tmp_path / "file")) == [(1, "text: grüß\n"), (2, "音声\n")]


def test_a_pattern_may_match_a_name_that_is_not_utf_8(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.jsonl")).touch()
    assert [source.path for source in manifests_in(Source(path=str(tmp_path / "*.jsonl")))] == [str(path)]
