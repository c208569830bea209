"""Bounds on what users bring and peers send. docs/limits.md says what happens past each."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

# --- Models and the graph tools

# Protobuf's own bound. External weights do not count.
MAX_ONNX_BYTES = 2 * GIB - 1
# If, Loop and Scan bodies in one another. Protobuf itself stops at about 30.
MAX_BODY_DEPTH = 24
MAX_FUNCTION_DEPTH = 64
# What a model's calls of local functions expand to.
MAX_INLINED_NODES = 500_000
MAX_SYNTHETIC_ELEMENTS = 2**28
# Made-up inputs can keep a Loop going for ever.
MAX_CHECK_SECONDS = 600
# Both models' answers to them are held in memory.
MAX_SIMPLIFY_SAMPLES = 64
MAX_SPLIT_PARTS = 1000
MAX_EDIT_BATCH = 65536
# A flatbuffer holds 2 GiB, and onnx2tf splits a model into several files from half of that.
MAX_TFLITE_WEIGHT_BYTES = GIB

# --- Builds

MAX_SAMPLES = 10_000
MAX_SAMPLE_BYTES = GIB
# Above a medium-format camera's 151 million, and under Pillow's own bound.
MAX_IMAGE_PIXELS = 160_000_000
# As in JPEG. Resizing takes memory by the length of a side.
MAX_IMAGE_SIDE = 65_535
MAX_TEXT_FILE_BYTES = 16 * MIB
# Class names that are spelt in YAML, or as a Python list or dict.
MAX_NAMES_DOCUMENT_BYTES = MIB
MAX_TRIALS = 1000
MAX_CACHE_BYTES = 8 * GIB

# --- Bundles

MAX_FILE_BYTES = 64 * GIB
MAX_BUNDLE_FILES = 256
MAX_ZIP_INDEX_BYTES = MIB
MAX_MANIFEST_BYTES = 16 * MIB
MAX_GOLDEN_BYTES = 512 * MIB
MAX_GOLDEN_SAMPLES = 64
# The names, types and shapes of one sample's tensors.
MAX_TENSOR_HEADER_BYTES = MIB
MAX_DELTA_SPANS = 65536

# --- Devices and the fleet

MAX_MODELS_PER_DEVICE = 32
# The removals that a device keeps on disk, so that no old entry brings a model back.
MAX_REMOVED_NAMES = 102_400
# In a device's desired state, and among the standing orders.
MAX_LISTED_REMOVALS = 64
MAX_TAGS = 32
MAX_TAG_CHARACTERS = 128
MAX_REASON_CHARACTERS = 600
# Keys and join tokens in the key list, which travels in every device's desired state.
MAX_LIVE_KEYS = 64
MAX_REVOKED_KEYS = 32
# Clones that one roll call takes.
MAX_APPLICANTS = 10_000
MAX_LATENCY_POINTS = 1000
MAX_HANDOVERS = 16
# The hub's revocation list must fit a message.
MAX_REVOKED_LOGINS = 4000

# --- MQTT

# AWS IoT, the tightest of the stock brokers, takes 128 KiB.
MAX_MESSAGE_BYTES = 120 * KIB
PIECE_BYTES = 64 * KIB
PIECES_IN_FLIGHT = 8
# Of a version's catalog, and of one file's list of piece hashes.
MAX_CATALOG_BYTES = 32 * MIB
MAX_QUEUED_MESSAGES = 256
MAX_INBOX_BYTES = 16 * MIB
# What a device takes on each topic, besides the pieces that it asked for. A message counts once
# more for every MESSAGE_COUNT_BYTES that it holds.
MAX_MESSAGES_PER_SECOND = 25
MAX_MESSAGE_BURST = 250
MESSAGE_COUNT_BYTES = 8 * KIB

# --- Shared serving

MAX_SOCKET_MESSAGE_BYTES = 64 * KIB
MAX_SHARED_TENSOR_BYTES = 512 * MIB
MAX_QUEUED_CALLS = 32
MAX_CONNECTIONS = 128
# Each model's active version, and the one before it.
MAX_WORKERS = 2 * MAX_MODELS_PER_DEVICE

# --- HTTP

MAX_HTTP_BODY_BYTES = 64 * MIB
# JSON numbers take about ten times their size once they are parsed.
MAX_HTTP_JSON_BYTES = 16 * MIB
MAX_HTTP_HEADER_BYTES = 16 * KIB
# As numpy 1 has it.
MAX_HTTP_AXES = 32
# Values that each become a Python object: of an output as JSON, or the strings of an input.
MAX_HTTP_OBJECTS = 4_000_000
# A client may pause this long, and beyond that must keep up the rate.
MAX_HTTP_PAUSE_SECONDS = 5
MIN_HTTP_BYTES_PER_SECOND = 16 * KIB
# For the rest of a body whose request was refused.
MAX_HTTP_DISCARD_SECONDS = 60
# Of all the requests that are under way.
MAX_HTTP_BUFFERED_BYTES = 128 * MIB
MAX_HTTP_CALLS_PER_MODEL = 32
MAX_HTTP_CONNECTIONS = 128
MAX_DASHBOARD_CONNECTIONS = 64

# --- `edge bench`

MAX_BENCH_SWEEP = 16
MAX_BENCH_BATCH = 4096
MAX_BENCH_SECONDS = 600
MAX_BENCH_INPUT_BYTES = GIB
# More than the largest sweep of every variant can give.
MAX_BENCH_TIMINGS = 10_000
MAX_BENCH_PANELS = 12
