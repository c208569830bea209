"""Bounds on what is stored and sent."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

MAX_FILE_BYTES = 64 * GIB
MAX_BUNDLE_FILES = 256
MAX_MANIFEST_BYTES = 16 * MIB
MAX_GOLDEN_BYTES = 512 * MIB

# AWS IoT, the tightest of the stock brokers, takes 128 KiB.
MAX_MESSAGE_BYTES = 120 * KIB
PIECE_BYTES = 64 * KIB
PIECES_IN_FLIGHT = 8
MAX_QUEUED_MESSAGES = 256
MAX_INBOX_BYTES = 16 * MIB
MAX_TEXT_FILE_BYTES = 16 * MIB

MAX_MODELS_PER_DEVICE = 32
MAX_REASON_CHARACTERS = 600

MAX_GOLDEN_SAMPLES = 64
# Of a larger set, this many samples are used, spread evenly.
MAX_SAMPLES = 10_000
MAX_TRIALS = 1000
# Of the build steps that a host keeps.
MAX_CACHE_BYTES = 8 * GIB

MAX_DELTA_SPANS = 65536

MAX_BENCH_SWEEP = 16
MAX_BENCH_BATCH = 4096
MAX_BENCH_SECONDS = 600
MAX_BENCH_INPUT_BYTES = GIB

MAX_HTTP_BODY_BYTES = 64 * MIB
# Of all the requests that are under way.
MAX_HTTP_BUFFERED_BYTES = 128 * MIB
# JSON numbers take about ten times their size once they are parsed.
MAX_HTTP_JSON_BYTES = 16 * MIB
MAX_HTTP_HEADER_BYTES = 16 * KIB
MAX_HTTP_CONNECTIONS = 128
MAX_HTTP_CALLS_PER_MODEL = 32

# Shared serving: a message on the socket, one call's inputs or outputs, and a worker's load.
MAX_SOCKET_MESSAGE_BYTES = 64 * KIB
MAX_SHARED_TENSOR_BYTES = 512 * MIB
MAX_QUEUED_CALLS = 32
MAX_CONNECTIONS = 128
