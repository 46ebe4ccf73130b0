"""Search folders for files, and convert each file of a folder into a file of another."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tenuto.data.audio import OTHER_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, AudioError, why_no_file
from tenuto.runtime.messages import TenutoError, plural, warn


def walk_folders(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like os.walk, but in sorted order and following links. Warns about what cannot be entered."""
    visited = set()
    for name, subfolders, files in os.walk(root, onerror=_warn_of_folder, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited:  # a symbolic link to a folder that was already searched
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders.sort()
        with os.scandir(folder) as entries:
            for link in (Path(entry) for entry in entries if entry.is_symlink()):
                if link.suffix.lower() not in SUFFIXES and not os.path.exists(link):  # noqa: PTH110
                    warn(f"left out {link}: {why_no_file(link)}.")
        yield folder, subfolders, _without_originals(folder, sorted(files))


def _without_originals(folder: Path, names: list[str]) -> list[str]:
    """talk.mp4 beside talk.flac is the file that it was converted from. Using both would repeat its speech."""
    others = [name for name in names if name.lower().endswith(OTHER_SUFFIXES)]
    stems = {name.rpartition(".")[0] for name in names if others and name.lower().endswith(USUAL_SUFFIXES)}
    originals = {name for name in others if name.rpartition(".")[0] in stems}
    if originals:
        files = plural(len(originals), "file")
        warn(f"left out {files} like {folder / min(originals)}, since a converted copy has the same name.")
    return [name for name in names if name not in originals]


def _warn_of_folder(error: OSError) -> None:
    warn(f"left out {error.filename}: {error.strerror}.")


def files_in(source: Path, suffixes: set[str]) -> list[Path]:
    """The files below a folder that have one of the suffixes. A source that is no folder is itself the one file."""
    if not source.is_dir():
        return [source]
    paths: list[Path] = []
    for folder, _, names in walk_folders(source):
        paths += [folder / name for name in names]
    if found := [path for path in paths if path.suffix.lower() in suffixes]:
        return found
    raise TenutoError(f"{source} holds no file that ends in {', '.join(sorted(suffixes))}.")


def output_paths(sources: Sequence[Path], suffixes: set[str], output: Path, new_suffix: str) -> dict[Path, Path]:
    """Map each file in the folder `output` to the file that it is made from. Subfolders are kept."""
    if output.is_file() or (output.suffix.lower() in {new_suffix, *suffixes} and not output.exists()):
        raise TenutoError(f"-o must name a folder, not the file {output}.")
    jobs: dict[Path, Path] = {}
    for source in sources:
        for path in files_in(source, suffixes):
            target = (output / (path.name if path == source else path.relative_to(source))).with_suffix(new_suffix)
            if jobs.setdefault(target, path) != path:
                raise TenutoError(f"{jobs[target]} and {path} would both become {target}. Rename or move one.")
    return jobs


def convert_each(jobs: dict[Path, Path], convert: Callable[[Path, Path], None]) -> None:
    """Call `convert(path, target)` for each job. One bad file does not stop the others."""
    failures = 0
    for target, path in jobs.items():
        try:
            convert(path, target)
        except AudioError as error:
            if len(jobs) == 1:
                raise
            failures += 1
            warn(f"left out {error}.")
    if failures:
        raise TenutoError(f"{failures:,} of {plural(len(jobs), 'file')} gave no result, as named above.")
