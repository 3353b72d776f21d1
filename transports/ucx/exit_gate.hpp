// exit() takes UCX apart while the other threads run on. So it waits for those that are in UCX, and lets no more in.
#pragma once

namespace dictcomm::detail {

/// UCX may be used while one of these lives and is true.
class UcxPass {
 public:
  UcxPass();
  UcxPass(const UcxPass&) = delete;
  UcxPass& operator=(const UcxPass&) = delete;
  ~UcxPass();

  explicit operator bool() const { return is_valid_; }
  /// Throws `bootstrap` unless this is true.
  void require() const;

 private:
  bool is_valid_;
};

}  // namespace dictcomm::detail
