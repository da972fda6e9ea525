import pytest

from triptych.retrieval.documents.code_files import outline
from triptych.retrieval.documents.corpus import file_document
from triptych.retrieval.documents.file_kinds import LANGUAGES

CODE = {
    "a.py": (
        'import os\n\nclass Store:\n    """\ndef no():\n    """\n\n    # why\n    @cached\n    async def close(self):\n'
        "        def inner(): ...\n\nLIMIT = 1\n",
        [(1, "a.py"), (3, "Store"), (8, "Store.close"), (13, "a.py")],
    ),
    "a.go": (
        "package a\n\ntype S struct {\n}\n\nfunc (s *S) Close() {\n}\nfunc Open() {\n}\n",
        [(1, "a.go"), (3, "S"), (6, "Close"), (8, "Open")],
    ),
    "a.ts": (
        "export function open(a: A) {\n}\nconst shut = (a) => {\n}\n"
        "class S {\n  close(a: A): void {\n    if (a) {\n    }\n  }\n}\n",
        [(1, "open"), (3, "shut"), (5, "S"), (6, "S.close")],
    ),
    "a.java": (
        "public class S {\n  /** Why. */\n  public void close() {\n    return f(1);\n  }\n}\n",
        [(1, "S"), (2, "S.close")],
    ),
    "a.c": (
        "int f(int a);\n\nstatic struct s *open(int a)\n{\n  g(a);\n}\nint\nmain(void)\n{\n}\n",
        [(1, "a.c"), (3, "open"), (8, "main")],
    ),
    "a.rs": (
        "impl<T> Drop for S<T> {\n    #[inline]\n    pub(crate) fn close(&self) {\n    }\n}\n",
        [(1, "S"), (2, "S.close")],
    ),
    "a.rb": ("class S\n  def close\n  end\n\nend\n", [(1, "S"), (2, "S.close")]),
    "a.sh": ("set -e\n\nbuild() {\n  make\n}\n", [(1, "a.sh"), (3, "build")]),
    "a.hpp": (
        "class EXPORT S {\n  int size() const {\n    if (a) {\n    }\n  }\n  void close();\n};\nvoid S::close() {\n}\n",
        [(1, "S"), (2, "S.size"), (8, "close")],
    ),
    "a.js": ("/*\nfunction no() {\n*/\nx = `\nclass No {\n`\napp.use = function () {\n}\n", [(1, "a.js"), (7, "use")]),
    "b.py": ("def f():  # it's; so\n    pass\n", [(1, "f")]),
    "b.rs": (
        "impl<'a> S<'a> {\n}\nmod tests {\n    fn works() {\n    }\n}\n",
        [(1, "S"), (3, "tests"), (4, "tests.works")],
    ),
    "a.kt": ("data class S(val a: Int) {\n    private fun <T> List.close() {\n    }\n}\n", [(1, "S"), (2, "S.close")]),
}


@pytest.mark.parametrize("name", CODE)
def test_code_is_cut_at_its_definitions(name, tmp_path):
    (tmp_path / name).write_text(CODE[name][0])
    passages = file_document(tmp_path / name, name, "utf-8", 800).passages
    assert [(passage.line, passage.title) for passage in passages] == CODE[name][1]


def test_no_language_finds_a_definition_in_odd_text():
    for language in set(LANGUAGES.values()):
        for odd in ("x = 1\n", "/*", '"\\', "a(a\n", "<" * 290 + "\n"):
            assert not any(line.defined for line in outline(odd * 300, language))
