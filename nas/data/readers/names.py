"""What the names of folders, files, arrays and columns say about them."""

import re
import unicodedata
from functools import lru_cache

UNLABELLED = "unlabelled"

_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+")
_ROLE = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<test>test(?:ing)?)"
    r"|(?P<validation>val|valid|validation|dev|eval|evaluation|holdout)"
    r"|(?P<unlabelled>pred|predict|predictions?|inference|unlabell?ed))(?:set|data|images|imgs|labels)?"
)
_USUAL = {"train", "training", "test", "testing", "val", "valid", "validation"}
_PICTURES = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "masks", "jpg", "jpeg", "png"}
_CONTAINERS = {"data", "dataset", "set", "part", "batch", "fold", "shard", "chunk", "split", "files", "ilsvrc", "v"}
_SIDECARS = re.compile(
    r"annotations?|labels?|meta|metadata|splits?|lists?|docs?|documentation|notes|code|src|scripts?|notebooks?"
    r"|logs?|runs?|models?|checkpoints?|results?|outputs?|cache|pycache|venv|devkit|sets|info|csv|xml|json"
)


def words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL.sub(" ", name).lower())


@lru_cache(maxsize=4096)
def role(name: str) -> str | None:
    """The split that a name speaks of, or `UNLABELLED`: `seg_train` is "train"."""
    found = {match.lastgroup for word in {*words(name), name.lower()} if (match := _ROLE.fullmatch(word))}
    return "train" if found == {"train", "validation"} else found.pop() if len(found) == 1 else None


def is_usual_split(name: str) -> bool:
    return name.lower() in _USUAL


def without_role(name: str) -> list[str]:
    return [] if _ROLE.fullmatch(name.lower()) else [word for word in words(name) if not _ROLE.fullmatch(word)]


def is_only_a_split(name: str) -> bool:
    """`test_images` is, and `test_tube` is not."""
    return role(name) is not None and set(without_role(name)) <= _PICTURES | _CONTAINERS


def is_container(name: str) -> bool:
    """Such as `images` or `part_2`, which say nothing of what is in the pictures."""
    return bool(words(name)) and set(words(name)) <= _PICTURES | _CONTAINERS


def is_masks(name: str) -> bool:
    return bool(re.fullmatch(r"masks?|annotations?|labels?|segmentations?|gt|groundtruth", "".join(words(name))))


def says_labels(name: str) -> bool:
    return not {"label", "labels", "truth", "groundtruth", "gt", "solution"}.isdisjoint(words(name))


def is_sidecar(name: str) -> bool:
    """Whether a folder is named as one that comes along with images, and holds none."""
    return any(_SIDECARS.fullmatch(word) for word in words(name))


def is_submission(name: str) -> bool:
    return bool(re.search(r"submission|submit|(sample|example)[\W_]?(solution|output|pred|answer)", name.lower()))


def composed(text: str) -> str:
    """macOS and Linux spell accents differently."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)
