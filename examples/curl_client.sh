#!/bin/sh
# Draws a pair of trousers, and asks the agent's HTTP server what it is. Class 1 is "Trouser".
#
#   edge deploy examples/fashion.onnx --samples examples/fashion.npz
#   edge-agent run --http 127.0.0.1:8000    # in another terminal
#   examples/curl_client.sh [URL]
#
# If the agent's config has an http_token, put it in TOKEN. It needs curl 7.76 or later.
set -eu
model=${1:-http://127.0.0.1:8000}/v2/models/fashion

# The token goes through standard input, since other users can read a command line.
ask() {
  curl --silent --show-error --fail-with-body --max-time 120 --write-out '\n' --header @- "$@" <<END
${TOKEN:+Authorization: Bearer $TOKEN}
END
}

# 28 rows of 28 pixels: a waist, and then two legs.
pixels=$(awk 'BEGIN {
  for (y = 0; y < 28; y++) for (x = 0; x < 28; x++)
    printf "%s%s", (x + y ? "," : ""), (x > 8 && x < 19 && (y < 9 || x < 13 || x > 14) ? "0.8" : "0")
}')

ask "$model" # Its inputs and outputs, and the version and variant that answer.
ask "$model/infer" --header 'Content-Type: application/json' --data '{"inputs": [
  {"name": "image", "datatype": "FP32", "shape": [1, 1, 28, 28], "data": ['"$pixels"']}]}'
