import pytest

from triptych.options import FILE_DEFAULTS
from triptych.retrieval.data.trec import read_qrels


@pytest.mark.parametrize("header", ["query-id,corpus-id,score", "query_id,corpus_id,score", "Query Id,Corpus Id,Score"])
def test_judgements_under_any_spelling_of_their_header(header, tmp_path):
    path = tmp_path / "qrels.csv"
    path.write_text(f"{header}\n")
    with pytest.raises(ValueError, match=r"qrels\.csv has no judgements"):
        read_qrels(path, FILE_DEFAULTS)
    path.write_text(f"Our judgements\n{header}\nq1,007,2\n")
    assert read_qrels(path, FILE_DEFAULTS) == {"q1": {"007": 2}}
