import pytest

from nas.errors import InputError
from nas.layers import LAYOUTS, sample_points
from nas.reporting.kernel_points import draw_kernel_points, kernel_points_figure


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_dots_are_the_points_that_the_layer_samples(layout):
    for panel, size in zip(kernel_points_figure(layout, (3, 5, 7)).axes, (3, 5, 7), strict=True):
        [dots] = [marks for marks in panel.collections if marks.get_label().startswith("circular")]
        assert dots.get_offsets().tolist() == sample_points(size, layout).flip(1).tolist()


@pytest.mark.parametrize(("name", "mark"), [("k.PNG", b"\x89PNG"), ("k.svg", b"<svg"), ("k.pdf", b"%PDF")])
def test_the_suffix_picks_the_format(tmp_path, name, mark):
    path = tmp_path / "new" / name
    assert draw_kernel_points(path, sizes=(3,)) == path
    assert mark in path.read_bytes()[:400]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("k.txt", {}, ".png, .svg, .pdf"),
        ("k.png", {"sizes": (4,)}, "odd"),
        ("k.png", {"sizes": ()}, "at least one"),
        ("k.png", {"layout": "round"}, "layout"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        draw_kernel_points(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
