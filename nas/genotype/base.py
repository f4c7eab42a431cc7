"""What the genotypes of all families have in common."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from nas.common.files import write_atomically
from nas.common.formats import GENOTYPE
from nas.errors import InputError
from nas.genotype.graphs import Graph

# The groups that the built-in ops are coloured and counted in. Reports cannot ask the registry, which needs torch.
_GROUPS = {
    "circular": ("sep_circle_conv", "dil_circle_conv", "nor_circle_conv"),
    "optimal separable": ("opt_sep_conv", "opt_dil_conv"),
    "separable": ("sep_conv",),
    "dilated": ("dil_conv",),
    "dense": ("nor_conv",),
    "pooling": ("max_pool", "avg_pool"),
}
_GROUP_OF = {f"{op}_{size}x{size}": group for group, ops in _GROUPS.items() for op in ops for size in (1, 3, 5, 7)}
_GROUP_OF |= {"skip_connect": "skip", "none": "none"}


class AnyGenotype:
    """One network of a family. Nothing about it needs torch."""

    family: str  # its `model.family`

    @property
    def text(self) -> str:
        """The one-line form, which `load_genotype` reads back."""
        raise NotImplementedError

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """None for text that is not meant as this family's."""
        raise NotImplementedError

    @classmethod
    def from_stored(cls, data: Mapping[str, Any]) -> Self | None:
        """The inverse of `to_dict`. None for another family's."""
        if data.get("family") != cls.family:
            return None
        if not isinstance(text := data.get("text"), str) or not (genotype := cls.from_text(text.strip())):
            raise InputError(f"A genotype of the {cls.family} family needs its one-line form under 'text', in quotes.")
        return genotype

    def ops_by_kind(self) -> dict[str, list[str]]:
        """The ops that it keeps, for each kind of cell. The first kind is the one in which skips are counted."""
        raise NotImplementedError

    def decision_names(self) -> list[str]:
        """A name for each row of α, in the search that finds such a genotype."""
        raise NotImplementedError

    def edges_by_node(self) -> dict[str, list[int]]:
        """The rows of α that lead into each node, and so share a softmax of β."""
        return {}

    def graphs(self) -> dict[str, Graph]:
        """A picture for each kind of cell."""
        raise NotImplementedError

    @property
    def ops(self) -> frozenset[str]:
        """The names of all its ops."""
        return frozenset(op for ops in self.ops_by_kind().values() for op in ops)

    def op_group(self, op: str) -> str:
        """The group that an op is coloured and counted in. Users' own ops are "other"."""
        return _GROUP_OF.get(op, "other")

    def to_dict(self) -> dict[str, Any]:
        return {"family": self.family, "text": self.text}

    def to_json(self, **provenance: Any) -> str:
        """The stored form. `provenance` adds keys that JSON can hold."""
        if taken := provenance.keys() & {"version", *self.to_dict()}:
            raise InputError(f"'{min(taken)}' is one of the genotype's own keys. Choose another name for it.")
        stored = GENOTYPE.stamped(self.to_dict() | provenance)
        entries = (f"  {as_json(key)}: {self._stored_value(key, value)}" for key, value in stored.items())
        return "{\n" + ",\n".join(entries) + "\n}\n"

    def described(self) -> str:
        """The stored form, always with `family` and `text`. A file is spared them, since an edit would outdate them."""
        return self.to_json(**{key: getattr(self, key) for key in ("family", "text") if key not in self.to_dict()})

    def _stored_value(self, key: str, value: Any) -> str:
        return as_json(value)

    def to_python(self) -> str:
        """The form to paste into other people's scripts."""
        return self.text

    def save(self, path: str | os.PathLike[str], **provenance: Any) -> None:
        write_atomically(Path(path).expanduser(), self.to_json(**provenance))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
