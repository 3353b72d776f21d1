// Streams, events, waits and graph capture.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <thread>
#include <utility>

#include "tests/stand_in/driver.hpp"

namespace dictcomm::stand_in {
namespace {

struct Event {
  int device;
  std::vector<Mark> marks{};
  std::shared_ptr<std::chrono::steady_clock::time_point> time{};
  bool was_polled = true;
  bool is_captured = false;
};

auto& streams = *new std::map<CUstream, std::shared_ptr<Lane>>;
auto& events = *new std::map<CUevent, std::unique_ptr<Event>>;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
int captures = 0;

Event& event_of(CUevent handle) {
  expect(events.contains(handle), CUDA_ERROR_INVALID_HANDLE);
  return *events[handle];
}

Mark end_of(const std::shared_ptr<Lane>& lane) { return {lane, lane->done + lane->work.size()}; }

std::shared_ptr<Lane> add_lane(bool is_blocking) {
  Context& context = current();
  std::erase_if(context.lanes, [&context](const auto& lane) {
    return &lane != context.lanes.data() && lane.use_count() == 1 && lane->work.empty();
  });
  return context.lanes.emplace_back(std::make_shared<Lane>(Lane{context.device, is_blocking}));
}

/// Runs as much of the work before the marks as can run.
bool advance(const std::vector<Mark>& marks) {
  bool all = true;
  for (const auto& [lane, position] : marks) {
    while (lane->done < position || (!lane->work.empty() && lane->work.front().is_callback)) {
      if (!advance(lane->work.front().after) || !lane->work.front().finish()) break;
      lane->work.pop_front();
      ++lane->done;
    }
    all &= lane->done >= position;
  }
  return all;
}

void block_until(const std::vector<Mark>& marks) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!advance(marks)) {
    require(std::chrono::steady_clock::now() < deadline, "a call that waits with no limit has hung");
    driver().mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    driver().mutex.lock();
  }
}

void spoil_captures(const std::function<bool(const Lane&)>& conflicts, CUresult status) {
  bool any = false;
  for (const auto& [handle, lane] : streams) {
    if (lane->capture == CU_STREAM_CAPTURE_STATUS_NONE || !conflicts(*lane)) continue;
    lane->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    any = true;
  }
  expect(!any, status);
}

std::vector<Mark> ends_of(const Context& context) {
  spoil_captures([&](const Lane& lane) { return lane.device == context.device; },
                 CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  std::vector<Mark> marks;
  std::ranges::transform(context.lanes, std::back_inserter(marks), end_of);
  return marks;
}

bool is_default(const std::shared_ptr<Lane>& lane) { return lane == driver().contexts[lane->device].lanes[0]; }

}  // namespace

std::shared_ptr<Lane> lane_of(CUstream stream) {
  Context& context = current();
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return context.lanes[0];
  if (stream == CU_STREAM_PER_THREAD) {
    thread_local std::array<std::shared_ptr<Lane>, kDevices> own;
    if (!own[context.device]) own[context.device] = add_lane(true);
    return own[context.device];
  }
  expect(streams.contains(stream) && streams[stream]->device == context.device, CUDA_ERROR_INVALID_HANDLE);
  return streams[stream];
}

Mark enqueue(CUstream stream, std::function<bool()> finish) {
  const std::shared_ptr<Lane> lane = lane_of(stream);
  if (lane->capture != CU_STREAM_CAPTURE_STATUS_NONE) return {lane, 0};  // it goes into a graph that never runs
  std::vector<Mark> after;
  for (const auto& other : driver().contexts[lane->device].lanes) {
    const bool takes_turns = lane->is_blocking && other->is_blocking && is_default(lane) != is_default(other);
    if (!takes_turns) continue;
    if (captures != 0)
      spoil_captures([&](const Lane& any) { return &any == other.get(); }, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!other->work.empty()) after.push_back(end_of(other));
  }
  lane->work.push_back({std::move(finish), std::move(after), false});
  return end_of(lane);
}

bool is_reached(const Mark& mark) { return !mark.lane || mark.lane->done >= mark.position; }

void wait_for_stream(CUstream stream) {
  forbid_during_capture();
  ++driver().counts.waits;
  ++driver().counts.blocking_waits;
  block_until({enqueue(stream, [] { return true; })});
}

void wait_for_device() {
  ++driver().counts.device_waits;
  block_until(ends_of(current()));
}

void forbid_during_capture() {
  if (captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  spoil_captures([](const Lane& /*lane*/) { return true; }, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call([=] {
    const std::shared_ptr<Lane> lane = add_lane((flags & CU_STREAM_NON_BLOCKING) == 0);
    *stream = reinterpret_cast<CUstream>(lane.get());
    streams[*stream] = lane;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call([=] { expect(streams.erase(stream) == 1, CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call([=] { wait_for_stream(stream); });
}

CUresult cuCtxSynchronize() { return call(wait_for_device); }

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data, unsigned /*flags*/) {
  return call([=] {
    expect(streams.contains(stream), CUDA_ERROR_INVALID_HANDLE);
    const auto run = [=] {
      callback(stream, CUDA_SUCCESS, data);
      return true;
    };
    streams[stream]->work.push_back({run, {}, true});
    advance({{streams[stream], 0}});
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
  return call([=] {
    auto* const word = reinterpret_cast<std::uint32_t*>(address);
    open_memory(current().device, word, sizeof *word);
    close_memory();
    enqueue(stream, [=] { return std::atomic_ref(*word).load() >= value; });
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return call([=] {
    expect(streams.contains(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    lane_of(stream)->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    ++captures;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call([=] {
    const CUstreamCaptureStatus status = std::exchange(lane_of(stream)->capture, CU_STREAM_CAPTURE_STATUS_NONE);
    expect(status != CU_STREAM_CAPTURE_STATUS_NONE, CUDA_ERROR_ILLEGAL_STATE);
    --captures;
    *graph = nullptr;
    expect(status == CU_STREAM_CAPTURE_STATUS_ACTIVE, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call([=] {
    const std::shared_ptr<Lane> lane = lane_of(stream);
    const auto is_captured = [](const auto& other) {
      return other->is_blocking && other->capture != CU_STREAM_CAPTURE_STATUS_NONE;
    };
    expect(!is_default(lane) || std::ranges::none_of(current().lanes, is_captured), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = lane->capture;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([=] { std::swap(*mode, capture_mode); });
}

CUresult cuEventCreate(CUevent* handle, unsigned /*flags*/) {
  return call([=] {
    auto event = std::make_unique<Event>(Event{current().device});
    *handle = reinterpret_cast<CUevent>(event.get());
    events[*handle] = std::move(event);
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return call([=] { expect(events.erase(handle) == 1, CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return call([=] {
    Event& event = event_of(handle);
    const std::shared_ptr<Lane> lane = lane_of(stream);
    expect(event.device == lane->device, CUDA_ERROR_INVALID_HANDLE);
    const auto time = std::make_shared<std::chrono::steady_clock::time_point>();
    const Mark mark = enqueue(stream, [time] {
      *time = std::chrono::steady_clock::now();
      return true;
    });
    event = {event.device, {mark}, time, false, lane->capture != CU_STREAM_CAPTURE_STATUS_NONE};
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
  return call([=] {
    Event& event = event_of(handle);
    expect(context == reinterpret_cast<CUcontext>(&driver().contexts[event.device]), CUDA_ERROR_INVALID_HANDLE);
    event = {event.device, ends_of(driver().contexts[event.device]), {}, false};
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call([=] {
    Event& event = event_of(handle);
    expect(!event.is_captured, CUDA_ERROR_CAPTURED_EVENT);
    forbid_during_capture();
    const bool is_first = !std::exchange(event.was_polled, true);
    driver().counts.waits += is_first ? 1 : 0;
    expect(is_first ? std::ranges::all_of(event.marks, is_reached) : advance(event.marks), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call([=] {
    expect(event_of(start).time && event_of(end).time, CUDA_ERROR_INVALID_HANDLE);
    expect(is_reached(event_of(start).marks[0]) && is_reached(event_of(end).marks[0]), CUDA_ERROR_NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*event_of(end).time - *event_of(start).time).count();
  });
}

}  // extern "C"
}  // namespace dictcomm::stand_in
