import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdgcli import FdgError
from fdgcli.spec.names import match_domains, match_names

from .listed import list_and_split, paths_of, touch

APART = [("-10", "10"), ("t_-5", "t_5"), ("1_12", "11_2"), ("1-2", "12"), ("B-", "B"), ("1.5", "15")]


@pytest.mark.parametrize("pair", APART)
def test_signs_and_gaps_between_numbers_tell_names_apart(tmp_path, pair):
    assert list_and_split(touch(tmp_path / "own", paths_of("{d}/{c}/{n}.jpg", pair, pair))).domains == tuple(
        sorted(pair)
    )
    for name, other in (pair, pair[::-1]):
        assert match_domains("own", [name], pair) == (name,)
        with pytest.raises(FdgError, match="Unknown domain"):
            match_domains("own", [name], [other])


def test_loose_names_aliases_and_commas():
    assert match_domains("vlcs", ["voc 2007,Label-Me"], ["labelme", "sun", "pascal"]) == ("labelme", "pascal")
    assert match_names("row", ["a,b"], ["a", "b", "a,b"]) == ("a,b",)
    with pytest.raises(FdgError, match="could be any of Art, art"):
        match_names("row", ["ART"], ["Art", "art"])


@given(st.lists(st.text("aA1-_ ,äe\u0301", min_size=1, max_size=4), min_size=1, max_size=8, unique=True))
def test_an_exact_name_always_wins(names):
    assert [match_names("row", [name], names) for name in names] == [(name,) for name in names]


@given(st.lists(st.text("abäéж", min_size=1, max_size=4), min_size=1, max_size=3), st.sampled_from(["", " ", "-"]))
def test_case_separators_and_unicode_form_make_no_difference(words, separator):
    typed = unicodedata.normalize("NFD", separator.join(words).upper())
    assert match_names("row", [typed], ["other", "_".join(words)]) == ("_".join(words),)
