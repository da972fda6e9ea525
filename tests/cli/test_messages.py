import pytest

from triptych import UserError


def fail_with(error, monkeypatch):
    def initialise():
        raise error

    monkeypatch.setattr("triptych.initialising.initialise", initialise)


def test_a_users_mistake_is_one_line(cli, monkeypatch):
    fail_with(UserError("no such\npreset"), monkeypatch)
    assert cli("init", "dpr", "out") == (1, "", "triptych: no such preset\n")
    assert issubclass(UserError, ValueError)


def test_a_fault_of_ours_keeps_its_traceback(cli, monkeypatch):
    fail_with(ValueError("too many values to unpack"), monkeypatch)
    with pytest.raises(ValueError, match="unpack"):
        cli("init", "dpr", "out")
