import pytest

from triptych.errors import UserError
from triptych.trainer.trained_rows import TRAINED_ROWS, read_trained_rows


@pytest.mark.parametrize("content", ["[]", "{}", '{"version": 1}', '{"version": 2, "digests": []}'])
def test_a_record_of_trained_rows_that_cannot_be_read_is_named(content, tmp_path):
    (tmp_path / TRAINED_ROWS).write_text(content)
    with pytest.raises(UserError, match=r"trained_rows\.json is damaged, or of a newer version"):
        read_trained_rows(tmp_path)
