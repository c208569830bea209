"""The limits on what users bring and peers send. docs/reference/limits.md is made from this file.

The docstring below each limit says what it limits. A second paragraph says what happens past the
limit, unless the input is simply refused.
"""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

# --- Models and the graph tools

# This is Protobuf's own limit.
MAX_ONNX_BYTES = 2 * GIB - 1
"""The size of an ONNX file without its external weights, or of the constants that its local
functions expand to.
"""

# Protobuf itself stops at about 30.
MAX_BODY_DEPTH = 24
"""The depth of If, Loop and Scan bodies inside one another."""

MAX_FUNCTION_DEPTH = 64
"""The depth of local functions that call one another. None may call itself."""

MAX_INLINED_NODES = 500_000
"""The nodes that a model's calls of local functions expand to."""

MAX_SYNTHETIC_ELEMENTS = 2**28
"""The elements of one synthetic input."""

# Synthetic inputs can keep a Loop going for ever.
MAX_CHECK_SECONDS = 600
"""The time for one run in the check of `edge simplify` or `edge edit`.

The command fails.
"""

# Both models' answers to them are held in memory.
MAX_SIMPLIFY_SAMPLES = 64
"""The samples that `edge simplify` compares.

That many are used, spread evenly. Sequences are cut short instead.
"""

MAX_GROWING_STEPS = 512
"""The samples of a model whose state grows with each step, as a decoder's cache does.

The first ones are used.
"""

MAX_SPLIT_PARTS = 1000
"""The parts that `edge split` makes."""

MAX_EDIT_BATCH = 65536
"""The batch size of `edge edit --batch`."""

# A flatbuffer holds 2 GiB, and onnx2tf splits a model into several files from half of that.
MAX_TFLITE_WEIGHT_BYTES = GIB
"""The weights of a model that is converted to TFLite."""


# --- Builds

MAX_SAMPLES = 10_000
"""The number of samples.

That many are used, spread evenly.
"""

MAX_COMPARED_VERSIONS = 5
"""The running versions that a deployment is compared with.

The most widespread are compared, and the output names the others.
"""

MAX_SAMPLE_BYTES = GIB
"""One array of one sample."""

# This is above a medium-format camera's 151 million, and under Pillow's own limit.
MAX_IMAGE_PIXELS = 160_000_000
"""The pixels in an image file."""

# JPEG has the same limit. The memory that resizing takes grows with the length of a side.
MAX_IMAGE_SIDE = 65_535
"""The width or height of an image file."""

MAX_INPUT_SIDE = 8192
"""`--image-height`, `--image-width` and `--max-side`."""

MAX_AUDIO_RATE = 768_000
"""The sample rate of sound, in Hz."""

MAX_AUDIO_CHUNK = 2**24
"""The values in one chunk of sound."""

MAX_PINNED_VALUES = 4096
"""The values of one input that `--set` pins."""

MAX_TEXT_FILE_BYTES = 16 * MIB
"""A class names file, a config or a key file."""

MAX_NAMES_DOCUMENT_BYTES = MIB
"""Class names that are written as YAML, or as a Python list or dict.

A file is refused. Names in a model's metadata stay plain metadata.
"""

MAX_CANDIDATE_BOXES = 3000
"""The boxes of one frame that enter suppression.

The best are taken.
"""

MAX_DETECTIONS = 300
"""The objects that suppression leaves in one frame.

The best are kept.
"""

MAX_TRIALS = 1000
"""The value of `--trials`."""

MAX_CACHE_BYTES = 8 * GIB
"""The cache of build steps.

The steps that were used longest ago are deleted.
"""


# --- Bundles

MAX_FILE_BYTES = 64 * GIB
"""One file of a bundle, or an unpacked `.npz`."""

MAX_BUNDLE_FILES = 256
"""The files of one model in a bundle."""

MAX_MEMBERS = 16
"""The models of one release."""

MAX_SIDE_FILES = 64
"""The side files of one release."""

MAX_SIDE_FILE_BYTES = GIB
"""One side file."""

MAX_SIDE_FILE_NAME_BYTES = 200
"""The name of a side file, in UTF-8."""

MAX_ZIP_INDEX_BYTES = MIB
"""The list of files in the zip of a bundle or an `.npz`."""

MAX_MANIFEST_BYTES = 16 * MIB
"""A manifest with its metadata and class names, or a seal."""

MAX_GOLDEN_BYTES = 512 * MIB
"""The golden inputs and their outputs."""

MAX_GOLDEN_SAMPLES = 64
"""The number of golden inputs."""

MAX_TENSOR_HEADER_BYTES = MIB
"""The names, types and shapes of one sample's tensors."""

MAX_DELTA_SPANS = 65536
"""The tensors that one delta update pairs up.

Only the largest are paired. The update is still lossless.
"""


# --- Devices and the fleet

MAX_MODELS_PER_DEVICE = 32
"""The models on one device."""

LOW_DISK_BYTES = 256 * MIB
"""The least free space on the disk of a device's store.

With less, `edge status` and `edge doctor` warn. Deployments go on while their files fit.
"""

APP_SWITCH_SECONDS = 10
"""The time that an app has to follow a new version.

The device then reports that the app runs another version.
"""

MAX_APP_VERSIONS = 8
"""The versions of one model that a device lists as run by its apps.

The others are left out.
"""

MAX_REMOVED_NAMES = 102_400
"""The removed models that a device remembers, so that no old entry brings one back.

The oldest are forgotten, and a host that missed their removal could bring them back.
"""

MAX_LISTED_REMOVALS = 64
"""The removals in a device's desired state, or among the standing orders.

A device gets the rest as it confirms these. Older standing orders are dropped.
"""

MAX_TAGS = 32
"""The tags of one device."""

MAX_TAG_CHARACTERS = 128
"""The characters in a tag's value."""

MAX_REASON_CHARACTERS = 600
"""The characters of a reason in a report or a log.

The reason is cut short.
"""

# The key list travels in every device's desired state.
MAX_LIVE_KEYS = 64
"""The keys and join tokens of a fleet."""

MAX_REVOKED_KEYS = 32
"""The revoked keys that stay listed.

An older key is refused as unknown.
"""

MAX_APPLICANTS = 10_000
"""The clones in one run of `edge device approve`.

The rest wait for the next run.
"""

METRICS_REPORT_SECONDS = 6 * 3600
"""The time for which a device may keep new counts of calls to itself.

It then saves and reports them. A host that asks gets them at once.
"""

MAX_LATENCY_POINTS = 1000
"""The latency points in the history of one device.

The oldest are deleted.
"""

KEPT_VERSIONS = 10
"""The last versions of a model, for each target, that stay when no device has them.

Older ones are deleted.
"""

NEW_VERSION_SECONDS = 24 * 3600
"""The time for which any version stays after it was stored or deployed."""

REMOVED_MODEL_SECONDS = 30 * 24 * 3600
"""The time after its last deployment for which a removed model keeps its last versions."""

MAX_BLOB_INDEX_BYTES = 64 * MIB
"""A blob store's index.

Deployments go on, but are not entered in it until `edge prune` has run.
"""

MAX_HANDOVERS = 16
"""The versions that a hub takes in at one time.

The others wait their turn.
"""

# The hub's revocation list must fit a message.
MAX_REVOKED_LOGINS = 4000
"""The logins on the hub's revocation list.

The oldest login can connect again, but has no access.
"""


# --- The history

HISTORY_DAYS = 400
"""The days for which an event is kept.

An older one is deleted, unless it says what a device ran after that, or who deployed it.
"""

MAX_EVENTS_PER_DEVICE = 5000
"""The requests to one device in the history, and also its own events.

Once there are 2% more, the oldest are deleted, except those about what the device runs now.
"""

MAX_HISTORY_VERSIONS = 10_000
"""The versions that the history lists.

The longest unused are forgotten, once no event names them.
"""

MAX_REPORTED_CHANGES = 12
"""The latest changes that a device remembers and reports.

If no host or hub hears of a change before it drops out, the history shows a gap.
"""

MAX_REPORTED_REASONS = 2
"""Those of them that keep their reasons, such as why a version was rejected.

If no host or hub hears of a change in time, the history shows it without a reason.
"""

MAX_CHANGE_REASON_CHARACTERS = 240
"""The characters of the reason for such a change.

The reason is cut short, unless the report also has it whole.
"""

# It travels in each entry, and so in each report.
MAX_ENTRY_META_BYTES = 512
"""A version's `--meta` in the history.

A value is cut to 128 characters, and the longest are left out. The bundle has them all.
"""

DEFAULT_EVENTS = 5000
"""The events in one answer of `edge history`, unless you give `--limit`.

The answer says that there are more.
"""

MAX_LISTED_EVENTS = 100_000
"""The highest `--limit` of `edge history`."""

MAX_HISTORY_BYTES = 128 * MIB
"""An answer about the history from the hub, once it is unpacked."""

# --- MQTT

# AWS IoT, the tightest of the stock brokers, takes 128 KiB.
MAX_MESSAGE_BYTES = 120 * KIB
"""One message."""

PIECE_BYTES = 64 * KIB
"""One piece of a file.

A larger file is sent as several pieces.
"""

PIECES_IN_FLIGHT = 8
"""The pieces that a device asks for at once.

The device asks for the rest as these arrive.
"""

MAX_CATALOG_BYTES = 32 * MIB
"""A version's catalog, or one file's index of pieces.

The deployment is rejected.
"""

MAX_QUEUED_MESSAGES = 256
"""The messages that wait to be sent.

The sender waits, and then drops the message.
"""

MAX_INBOX_BYTES = 16 * MIB
"""The messages that wait to be read on one connection.

Further messages are dropped.
"""

MAX_MESSAGES_PER_SECOND = 25
"""The messages to a device on one topic, apart from the pieces that it asked for.

The device logs that, unsubscribes for 1 to 30 s, and then reads the retained message again.
"""

MAX_MESSAGE_BURST = 250
"""A burst of such messages.

The limit for each second applies.
"""

MESSAGE_COUNT_BYTES = 8 * KIB
"""The size that counts as one such message.

A larger message counts as several.
"""


# --- Pipelines

# One is being prepared, one runs, and the app has the third.
MAX_PIPELINE_FRAMES = 3
"""The frames that `sdk.pipeline` has read, and that the app has not finished with.

The next frame is not read until the app asks for another result.
"""

PIPELINE_CLOSE_SECONDS = 5
"""The time for which a pipeline that is closing waits for a blocked iterator.

It logs a warning and returns. Its thread ends when the read does.
"""


# --- Models with a state

MAX_HELD_VERSIONS = 3
"""The versions of one model that stay loaded for plain calls that bring their state.

The one that was called longest ago is let go. Streams keep their versions regardless.
"""

MAX_STATE_PAUSE_SECONDS = 600
"""The time that a replaced version stays loaded after the last plain call with its state.

A later call with that state logs a warning, and over HTTP it is refused.
"""

MAX_KNOWN_STATES = 4096
"""The states from plain calls that a process recognises when they come back.

An older one goes to the version that answered last.
"""


# --- Shared serving

MAX_SOCKET_MESSAGE_BYTES = 64 * KIB
"""One message on the agent's socket."""

MAX_SHARED_TENSOR_BYTES = 512 * MIB
"""The inputs of one call, or its outputs."""

MAX_QUEUED_CALLS = 32
"""The calls that wait for one model.

The call raises `BusyError`.
"""

MAX_CONNECTIONS = 128
"""The callers of one worker, or the apps that send metrics.

A further caller gets `BusyError`. A further app's metrics are dropped.
"""

# Each model needs one for its active version, and one for the version before it.
MAX_WORKERS = 2 * MAX_MODELS_PER_DEVICE
"""The workers on one device.

The call raises `BusyError`.
"""


# --- Sampled live calls

MAX_LIVE_SAMPLE_BYTES = 32 * MIB
"""The inputs and outputs of a call that is sampled.

The call is answered as usual, and is not sampled.
"""

# Their names and shapes must fit one message.
MAX_LIVE_SAMPLE_TENSORS = 256
"""The number of those inputs and outputs.

The call is answered as usual, and is not sampled.
"""

MAX_WAITING_SAMPLES = 4
"""The samples of one kind and model that wait in an app, or the failed calls that await a replay.

Further calls are not sampled until these have gone.
"""

MAX_HELD_SAMPLES = 256
"""The samples in the agent's memory. Ordinary calls may take half of them.

Further samples are dropped.
"""

MAX_HELD_SAMPLE_BYTES = 128 * MIB
"""The size of those samples together. Ordinary calls may take half of it.

Further samples are dropped.
"""

MAX_WAITING_TASKS = 8
"""The tasks that wait for one process of the evaluator.

Further samples are dropped.
"""

MAX_SAVED_AUDITS = 32
"""The audits whose evidence a device keeps through a restart.

The oldest is forgotten.
"""

MAX_AUDIT_SKETCHES = 512
"""The inputs of one model that the audit remembers, in order to count a repeated one only once.

The oldest is forgotten.
"""

MAX_COMPARED_CLASSES = 2048
"""The classes that a comparison on live calls counts one by one.

Further classes count only in the total.
"""

MAX_REPORTED_CLASSES = 20
"""The classes whose agreement a device reports for a shadow or a canary.

Those with the fewest changed decisions are left out.
"""

MAX_CANARY_CALLS = 1000
"""The live calls that a canary replays on its previous version.

It then stops comparing, and keeps its figures.
"""

MAX_DEMOTIONS = 256
"""The demoted variants that a device remembers.

The oldest is forgotten. If its version is deployed again, it races and is audited afresh.
"""


# --- Kept and captured inputs

MAX_KEEP_REASON_CHARACTERS = 500
"""The `reason` of `keep`."""

MAX_WAITING_KEEPS = 4096
"""The kept inputs that wait in an app to be written.

`keep` returns False, and the app logs an error.
"""

MAX_WAITING_KEEP_BYTES = 256 * MIB
"""The size of those inputs together.

`keep` returns False, and the app logs an error.
"""

KEEP_EXIT_SECONDS = 60
"""How long an app that is ending goes on writing them.

The app logs how many were lost. From half of this time on, they are written without an answer.
"""

MAX_CAPTURE_BYTES = 64 * MIB
"""One capture, unpacked. A kept input may be as large as a sampled call."""

MAX_CAPTURES = 10_000
"""The captures on a device.

The oldest automatic ones are deleted. If all are kept inputs, the new one is refused.
"""

MAX_CAPTURE_FOLDER_BYTES = GIB
"""The size of those captures together.

The oldest automatic ones are deleted. If all are kept inputs, the new one is refused.
"""

CAPTURE_FREE_DISK_BYTES = 512 * MIB
"""The part of the disk that captures leave free.

The oldest automatic ones are deleted. If that is not enough, the new one is refused.
"""

CAPTURE_BYTES_A_DAY = 200 * MIB
"""The automatic captures that a device writes in a day. Each kind gets half.

The device pauses. A twentieth of it may be written at once.
"""

CAPTURES_A_DAY = 2000
"""The number of those captures.

The device pauses. A twentieth of them may be written at once.
"""

MAX_CAPTURE_SKETCHES = 256
"""The captures of one model and kind with which a new one is compared, to pass over a repeat.

The oldest is forgotten.
"""


# --- HTTP

MAX_HTTP_BODY_BYTES = 64 * MIB
"""A request's body, compressed or not.

The status is 413.
"""

# JSON numbers take about ten times their size once they are parsed.
MAX_HTTP_JSON_BYTES = 16 * MIB
"""The JSON in a body.

The status is 413.
"""

MAX_HTTP_HEADER_BYTES = 16 * KIB
"""A request's headers.

The status is 400.
"""

# numpy 1 has the same limit.
MAX_HTTP_AXES = 32
"""The axes of a tensor.

The status is 400.
"""

# Each of these values becomes a Python object.
MAX_HTTP_OBJECTS = 4_000_000
"""The values of one output as JSON, or the strings in one binary input.

The status is 400.
"""

HTTP_HOLD_SECONDS = 60
"""How long a release's version goes on answering the requests that name it, once it is replaced."""

MAX_HTTP_PAUSE_SECONDS = 5
"""The time to send the headers, or a pause in a body.

The status is 408.
"""

MIN_HTTP_BYTES_PER_SECOND = 16 * KIB
"""The lowest mean rate of a body, once that time has passed.

The status is 408. A response that is read too slowly is cut off.
"""

MAX_HTTP_DISCARD_SECONDS = 60
"""The time to finish sending a body that was refused.

The connection is closed.
"""

MAX_HTTP_BUFFERED_BYTES = 128 * MIB
"""The bodies of all the requests that are under way.

The status is 503.
"""

MAX_HTTP_PICTURE_PIXELS = 25_000_000
"""The pixels in a picture for `detect` or `classify`.

The status is 413, and the picture is not decoded.
"""

MAX_HTTP_DECODED_PIXELS = 32_000_000
"""The pixels of all the pictures that are under way.

A request waits up to 10 seconds for room, and then the status is 503.
"""

MAX_HTTP_CALLS_PER_MODEL = 32
"""The calls that are under way for one version of a model.

The status is 503.
"""

MAX_HTTP_CONNECTIONS = 128
"""The connections to one agent.

An idle connection is closed to make room. If there is none, the status is 503.
"""

DASHBOARD_ASK_SECONDS = 1800
"""The time between two questions to one device, once a dashboard has been open for hours.

The page shows the age of each figure. Opening a device asks it again.
"""

MAX_DASHBOARD_CONNECTIONS = 64
"""The connections to the dashboard.

A further connection is closed.
"""


# --- `edge bench`

MAX_BENCH_SWEEP = 16
"""The batch sizes, or the thread counts, in one run."""

MAX_BENCH_BATCH = 4096
"""A batch size or a thread count."""

MAX_BENCH_SECONDS = 600
"""The value of `--seconds`."""

MAX_BENCH_INPUT_BYTES = GIB
"""The inputs of one call. A quarter of the free memory is the limit if that is less.

The row is `skipped`. For a file on this computer, such a `--shape` is refused.
"""

# This is more than the largest sweep of every variant can give.
MAX_BENCH_TIMINGS = 10_000
"""The rows from one device."""

MAX_BENCH_PANELS = 12
"""The runs in one `--plot`."""


# --- Agent upgrades

MAX_UPGRADE_WHEELS = 64
"""The wheels of one upgrade."""

MAX_UPGRADE_BYTES = 2 * GIB
"""The wheels of one upgrade, packed or unpacked."""

MAX_RESOLUTION_STEPS = 100
"""The wheels that a host tries for one device, before it refuses to upgrade that device."""

MAX_UPGRADE_SILENCE_SECONDS = 900
"""The silence of a device that has begun an upgrade. It then counts as failed, and stops a wave."""

MAX_TRIAL_SECONDS = 300
"""The trial of a new agent, plus twice the time that the old one took to try its models.

The old agent comes back. A reboot starts the time again.
"""

MAX_TRIAL_STARTS = 3
"""The starts of a new agent on trial, whether crashes or power cuts end them.

The old agent comes back.
"""

MAX_FAILED_STARTS = 8
"""The starts in a row, with no reboot, after which a confirmed agent ends within 30 s.

The agent that was installed over ssh runs until the next start, and reports that.
"""


# --- `edge doctor --deep`

MAX_HARDWARE_CHECK_SECONDS = 120
"""One hardware check that builds no engine.

The check fails. All checks of a backend together also get no longer than a model gets to load.
"""

MAX_DEEP_DOCTOR_SECONDS = 7200
"""The whole command.

The device stops, and the report holds the results so far.
"""

MAX_CHECK_RESULTS = 1000
"""The results from one device."""
