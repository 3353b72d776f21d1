#include "serialization/frame.hpp"

#include <sys/resource.h>

#include <cstring>

#include "base/hash.hpp"
#include "tests/serialization/samples.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/elements.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

using detail::encode_frame;
using detail::FrameHeader;

// What version_1.hex holds. Frames that users have stored must stay readable, so neither may change.
Dict sample() {
  Dict tensors;
  for (const Format& format : formats()) tensors[name(format.dtype)] = tensor_of(format.dtype, {2, 2}, {1, 0, 0, 1, 1});
  return {{"null", nullptr},
          {"bool", true},
          {"integer", -2},
          {"real", -0.5},
          {"string", "héllo"},
          {"bytes", Bytes{std::byte{0}, std::byte{255}}},
          {-7, List{1, Dict{}, List{}}},
          {std::string(130, 'k'), Value::tagged("tuple", List{1.5, "x"})},
          {"no dimensions", tensor_of(DType::f32, {}, {3})},
          {"no rows", Tensor::empty(DType::i64, {0, 300})},
          {"tensors", tensors}};
}

// Gives a damaged frame the checksum that a faulty writer would have given it.
void reseal(Bytes& frame) {
  const std::uint64_t checksum = detail::hash_bytes(std::span(frame).subspan(offsetof(FrameHeader, structure_bytes)));
  std::memcpy(&frame[offsetof(FrameHeader, checksum)], &checksum, sizeof checksum);
}

Dict nested(int levels) {
  Dict dict;
  for (int level = 1; level < levels; ++level) {
    Dict outer;
    outer[0] = std::move(dict);
    dict = std::move(outer);
  }
  return dict;
}

Bytes frame_for_peer(const Dict& dict) {
  detail::FrameWriter writer;
  writer.plan(dict, {.repeats = true});
  Bytes frame(writer.size());
  writer.write(frame.data());
  return frame;
}

Dict read_from_peer(const Bytes& frame) { return detail::read_frame(frame, {.origin = detail::Origin::peer}); }

/// With no tensor data, so the structure is the end of the frame.
Bytes frame_of(std::uint64_t entries, const std::string& structure) {
  detail::ByteWriter writer;
  writer.put(FrameHeader{detail::kFrameMagic, detail::kFrameVersion, 0, structure.size(), 0, entries, 0});
  writer.append(detail::bytes_of(structure));
  Bytes frame(writer.view().begin(), writer.view().end());
  reseal(frame);
  return frame;
}

TEST(Frame, TheStoredSampleOfVersion1IsReadAndWritten) {
  EXPECT_IDENTICAL(decode(read_sample("version_1.hex")), sample());
  EXPECT_EQ(encode_frame(sample()), read_sample("version_1.hex"));
}

TEST(Frame, RandomDictsComeBackExactly) {
  for (int seed = 0; seed < 500; ++seed) {
    const Dict dict = Random(seed).dict();
    const Bytes frame = encode_frame(dict);
    ASSERT_TRUE(identical(decode(frame), dict)) << "seed " << seed;
    ASSERT_EQ(encode_frame(decode(frame)), frame) << "seed " << seed;
  }
}

TEST(Frame, LengthsPastOneAndTwoBytesSurvive) {
  for (const int length : {0, 127, 128, 255, 256, 16383, 16384, 65535, 65536}) {
    const std::string text(length, 'x');
    const Dict dict{
        {text, text}, {1, Bytes(length)}, {2, List(length)}, {3, tensor_of(DType::u8, {length}, {1, 2, 3})}};
    EXPECT_IDENTICAL(decode(encode_frame(dict)), dict) << length;
  }
}

TEST(Frame, TensorsAreAlignedAndOutliveAFrameAtAnyAddress) {
  Bytes shifted = encode_frame(sample());
  shifted.insert(shifted.begin(), std::byte{0});
  const Dict dict = decode(std::span(shifted).subspan(1));
  std::fill(shifted.begin(), shifted.end(), std::byte{0xff});
  EXPECT_IDENTICAL(dict, sample());
  for (const auto& [key, value] : dict.at("tensors").as<Dict>()) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(value.as<Tensor>().raw_data()) % 64, 0U) << key;
  }
}

TEST(Frame, NestingEndsAt128Levels) {
  EXPECT_IDENTICAL(decode(encode_frame(nested(128))), nested(128));
  const Dict deep = nested(129);
  EXPECT_ERROR(encode_frame(deep), Errc::limit_exceeded, "128");

  detail::FrameWriter writer;
  writer.plan(deep, {.max_depth = 129});
  Bytes frame(writer.size());
  writer.write(frame.data());
  EXPECT_ERROR(decode(frame), Errc::corrupt_data, "nested");
}

TEST(Frame, AnyOtherLengthIsCorrupt) {
  Bytes frame = encode_frame(sample());
  const std::size_t whole = frame.size();
  frame.resize(whole + 64);
  for (std::size_t size = 0; size <= frame.size(); ++size) {
    if (size == whole) continue;
    const Bytes cut(frame.data(), frame.data() + size);
    EXPECT_ERROR(decode(cut), Errc::corrupt_data) << size;
  }
}

TEST(Frame, AnyFlippedBitIsCorrupt) {
  Bytes frame = encode_frame(sample());
  for (std::size_t bit = 0; bit < 8 * frame.size(); ++bit) {
    frame[bit / 8] ^= std::byte{1} << bit % 8;
    ASSERT_TRUE(is_error(error_from([&] { decode(frame); }), Errc::corrupt_data)) << "bit " << bit;
    frame[bit / 8] ^= std::byte{1} << bit % 8;
  }
}

TEST(Frame, AnotherVersionIsNamed) {
  Bytes frame = encode_frame({});
  frame[offsetof(FrameHeader, version)] = std::byte{9};
  EXPECT_ERROR(decode(frame), Errc::corrupt_data, "version 9");
}

TEST(Frame, AFalseCountWithAGoodChecksumCausesNoLargeAllocation) {
  const auto peak_kib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const Bytes good = encode_frame(sample());
  FrameHeader header{};
  std::memcpy(&header, good.data(), sizeof header);
  const auto before = peak_kib();
  int refused = 0;
  // Read as a count, these bytes are 2^28 or 2^56, less one. Where they fall inside a value, the frame is still sound.
  for (const std::size_t length : {4, 8}) {
    for (std::size_t at = offsetof(FrameHeader, structure_bytes); at < sizeof header + header.structure_bytes; ++at) {
      Bytes frame = good;
      std::memset(&frame[at], 0xff, length - 1);
      frame[at + length - 1] = std::byte{0x7f};
      reseal(frame);
      if (const std::optional<Error> error = error_from([&] { decode(frame); })) {
        EXPECT_TRUE(is_error(error, Errc::corrupt_data)) << "byte " << at;
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 400);
  EXPECT_LT(peak_kib() - before, 64 << 10);
}

TEST(Frame, ARepeatedKeyIsCorrupt) {
  Bytes frame = encode_frame({{"a", nullptr}, {"b", nullptr}});
  *std::find(frame.rbegin(), frame.rend(), std::byte{'b'}) = std::byte{'a'};
  reseal(frame);
  EXPECT_ERROR(decode(frame), Errc::corrupt_data, "twice");
}

TEST(Repeats, KeysAndTagsAreWrittenOnceForPeersAndAlwaysForStorage) {
  const Dict image{{"boxes", Dict{{"xyxy", Value::tagged("torch", 1)}}}, {"parts", List(2, Dict{{"mask", true}})}};
  Dict images;
  for (int id = 0; id < 100; ++id) images[id] = image;
  const auto occurrences = [](const Bytes& frame, std::string_view word) {
    const std::string_view text = detail::text_of(frame);
    int count = 0;
    for (auto at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) ++count;
    return count;
  };
  const Bytes sent = frame_for_peer(images);
  const Bytes stored = encode_frame(images);
  for (const std::string_view word : {"boxes", "xyxy", "torch", "parts", "mask"}) {
    EXPECT_EQ(occurrences(sent, word), 1) << word;
    EXPECT_EQ(occurrences(stored, word), word == "mask" ? 200 : 100) << word;
  }
  EXPECT_IDENTICAL(read_from_peer(sent), images);
  EXPECT_ERROR(decode(sent), Errc::corrupt_data, "unknown type");
}

TEST(Repeats, NeighboursThatAreNearlyAlikeComeBackExactly) {
  const std::string long_text(129, 'k');
  const List forms{Dict{},
                   Dict{{"a", 1}},
                   Dict{{"a", 1}, {"b", 2}},
                   Dict{{"b", 1}, {"a", 2}},
                   Dict{{"a", Dict{{1, 1}}}, {"b", Dict{{"1", 1}}}},
                   Dict{{long_text, 1}},
                   Dict{{long_text.substr(1), 1}},
                   Value(List{}),
                   Value(List(2, Dict{{"a", 1}})),
                   Value::tagged("", Dict{{"a", 1}}),
                   Value::tagged("t", Dict{{"a", 1}}),
                   Value::tagged("t", Value::tagged("t", 1)),
                   Value::tagged(long_text, 1),
                   tensor_of(DType::f32, {2}, {1, 2})};
  for (const Value& first : forms) {
    for (const Value& second : forms) {
      const Dict dict{{0, first}, {1, second}, {2, List{first, second}}, {3, List{second, first}}};
      EXPECT_IDENTICAL(read_from_peer(frame_for_peer(dict)), dict);
    }
  }
  for (int seed = 0; seed < 200; ++seed) {
    const Dict dict{{0, Random(seed).dict()}, {1, Random(seed).dict()}, {2, Random(seed + 1).dict()}};
    ASSERT_TRUE(identical(read_from_peer(frame_for_peer(dict)), dict)) << "seed " << seed;
  }
}

TEST(Repeats, ARepeatIsHeldToTheFramesLimits) {
  using namespace std::string_literals;
  // {"a": {"k": null}, "b": the same keys}
  const std::string twice = "\2\2a\10\1\2k\0\2b\12\0"s;
  EXPECT_IDENTICAL(read_from_peer(frame_of(4, twice)), Dict{{"a", Dict{{"k", nullptr}}}, {"b", Dict{{"k", nullptr}}}});
  EXPECT_ERROR(read_from_peer(frame_of(3, twice)), Errc::corrupt_data, "claims more");
  EXPECT_ERROR(read_from_peer(frame_of(1, "\1\2a\12"s)), Errc::corrupt_data, "another kind");
  EXPECT_ERROR(read_from_peer(frame_of(2, "\2\2a\10\0\2b\13\0"s)), Errc::corrupt_data, "another kind");
  const std::string text(129, 'k');
  EXPECT_ERROR(read_from_peer(frame_of(4, "\2\2a\10\1\202\1" + text + "\0\2b\12\0"s)), Errc::corrupt_data, "long key");
  EXPECT_ERROR(read_from_peer(frame_of(2, "\2\2a\11\201\1" + text + "\0\2b\13\0"s)), Errc::corrupt_data, "long key");
}

}  // namespace
}  // namespace dictcomm::test
