// What surviving a rank's death costs. bench/recovery.sh runs it:
//   commit             the time of a commit and of a barrier
//   dictcomm VICTIM    milliseconds from a kill to the first finished all-reduce of the survivors, on the slowest
//   ulfm VICTIM        the same with Open MPI's fault tolerance
#include <fmt/format.h>
#include <mpi.h>
#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <ctime>
#include <stdexcept>
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace {

namespace dc = dictcomm;

constexpr double kMillisecondsToKill = 100;
constexpr int kMostSteps = 100'000'000;

/// All ranks share a host, and so this clock.
double milliseconds() {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The kernel does it, wherever this process is by then.
void die_at(double time) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  const auto nanoseconds = static_cast<long>(time * 1e6);
  const itimerspec when{{}, {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, TIMER_ABSTIME, &when, nullptr) != 0)
    throw std::runtime_error("cannot set a timer");
}

void time_commit() {
  auto comm = dc::Communicator::connect();
  constexpr int kCalls = 500;
  std::array<std::vector<double>, 2> times;
  for (int turn = 0; turn < 202; ++turn) {  // in turns, so that both see the same noise
    const double start = milliseconds();
    for (int call = 0; call < kCalls; ++call) turn % 2 == 0 ? comm.barrier() : comm.commit();
    times.at(turn % 2).push_back((milliseconds() - start) * 1e3 / kCalls);
  }
  for (std::vector<double>& each : times) std::ranges::sort(each);
  const double barrier = times[0][times[0].size() / 2], commit = times[1][times[1].size() / 2];
  if (comm.rank() == 0)
    fmt::print("{} ranks: barrier {:.3f} us, commit {:.3f} us, ratio {:.2f}\n", comm.size(), barrier, commit,
               commit / barrier);
}

void time_dictcomm(int victim) {
  auto comm = dc::Communicator::connect();
  const auto killed = comm.all_reduce(milliseconds(), {.op = dc::Op::max}).as<double>() + kMillisecondsToKill;
  if (comm.rank() == victim) die_at(killed);
  try {
    for (int step = 0; step < kMostSteps; ++step) (void)comm.all_reduce(1), comm.commit();
  } catch (const dc::Error&) {
    comm = comm.recover();
  }
  const int survivors = comm.all_reduce(1).as<int>();
  const auto slowest = comm.all_reduce(milliseconds() - killed, {.op = dc::Op::max}).as<double>();
  if (comm.rank() == 0) fmt::print("{:.1f} ms for {} survivors\n", slowest, survivors);
}

void time_ulfm([[maybe_unused]] int victim) {
#ifdef OMPI_HAVE_MPI_EXT_FTMPI
  MPI_Init(nullptr, nullptr);
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  double killed = milliseconds() + kMillisecondsToKill;
  MPI_Allreduce(MPI_IN_PLACE, &killed, 1, MPI_DOUBLE, MPI_MAX, comm);
  if (rank == victim) die_at(killed);
  const int one = 1;
  int survivors = 0;
  for (int step = 0, is_well = 1; step < kMostSteps && is_well != 0; ++step) {
    is_well = MPI_Allreduce(&one, &survivors, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS ? 1 : 0;
    if (is_well == 0) MPIX_Comm_revoke(comm);
    if (MPIX_Comm_agree(comm, &is_well) != MPI_SUCCESS) is_well = 0;
  }
  MPI_Comm shrunk = MPI_COMM_NULL;
  MPIX_Comm_shrink(comm, &shrunk);
  MPI_Allreduce(&one, &survivors, 1, MPI_INT, MPI_SUM, shrunk);
  double slowest = milliseconds() - killed;
  MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE, MPI_MAX, shrunk);
  MPI_Comm_rank(shrunk, &rank);
  if (rank == 0) fmt::print("{:.1f} ms for {} survivors\n", slowest, survivors);
  std::fflush(stdout);
  MPI_Finalize();
#else
  throw std::runtime_error("this MPI has no ULFM");
#endif
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "commit") return time_commit(), 0;
  (words[0] == "ulfm" ? time_ulfm : time_dictcomm)(std::stoi(words.at(1)));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
