import gzip
import json
from contextlib import suppress

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cohortq.events.errors import Refused
from cohortq.events.files import documents
from cohortq.events.files.documents import parse_documents, read_documents, read_each


def values(text, source="a.yaml"):
    return [document.value for document in parse_documents(text, source)]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", "---\na: é\n---\n# Empty.\n---\nb: 2\n"), ("a.txt", '{"a": "é"}\n\n{"b":\n 2}')]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save, name, text):
    (tmp_path / name).write_bytes(save(text))
    assert [document.value for document in read_documents(tmp_path / name)] == [{"a": "é"}, {"b": 2}]


def test_what_only_looks_like_a_number_or_date_stays_as_written():
    assert values("[007, 3.10, 1:30:00, 2027-01-02, no, 0x10, 7, 0.5, true, null]") == [
        ["007", "3.10", "1:30:00", "2027-01-02", "no", "0x10", 7, 0.5, True, None]
    ]


def test_a_map_overrides_what_it_merges():
    [merged] = values("usual: &usual {cpu: 1, gpu: 1}\nbig: {gpu: 8, <<: *usual}")
    assert merged["big"] == {"cpu": 1, "gpu": 8}


@pytest.mark.parametrize(
    ("source", "text"),
    [("a.yaml", "z: 0\n---\na:\n  - x: 1\n    y: 2\n"), ("a.json", '{}\n{\n\t"a": [\n{"x": 1,\n"y": 2}]}')],
)
def test_a_field_is_found_on_its_line(source, text):
    document = parse_documents(text, source)[1]
    assert document.where(("a", 0, "y")) == f"{source}, line 5"
    assert document.where(("a", 0, "absent")) == f"{source}, line 4"


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("a.yaml", "a: 1\na: 2", "line 2: 'a' is given twice"),
        ("a.json", '{"a": 1, "a": 2}', "'a' is given twice"),
        ("a.yaml", "a:\n\tb: 1", "line 2.*tab"),
        ("a.yaml", "a:\xa01\nb: 2", "line 1.*no-break space"),
        ("a.yaml", LAUGHS, "aliases expand"),
        ("a.yaml", "a: &a [*a]", "nested deeper"),
        ("a.yaml", "[" * 5000, "nested deeper"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "a: !!python/name:len ''", "tag"),
        ("a.yaml", 'a: "\\ud800"', "half of a character"),
        ("a.json", '{}\n{"a": NaN}', "line 2: NaN"),
        ("a.json", '{"a": 1\n', "line 1: this is not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(source, text, message):
    with pytest.raises(Refused, match=message):
        values(text, source)


def test_a_file_that_unzips_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "FILE_BYTES", 1 << 20)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * (2 << 20)))
    with pytest.raises(Refused, match="limit of 1 MiB"):
        read_documents(tmp_path / "a.gz")


def test_a_broken_line_spoils_only_itself(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"b": \n\n{"c": 3}\n')
    first, broken, last = read_each(tmp_path / "a.jsonl")
    assert (first.value, last.value, last.line) == ({"a": 1}, {"c": 3}, 4)
    assert "line 2" in str(broken)


PIECES = [*"[]{}:,-?|>'\"#%@ \n\t\\a1\0", ": ", "- ", "&a ", "*a", "<<: ", "!!int ", "!", "---\n", "%YAML 1.", "\\U"]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(["a.yaml", "a.json"]))
def test_any_text_is_refused_or_reads_as_what_json_can_hold(text, source):
    with suppress(Refused):
        assert json.loads(orjson.dumps(read := values(text, source))) == read
