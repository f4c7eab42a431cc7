"""`nas import`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nas.common.files import PathLike
from nas.config import Config, Overrides
from nas.data.catalog import NAMED_SETS, with_facts
from nas.data.cifar import CIFAR10_CLASSES, RELEASES, cifar_folder
from nas.data.opening import open_data
from nas.errors import InputError
from nas.experiment.settings import choose_genotype, prepare_config
from nas.genotype import Genotype
from nas.reporting.diagram import try_to_render_cells
from nas.reporting.page import write_report
from nas.spaces.darts.derived import DerivedNetwork
from nas.spaces.darts.original_checkpoints import fill_network, read_dimensions, read_weights
from nas.spaces.darts.skeleton import Dimensions
from nas.spaces.darts.space import DartsSpace
from nas.spaces.families import space_of
from nas.spaces.genotypes import GenotypeSource
from nas.store.checkpoints import WEIGHTS, Position, write_checkpoint
from nas.store.outputs import check_run_apart_from_data
from nas.store.run_folder import RunFolder

log = logging.getLogger("nas")


def import_checkpoint(
    checkpoint: PathLike, overrides: Overrides = (), *, genotype: GenotypeSource, out: PathLike | None = None
) -> dict[str, Any]:
    """Make a run folder from weights that the original scripts saved. No code in the file is run.

    The data set is guessed from the stem and the classes; overrides such as `data.name` and `data.root`
    correct the guess, and with `data.root` the classes get their names.
    """
    path = Path(checkpoint).expanduser()
    weights = read_weights(path)
    sizes = read_dimensions(weights, path)
    config, classes = _config(sizes, overrides, path)
    cells = choose_genotype(space := space_of(config), genotype)
    assert isinstance(cells, Genotype)
    network = DerivedNetwork(sizes, cells)
    fill_network(network, weights, path)

    folder = RunFolder.named(out, path.stem)
    check_run_apart_from_data(folder, config.data)
    with folder.claimed():
        if folder.stages_begun():
            raise InputError(f"{folder.path} already holds a run. Choose another --out.")
        folder.write_config(config, has_genotype=True)
        folder.write("data.json", {"classes": classes or list(map(str, range(sizes.classes))), "unnamed": not classes})
        cells.save(folder.genotype_file)
        state = {WEIGHTS + name: tensor for name, tensor in network.state_dict().items()}
        write_checkpoint(folder.checkpoint("train"), state, Position(finished=True))
        folder.write("result.json", asdict(space.cost(cells)) | {"imported_from": path.name})
        try_to_render_cells(cells, folder.path / "cells")
        write_report(folder, folder.path / "report.html")
    log.info(
        f"Imported {sizes.cells} cells of {sizes.channels} channels, with the {sizes.stem} stem and "
        f"{sizes.classes} classes. Its data is taken to be '{config.data.name}', of size {config.data.image_size}, "
        f"with mean {config.data.mean} and std {config.data.std}. Shapes cannot show that the genotype's inputs "
        "and pools are the right ones: check the accuracy with `nas evaluate`."
    )
    return folder.read("result.json") | {"run": str(folder.path)}


def _config(sizes: Dimensions, overrides: Overrides, path: Path) -> tuple[Config, list[str]]:
    """The run's config, and its class names if they can be known."""
    model = {key: getattr(sizes, key) for key in ("channels", "cells", "stem", "circular_layout")}
    data = {"name": "custom", "classes": sizes.classes, "channels": sizes.image_channels}
    try:
        config = prepare_config({"data": data, "model": model}, overrides)
    except InputError as error:
        raise InputError(f"Cannot import {path}. {error}") from None
    name: str = config.data.name
    root = Path(config.data.root).expanduser().absolute() if config.data.root else None
    nearest = "imagenet" if sizes.stem == "large" else "cifar100" if sizes.classes == 100 else "cifar10"
    if name == "custom":  # not given
        fits = (NAMED_SETS[nearest]["classes"], NAMED_SETS[nearest]["channels"]) == (
            sizes.classes,
            sizes.image_channels,
        )
        name = nearest if fits and not (root and nearest in RELEASES and not cifar_folder(nearest, root)) else "folder"
    elif name in NAMED_SETS and name != "imagenet" and NAMED_SETS[name]["classes"] != sizes.classes:
        raise InputError(f"{path} has {sizes.classes} classes, which {name} has not. Set data.name=folder.")
    config = config.updated({"data.name": name, "data.root": str(root) if root else None})
    config = with_facts(config, NAMED_SETS.get(name, NAMED_SETS[nearest]))
    space = space_of(config)
    if not isinstance(space, DartsSpace) or space.dimensions(config.model) != sizes:
        raise InputError(f"The network's settings are read from {path}, which has {sizes}. Remove yours.")
    if name == "fashion_mnist" or (root and (name not in RELEASES or cifar_folder(name, root))):
        return config, open_data(config, torch.device("cpu"))[1].classes
    return config, list(CIFAR10_CLASSES) if name == "cifar10" else []
