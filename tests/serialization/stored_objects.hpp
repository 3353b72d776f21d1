// The objects in objects_version_*.hex. Users have stored their like, so neither these nor those files may change.
#pragma once
#include <cereal/types/memory.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/tuple.hpp>

#include "tests/support/user_types.hpp"

namespace dictcomm::test {

struct NamesOurArchives {
  std::vector<std::string> words;
  std::uint64_t number = 0;

  bool operator==(const NamesOurArchives&) const = default;
  void save(OutputArchive& archive) const { archive(words, number); }
  void load(InputArchive& archive) { archive(words, number); }
};

struct AsksWhichArchive {
  std::vector<double> items;
  bool was_loaded = false;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(items);
    if constexpr (std::is_same_v<Archive, InputArchive>) was_loaded = true;
  }
};

struct Versioned {
  std::uint32_t version_seen = 0;
  std::optional<std::string> note;

  template <class Archive>
  void serialize(Archive& archive, std::uint32_t version) {
    version_seen = version;
    archive(note);
  }
};

struct Appends {
  std::vector<int> items;

  template <class Archive>
  void save(Archive& archive) const {
    archive(items);
  }
  template <class Archive>
  void load(Archive& archive) {
    std::vector<int> more;
    archive(more);
    items.insert(items.end(), more.begin(), more.end());
  }
};

template <bool RunsThemItself>
struct Defers {
  Appends later;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(cereal::defer(later));
    if (RunsThemItself) archive.serializeDeferments();
  }
};

struct Nothing {
  template <class Archive>
  void serialize(Archive& /*archive*/) {}
};

struct HoldsOurs {
  Dict dict;
  Value value;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(dict, value);
  }
};

struct DefersAfterARun {
  Defers<true> first;
  int last = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(first, cereal::defer(last));
  }
};

using Padded = std::tuple<std::vector<Nothing>, Dict>;
using Schedules = std::vector<std::shared_ptr<Schedule>>;

inline Progress stored_progress() { return {3, true, std::string(200, 'n'), {{"loss", {1, 0.5}}, {"none", {}}}}; }

}  // namespace dictcomm::test

CEREAL_CLASS_VERSION(dictcomm::test::Versioned, 7)

namespace dictcomm::test {

inline Dict stored_objects() {
  const auto shared = std::make_shared<WarmUpSchedule>(4);
  return {{"progress", Value::object(stored_progress())},
          {"string", Value::object(std::string(130, 's'))},
          {"number", Value::object(UINT64_MAX)},
          {"bool", Value::object(true)},
          {"schedules", Value::object(Schedules{shared, std::make_shared<ConstantSchedule>(0.1), nullptr, shared})},
          {"names", Value::object(std::vector<NamesOurArchives>{{{"a", "bc"}, 5}, {{}, 1ULL << 40}})},
          {"asks", Value::object(AsksWhichArchive{{1.5, -2}})},
          {"versioned", Value::object(Versioned{0, "note"})},
          {"defers", Value::object(Defers<false>{{{1, 2}}})},
          {"defers and runs", Value::object(Defers<true>{{{3, 4}}})},
          {"defers after a run", Value::object(DefersAfterARun{{}, 9})},
          {"padded", Value::object(Padded{std::vector<Nothing>(200), {{"n", 1}}})},
          {"nothings", Value::object(std::vector<Nothing>(20))},
          {"ours", Value::object(HoldsOurs{{{"t", Tensor::from({1.F, 2.F})}}, Value::object(stored_progress())})}};
}

}  // namespace dictcomm::test
