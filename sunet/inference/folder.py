"""An output folder that is whole at every moment, however its writer is stopped.

Under `.sunet/` lie the model's identity and one entry for each picture. An entry is first written
as `NAME.pending`, with the names of the picture's files, and becomes `NAME.json` once they are all
on disk. Listings such as panoptic.json are made from the finished entries alone, and the next run
deletes the files of pending ones. A picture is withdrawn by the same steps in reverse.
"""

import json
import logging
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from sunet.inference.writers import DEFAULT_KINDS, WRITERS
from sunet.inference.writers.base import Entry, Labelled
from sunet.io.coco_panoptic import is_prediction_file
from sunet.io.files import partial_name, read_json, replacing, write_json
from sunet.structures.labels import LabelSpace
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)

MANIFEST = ".sunet/prediction.json"
ENTRIES = ".sunet/pictures"
FINISHED, PENDING = ".json", ".pending"


class Input(Protocol):
    """A file that is to be predicted."""

    @property
    def digest(self) -> str: ...
    def image_id(self, part: int | None) -> int | str: ...


def earlier_kinds(out: Path) -> list[str]:
    """The kinds of output that earlier runs wrote into a folder."""
    if (out / MANIFEST).is_file():
        return read_json(out / MANIFEST)["kinds"]
    return list(DEFAULT_KINDS) if is_prediction_file(out / "panoptic.json") else []


def output_folders(out: Path, kinds: Iterable[str]) -> list[Path]:
    return [out / folder for kind in kinds if (folder := WRITERS[kind].folder)]


class PredictionFolder:
    """Several processes may `add` to it. Only one may `start` and `publish`.

    An entry holds what `Labelled.entry` and the writers give, and also:
        source, digest: the name and content hash of the file that the picture came from.
        files: by kind, the checksum of each file that was written for it.
    A video has an entry for each frame, and one without an "image" for its overlay.

    Attributes:
        writers: by kind, those that are asked for and those that the folder already has.
    """

    def __init__(
        self, path: Path, labels: LabelSpace, model: dict[str, Any], kinds: Collection[str]
    ) -> None:
        self.path = path
        kinds = {*kinds, *earlier_kinds(path)}
        self.writers = {kind: WRITERS[kind](labels, model) for kind in WRITERS if kind in kinds}
        classes = [[c.id, c.name, c.isthing] for c in labels.categories]
        self._origin = json.loads(json.dumps({"model": model, "classes": classes}))

    def refuse_foreign_files(self) -> None:
        """Raise if a place that we would write to holds what no earlier run wrote."""
        for writer in self.writers.values():
            for name in filter(None, (writer.listing, writer.second_listing)):
                listing = self.path / name
                if listing.is_file() and not is_prediction_file(listing, writer.opening):
                    raise InputError(f"{listing}: exists and is not our prediction. Change --out")
        for folder in output_folders(self.path, self.writers.keys() - earlier_kinds(self.path)):
            if file := next(folder.glob("[!.]*"), None):
                raise InputError(f"{file}: exists and is not our prediction. Change --out")

    def start(self, inputs: Mapping[str, Input]) -> None:
        """Withdraw whatever this run must do again, so that all finished entries can be trusted."""
        if (self.path / MANIFEST).is_file():
            earlier = read_json(self.path / MANIFEST)
            if earlier["classes"] != self._origin["classes"] and (
                kept := self._editable_listings()
            ):
                raise InputError(f"{kept[0]}: numbers the classes of another model. Change --out")
            change = _describe_change(earlier, self._origin)
            for name in [entry["name"] for entry in self._stale(self.entries(), inputs, change)]:
                self._entry_file(name).replace(self._entry_file(name, PENDING))
        else:
            change = "by a model that it does not record"
            for entry in list(self._stale(self._entries_of_listing(inputs), inputs, change)):
                write_json(self._entry_file(entry["name"], PENDING), entry)
        write_json(self.path / MANIFEST, {**self._origin, "kinds": list(self.writers)}, indent=2)
        self.publish()
        withdrawn = sorted((self.path / ENTRIES).rglob(f"*{PENDING}"))
        if change and withdrawn:
            logger.info(f"{self.path}: replacing what was predicted {change}")
        for pending in withdrawn:
            self._roll_back(pending)

    def has(self, name: str) -> bool:
        return self._entry_file(name).is_file()

    def entry(self, name: str) -> Entry:
        return read_json(self._entry_file(name))

    def entries(self) -> Iterator[Entry]:
        return map(read_json, sorted((self.path / ENTRIES).rglob(f"*{FINISHED}")))

    def add(self, item: Labelled, source: str, digest: str) -> None:
        entry: Entry = item.entry() | {"source": source, "digest": digest, "files": {}}
        contents: dict[str, bytes] = {}
        for kind, writer in self.writers.items():
            files = writer.files(item)
            if writer.editable and any((self.path / name).exists() for name in files):
                logger.warning(f"{self.path / [*files][-1]}: was edited, so it is left as it is")
                files = {}
            entry["files"][kind] = {name: zlib.crc32(content) for name, content in files.items()}
            entry |= writer.remember(item)
            contents |= files
        with self.adding(entry):
            for name, content in contents.items():
                with replacing(self.path / name) as file:
                    file.write(content)

    @contextmanager
    def adding(self, entry: Entry) -> Iterator[None]:
        """The block writes the entry's files. They count only once it has ended well."""
        if foreign := next(filter(Path.exists, self._files_of(entry)), None):
            raise InputError(f"{foreign}: exists and would be overwritten. Move it away")
        pending = self._entry_file(entry["name"], PENDING)
        write_json(pending, entry)
        yield
        pending.replace(self._entry_file(entry["name"]))

    def publish(self) -> None:
        """Write the listings anew. That takes time in proportion to all the finished pictures."""
        for kind, writer in self.writers.items():
            if writer.listing and self.path / writer.listing not in self._editable_listings():
                with replacing(self.path / writer.listing) as file:
                    for text in writer.list_all(partial(self._listed, kind)):
                        file.write(text.encode(errors="backslashreplace"))
                if writer.second_listing:
                    with replacing(self.path / writer.second_listing) as file:
                        file.write((self.path / writer.listing).read_bytes())

    def _editable_listings(self) -> list[Path]:
        """Those that exist. People add classes to them, so they are written only once."""
        names = [writer.listing for writer in self.writers.values() if writer.editable]
        return [self.path / name for name in names if name and (self.path / name).exists()]

    def _listed(self, kind: str) -> Iterator[Entry]:
        for entry in self.entries():
            files = entry["files"].get(kind) if "image" in entry else None
            if files is not None and all((self.path / name).exists() for name in files):
                yield entry

    def _stale(
        self, entries: Iterable[Entry], inputs: Mapping[str, Input], change: str
    ) -> Iterator[Entry]:
        """The entries to withdraw. Raises for one that can neither stay nor be done again."""
        new_ids = {str(given.image_id(None)) for given in inputs.values()}
        for entry in entries:
            if given := inputs.get(entry["source"]):
                if change or not self._is_current(entry, given):
                    yield entry
            elif not any(map(Path.exists, self._files_of(entry, with_listings=True))):
                yield entry  # The user has cleared it away.
            elif change:
                raise InputError(
                    f"{self.path}: holds {entry['name']}, which was predicted {change}. Two "
                    "predictions are never mixed: change --out, or give all of its pictures again"
                )
            elif "image" in entry and str(entry["image"]["id"]) in new_ids:
                raise InputError(
                    f"{self.path}: holds {entry['name']}, whose image id {entry['image']['id']} "
                    "is now that of another picture. Change --out"
                )

    def _is_current(self, entry: Entry, given: Input) -> bool:
        is_whole_file = "image" in entry and entry["name"] == entry["source"]
        return (
            entry["digest"] == given.digest
            and not (is_whole_file and entry["image"]["id"] != given.image_id(None))
            and entry["files"].keys() == self.writers.keys()
            and all(map(Path.exists, self._files_of(entry)))
        )

    def _entries_of_listing(self, sources: Collection[str]) -> Iterator[Entry]:
        """Of a panoptic.json that came without entries, as those of version 0.1.0 did."""
        listing = self.path / "panoptic.json"
        for annotation in read_json(listing)["annotations"] if earlier_kinds(self.path) else ():
            name = annotation["file_name"].removesuffix(".png")
            video, _, frame = name.rpartition("/")
            source = video if name not in sources and frame.isdecimal() else name
            overlay = f"overlays/{name}.jpg" if source == name else f"overlays/{video}.mp4"
            files = {"panoptic": {f"panoptic/{name}.png": None}, "overlay": {overlay: None}}
            yield {"name": name, "source": source, "files": files}

    def _roll_back(self, pending: Path) -> None:
        """Delete a pending entry with its files, but for those that a person has corrected."""
        for kind, checksums in read_json(pending)["files"].items():
            files = {self.path / name: checksum for name, checksum in checksums.items()}
            if not WRITERS[kind].editable or all(
                zlib.crc32(file.read_bytes()) == files[file] for file in files if file.exists()
            ):
                for file in files:
                    _delete(file)
        _delete(pending)

    def _files_of(self, entry: Entry, with_listings: bool = False) -> list[Path]:
        names = [name for files in entry["files"].values() for name in files]
        listings = [WRITERS[kind].listing for kind in entry["files"] if with_listings]
        return [self.path / name for name in (*names, *listings) if name]

    def _entry_file(self, name: str, state: str = FINISHED) -> Path:
        return self.path / ENTRIES / f"{name}{state}"


def _delete(file: Path) -> None:
    file.unlink(missing_ok=True)
    partial_name(file).unlink(missing_ok=True)
    with suppress(OSError):  # Other files may be in it.
        file.parent.rmdir()


def _describe_change(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    """How the earlier predictions were made differently; empty if they were not."""
    if earlier["classes"] != now["classes"]:
        return "in other classes"
    return "" if earlier["model"] == now["model"] else "by another model, or with other settings"
