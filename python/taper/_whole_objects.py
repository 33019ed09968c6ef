"""The files that `taper.save` writes for objects that PyTorch's format cannot hold as data, such as modules.

Such a file is an ordinary pickle, which `pickle.load` opens. It starts with a mark that has the version, and
ends with a CRC-32 that `pickle.load` never reaches.

`taper.load` reads it with a restricted unpickler. That imports nothing, and calls only the makers of plain
data listed here, and the classes that the caller has named to `serialization.safe_globals`.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import enum
import functools
import io
import pathlib
import pickle
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from . import _C, _pickling, _subclasses, _support, serialization
from .nn import _hooks, parameter

_MARK = pickle.PROTO + b"\x05" + pickle.SHORT_BINUNICODE + b"\x0ctaper.save 1" + pickle.POP
_CHECKSUM_SIZE = 4
_OPCODES: dict[int, Any] = pickle._Unpickler.dispatch  # What each does without restrictions.


def rebuild_array(contents: bytes, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
    """Makes a NumPy array or scalar. Unlike NumPy's own way, this cannot make Python objects out of bytes."""
    import numpy as np

    array = np.frombuffer(contents, np.dtype(str(dtype))).reshape(shape).copy()
    return array[()] if is_scalar else array


def _reduce_array(obj: Any) -> Any:
    np = sys.modules.get("numpy")
    if np is None or not (type(obj) is np.ndarray or isinstance(obj, np.generic)):
        return NotImplemented
    if obj.dtype.kind not in "biufcmMSU" or obj.dtype.itemsize == 0:
        return NotImplemented
    return rebuild_array, (obj.tobytes(), obj.dtype.str, obj.shape, isinstance(obj, np.generic))


class _ChecksummedFile:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self.checksum = 0

    def write(self, data: Any) -> None:
        piece = bytes(data)
        self.checksum = zlib.crc32(piece, self.checksum)
        self._write(piece)


def dump(obj: Any, write: Callable[[bytes], None], pickle_module: Any) -> None:
    """Writes the file. `pickle_module` may be another implementation, such as dill."""

    class Pickler((pickle_module or pickle).Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            reduced = _reduce_array(obj)
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited and reduced is NotImplemented else reduced

    file = _ChecksummedFile(write)
    file.write(_MARK)
    Pickler(file, 5).dump(obj)
    write(file.checksum.to_bytes(_CHECKSUM_SIZE, "little"))


# What a file may call. Each makes a value from its arguments, and has no other effect.
_MAKERS_OF_DATA: tuple[Any, ...] = (
    *(complex, dict, float, int, list, set, slice),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath),
    *(argparse.Namespace, types.SimpleNamespace, rebuild_array),
    *(_C.Size, _C.dtype, _C.layout, _C.memory_format, _support.device, _support.rebuild_named_tuple),
    *(_C.Tensor, _subclasses.Parameter, parameter.Buffer),
    *(parameter.UninitializedBuffer, parameter.UninitializedParameter, _hooks.Event, _hooks.Hook),
    *(_pickling.rebuild_storage, _pickling.rebuild_tensor, _pickling.rebuild_tensor_of_class),
    *(_pickling.rebuild_generator, _pickling.rebuild_program, _pickling.rebuild_operator),
    _pickling.rebuild_sparse,
)


def _named(item: Any) -> tuple[str, Any]:
    return (item[1], item[0]) if isinstance(item, tuple) else (f"{item.__module__}.{item.__qualname__}", item)


class _RestrictedUnpickler(pickle._Unpickler):
    """The unpickler that is written in Python, whose opcodes can be checked one by one."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(_OPCODES)

    def __init__(self, file: io.BytesIO, name: str, device: str) -> None:
        super().__init__(file)
        self._name = name
        self._device = device
        self._tuples: dict[int, tuple[Any, int, int]] = {}  # By id: each tuple, its depth and its size.
        self._allowed = dict(map(_named, (*_MAKERS_OF_DATA, *serialization.get_safe_globals())))

    def _refuse(self, what: str) -> NoReturn:
        source = "file" if self._name == "the file object" else f"open({self._name!r}, 'rb')"
        raise _C.Error(
            f"{self._name}: it needs {what}, and taper.load runs no code. If you trust the file, open it "
            f"with Python's pickle.load({source}). Or name its classes to taper.serialization.safe_globals, "
            "or save a state_dict() in place of the whole object"
        )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            self._refuse(f"{module}.{name}")
        return self._allowed[f"{module}.{name}"]

    def _check_callee(self, callee: Any) -> None:
        is_class = isinstance(callee, type) and any(callee is item for item in self._allowed.values())
        if not is_class and not any(callee is maker for maker in _MAKERS_OF_DATA):
            self._refuse(f"a call of {getattr(callee, '__qualname__', type(callee).__name__)}")

    def _call(self) -> None:
        callee, args = self.stack[-2:]
        self._check_callee(callee)
        if callee is _pickling.rebuild_storage:
            args = args[0], self._device
        elif callee is _pickling.rebuild_program:
            args = ({**args[0], "device": self._device},)
        elif callee is collections.defaultdict and args and args[0] is not None:
            self._check_callee(args[0])
        self.stack[-2:] = [callee(*args)]

    def _set_state(self) -> None:
        """Only an object that the file has made may be given attributes, and nothing that the
        process shares.
        """
        kind = type(self.stack[-2])
        if issubclass(kind, enum.Enum) or not any(
            kind is item for item in (_C.Program, *self._allowed.values())
        ):
            self._refuse(f"to change a {kind.__name__}")
        _OPCODES[pickle.BUILD[0]](self)

    def _make_tuple(self, opcode: int) -> None:
        """Hashing a tuple visits all that it holds, so a deep or much shared one could crash or hang."""
        _OPCODES[opcode](self)
        made = self.stack[-1]
        inner = [self._tuples[id(item)] for item in made if id(item) in self._tuples]
        depth = 1 + max((entry[1] for entry in inner), default=0)
        size = len(made) + sum(entry[2] for entry in inner)
        for limit, value in (("nesting", depth), ("pickle_values", size)):
            if value > _C.get_limit(limit):
                raise _C.Error(
                    f"{self._name}: a tuple exceeds the limit {limit!r}, which set_limit can raise"
                )
        self._tuples[id(made)] = made, depth, size

    def _refuse_opcode(self) -> None:
        self._refuse("an instruction that taper.save does not write")

    dispatch.update({pickle.REDUCE[0]: _call, pickle.BUILD[0]: _set_state})
    for _opcode in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[_opcode] = functools.partial(_make_tuple, opcode=_opcode)
    dispatch.update(
        dict.fromkeys(pickle.INST + pickle.OBJ + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_opcode)
    )


def load(contents: bytes, name: str, device: str) -> Any:
    """Reads the file, and puts its tensors on `device`."""
    if not contents.startswith(_MARK):
        raise _C.Error(f"{name}: the file is from a newer Taper")
    checksum = zlib.crc32(memoryview(contents)[:-_CHECKSUM_SIZE])
    if checksum.to_bytes(_CHECKSUM_SIZE, "little") != contents[-_CHECKSUM_SIZE:]:
        raise _C.Error(f"{name}: the file does not match its checksum. It is damaged, cut short or added to")
    try:
        return _RestrictedUnpickler(io.BytesIO(contents), name, device).load()
    except (_C.Error, MemoryError):
        raise
    except Exception as error:
        raise _C.Error(f"{name}: its objects cannot be restored: {error!r}") from error
