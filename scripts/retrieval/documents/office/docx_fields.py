"""Word's fields. A field has a code, which is not shown, and then its last result, which is."""

import re
from dataclasses import dataclass

from triptych.retrieval.documents.layout.equations import fraction, root, tidy
from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, READING, check_box, in_font, marked
from triptych.retrieval.documents.office.package import MISSING, Node

LONGEST_CODE = 2000
_SYMBOL = re.compile(r'SYMBOL\s+(0x[0-9a-f]{1,4}|\d{1,5})(?:.*?\\f\s*"?([^"\\]+))?', re.IGNORECASE)
_RUBY = re.compile(r"\\o.{0,9}\(\\s\s*\\up\s*\d+\((.*)\)[,;](.*)\)")  # as Word 97 to 2003 stored it
_SWITCH = re.compile(r"((?:\\[a-z]+ ?\d* ?){1,6})\(([^()]*)\)", re.IGNORECASE)


def _switch_text(found: re.Match[str]) -> str:
    switch, parts = found[1].lower(), re.split("[,;]", found[2])
    if switch.startswith("\\f") and len(parts) == 2:
        text = fraction(*parts)
    elif switch.startswith("\\r"):
        text = root(parts[-1], "".join(parts[:-1]))
    elif switch.startswith("\\s"):
        text = marked(found[2], LOWERED if "\\do" in switch else RAISED)
    else:
        text = " ".join(parts)
    return text.replace("(", "⟮").replace(")", "⟯")  # so that the switch around this one can match


def _equation(code: str) -> str:
    r"""The older kind of equation, such as `\f(1,2)`."""
    code, count = re.sub(r'\\\*\s*("[^"]*"|\S+)', "", code), 1
    while count:
        code, count = _SWITCH.subn(_switch_text, code)
    return tidy(code.replace("⟮", "(").replace("⟯", ")"))


@dataclass
class Field:
    form: Node = MISSING  # the settings and the value of a form's field
    code: str = ""
    has_result: bool = False  # the code has ended
    shows_result: bool = False  # and some text has followed

    def drawn(self) -> str:
        """What Word draws for those fields that store no result."""
        if box := self.form.first("w:checkBox"):
            return check_box((box.first("w:checked") or box.first("w:default")).is_on())
        if choice := self.form.first("w:ddList"):
            entries = dict(enumerate(entry.value() for entry in choice.all("w:listEntry")))
            return entries.get(int(choice.first("w:result").value() or choice.first("w:default").value() or 0), "")
        code = self.code.strip()[:LONGEST_CODE]
        name, _, rest = code.partition(" ")
        if found := _SYMBOL.match(code):
            number = int(found[1], 16 if "x" in found[1].lower() else 10)
            return in_font(chr(number), (found[2] or "").strip())
        if name.upper() in ("MACROBUTTON", "GOTOBUTTON"):
            return rest.strip().partition(" ")[2]
        if name.upper() == "EQ" and (found := _RUBY.search(rest)):
            return found[2] + marked(found[1], READING)
        return _equation(rest) if name.upper() == "EQ" else ""
