#include "transports/bootstrap/table.hpp"

#include <algorithm>

// A row is its size, and then in turn: how many bytes are as in the row before, and a block of its own.
namespace dictcomm::detail::rendezvous {
namespace {

constexpr std::size_t kShortestRepeat = 3;  // that saves its two counts

ByteView repeatable(ByteView row) { return row.first(std::min(row.size(), kMostRepeatedBytes)); }

std::size_t repeated_from(std::size_t at, ByteView row, ByteView before) {
  if (at >= before.size()) return 0;
  return std::ranges::mismatch(row.subspan(at), before.subspan(at)).in1 - row.begin() - at;
}

}  // namespace

Bytes pack_table(std::span<const Bytes> rows) {
  ByteWriter out;
  ByteView before;
  for (const ByteView row : rows) {
    out.put_count(row.size());
    for (std::size_t at = 0; at < row.size();) {
      const std::size_t start = at + repeated_from(at, row, before);
      out.put_count(start - at);
      for (at = start; at < row.size() && repeated_from(at, row, before) < kShortestRepeat;) ++at;
      out.put_block(row.subspan(start, at - start));
    }
    before = repeatable(row);
  }
  return {out.view().begin(), out.view().end()};
}

std::vector<Bytes> unpack_table(ByteView bytes, std::size_t rows) {
  std::vector<Bytes> table(rows);
  ByteReader in(bytes);
  ByteView before;
  for (Bytes& row : table) {
    const std::uint64_t size = in.get_count();
    if (size > in.left() + before.size()) throw_corrupt("a length reaches past the end");
    row.reserve(size);
    while (row.size() < size) {
      const ByteView repeated = ByteReader(before.subspan(std::min(row.size(), before.size()))).take(in.get_count());
      for (const ByteView run : {repeated, in.get_block()}) row.insert(row.end(), run.begin(), run.end());
    }
    if (row.size() != size) throw_corrupt("a row has not the size that was announced");
    before = repeatable(row);
  }
  if (in.left() != 0) throw_corrupt("a message has bytes to spare");
  return table;
}

}  // namespace dictcomm::detail::rendezvous
