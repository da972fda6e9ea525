import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triptych.retrieval.index.terms import JOINERS, passage_terms, question_words

FOUND = {
    "Łódź": "Lodz", "Tromsø": "Tromso Tromsoe", "Đà Nẵng": "Da Nang", "Ħamrun": "Hamrun", "Diyarbakır": "DIYARBAKIR",
    "İzmir": "izmir", "Þórður": "Thordur", "Œuvre Ærø": "oeuvre Aero", "Straße": "strasse", "Müller": "Muller Mueller",
    "Århus": "Aarhus Arhus", "Đoković": "Djokovic", "Gəncə": "Gence Ganca", "Hawaiʻi": "Hawaii", "col·legi": "collegi",
    "Ɗanɓatta": "Danbatta", "Lodz": "Łódź", "ΟΔΟΣ Αθήνα": "οδός αθηνα", "ёлка за́мок": "елка замок", "пʼять": "п'ять",
    "مُحَمَّد": "محمد", "أحمد إسلام": "احمد اسلام", "كتـــاب": "کتاب", "مدرسة على": "مدرسه علي", "שָׁלוֹם": "שלום",
    "ज़रूर हँसी": "जरूर हंसी", "٢٠٢٤ ๒๕ १९": "2024 25 19", "ﾗｰﾒﾝ": "らーめん", "葛\U000e0100城": "葛城",
    "H₂O CO₂": "H2O co2", "m²": "m2 m^2", "10⁶": "10^6", "1½": "1/2", "Acme™": "Acme", "revenue¹": "revenue",
    "50 µg": "μg ug", "№5": "5", "¹⁴C": "14C", "Ｗｉｄｅ ﬁle": "wide file", "ab\u200fcd": "abcd",
}  # fmt: skip
NOT_FOUND = {"10⁶": "106", "1½": "11", "2020¹": "20201", "мой": "мои", "काम": "कम", "ガス": "カス"}


def finds(question, text):
    return all(word.terms[0] in passage_terms("", text) for word in question_words(question))


@pytest.mark.parametrize("text", FOUND)
def test_a_word_is_found_as_people_type_it(text):
    assert [word for word in (*FOUND[text].split(), text) if not question_words(word) or not finds(word, text)] == []


@pytest.mark.parametrize("text", NOT_FOUND)
def test_different_words_stay_apart(text):
    assert not finds(NOT_FOUND[text], text)


def test_a_marked_letter_makes_no_identifier():
    assert not any(word.is_identifier for word in question_words("Łódź Ærø Müller Hawaiʻi"))


@settings(max_examples=200, deadline=None)
@given(st.text(max_size=8) | st.text("a1²₂ʼ½ـ\u0301\u093c-中", max_size=6))
def test_any_text_gives_terms_that_can_be_stored(text):
    for term in passage_terms("", text):
        assert term.split() == [term] and all(c.isalnum() or c in JOINERS or not c.isascii() for c in term)
