"""Where a command may write: never over a run's own files, and never into the data."""

from pathlib import Path

from nas.common.files import PathLike
from nas.config import DataConfig
from nas.errors import InputError
from nas.store.run_folder import FILES, PAGES, SUBFOLDERS, RunFolder


def output_file(out: PathLike, default_name: str) -> Path:
    """The file that an `--out` names, or `default_name` in the folder that it names. Never a run's own."""
    path = Path(out).expanduser()
    path = path / default_name if path.is_dir() or not path.suffix else path
    parent = path.resolve().parent
    in_store = parent.name in ("checkpoints", "epochs")
    is_own = in_store or path.name in {*FILES, "files.safetensors", "environment.json"} - {*PAGES}
    if is_own and RunFolder(parent.parent if in_store else parent).config_file.exists():
        raise InputError(f"{path} is one of a run's own files. Choose another --out.")
    return path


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
    if file.is_relative_to(root) and not in_run:
        raise InputError(f"{path} would become part of the data in {data.root}. Choose another --out.")
