#pragma once
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail {

/// Appends to `out` one message that stands for two neighbouring blocks of ranks.
using Merge = std::function<void(ByteView left, ByteView right, ByteWriter& out)>;

/// The messages of some ranks, merged as far as the tree over ranks allows: into one for each whole subtree. So the
/// result does not depend on who meets whom first.
///
/// They travel as a bundle: the messages, each aligned to 16 bytes, then an Entry for each, then a Footer. Where
/// only sibling subtrees ever meet, as they do if each rank is a leader, a bundle is one message and needs no index.
class Subtrees {
 public:
  Subtrees(int size, bool is_indexed) : size_(size), is_indexed_(is_indexed) {}

  // All of these keep pointers into what they are given, until the next bundle().
  void start(int rank, ByteView message) { parts_.assign(1, {rank, rank + 1, message}); }
  void clear() { parts_.clear(); }
  /// False if that is no bundle, as the first message of a send or a recv is not. Without an index, `is_on_right` says
  /// which sibling it is.
  bool add(ByteView bundle, bool is_on_right) {
    if (is_indexed_) return read(bundle);
    parts_.insert(is_on_right ? parts_.end() : parts_.begin(), {0, size_, bundle});
    return true;
  }

  /// Merges what can be. The bundle lasts until the call after next.
  ByteView bundle(const Merge& merge);
  /// The message of all ranks. Throws `corrupt_data` unless that is what is left.
  ByteView whole() const;

 private:
  struct Entry {
    std::int32_t low;  ///< its ranks, up to `high`
    std::int32_t high;
    std::uint64_t bytes;
  };
  struct Footer {
    static constexpr std::uint64_t kMark = 0xb3a9'd1c7'5e0f'6482;

    std::uint64_t entries;
    std::uint64_t mark = kMark;
  };

  struct Part {
    int low;
    int high;
    ByteView message;
  };
  using Parts = std::span<const Part>;

  bool read(ByteView bundle);
  void write(int low, int high, Parts parts, const Merge& merge, ByteWriter& out);
  void merge_into(int low, int high, Parts parts, const Merge& merge, ByteWriter& out, std::size_t spare);

  int size_;
  bool is_indexed_;
  std::vector<Part> parts_;
  std::vector<Entry> entries_;
  ByteWriter bundles_[2];
  int turn_ = 0;
  std::deque<ByteWriter> spares_;  // two for each level of a merge
};

/// A Merge that loses nothing.
void concatenate(ByteView left, ByteView right, ByteWriter& out);

}  // namespace dictcomm::detail
