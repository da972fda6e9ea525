import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.options import FILE_DEFAULTS
from triptych.retrieval.questions.trec import decode_id, encode_id, read_qrels


@pytest.mark.parametrize(
    "header",
    ["query-id,corpus-id,score", "query_id,corpus_id,score", "Query Id,Corpus Id,Score", "qid,doc_id,relevance"],
)
def test_judgements_under_any_spelling_of_their_header(header, tmp_path):
    path = tmp_path / "qrels.csv"
    path.write_text(f"{header}\n")
    with pytest.raises(ValueError, match=r"qrels\.csv has no judgements"):
        read_qrels(path, FILE_DEFAULTS)
    path.write_text(f"Our judgements\n{header}\nq1,007,2\n")
    assert read_qrels(path, FILE_DEFAULTS) == {"q1": {"007": 2}}


def test_judgements_in_a_workbook(tmp_path):
    pd.DataFrame({"query-id": [1], "corpus-id": [7], "score": [2]}).to_excel(tmp_path / "qrels.xlsx", index=False)
    assert read_qrels(tmp_path / "qrels.xlsx", FILE_DEFAULTS) == {"1": {"7": 2}}


@given(st.lists(st.sampled_from(["%", "20", "25", "%C2", "%A0", "a", " ", "\xa0", "\u3000", "\n"]), min_size=1))
def test_an_id_is_one_field_of_a_run_and_comes_back_as_it_was(parts):
    (written,) = encode_id("".join(parts)).split()
    assert decode_id(written) == "".join(parts)


def test_other_percent_signs_are_left_alone():
    assert encode_id("caf%C3%A9/100%") == "caf%C3%A9/100%"
