import zipfile

import pytest

from mrcnn.io.archives import members_of
from mrcnn.io.text import read_text


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("Fußgänger\nStraße", "cp1252"), ("安全帽\n汽车", "gbk"), ("кошка пешеход", "cp1251"), ("ひび割れ", "cp932")],
)
def test_a_few_names_in_a_code_page_are_read_after_much_ascii(tmp_path, names, encoding):
    text = "an ordinary line of English\n" * 10_000 + names
    (tmp_path / "names.txt").write_bytes(text.encode(encoding))
    with pytest.warns(UserWarning, match="save it as UTF-8"):
        assert read_text(tmp_path / "names.txt").endswith(f"English\n{names}")


def test_the_names_in_a_zip_share_one_code_page(tmp_path):
    names = {"aaaaaa/1.png": "安全帽/1.png", "aaaaaa/bbbb.png": "安全帽/裂缝.png", "aaaaaa/cccc.png": "安全帽/汽车.png"}
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as zipped:
        for placeholder in names:
            zipped.writestr(placeholder, b"")
    for placeholder, name in names.items():
        path.write_bytes(path.read_bytes().replace(placeholder.encode(), name.encode("gbk")))
    with members_of(path) as members:
        assert [member.name for member in members] == list(names.values())
