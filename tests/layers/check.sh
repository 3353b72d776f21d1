#!/usr/bin/env bash
# check.sh ROOT: fails, naming each one, if an #include under ROOT goes against the arrows between the layers.
set -euo pipefail
cd "$1"

# Each layer, and those that it may include besides itself and the public headers. A layer names only earlier ones, so
# there is no cycle. A file belongs to the layer with the longest name that its path starts with.
layers='
include/
base/
serialization/            base/
transports/transport.hpp  base/
transports/cuda/          base/
transports/bootstrap/     base/
transports/membership/    base/ transports/bootstrap/
transports/shm/           base/ transports/transport.hpp
transports/ucx/           base/ transports/transport.hpp transports/bootstrap/
transports/               base/ transports/transport.hpp transports/shm/ transports/ucx/
runtime/core/             base/ serialization/ transports/transport.hpp transports/membership/
runtime/core/             transports/shm/ transports/ucx/ transports/
runtime/device/           base/ serialization/ transports/transport.hpp transports/cuda/ transports/ucx/ runtime/core/
runtime/collectives/      base/ serialization/ runtime/core/ runtime/device/
runtime/                  base/ serialization/ transports/transport.hpp transports/bootstrap/ transports/membership/
runtime/                  transports/shm/ transports/ucx/ transports/ runtime/core/ runtime/device/ runtime/collectives/
'
# The rest of runtime/device is behind these.
device_interface='^runtime/device/(devices|memory|tensor_moves)[.]hpp$'

grep -rHE --include='*.[ch]pp' --include='*.cu' '^ *# *include *("[^ ]*"|<(ucp/|ucs/|uct/|cuda))' \
  include base serialization transports runtime |
  LAYERS=$layers awk -v device_interface="$device_interface" '
    function layer_of(path, name, best) {
      for (name in known) if (index(path, name) == 1 && length(name) > length(best)) best = name
      return best
    }
    function refuse(text) { print text; failed = 1 }
    BEGIN {
      rows = split(ENVIRON["LAYERS"], row, "\n")
      for (r = 1; r <= rows; ++r) {
        words = split(row[r], word, " ")
        for (w = 2; w <= words; ++w) {
          if (!(word[w] in known)) refuse(word[1] " names " word[w] ", which is not an earlier layer")
          may[word[1], word[w]]
        }
        if (words) known[word[1]]
      }
    }
    {
      split($0, part, /[:"<>]/)
      from = layer_of(part[1])
      to = layer_of(part[3])
      if ($0 ~ /include *</) is_allowed = from ~ /^transports\//  # a header of UCX or CUDA
      else is_allowed = from == to || ((from, to) in may && (to != "runtime/device/" || part[3] ~ device_interface))
      if (!is_allowed) refuse(part[1] " may not include " part[3])
    }
    END { exit failed }'
