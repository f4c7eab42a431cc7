"""Where a command may write: never over a run's own files or a user's, and never into the data."""

import mmap
import re
from pathlib import Path

from nas.common.files import PathLike, writing_output
from nas.config import DataConfig
from nas.data.readers.names import UNLABELLED, is_submission, role
from nas.errors import InputError
from nas.store.run_folder import FILES, PAGES, SUBFOLDERS, RunFolder

_PAGE, _SHEET = rb"default-src 'none'; img-src data:", rb"\Arun,data,seed,progress,"
_RESULTS = b"|".join([_PAGE, _SHEET, rb"\A(\\begin\S+\s+\\hline\s+|\| )run +[&|] ([\w.\\]+ +[&|] )*seeds +[&|\\]"])
_MARKS = {  # by which each kind of output is known
    "report": _RESULTS,
    "comparison": _RESULTS,
    "predictions": rb"\Aimage,class,probability",
    "genotype": rb'\A\{\n  "version": \d+,\n',
    "latency": rb'"closed": (true|false)\s',
    "model": rb'"preprocessing\\?": \{',
    "figure": rb"/Creator \(nas report\)",
    "kernel-points": rb"nas kernels",
    "diagram": rb"nas render|Helvetica,Arial,Liberation Sans,DejaVu Sans",
    "robustness": rb'\A\{\n(  "version": \d+,\n)?  "angles": \[|nas robustness',
}


def output_file(out: PathLike, default_name: str) -> Path:
    """The file that an `--out` names, or `default_name` in the folder that it names. Never a run's own."""
    path = Path(out).expanduser()
    path = path / default_name if path.is_dir() or not path.suffix else path
    parent = path.resolve().parent
    in_store = parent.name in ("checkpoints", "epochs")
    is_own = in_store or path.name in {*FILES, "files.safetensors", "environment.json"} - {*PAGES}
    if is_own and RunFolder(parent.parent if in_store else parent).config_file.exists():
        raise InputError(f"{path} is one of a run's own files. Choose another --out.")
    if path.name not in PAGES or not RunFolder(parent).config_file.exists():
        check_replaceable(path, Path(default_name).stem)
    return path


def check_replaceable(path: Path, kind: str, option: str = "--out") -> None:
    """Only an earlier output of the same kind is, and an empty file."""
    if not path.is_file() or not path.stat().st_size:
        return
    with writing_output(), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if re.search(_MARKS[kind], content) is None:
            raise InputError(f"This command did not write {path}, and would replace it. Choose another {option}.")


def check_run_apart_from_data(folder: RunFolder, data: DataConfig) -> None:
    """A run may have a folder of its own among the data, which the readers pass over."""
    if not data.root or folder.config_file.exists():
        return
    root, out = Path(data.root).expanduser().resolve(), folder.path.resolve()
    is_home = out == (root.parent if root.is_file() else root)
    holds_data = out.is_relative_to(root) and out.is_dir() and any(out.glob("[!.]*"))
    if is_home or holds_data or any(root.is_relative_to(out / name) for name in SUBFOLDERS):
        raise InputError(
            f"--out is {folder.path}, where the run's files would mix with the data in {data.root}. "
            "Give the run a new folder."
        )


def check_file_apart_from_data(path: Path, data: DataConfig) -> None:
    """For a table or a picture, which would be read as labels or as an image."""
    if not data.root:
        return
    root, file = Path(data.root).expanduser().resolve(), path.resolve()
    in_run = any(RunFolder(folder).config_file.exists() for folder in file.parents if root in folder.parents)
    if in_run or not file.is_relative_to(root):
        return
    # No table of such a name is read. But any table spoils a split's folder, or one of arrays.
    fits_table = file.suffix.lower() == ".csv" and not any(file.parent.glob("*.npy"))
    fits_table &= all(role(name) in (None, UNLABELLED) for name in file.relative_to(root).parent.parts)
    if not fits_table or not (is_submission(file.name) or role(file.stem) == UNLABELLED):
        mend = ", or call it predictions.csv or submission.csv" if fits_table else ""
        raise InputError(f"{path} would become part of the data in {data.root}. Choose another --out{mend}.")
