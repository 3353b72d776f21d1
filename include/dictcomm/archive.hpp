#pragma once
// The archives that users' types pass through are Cereal's own binary ones, over memory.
#include <cstddef>
#include <cstdint>
#include <istream>
#include <ostream>
#include <streambuf>
#include <type_traits>
#include <utility>

#include <cereal/archives/binary.hpp>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/detail/object_bytes.hpp>
#include <dictcomm/export.hpp>

namespace dictcomm {

using OutputArchive = cereal::BinaryOutputArchive;
using InputArchive = cereal::BinaryInputArchive;

namespace detail {

/// Appends what an archive writes. It throws `limit_exceeded` before a recursive type overflows the stack.
class DICTCOMM_API ObjectSink final : public std::streambuf {
 public:
  explicit ObjectSink(ByteWriter& writer) : writer_(writer) {}

 private:
  std::streamsize xsputn(const char* data, std::streamsize size) override;

  ByteWriter& writer_;
};

/// Gives an archive its bytes, with the same care for the stack. Reading past their end throws `corrupt_data`.
///
/// Version 1 has a count where Cereal has 8 bytes of size, and a stream cannot tell a size from a number. So while such
/// an object loads, the prologues below say what the archive is about to read.
class DICTCOMM_API ObjectSource final : public std::streambuf {
 public:
  enum class Next { unknown, other, boolean, size, frame_size };

  explicit ObjectSource(ObjectBytes object);
  ObjectSource(const ObjectSource&) = delete;
  ObjectSource& operator=(const ObjectSource&) = delete;
  ~ObjectSource() override;

  InputArchive& archive() { return archive_; }
  /// Throws `corrupt_data` if bytes are left. Version 1 has the deferments twice if the object ran them itself.
  void finish(bool has_run_deferments) const;

  static void announce(const InputArchive& archive, Next next) {
    if (version_1_source != nullptr && &version_1_source->archive_ == &archive) version_1_source->expect(next);
  }

 private:
  std::streamsize xsgetn(char* data, std::streamsize size) override;
  void expect(Next next);

  static __thread ObjectSource* version_1_source;
  ObjectSource* const outer_ = version_1_source;
  const ObjectBytes object_;
  ByteReader reader_;
  Next next_ = Next::unknown;
  std::uint64_t items_ = 0;
  std::istream stream_{this};
  InputArchive archive_{stream_};
};

/// Knows whether an archive has deferments that it has not run. It is the first of them itself, and takes no bytes.
class DICTCOMM_API Deferments {
 public:
  explicit Deferments(const void* archive) : archive_(archive), outer_(std::exchange(current, this)) {}
  Deferments(const Deferments&) = delete;
  Deferments& operator=(const Deferments&) = delete;
  ~Deferments() { current = outer_; }

  bool are_pending() const { return are_pending_; }
  static void announce(const void* archive) {
    if (current != nullptr && current->archive_ == archive) current->are_pending_ = true;
  }
  template <class Archive>
  void serialize(Archive& /*archive*/) {
    are_pending_ = false;
  }

 private:
  static __thread Deferments* current;
  const void* const archive_;
  Deferments* const outer_;
  bool are_pending_ = true;
};

/// Passes the object through, and then what it has deferred, unless it has seen to that itself. Tells whether it has.
template <class Archive, class T>
bool pass_through(Archive& archive, T& object) {
  Deferments deferments(&archive);
  archive(cereal::defer(deferments), object);
  if (!deferments.are_pending()) return true;
  archive.serializeDeferments();
  return false;
}

}  // namespace detail
}  // namespace dictcomm

// Cereal finds these by the archive's namespace. They do nothing for any other use of it.
namespace cereal {

template <class T>
void prologue(BinaryOutputArchive& archive, const DeferredData<T>& /*data*/) {
  dictcomm::detail::Deferments::announce(&archive);
}

template <class T>
void prologue(BinaryInputArchive& archive, const DeferredData<T>& /*data*/) {
  dictcomm::detail::Deferments::announce(&archive);
}

template <class T>
void prologue(BinaryInputArchive& archive, const SizeTag<T>& /*tag*/) {
  dictcomm::detail::ObjectSource::announce(archive, dictcomm::detail::ObjectSource::Next::size);
}

template <class T>
void prologue(BinaryInputArchive& archive, const BinaryData<T>& /*data*/) {
  dictcomm::detail::ObjectSource::announce(archive, dictcomm::detail::ObjectSource::Next::other);
}

template <class T>
requires std::is_arithmetic_v<T>
void prologue(BinaryInputArchive& archive, const T& /*number*/) {
  using Source = dictcomm::detail::ObjectSource;
  Source::announce(archive, std::is_same_v<T, bool> ? Source::Next::boolean : Source::Next::other);
}

}  // namespace cereal
