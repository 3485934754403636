"""Files from the Hugging Face hub, by way of its client's cache. They are all there and whole, or it is an error."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from etils import epath

from lmscale.errors import UserError


class DownloadError(UserError):
    """Its text completes "Cannot download NAME: "."""


@dataclass(frozen=True)
class Repository:
    name: str
    kind: Literal["model", "dataset"] = "model"
    revision: str | None = None

    def download(self, patterns: Sequence[str]) -> epath.Path:
        """The snapshot's folder, which is named after its commit. In a pattern `*` also matches a slash."""
        import huggingface_hub

        try:
            folder = self._snapshot(patterns)
            # A file of the wrong size, as after a cache was copied to a full disk, would never be fetched again.
            for name in self.lacking(folder, patterns):
                if (folder / name).exists():
                    huggingface_hub.hf_hub_download(
                        self.name, name, repo_type=self.kind, revision=folder.name, force_download=True
                    )
        except Exception as error:  # the client's own errors and its HTTP library's have no common base
            raise DownloadError(self._cause(error)) from error
        # Without the hub and its list of files, the client hands back whatever some other program has cached.
        if lacking := self.lacking(folder, patterns):
            raise DownloadError(_unreachable(f"all of {', '.join(lacking)}"))
        return folder

    def cached(self) -> epath.Path | None:
        """The folder that an earlier download left, whatever it holds. Nothing is asked of the hub."""
        try:
            return self._snapshot([], local_files_only=True)
        except (OSError, ValueError):
            return None

    def lacking(self, folder: epath.Path, patterns: Sequence[str]) -> list[str]:
        """The files, or patterns, that are not known to be whole in the folder or absent from the repository."""
        import huggingface_hub
        from huggingface_hub.utils import filter_repo_objects

        try:
            tree = huggingface_hub.get_cached_repo_tree(self.name, repo_type=self.kind, revision=folder.name)
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            return [
                name
                for name in patterns
                if glob.has_magic(name)
                or not huggingface_hub.try_to_load_from_cache(self.name, name, None, folder.name, self.kind)
            ]
        sizes = {file.path: file.size for file in tree}
        return [
            name
            for name in filter_repo_objects(sizes, allow_patterns=list(patterns))
            if not (folder / name).exists() or (folder / name).stat().length != sizes[name]
        ]

    def _snapshot(self, patterns: Sequence[str], local_files_only: bool = False) -> epath.Path:
        import huggingface_hub

        folder = huggingface_hub.snapshot_download(
            self.name,
            repo_type=self.kind,
            revision=self.revision,
            allow_patterns=list(patterns),
            local_files_only=local_files_only,
        )
        return epath.Path(folder)

    def _cause(self, error: Exception) -> str:
        from huggingface_hub import errors, is_offline_mode

        if isinstance(error, errors.HFValidationError):
            return "that is not the form of a hub name."
        if isinstance(error, errors.GatedRepoError):
            return "it is gated. Accept its terms on the hub, and set HF_TOKEN."
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"the hub has no such {self.kind}, or it is private and needs HF_TOKEN."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self.revision}."
        if is_offline_mode() or isinstance(error, errors.IncompleteSnapshotError):
            return _unreachable("all of its files")
        said = (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
        return f"{said}. Check the network and the disk, and repeat the command: whole files are kept."


def _unreachable(what: str) -> str:
    from huggingface_hub import is_offline_mode

    why = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub does not answer"
    return (
        f"{why}, and the cache is not known to hold {what}. Run the command once where the hub is in reach."
    )
