"""Writing `state.npz`. docs/formats.md describes the file."""

import contextlib
import json
import os
from pathlib import Path
from typing import IO, Any

import numpy as np

from orbit_lite import _arrays, _files, _nest, _state
from orbit_lite.checkpoint._encoding import Encoder
from orbit_lite.errors import InvalidTypeError, UnsupportedFileError

FORMAT = 1
STATE_FILE = "state.npz"
MANIFEST = "manifest.json"
# A further member, in the copy of the best checkpoint that `evaluate_continuously` keeps.
SCORE = "score.json"
MAX_MANIFEST_BYTES = 128 * 2**20
RESERVED = "_controller"
CHUNK_BYTES = 2**20


class Contents:
    """The state of a graph, ready to be written. It shares the objects' memory until detached."""

    def __init__(self, graph: _state.Group, result: Any = None) -> None:
        # Facts about the checkpoint, as plain JSON: they are not state, and have no paths.
        self.notes: dict[str, Any] = {}
        encoder = Encoder()
        self._nodes = _encode_graph(graph, encoder)
        self._result = encoder.encode(result, (RESERVED, "result"))
        self._arrays = encoder.arrays
        self._dtypes = {name: _arrays.owner(a).dtype_name(a) for name, a in self._arrays.items()}

    def detach(self) -> None:
        """Copies the arrays to the host, so that training may go on while they are written."""
        for name, array in self._arrays.items():
            self._arrays[name] = _arrays.owner(array).to_bits(array).copy(order="K")

    def write_zip(self, file: IO[bytes]) -> None:
        import zipfile  # Slow to import, and a run may never need it.

        manifest = json.dumps(
            {
                "format": FORMAT,
                "notes": self.notes,
                "result": self._result,
                "dtypes": self._dtypes,
                "nodes": self._nodes,
            },
            allow_nan=False,
            separators=(",", ":"),
        )
        if len(manifest) > MAX_MANIFEST_BYTES:
            raise UnsupportedFileError(
                f"Cannot save: the state's names and Python values take {len(manifest)} bytes, and "
                f"the limit is {MAX_MANIFEST_BYTES}. Keep long lists as arrays."
            )
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in self._arrays.items():
                info = zipfile.ZipInfo(f"{name}.npy")
                bits = _arrays.owner(array).to_bits(array)
                info.file_size = bits.nbytes  # Decides whether the member needs zip64.
                with archive.open(info, "w") as member:
                    _write_array(member, bits)
            archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)

    def publish(self, folder: Path) -> None:
        """Creates the checkpoint `folder`, or replaces its state, by one rename."""
        with _files.explained(f"save {folder}"):
            if folder.is_dir():
                with _files.replacing(folder / STATE_FILE) as file:
                    self.write_zip(file)
            else:
                self._create(folder)

    def _create(self, folder: Path) -> None:
        _files.make_folder(folder.parent)
        temporary = _files.temporary_in(folder.parent)
        try:
            temporary.mkdir()
            with _files.new_synced_file(temporary / STATE_FILE) as file:
                self.write_zip(file)
            _files.sync(temporary)
            os.rename(temporary, folder)
        except BaseException:
            with contextlib.suppress(OSError):
                (temporary / STATE_FILE).unlink(missing_ok=True)
                temporary.rmdir()
            raise
        _files.sync(folder.parent)


def _encode_graph(root: _state.Group, encoder: Encoder) -> list[Any]:
    """Lists the nodes. A group names its children by their places in the list."""
    places: dict[_state.Node, int] = {root: 0}
    queue: list[tuple[_nest.Path, _state.Node]] = [((), root)]
    nodes: list[Any] = []
    for path, node in queue:
        if isinstance(node, _state.Slot):
            try:
                state = node.read()
            except InvalidTypeError as error:
                raise InvalidTypeError(
                    f"Cannot save '{_nest.format_path(path)}': {error}."
                ) from error
            nodes.append({"value": encoder.encode(state, path)})
            continue
        for key, child in node.children.items():
            if child not in places:
                places[child] = len(queue)
                queue.append(((*path, key), child))
        nodes.append({"group": [[key, places[child]] for key, child in node.children.items()]})
    return nodes


def _write_array(member: IO[bytes], array: _arrays.Array) -> None:
    header = np.lib.format.header_data_from_array_1_0(array)
    np.lib.format.write_array_header_1_0(member, header)
    if not array.nbytes:
        return
    in_order = array.T if header["fortran_order"] else array
    # Piece by piece, so that an array with gaps needs no whole copy.
    flat = in_order.reshape(-1) if in_order.flags.c_contiguous else in_order.flat
    step = max(1, CHUNK_BYTES // array.itemsize)
    for start in range(0, array.size, step):
        member.write(flat[start : start + step].view(np.uint8).data)
