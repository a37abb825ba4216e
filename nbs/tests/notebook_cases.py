"""A pytest plugin that collects notebooks.

In a folder named `tests`, a cell's directives say what it is:

    #| case: name   One case. It runs in a copy of the set-up's namespace, so no other case sees its names.
                    The objects are shared, and a set-up function sees the set-up's names alone.
    #| quick        The case is in the quick subset.
    #| slow         The case takes more than a few seconds, so `make test` leaves it out.
    #| long         The case takes about 20 seconds or more, so CI leaves it out too.
    #| teardown     Runs after the notebook's last selected case, however the cases went.

A case that is turned off, by `#| eval: false` or `#| notest`, counts as skipped.

Any other cell is set-up, and runs once, before the first selected case below it. Set-up only imports and defines; work
that cases share goes in a `functools.cache`d function, which the first of them pays for.

Any other notebook is one case, which nbdev runs in a process of its own.
"""

import ast
import re
import sys
import traceback
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import pytest
from nbdev.config import get_config
from nbdev.process import NBProcessor
from nbdev.test import nb_test_cells

DIRECTIVES = {"case", "quick", "slow", "long", "teardown", "eval", "notest", "hide"}
DEFINITIONS = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign
CHECKS_OR_LAUNCHES = re.compile(
    r"(assert|test|run|start)_\w+|run|Job|same_as_one_process|on_two_nodes|output_of|command"
    r"|unsupervised|torchrun\w*|under_both|side_by_side|attempt|crash|finish|unbroken|resumes_exactly"
)


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: in the quick subset")
    config.addinivalue_line("markers", "slow: left to CI and `make test-all`")
    config.addinivalue_line("markers", "long: left to `make test-all`")


def pytest_collect_file(file_path, parent):
    if file_path.suffix == ".ipynb":
        kind = CaseNotebook if file_path.parent.name == "tests" else PlainNotebook
        return kind.from_parent(parent, path=file_path)


def called_at_once(node):
    "The names that running `node` calls, which leaves out the bodies of its functions."
    if isinstance(node, ast.FunctionDef):
        yield from (part.id for d in node.decorator_list for part in ast.walk(d) if isinstance(part, ast.Name))
    elif not isinstance(node, ast.Lambda):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield node.func.id
        for child in ast.iter_child_nodes(node):
            yield from called_at_once(child)


def only_defines(source):
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return True  # running it fails the cases below, with Python's own message
    launches = any(map(CHECKS_OR_LAUNCHES.fullmatch, called_at_once(tree)))
    return not launches and all(isinstance(statement, DEFINITIONS) for statement in tree.body)


class CaseNotebook(pytest.File):
    "A notebook of named cases. It holds the set-up's namespace while they run."

    def collect(self):
        cells = nb_test_cells(self.path, skip_flags=["notest"])
        yield from self.left_out({cell.idx_ for cell in cells})
        self.teardowns = [cell for cell in cells if "teardown" in cell.directives_]
        cases = [cell for cell in cells if "case" in cell.directives_]
        self.setups = [cell for cell in cells if not {"case", "teardown"} & cell.directives_.keys()]
        for cell in self.setups:
            if not only_defines(cell.source) or not cases or cell.idx_ > cases[-1].idx_:
                yield self.mistake(cell, "needs `#| case: name`: set-up only imports and defines, above its cases")
        names = set()
        for cell in cases:
            name = cell.directives_["case"]
            if name in names or not name.isidentifier():
                yield self.mistake(cell, f"needs a name of its own that is an identifier, not {name!r}")
                continue
            names.add(name)
            yield Case.from_parent(self, name=name, cell=cell, marks=cell.directives_)

    def left_out(self, running):
        "Nothing may go unrun in silence: a case that is turned off, or a directive that is mistyped."
        for cell in NBProcessor(self.path, rm_directives=False, process=True).nb.cells:
            directives = cell.directives_ if cell.cell_type == "code" else {}
            if unknown := directives.keys() - DIRECTIVES:
                yield self.mistake(cell, f"has the unknown directive `{unknown.pop()}`")
            elif "case" in directives and cell.idx_ not in running:
                case = Case.from_parent(self, name=directives["case"], cell=cell, marks=directives)
                case.add_marker(pytest.mark.skip(reason="the notebook turns it off"))
                yield case

    def mistake(self, cell, problem):
        message = f"This cell {problem}.\n\n{cell.source}"
        return Mistake.from_parent(self, name=f"cell-{cell.idx_}", message=message, marks=["quick"])

    def setup(self):
        self.shared, self.pending, self.failure = ModuleType("__main__"), list(self.setups), None
        self.sources = TemporaryDirectory()

    def execute(self, cell, module):
        "Run `cell` as a notebook would. Its source is a real file, so that a rank's traceback shows the lines too."
        file = Path(self.sources.name, f"cell-{cell.idx_}.py")
        file.write_text(cell.source + "\n", encoding="utf-8")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path.parent)
            patch.setattr(sys, "path", [str(self.path.parent), *sys.path])
            patch.setitem(sys.modules, "__main__", module)
            exec(compile(cell.source, str(file), "exec"), vars(module))

    def namespace_for(self, cell):
        "A copy of what the set-up above `cell` has defined."
        while self.pending and self.pending[0].idx_ < cell.idx_ and not self.failure:
            try:
                self.execute(self.pending.pop(0), self.shared)
            except Exception as error:
                self.failure = error
        if self.failure:
            raise RuntimeError("The set-up above this case failed") from self.failure
        module = ModuleType("__main__")
        vars(module).update(vars(self.shared))
        return module

    def teardown(self):
        with self.sources:
            for cell in self.teardowns if len(self.pending) < len(self.setups) else []:
                self.execute(cell, self.shared)


class NotebookItem(pytest.Item):
    "Reports a failure with Python's own traceback, less pytest's frames."

    def __init__(self, *, marks, **options):
        super().__init__(**options)
        for mark in {"quick", "slow", "long"}.intersection(marks):
            self.add_marker(mark)

    def reportinfo(self):
        return self.path, 0, f"{self.path.name}::{self.name}"

    def repr_failure(self, excinfo):
        frames = excinfo.tb
        while frames and not Path(frames.tb_frame.f_code.co_filename).match("cell-*.py"):
            frames = frames.tb_next
        return "".join(traceback.format_exception(excinfo.type, excinfo.value, frames))


class Case(NotebookItem):
    def __init__(self, *, cell, **options):
        super().__init__(**options)
        self.cell = cell

    def runtest(self):
        self.parent.execute(self.cell, self.parent.namespace_for(self.cell))


class Mistake(NotebookItem):
    "A cell that breaks the rules. It fails as a case, since an error in collection would stop all the others."

    def __init__(self, *, message, **options):
        super().__init__(**options)
        self.message = message

    def runtest(self):
        pytest.fail(self.message)


class PlainNotebook(pytest.File):
    "A notebook of the source or the manual. Those of the source are quick, and the tutorials are long."

    def collect(self):
        flags = get_config(self.path.parent).tst_flags.split()
        cells = nb_test_cells(self.path, skip_flags=flags)
        if any(cell.source.strip() for cell in cells):
            is_source = any("export" in cell.directives_ for cell in cells)
            marks = ["quick"] if is_source else ["long"] if self.path.parent.name == "tutorials" else []
            yield WholeNotebook.from_parent(self, name="all_cells", flags=flags, marks=marks)


class WholeNotebook(NotebookItem):
    def __init__(self, *, flags, **options):
        super().__init__(**options)
        self.flags = flags

    def runtest(self):
        from harness import Job, passes_nbdev_test, succeeded

        succeeded(Job(partial(passes_nbdev_test, self.path, self.flags), [{}]).wait(600))
