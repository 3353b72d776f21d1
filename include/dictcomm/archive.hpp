#pragma once
// The Cereal archives that users' types pass through. Include this header, or dictcomm.hpp, before
// CEREAL_REGISTER_TYPE: Cereal binds a polymorphic type only to the archives that it has seen.
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include <cereal/cereal.hpp>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/error.hpp>
#include <dictcomm/export.hpp>

namespace dictcomm {
namespace detail {

/// Stops a recursive type before it overflows the stack. Cereal spends several levels on each pointer.
class ArchiveDepth {
 public:
  void enter() {
    if (++depth_ > kMaxDepth) {
      throw Error(Errc::limit_exceeded, "an object is nested more than " + std::to_string(kMaxDepth) + " types deep");
    }
  }
  void leave() { --depth_; }

 private:
  static constexpr int kMaxDepth = 2048;
  int depth_ = 0;
};

}  // namespace detail

/// A binary archive over contiguous memory.
class DICTCOMM_API OutputArchive : public cereal::OutputArchive<OutputArchive, cereal::AllowEmptyClassElision>,
                                   public detail::ArchiveDepth {
 public:
  explicit OutputArchive(detail::ByteWriter& writer)
      : cereal::OutputArchive<OutputArchive, cereal::AllowEmptyClassElision>(this), writer_(writer) {}

  detail::ByteWriter& writer() { return writer_; }
  void save_size(std::uint64_t size) {
    writer_.put_count(size);
    items_ += size;
  }
  /// Pads the archive to a byte for each container item, which only items of an empty type fall short of.
  void finish() {
    serializeDeferments();
    while (writer_.size() < items_) writer_.put(std::uint8_t{0});
  }

 private:
  detail::ByteWriter& writer_;
  std::uint64_t items_ = 0;
};

/// Reads an OutputArchive's bytes. Cereal resizes a container before it reads the items, so all containers together
/// may claim no more items than there are bytes.
class DICTCOMM_API InputArchive : public cereal::InputArchive<InputArchive, cereal::AllowEmptyClassElision>,
                                  public detail::ArchiveDepth {
 public:
  explicit InputArchive(detail::ByteView bytes)
      : cereal::InputArchive<InputArchive, cereal::AllowEmptyClassElision>(this), reader_(bytes), size_(bytes.size()) {}

  detail::ByteReader& reader() { return reader_; }
  std::uint64_t load_size() {
    const std::uint64_t size = reader_.get_count();
    if (size > size_ - items_) detail::throw_corrupt("a container claims more items than there are bytes");
    items_ += size;
    return size;
  }
  void finish() {
    serializeDeferments();
    if (reader_.left() != 0 && items_ != size_) detail::throw_corrupt("an object loaded fewer bytes than were saved");
  }

 private:
  detail::ByteReader reader_;
  std::uint64_t size_;
  std::uint64_t items_ = 0;
};

// What follows is found by Cereal.

template <class T>
void prologue(OutputArchive& archive, const T& /*value*/) {
  if constexpr (std::is_class_v<T>) archive.enter();
}

template <class T>
void epilogue(OutputArchive& archive, const T& /*value*/) {
  if constexpr (std::is_class_v<T>) archive.leave();
}

template <class T>
void prologue(InputArchive& archive, const T& /*value*/) {
  if constexpr (std::is_class_v<T>) archive.enter();
}

template <class T>
void epilogue(InputArchive& archive, const T& /*value*/) {
  if constexpr (std::is_class_v<T>) archive.leave();
}

template <class T>
requires std::is_arithmetic_v<T>
void CEREAL_SAVE_FUNCTION_NAME(OutputArchive& archive, const T& value) { archive.writer().put(value); }

template <class T>
requires std::is_arithmetic_v<T>
void CEREAL_LOAD_FUNCTION_NAME(InputArchive& archive, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    value = archive.reader().get_enum(true);
  } else {
    value = archive.reader().get<T>();
  }
}

template <class T>
void CEREAL_SAVE_FUNCTION_NAME(OutputArchive& archive, const cereal::NameValuePair<T>& pair) {
  archive(pair.value);
}

template <class T>
void CEREAL_LOAD_FUNCTION_NAME(InputArchive& archive, cereal::NameValuePair<T>& pair) {
  archive(pair.value);
}

template <class T>
void CEREAL_SAVE_FUNCTION_NAME(OutputArchive& archive, const cereal::SizeTag<T>& tag) {
  archive.save_size(tag.size);
}

template <class T>
void CEREAL_LOAD_FUNCTION_NAME(InputArchive& archive, cereal::SizeTag<T>& tag) {
  tag.size = static_cast<std::remove_reference_t<T>>(archive.load_size());
}

template <class T>
void CEREAL_SAVE_FUNCTION_NAME(OutputArchive& archive, const cereal::BinaryData<T>& data) {
  archive.writer().append({static_cast<const std::byte*>(data.data), data.size});
}

template <class T>
void CEREAL_LOAD_FUNCTION_NAME(InputArchive& archive, cereal::BinaryData<T>& data) {
  const detail::ByteView bytes = archive.reader().take(data.size);
  if (!bytes.empty()) std::memcpy(data.data, bytes.data(), bytes.size());
}

}  // namespace dictcomm

CEREAL_REGISTER_ARCHIVE(dictcomm::OutputArchive)
CEREAL_REGISTER_ARCHIVE(dictcomm::InputArchive)
CEREAL_SETUP_ARCHIVE_TRAITS(dictcomm::InputArchive, dictcomm::OutputArchive)
