#pragma once
#include <cstddef>
#include <memory>

#include "base/waiting.hpp"
#include "transports/cuda/accelerator.hpp"

namespace dictcomm::detail {

using Memory = std::shared_ptr<std::byte>;

/// Owns an event.
class DeviceEvent {
 public:
  explicit DeviceEvent(Accelerator& api) : api_(api), event_(api.create_event()) {}
  DeviceEvent(const DeviceEvent&) = delete;
  DeviceEvent& operator=(const DeviceEvent&) = delete;
  ~DeviceEvent() { api_.destroy_event(event_); }

  void record(Stream stream) { api_.record(event_, stream); }
  bool record_all() { return api_.record_all(event_); }
  bool is_done() const { return api_.is_done(event_); }

 private:
  Accelerator& api_;
  Accelerator::Event event_;
};

/// Owns a stream.
class DeviceStream {
 public:
  explicit DeviceStream(Accelerator& api) : api_(api), stream_(api.create_stream()) {}
  DeviceStream(const DeviceStream&) = delete;
  DeviceStream& operator=(const DeviceStream&) = delete;
  ~DeviceStream() { api_.destroy_stream(stream_); }

  Stream get() const { return stream_; }

 private:
  Accelerator& api_;
  Stream stream_;
};

/// The end of the work that is in the stream now.
inline Condition end_of(Accelerator& api, Stream stream) {
  const auto event = std::make_shared<DeviceEvent>(api);
  event->record(stream);
  return [event] { return event->is_done(); };
}

/// The end of the work that is in any of the device's streams now. No call may depend on it.
inline Condition end_of_all_streams(Accelerator& api) {
  const auto event = std::make_shared<DeviceEvent>(api);
  if (!event->record_all()) return run_aside([&api] { api.synchronise(); });
  return [event] { return event->is_done(); };
}

}  // namespace dictcomm::detail
