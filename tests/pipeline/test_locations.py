import zipfile

import pytest

from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.locations import locate, without_credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host:8080/a@b.jsonl?X-Amz-Signature=a/b&c=d", "https://host:8080/a@b.jsonl"),
        ("s3://key:sec/ret@bucket/a.parquet", "s3://bucket/a.parquet"),
        ("zip://a.jsonl::https://token@host/a.zip?sig=1", "zip://a.jsonl::https://host/a.zip"),
        ("403, url='http://host/a?token=1' failed", "403, url='http://host/a' failed"),
        ("s3://bucket/part-??/day=1/a@b.jsonl", "s3://bucket/part-??/day=1/a@b.jsonl"),
        ("/data/a?b=c@d.jsonl", "/data/a?b=c@d.jsonl"),
    ],
)
def test_only_credentials_are_dropped(text, expected):
    assert without_credentials(text) == expected


def test_spellings_of_a_path_have_one_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {locate(url).name for url in ["a", "./b/../a/", tmp_path / "a", f"file://{tmp_path}/a"]} == {f"{tmp_path}/a"}


def test_the_name_of_a_file_found_by_a_glob_opens_it(tmp_path):
    (tmp_path / "a.jsonl").write_text("a")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "a.jsonl", "a.jsonl")
    for url in [f"{tmp_path}/*.jsonl", f"zip://*.jsonl::{tmp_path}/all.zip"]:
        pattern = locate(url)
        (path,) = pattern.fs.glob(pattern.path)
        again = locate(pattern.at(path).name)
        assert again.fs.cat_file(again.path) == b"a"


@pytest.mark.parametrize("url", ["s3://key:hidden/part@bucket/a", "nosuch://me:hidden@host/a"])
def test_a_refused_url_is_named_without_its_secret(url):
    with pytest.raises(UsageError) as refusal:
        locate(url)
    assert "hidden" not in str(refusal.value)
