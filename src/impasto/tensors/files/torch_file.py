"""What both formats of `torch.save` share: a pickle that describes tensors as views of storages kept outside it."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from impasto.errors import ModelError
from impasto.tensors.files.pickles import MAX_KEY_LENGTH, MAX_NESTING, Name, Object, PickleError, Reference
from impasto.tensors.files.storage_types import ITEM_BYTES
from impasto.tensors.files.tensor_file import MAX_TENSORS, FileTensor, TensorFile, are_counts, is_shape

MAX_PICKLE_BYTES = 16_000_000  # a tensor takes about 200

FindStorage = Callable[[str], tuple[int, int] | None]  # from its name to its offset in the file and its bytes

_TYPES = {
    **{"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"},
    **{"LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8", "ByteStorage": "U8"},
    **{"BoolStorage": "BOOL", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_WRAPPERS = ("state_dict", "params_ema", "params")  # where trainers put the weights, beside their own records
_PLAIN, _TYPED = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


class TorchFile(TensorFile):
    """A pickled file. Tensors in nested dicts are named `outer/inner`. All else in the pickle is passed over."""

    def _tensors(self, root: Any, find: FindStorage) -> dict[str, FileTensor]:
        found = _weights(root)
        self._check_count(len(found))
        return {key: self._tensor(key, call, find) for key, call in found.items()}

    def _big_endian(self) -> ModelError:
        return ModelError(f"{self.path.name} is big-endian, which is not supported. Use its .safetensors version.")

    def _tensor(self, key: str, call: Object, find: FindStorage) -> FileTensor:
        match call.arguments:
            case (
                Reference(("storage", Name(kind), str(storage), _, _, *view)),
                first,
                tuple(shape),
                tuple(strides),
                *rest,
            ):
                place = find(storage[:100]) if view in ([], [None]) else None  # views of storages ended with 0.4
            case _:
                raise self._senseless(key)
        match call.maker == _TYPED, rest:  # one more argument would mark a view as negated or conjugated
            case (False, [_, _]) | (True, [_, _, Name()]):
                kind = rest[2].text if rest[2:] else kind
            case _:
                raise self._senseless(key)
        if not (place and is_shape(shape) and len(strides) == len(shape) and are_counts(first, *strides)):
            raise self._senseless(key)
        tensor = FileTensor(self, key, stored_type(kind), shape, place[0], first, strides)
        item_bytes = ITEM_BYTES.get(tensor.stored, 1)
        # A stride of zero repeats elements, so a view can be far larger than its storage.
        if tensor.size and ((first + tensor.span) * item_bytes > place[1] or tensor.size > self.size):
            raise self._senseless(key)
        return tensor


def stored_type(name: str) -> str:
    """The stored type that a storage's class or a dtype stands for."""
    last = name[-100:].rpartition(".")[2]
    return _TYPES.get(last, last)


def _weights(root: Any) -> dict[str, Object]:
    top = root.items if isinstance(root, Object) else {}
    for candidate in (*map(top.get, _WRAPPERS), root):
        if found := dict(islice(_tensors_in(candidate, "", set(), 0), MAX_TENSORS + 1)):
            return found
    return {}


def _tensors_in(value: Any, prefix: str, seen: set[Object], depth: int) -> Iterator[tuple[str, Object]]:
    match value:
        case Object("torch.nn.modules.container.ParameterDict", state=Object(items={"_parameters": parameters})):
            value = parameters
    if not isinstance(value, Object) or value in seen or len(prefix) > MAX_KEY_LENGTH:
        return
    if depth == MAX_NESTING:
        raise PickleError(f"is nested deeper than the limit of {MAX_NESTING}")
    seen.add(value)
    for key, item in value.items.items():
        if call := _tensor_call(item):
            yield prefix + key, call
        else:
            yield from _tensors_in(item, f"{prefix}{key}/", seen, depth + 1)


def _tensor_call(value: Any) -> Object | None:
    match value:
        case Object(maker, (tensor, *_)) if maker in _PARAMETERS:
            value = tensor
        case Object("torch._tensor._rebuild_from_type_v2", (Name(maker), _, arguments, _)):  # it had attributes
            value = Object(maker, arguments)
    return value if isinstance(value, Object) and value.maker in (_PLAIN, _TYPED) else None
