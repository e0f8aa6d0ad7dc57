"""An output folder that is whole at every moment, however its writer is stopped.

Under `.sunet/` lie the model's identity and one entry for each picture. An entry is first written
as `NAME.pending`, with the names of the picture's files, and becomes `NAME.json` once they are all
on disk. Listings such as panoptic.json are made from the finished entries alone, and the next run
deletes the files of pending ones. A picture is withdrawn by the same steps in reverse.
"""

import json
import logging
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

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

    def refuse_foreign_files(self, names: Collection[str]) -> None:
        """Raise if pictures of these names would overwrite what no earlier run wrote."""
        for writer in self.writers.values():
            listing = self.path / (writer.listing or "")
            if listing.is_file() and not is_prediction_file(listing, writer.opening):
                raise InputError(f"{listing}: exists and is not our prediction. Change --out")
        stems = {Path(name).name for name in names}
        for folder in output_folders(self.path, self.writers.keys() - earlier_kinds(self.path)):
            if file := next((f for f in folder.rglob("*.*") if f.stem in stems), None):
                raise InputError(f"{file}: exists and could be overwritten. Change --out")

    def start(
        self, sources: Mapping[str, Callable[[], str]], image_ids: Mapping[str, int | str]
    ) -> None:
        """Withdraw whatever this run must do again, so that all finished entries can be trusted.

        Args:
            sources: by name, a function that gives the file's content hash.
            image_ids: the id of each of their pictures, by name. Videos have none.
        """
        has_manifest = (self.path / MANIFEST).is_file()
        earlier = read_json(self.path / MANIFEST) if has_manifest else {}
        change = next((key for key, value in self._origin.items() if earlier.get(key) != value), "")
        ids_in_use, stale = set(map(str, image_ids.values())), []
        for entry in self.entries() if has_manifest else self._entries_of_listing(sources):
            if digest := sources.get(entry["source"]):
                if change or not self._is_current(entry, digest(), image_ids):
                    stale.append(entry if not has_manifest else {"name": entry["name"]})
            elif not any(file.exists() for file in self._files_of(entry, with_listings=True)):
                stale.append({"name": entry["name"]})
            elif change:
                cause = _describe_change(earlier, self._origin)
                raise InputError(
                    f"{self.path}: holds {entry['name']}, which was predicted {cause}. "
                    "Two predictions are never mixed: change --out, or give all its pictures again"
                )
            elif "image" in entry and str(entry["image"]["id"]) in ids_in_use:
                raise InputError(
                    f"{self.path}: holds {entry['name']}, whose image id {entry['image']['id']} "
                    "is that of another picture now. Change --out"
                )
        if change and stale:
            logger.info(f"Replacing what was predicted {_describe_change(earlier, self._origin)}")
        for entry in stale:
            if has_manifest:
                self._entry_file(entry["name"]).replace(self._entry_file(entry["name"], PENDING))
            else:
                write_json(self._entry_file(entry["name"], PENDING), entry)
        write_json(self.path / MANIFEST, {**self._origin, "kinds": list(self.writers)}, indent=2)
        self.publish()
        for pending in sorted((self.path / ENTRIES).rglob(f"*{PENDING}")):
            self._roll_back(pending)

    def has(self, name: str) -> bool:
        return self._entry_file(name).is_file()

    def entry(self, name: str) -> Entry:
        return read_json(self._entry_file(name))

    def entries(self) -> Iterator[Entry]:
        return map(read_json, sorted((self.path / ENTRIES).rglob(f"*{FINISHED}")))

    def add(self, item: Labelled, source: str, digest: str) -> None:
        entry = item.entry() | {"source": source, "digest": digest, "files": {}}
        contents = {}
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
            if writer.listing:
                with replacing(self.path / writer.listing) as file:
                    for text in writer.list_all(partial(self._listed, kind)):
                        file.write(text.encode(errors="backslashreplace"))

    def _listed(self, kind: str) -> Iterator[Entry]:
        for entry in self.entries():
            files = entry["files"].get(kind) if "image" in entry else None
            if files is not None and all((self.path / name).exists() for name in files):
                yield entry

    def _is_current(self, entry: Entry, digest: str, image_ids: Mapping[str, int | str]) -> bool:
        id = entry["image"]["id"] if "image" in entry else entry["name"]
        return (
            entry["digest"] == digest
            and id == image_ids.get(entry["name"], entry["name"])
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
    with suppress(OSError):  # other files are in it
        file.parent.rmdir()


def _describe_change(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    if not earlier:
        return "by a model that it does not record"
    if earlier["classes"] != now["classes"]:
        return "in other classes"
    return "by another model, or with other settings"
