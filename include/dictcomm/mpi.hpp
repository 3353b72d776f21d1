// For programs that already use MPI. It is compiled with the program's own mpi.h; the library links no MPI.
#pragma once
#include <mpi.h>

#include <chrono>
#include <climits>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include <dictcomm/detail/connect_wait.hpp>
#include <dictcomm/dictcomm.hpp>

namespace dictcomm {
namespace detail {

inline void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(status, reason, &length);
  throw Error(Errc::bootstrap, std::string(function) + " failed: " + reason);
}

/// All that MPI may touch during one gather of uneven parts.
struct MpiGather {
  Bytes mine{};
  int own_length = 0;
  std::vector<int> lengths{};
  std::vector<int> starts{0};
  Bytes all{};
  MPI_Request request = MPI_REQUEST_NULL;
};

/// A collective cannot be cancelled, so the buffers of one that is still pending are never freed.
inline void retire(MpiGather* gather) {
  if (gather->request == MPI_REQUEST_NULL) return delete gather;
  static std::mutex mutex;
  static auto* const pending = new std::vector<MpiGather*>;
  const std::lock_guard lock(mutex);
  pending->push_back(gather);
}

inline void await_mpi(MPI_Request& request, std::chrono::steady_clock::time_point deadline) {
  const auto is_done = [&request] {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0;
  };
  if (wait_in_connect(is_done, deadline)) return;
  throw Error(Errc::bootstrap,
              "not every rank of the MPI communicator called connect(), with this version of dictcomm, within the "
              "connect timeout, and MPI does not say which");
}

inline std::vector<Bytes> mpi_all_gather(MPI_Comm comm, int size, std::span<const std::byte> mine,
                                         std::chrono::steady_clock::time_point deadline) {
  const std::unique_ptr<MpiGather, void (*)(MpiGather*)> owner(
      new MpiGather{Bytes(mine.begin(), mine.end()), static_cast<int>(mine.size()),
                    std::vector<int>(static_cast<std::size_t>(size))},
      retire);
  auto& [own, own_length, lengths, starts, all, request] = *owner;
  check_mpi(MPI_Iallgather(&own_length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm, &request), "MPI_Iallgather");
  await_mpi(request, deadline);
  for (const int length : lengths) {
    if (length < 0) throw Error(Errc::bootstrap, "a rank is in another collective of the MPI communicator");
    if (length > INT_MAX - starts.back()) throw Error(Errc::bootstrap, "the ranks' addresses exceed MPI's 2 GiB");
    starts.push_back(starts.back() + length);
  }
  all.resize(static_cast<std::size_t>(starts.back()));
  check_mpi(MPI_Iallgatherv(own.data(), own_length, MPI_BYTE, all.data(), lengths.data(), starts.data(), MPI_BYTE, comm,
                            &request),
            "MPI_Iallgatherv");
  await_mpi(request, deadline);
  std::vector<Bytes> parts(lengths.size());
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i].assign(all.begin() + starts[i], all.begin() + starts[i + 1]);
  return parts;
}

}  // namespace detail

/// Connects the ranks of `comm`, which keep their numbers. All of them call it, between MPI_Init and MPI_Finalize, as
/// they would an MPI collective. It replaces `config`'s rank, size and all_gather_bytes. The result makes no MPI call
/// and may outlive MPI. Throws `bootstrap`. After the connect timeout or an interruption, a collective is still pending
/// on `comm`, so make no other on it.
inline Communicator connect(MPI_Comm comm, Config config = {}) {
  int started = 0;
  int finished = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finished);
  if (started == 0 || finished != 0) {
    throw Error(Errc::bootstrap, "connect(MPI_Comm) must be called between MPI_Init and MPI_Finalize");
  }
  if (comm == MPI_COMM_NULL) throw Error(Errc::bootstrap, "connect(MPI_Comm) was given MPI_COMM_NULL");
  int joins_two_groups = 0;
  detail::check_mpi(MPI_Comm_test_inter(comm, &joins_two_groups), "MPI_Comm_test_inter");
  if (joins_two_groups != 0) {
    throw Error(Errc::bootstrap, "connect(MPI_Comm) was given an intercommunicator; use MPI_Intercomm_merge first");
  }
  detail::check_mpi(MPI_Comm_rank(comm, &config.rank.emplace()), "MPI_Comm_rank");
  detail::check_mpi(MPI_Comm_size(comm, &config.size.emplace()), "MPI_Comm_size");
  config.all_gather_bytes = [comm, size = *config.size,
                             deadline = detail::connect_deadline(config)](std::span<const std::byte> mine) {
    return detail::mpi_all_gather(comm, size, mine, deadline);
  };
  return Communicator::connect(config);
}

}  // namespace dictcomm
