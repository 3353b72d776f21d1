#include "tools/launcher/console.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace dictcomm::detail {
namespace {

constexpr std::size_t kQueueBytes = std::size_t{256} << 10;

// A pipe takes this much at once, so whole lines stay whole even where several launchers share one.
std::string_view first_chunk(std::string_view text) {
  const std::size_t line_end = text.substr(0, PIPE_BUF).rfind('\n');
  return text.substr(0, line_end == std::string_view::npos ? PIPE_BUF : line_end + 1);
}

}  // namespace

struct Console::Queue {
  void serve(int descriptor, const FileDescriptor& changed) {
    for (std::unique_lock lock(mutex); error == 0;) {
      filled.wait(lock, [this] { return !waiting.empty(); });
      const std::string taken = std::exchange(waiting, {});
      is_writing = true;
      lock.unlock();
      eventfd_write(changed.get(), 1);
      error = write_all(descriptor, taken);
      lock.lock();
      is_writing = false;
      eventfd_write(changed.get(), 1);
    }
  }

  int write_all(int descriptor, std::string_view text) {
    while (!text.empty()) {
      const std::string_view chunk = first_chunk(text);
      if (const ssize_t count = ::write(descriptor, chunk.data(), chunk.size()); count >= 0) {
        text.remove_prefix(static_cast<std::size_t>(count));
        last_progress = Clock::now();
      } else if (errno == EAGAIN) {  // another program has made it non-blocking
        pollfd entry{descriptor, POLLOUT, 0};
        poll(&entry, 1, -1);
      } else if (errno != EINTR) {
        return errno;
      }
    }
    return 0;
  }

  std::mutex mutex;
  std::condition_variable filled;
  std::string waiting;
  bool is_writing = false;
  std::atomic<int> error = 0;
  std::atomic<Clock::time_point> last_progress{};
};

Console::Console(int descriptor, std::shared_ptr<const FileDescriptor> changed)
    : queue_(std::make_shared<Queue>()), is_terminal_(isatty(descriptor) != 0) {
  std::thread([queue = queue_, descriptor, changed = std::move(changed)] {
    queue->serve(descriptor, *changed);
  }).detach();
}

void Console::write(const void* writer, std::string_view tag, std::string_view text) {
  if (text.empty() || error() != 0) return;
  const std::lock_guard lock(queue_->mutex);
  std::string& out = queue_->waiting;
  if (open_line_ != nullptr && open_line_ != writer) out += '\n';
  for (bool continues = open_line_ == writer; !text.empty(); continues = false) {
    const std::size_t length = std::min(text.find('\n'), text.size() - 1) + 1;
    out.append(continues ? "" : tag).append(text.substr(0, length));
    text.remove_prefix(length);
  }
  open_line_ = out.back() == '\n' ? nullptr : writer;
  queue_->filled.notify_one();
}

void Console::end_line(const void* writer) {
  if (open_line_ == writer) write(writer, "", "\n");
}

bool Console::is_full() const {
  const std::lock_guard lock(queue_->mutex);
  return error() == 0 && queue_->waiting.size() >= kQueueBytes;
}

bool Console::is_idle() const {
  const std::lock_guard lock(queue_->mutex);
  return error() != 0 || (queue_->waiting.empty() && !queue_->is_writing);
}

int Console::error() const { return queue_->error; }

Console::Clock::time_point Console::last_progress() const { return queue_->last_progress; }

}  // namespace dictcomm::detail
