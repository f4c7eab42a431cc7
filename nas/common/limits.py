"""Bounds on input, far above real use, so that a mistake is refused at once instead of filling memory."""

CONFIG_BYTES = 2**20
GENOTYPE_BYTES = 64 * 2**20  # a genotype may sit in a long search log
TIMINGS_BYTES = 64 * 2**20
NESTING = 32
YAML_VALUES = 100_000  # counted with aliases expanded
NODES = 32
CELLS = 1000
STAGES = 16  # of a stack
DEPTH = 64  # of each
CHANNELS = 8192
IMAGE_SIDE = 4096  # of the network's input
IMAGE_PIXELS = 150_000_000  # of one image file
IMAGE_VALUES = 3 * IMAGE_PIXELS  # of one image, over its pages and bands
CLASSES = 1_000_000
TABLE_BYTES = 512 * 2**20
TABLE_COLUMNS = 20_000
ARRAY_BYTES = 256 * 2**30  # of an array in an .npz, unpacked
TRIALS = 100_000
COMBINATIONS = 1000  # of study.vary
