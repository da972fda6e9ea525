"""A program written against the release keeps working: nothing in interface.txt may go."""

import pytest
import torch
from release import interface
from release.observations import BYTE_MAMBA, INTERFACE

RELEASED = interface.from_text(INTERFACE.read_text(encoding="utf-8"))
COMMANDS, OUTPUTS = ("command ",), ("output of ", "result Hit", "result Passage")


def test_functions_settings_and_config_fields_are_kept():
    released = {owner: members for owner, members in RELEASED.items() if not owner.startswith(COMMANDS + OUTPUTS)}
    today = interface.python_interface()
    # Trainer takes any parameter with "label" in its name for a required label, so this one comes through **kwargs.
    # The next test shows that it still works.
    forward = today["method byte_mamba model.forward"]
    if "**" in forward:
        forward.setdefault("shift_labels", ["by name", "default None"])
    assert interface.breaks(released, today) == []


def test_the_byte_model_still_takes_shift_labels(released):
    model = interface.installed_class("byte_mamba", "AutoModel").from_pretrained(released / BYTE_MAMBA)
    ids = torch.arange(100, 120)[None]
    shifted = model(ids[:, :-1], shift_labels=ids[:, 1:]).loss
    assert shifted.item() == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


def test_commands_and_flags_are_kept():
    released = {owner: members for owner, members in RELEASED.items() if owner.startswith(COMMANDS)}
    assert interface.breaks(released, interface.command_interface()) == []


def test_output_fields_are_kept(scratch):
    released = {owner: members for owner, members in RELEASED.items() if owner.startswith(OUTPUTS)}
    assert interface.breaks(released, interface.output_interface(scratch)) == []


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda data, out, k=10, *, seed=0, device=None: None, []),
        (lambda data, out=None, k=10, seed=0: None, []),
        (lambda data, out, k=10: None, ["f: seed is gone"]),
        (lambda data, out, k=5, *, seed=0: None, ["f: k has lost 'default 10'"]),
        (lambda data, out, *, k=10, seed=0: None, ["f: k has lost 'position 3'"]),
        (lambda data, /, out, k=10, *, seed=0: None, ["f: data has lost 'by name'"]),
        (lambda data, out, k=10, *, seed=0, device: None, ["f: device is now required"]),
        (lambda out, data, k=10, *, seed=0: None, ["f: data has lost 'position 1'", "f: out has lost 'position 2'"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(today, expected):
    released = {"f": interface.parameters_of(lambda data, out, k=10, *, seed=0: None)}
    stored = interface.from_text(interface.as_text(released))
    assert interface.breaks(stored, {"f": interface.parameters_of(today)}) == expected
