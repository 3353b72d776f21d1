// For programs that already use MPI. It is compiled with the program's own mpi.h; the library links no MPI.
#pragma once
#include <mpi.h>

#include <climits>
#include <span>
#include <string>
#include <vector>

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

inline std::vector<Bytes> mpi_all_gather(MPI_Comm comm, int size, std::span<const std::byte> mine) {
  const auto own_length = static_cast<int>(mine.size());
  std::vector<int> lengths(static_cast<std::size_t>(size));
  check_mpi(MPI_Allgather(&own_length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm), "MPI_Allgather");
  std::vector<int> starts{0};
  for (const int length : lengths) {
    if (length > INT_MAX - starts.back()) throw Error(Errc::bootstrap, "the ranks' addresses exceed MPI's 2 GiB");
    starts.push_back(starts.back() + length);
  }
  Bytes all(static_cast<std::size_t>(starts.back()));
  check_mpi(
      MPI_Allgatherv(mine.data(), own_length, MPI_BYTE, all.data(), lengths.data(), starts.data(), MPI_BYTE, comm),
      "MPI_Allgatherv");
  std::vector<Bytes> parts(lengths.size());
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i].assign(all.begin() + starts[i], all.begin() + starts[i + 1]);
  return parts;
}

}  // namespace detail

/// Connects the ranks of `comm`, which keep their numbers. All of them call it, between MPI_Init and MPI_Finalize, as
/// they would an MPI collective; and like one, it waits for an absent rank without a deadline. It replaces `config`'s
/// rank, size and all_gather_bytes. The result makes no MPI call and may outlive MPI. Throws `bootstrap`.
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
  config.all_gather_bytes = [comm, size = *config.size](std::span<const std::byte> mine) {
    return detail::mpi_all_gather(comm, size, mine);
  };
  return Communicator::connect(config);
}

}  // namespace dictcomm
