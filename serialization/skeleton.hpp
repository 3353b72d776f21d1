#pragma once
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include <dictcomm/value.hpp>

namespace dictcomm::detail {

/// Where the elements of a number or a tensor lie.
struct Target {
  void* elements = nullptr;
  DType dtype = DType::f64;
  std::uint8_t real_bytes = 0;  ///< 4 or 8 if it is a float or a double that takes a real as it is
};

/// The structure of a dict that the library has built. If the dict dies with that structure, and nobody else has its
/// tensors, it is put on a shelf, from which its maker can take it to fill it again.
class Skeleton {
 public:
  /// Holds one dict. Any thread may put one there.
  class Shelf {
   public:
    Shelf() = default;
    Shelf(const Shelf&) = delete;
    Shelf& operator=(const Shelf&) = delete;
    ~Shelf();

    /// Moves what is there into a dict that has never had an entry.
    bool take(Dict& dict);

   private:
    friend Skeleton;
    std::atomic<DictStorage*> storage_ = nullptr;
  };

  /// For a finished dict that is not empty. Each of its values must then be added, parents first.
  static Skeleton& attach(Dict& dict, const std::shared_ptr<Shelf>& shelf);
  static const Skeleton& of(const Dict& dict);
  void add(const Value& value);
  /// For the storage of a dict that has died. Returns what is to be freed in its place, if anything.
  DictStorage* shelve(DictStorage* storage) const noexcept;

  std::vector<Target> targets;

 private:
  /// A value that is no plain real.
  struct Part {
    const Value* value;
    Value::Kind kind;
    std::uintptr_t identity;  // which stays for as long as what the value holds does not move
    std::size_t extra;        // a list's size, or a position in tags_ or tensors_
  };

  bool is_unchanged(const Part& part) const;

  std::weak_ptr<Shelf> shelf_;
  std::uint64_t version_ = 0;
  std::vector<Part> parts_;
  std::vector<const Value*> reals_;
  std::vector<std::string> tags_;
  std::vector<Tensor> tensors_;  // so that no other tensor can get the address of one
};

}  // namespace dictcomm::detail
