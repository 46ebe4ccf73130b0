"""Find the file that was made from a clip, such as its mel or another system's audio, by the clip's name."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tenuto.data.audio import AudioError
from tenuto.data.clips.corpus import Clip
from tenuto.data.folders import files_in
from tenuto.runtime.messages import TenutoError


class MatchedFiles:
    """Finds NAME.npy or the like for the clip NAME.wav, in any subfolder.

    Where subfolders are named like the clip's own folders, such as its speaker's, the file must be in those.
    """

    def __init__(self, folder: Path, suffixes: set[str], clips: Iterable[Clip]) -> None:
        if not folder.is_dir():
            raise TenutoError(f"{folder} is not a folder. Name the one that holds the {min(suffixes)} files.")
        self.folder = folder
        self._files, self._clips = _by_stem(files_in(folder, suffixes)), _by_stem(clip.path for clip in clips)
        folders = {_folders(path) for paths in self._files.values() for path in paths}
        self._endings = {names[:count] for names in folders for count in range(len(names) + 1)}

    def of(self, clip: Clip) -> Path:
        if clip.span:
            raise AudioError(clip.path, "the clip is a span of it, and only a whole file can be matched by name")
        shared = _folders(str(clip.path))
        while shared and shared not in self._endings:
            shared = shared[:-1]
        files, clips = (
            [path for path in index.get(clip.path.stem, ()) if _folders(path)[: len(shared)] == shared]
            for index in (self._files, self._clips)
        )
        if len(files) != 1:
            raise AudioError(clip.path, f"{self.folder} has {'several files' if files else 'no file'} of that name")
        if len(set(map(os.path.abspath, clips))) > 1:
            raise AudioError(clip.path, f"other clips have its name, and {self.folder} has no subfolder for this one")
        return Path(files[0])


def _by_stem(paths: Iterable[Path]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for path in paths:
        index[path.stem].append(str(path))
    return index


def _folders(path: str) -> tuple[str, ...]:
    """The names of the folders that it lies in, from the innermost."""
    return Path(path).absolute().parts[-2::-1]
