"""Writing images in the forms that people have them in, and training on them as briefly as can be."""

import io
import json
import tarfile
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

import nas

BRIEF = (
    *("device=cpu", "runtime.workers=0", "model.family=resnet_cifar", "model.depth=8", "model.width=0.5"),
    *("train.epochs=1", "train.batch_size=16", "train.test_every=0"),
)
LEARN = (*BRIEF, "train.epochs=12", "train.label_smoothing=0")
CLASSES = ["across", "down", "plain"]


def train_on(cli, root, *changes, status=0, out=None):
    """`nas train`. Returns what it printed, and what it stored of the data."""
    out = out or root.parent / f"run-{len(list(root.parent.glob('run-*')))}"
    output = cli("train", "folder", *BRIEF, f"data.root={root}", *changes, "--out", out, status=status)
    if status:
        return SimpleNamespace(said=output.err)
    facts, data = json.loads((out / "data.json").read_text()), nas.load_config(out).data
    return SimpleNamespace(said=output.err, run=out, result=json.loads(output.out), data=data, **facts)


def stripes(count, seed=0, size=12):
    """Values from 0 to 1, and labels: stripes across, stripes down, or none, under noise."""
    draw, labels = np.random.RandomState(seed), np.arange(count) * 3 // count
    across = np.broadcast_to((np.arange(size) // 2 % 2)[:, None], (size, size))
    patterns = np.stack([across, across.T, np.full_like(across, 0.5, float)])
    values = 0.5 * patterns[labels] + 0.5 * draw.rand(count, size, size)
    return (values - values.min()) / (values.max() - values.min()), labels


def coloured(values):
    return (np.stack([values, values**2, 1 - values], -1) * 255).round().astype(np.uint8)


def encoded(pixels, format="PNG"):
    Image.fromarray(pixels).save(content := io.BytesIO(), format)
    return content.getvalue()


def save_image(path, pixels):
    Image.fromarray(pixels).save(path)


def write_folders(root, splits, suffix=".png", save=save_image):
    """`splits` maps each name to (images, labels)."""
    for split, (images, labels) in splits.items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder := root / split / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            save(folder / f"{number:03}{suffix}", image)
    return root


def write_table(root, splits):
    (root / "images").mkdir(parents=True)
    lines = ["id,label,split"]
    for split, (images, labels) in splits.items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            save_image(root / "images" / f"{split}{number:03}.png", image)
            lines.append(f"{split}{number:03},{CLASSES[label]},{split}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


def write_npz(root, splits):
    root.mkdir(parents=True, exist_ok=True)
    arrays = {f"{split}_images": images for split, (images, _) in splits.items()}
    arrays |= {f"{split}_labels": np.array(CLASSES)[labels] for split, (_, labels) in splits.items()}
    np.savez(root / "data.npz", **arrays)
    return root / "data.npz"


def write_parquet(root, splits, names=CLASSES, shards=2):
    (root / "data").mkdir(parents=True)
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    for split, (images, labels) in splits.items():
        for shard, rows in enumerate(np.array_split(np.arange(len(labels)), shards)):
            columns = {"image": [{"bytes": encoded(images[row]), "path": None} for row in rows], "label": labels[rows]}
            table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
            pyarrow.parquet.write_table(table, root / "data" / f"{split}-{shard:05}-of-{shards:05}.parquet")
    return root


def write_tar(path, files):
    """`files` maps each name to its content."""
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def tar_folders(root, splits):
    folder = write_folders(root / "unpacked", splits)
    return write_tar(root / "all.tar", {f"./x/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*.png")})
